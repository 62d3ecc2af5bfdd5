"""Run by benchmarks/accuracy.py in the peers' own Python: quantize weights only, and save their values unquantized.

python benchmarks/accuracy_peers.py llm-compressor|auto-round MODEL SCHEME TOKENS.json OUTPUT
"""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

ITERATIONS, BATCH = 200, 4  # auto-round's own batch, 8 sequences of 2,048 tokens, takes hours on a CPU


def llm_compressor(model, tokenizer, scheme, sequences):
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    settings = preset_name_to_scheme("NVFP4A16" if scheme == "nvfp4" else "W4A16", ["Linear"])
    if scheme != "nvfp4":
        settings.weights.group_size = 32
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": sequences, "attention_mask": [[1] * len(each) for each in sequences]}),
        recipe=GPTQModifier(config_groups={"group_0": settings}, ignore=[head]),
        num_calibration_samples=len(sequences),
    )
    return {name: module.weight for name, module in model.named_modules() if hasattr(module, "weight_scale")}


def auto_round(model, tokenizer, scheme, sequences):
    from auto_round import AutoRound

    settings = {"scheme": "NVFP4", "act_bits": 16} if scheme == "nvfp4" else {"scheme": "W4A16", "group_size": 32}
    model, layers = AutoRound(
        model,
        tokenizer,
        **settings,
        dataset=[torch.tensor([each]) for each in sequences],
        iters=ITERATIONS,
        batch_size=BATCH,
        nsamples=len(sequences),
        seqlen=len(sequences[0]),
        device_map="cpu",
        low_cpu_mem_usage=False,
    ).quantize()
    modules = dict(model.named_modules())
    return {
        name: getattr(modules[name], "orig_layer", modules[name]).weight for name in layers if layers[name]["bits"] == 4
    }


def main(tool, source, scheme, tokens, output):
    torch.set_num_threads(1)
    sequences = json.loads(Path(tokens).read_text())
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="auto"), AutoTokenizer.from_pretrained(source)
    if model.dtype == torch.float16:  # its products are many times slower on a CPU
        model = model.float()
    turned = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name, module in turned.items():  # so that GPT-2's layers are ones that both tools take
        linear = torch.nn.Linear(*module.weight.shape, device="meta")
        linear.weight, linear.bias = torch.nn.Parameter(module.weight.T.contiguous()), module.bias
        model.set_submodule(name, linear)
    run = {"llm-compressor": llm_compressor, "auto-round": auto_round}[tool]
    started = time.process_time()
    weights = run(model, tokenizer, scheme, sequences)
    figures = {"seconds": time.process_time() - started, "layers": len(weights)}
    figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    with torch.no_grad():
        for name, weight in weights.items():
            groups = weight.reshape(-1, 16 if scheme == "nvfp4" else 32).sort().values
            assert (groups.diff() != 0).sum(1).max() < 16, f"{name} is not quantized"
            result.get_submodule(name).weight.copy_(weight.T if name in turned else weight)
    result.save_pretrained(output)
    Path(output, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
