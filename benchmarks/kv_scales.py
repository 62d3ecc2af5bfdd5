"""Our scales for the KV cache beside llm-compressor's, from the same tokens.

python -m benchmarks.kv_scales MODEL_FOLDER WORK PEER_PYTHON
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import qconvert
from qconvert.inference.built_in_text import text_to_judge_on
from qconvert.inference.sequences import WINDOW

TOKENS = 2048
PEER = """
import json, sys
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, work = sys.argv[1:]
model, ids = AutoModelForCausalLM.from_pretrained(source, dtype="auto"), json.load(open(f"{work}/tokens.json"))
cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "observer": "static_minmax"}
dataset = Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * len(each) for each in ids]})
recipe, tokenizer = QuantizationModifier(kv_cache_scheme=cache), AutoTokenizer.from_pretrained(source)
oneshot(model=model, processor=tokenizer, dataset=dataset, recipe=recipe, num_calibration_samples=len(ids))
model.save_pretrained(f"{work}/theirs")
"""


def main(source, work, python):
    (work := Path(work)).mkdir(parents=True, exist_ok=True)
    content = text_to_judge_on(TOKENS)[0].content
    (text := work / "text.txt").write_text(content)
    ids = AutoTokenizer.from_pretrained(source)(content, verbose=False).input_ids[:TOKENS]
    (work / "tokens.json").write_text(json.dumps([ids[start : start + WINDOW] for start in range(0, TOKENS, WINDOW)]))
    subprocess.run([python, "-P", "-c", PEER, source, work], check=True, stdout=sys.stderr)
    qconvert.calibrate(source, stats := work / "stats.safetensors", text=text, tokens=TOKENS, overwrite=True)
    qconvert.quantize(source, "fp8-token", kv_cache="fp8", calibration=stats, output=work / "ours", overwrite=True)
    ours, theirs = (load_file(work / name / "model.safetensors") for name in ("ours", "theirs"))
    names = [name for name in theirs if name.endswith((".k_scale", ".v_scale"))]
    gaps = torch.cat([ours[name] / theirs[name].float() - 1 for name in names]).abs()
    print(f"{len(names)} scales differ by {gaps.median():.2%} at the median, and by {gaps.max():.2%} at most")


if __name__ == "__main__":
    main(*sys.argv[1:])
