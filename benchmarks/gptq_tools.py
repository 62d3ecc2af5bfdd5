"""Run by benchmarks/gptq.py, in each tool's own Python: quantize weights only, from given tokens, on one thread.

python benchmarks/gptq_tools.py qconvert|llm-compressor|auto-round MODEL SCHEME TOKENS.json OUTPUT

OUTPUT gets the quantized values as a dense model, and figures.json.
"""

import json
import re
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

ITERATIONS, BATCH = 200, 2  # auto-round's own batch, 8 sequences of 2,048 tokens, takes hours on a CPU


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


def ours(source, scheme, sequences, output):
    """The whole command but for the sampling, with writing and verification."""
    import qconvert
    from qconvert.methods.gptq import layer_pass, token_batches

    batches = token_batches.batched(list(map(torch.tensor, sequences)))
    started = time.process_time()
    with patch.object(layer_pass, "batches_for", lambda *_: batches):
        record = qconvert.quantize(source, scheme, output=output, layout="dense", method="gptq", threads=1)
    assert record["passed"], record["findings"]
    return figures_since(started, record["summary"]["method"]["weights"])


def figures_since(started, layers):
    # `getrusage` would count the parent's peak too.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return {"seconds": time.process_time() - started, "peak": peak, "layers": layers}


def theirs(run, source, scheme, sequences, output):
    """Neither loading nor saving is timed."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="auto"), AutoTokenizer.from_pretrained(source)
    if model.dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported():  # as we do, for speed
        model = model.float()
    turned = {name: module for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name, module in turned.items():  # so that GPT-2's layers are ones that both tools take
        linear = torch.nn.Linear(*module.weight.shape, device="meta")
        linear.weight, linear.bias = torch.nn.Parameter(module.weight.T.contiguous()), module.bias
        model.set_submodule(name, linear)
    started = time.process_time()
    weights = run(model, tokenizer, scheme, sequences)
    figures = figures_since(started, len(weights))
    result = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    with torch.no_grad():
        for name, weight in weights.items():
            groups = weight.reshape(-1, 16 if scheme == "nvfp4" else 32).sort().values
            assert (groups.diff() != 0).sum(1).max() < 16, f"{name} is not quantized"
            result.get_submodule(name).weight.copy_(weight.T if name in turned else weight)
    result.save_pretrained(output)
    return figures


def main(tool, source, scheme, tokens, output):
    torch.set_num_threads(1)
    arguments = source, scheme, json.loads(Path(tokens).read_text()), output
    peers = {"llm-compressor": llm_compressor, "auto-round": auto_round}
    figures = ours(*arguments) if tool == "qconvert" else theirs(peers[tool], *arguments)
    Path(output, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
