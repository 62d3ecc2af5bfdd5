"""Sound releases of a trained model, made by llm-compressor and auto-round, for `verify --against` to pass.

    peer-venv/bin/python tools/gate/sound_releases.py FOLDER [NAME ...]

Each goes to FOLDER/NAME, and its source to FOLDER/source*; sources.json says which is whose. One that is there is kept.
The source is cut to its first layers and the calibration is short, so that all of them take minutes on a CPU.
"""

import json
import shutil
import sys
import tempfile
import traceback
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
SOURCES = {"source": (SMOL, 4), "source-whole": (SMOL, 30), "source-pythia": (PYTHIA, 3)}
SAMPLES, LENGTH, ITERATIONS = 16, 128, 20
GROUP = 64  # SmolLM2's 576 columns do not divide by 128


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="auto"), AutoTokenizer.from_pretrained(folder)


def make_source(folder, repository, layers):
    AutoModelForCausalLM.from_pretrained(repository, dtype="auto", num_hidden_layers=layers).save_pretrained(folder)
    AutoTokenizer.from_pretrained(repository).save_pretrained(folder)


def samples(tokenizer):
    texts = [text for text in topics.values() if len(text) > 12 * LENGTH][:SAMPLES]
    return [tokenizer(text)["input_ids"][:LENGTH] for text in texts]


def compressor(preset, gptq=None, before=None, group=GROUP):
    """`gptq` holds that modifier's options, and `before` names a rescaling and holds its options."""

    def make(source, output):
        from compressed_tensors.quantization import preset_name_to_scheme
        from datasets import Dataset
        from llmcompressor import oneshot
        from llmcompressor.modifiers import transform
        from llmcompressor.modifiers.gptq import GPTQModifier
        from llmcompressor.modifiers.quantization import QuantizationModifier

        (model, tokenizer), scheme = load(source), preset_name_to_scheme(preset, ["Linear"])
        if scheme.weights.group_size == 128:
            scheme.weights = scheme.weights.model_copy(update={"group_size": group})
        options = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head", "embed_out"]}
        recipe = [getattr(transform, before[0])(**before[1])] if before else []
        recipe.append(QuantizationModifier(**options) if gptq is None else GPTQModifier(**options, **gptq))
        data = Dataset.from_list([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples(tokenizer)])
        calibration = {"dataset": data, "num_calibration_samples": len(data), "max_seq_length": LENGTH}
        oneshot(model=model, processor=tokenizer, recipe=recipe, **calibration)
        model.save_pretrained(output, save_compressed=True)
        tokenizer.save_pretrained(output)

    return make


def rounder(format, scheme="W4A16", iters=ITERATIONS, **options):
    def make(source, output):
        from auto_round import AutoRound

        model, tokenizer = load(source)
        data = [torch.tensor([ids]) for ids in samples(tokenizer)]
        calibration = {"dataset": data, "nsamples": len(data), "seqlen": LENGTH, "batch_size": 2, "amp": False}
        tuned = AutoRound(model, tokenizer, scheme=scheme, iters=iters, device_map="cpu", **calibration, **options)
        with tempfile.TemporaryDirectory() as scratch:
            tuned.quantize_and_save(scratch, format=format)
            shutil.copytree(next(Path(scratch).rglob("config.json")).parent, output)

    return make


SMOOTH, AWQ = ("SmoothQuantModifier", {"smoothing_strength": 0.8}), ("AWQModifier", {"n_grid": 6})
NEOX = [[["re:.*query_key_value"], "re:.*input_layernorm"], [["re:.*dense_h_to_4h"], "re:.*post_attention_layernorm"]]
RELEASES = {
    "gptq-w4a16": ("source", compressor("W4A16", {"actorder": None})),
    "smoothquant-rtn": ("source", compressor("W8A8", before=SMOOTH)),
    "awq-asym": ("source", compressor("W4A16_ASYM", before=AWQ)),
    "auto-round": ("source", rounder("auto_round", group_size=GROUP)),
    "smoothquant-gptq": ("source", compressor("W8A8", {}, SMOOTH)),
    "gptq-nvfp4": ("source", compressor("NVFP4", {})),
    "gptq-w4a16-actorder": ("source", compressor("W4A16", {"actorder": "weight"})),
    "gptq-w8a8": ("source", compressor("W8A8", {})),
    "gptq-fp8": ("source", compressor("FP8_DYNAMIC", {})),
    "awq-sym": ("source", compressor("W4A16", before=AWQ)),
    "rtn-w4a16": ("source", compressor("W4A16")),
    "rtn-fp8": ("source", compressor("FP8_DYNAMIC")),
    "auto-round-gptq": ("source", rounder("auto_gptq", group_size=GROUP, sym=False)),
    "auto-round-llmcompressor": ("source", rounder("llm_compressor", "NVFP4")),
    "auto-round-long": ("source", rounder("auto_round", iters=200, group_size=GROUP)),
    "auto-round-untuned": ("source", rounder("auto_round", iters=0, group_size=GROUP)),
    "smoothquant-pythia": ("source-pythia", compressor("W8A8", {}, (SMOOTH[0], {"mappings": NEOX}))),
    "gptq-pythia": ("source-pythia", compressor("W4A16", {}, group=128)),
    "gptq-whole": ("source-whole", compressor("W4A16", {})),
}

if __name__ == "__main__":
    folder, failed = Path(sys.argv[1]), []
    if not torch.accelerator.is_available():  # AWQ pins its cache for a GPU, which raises an error without one
        torch.Tensor.pin_memory = lambda tensor: tensor
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sources.json").write_text(json.dumps({name: each[0] for name, each in RELEASES.items()}, indent=2))
    for name in sys.argv[2:] or RELEASES:
        (source, make), draft = RELEASES[name], folder / ".draft"
        if (folder / name).exists():
            continue
        shutil.rmtree(draft, ignore_errors=True)
        torch.manual_seed(0)
        try:
            if not (folder / source).exists():
                make_source(folder / source, *SOURCES[source])
            make(folder / source, draft)
            draft.rename(folder / name)
        except Exception:  # the others are still worth having
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"Not made: {', '.join(failed)}" if failed else 0)
