"""`--method gptq` beside llm-compressor and auto-round, from the same tokens: the table in docs/accuracy.md.

    python -m benchmarks.gptq WORK --peer peer-venv/bin/python

Each figure is kept in WORK as it is measured, so a run that is stopped carries on where it was.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from functools import cached_property
from itertools import product
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import qconvert
from benchmarks import accuracy
from qconvert.inference.layered_model import build_layered_model
from qconvert.inference.tokenizing import encode_dataset
from qconvert.methods.gptq.token_batches import batches_for
from qconvert.pipeline import read
from qconvert.plan.request import Dataset

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", "distilbert/distilgpt2"]
SCHEMES, TOOLS = ["nvfp4", "int4-group32"], ["qconvert", "llm-compressor", "auto-round"]
TOKENS = 16384


class Bench:
    def __init__(self, model, work, text=accuracy.HELD_OUT):
        self.source = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
        self.work, self.text = work / model.rpartition("/")[2], text
        self.work.mkdir(parents=True, exist_ok=True)

    @property
    def tokens(self):
        """Those that `--method gptq` samples, with the held-out ones first."""
        path = self.work / "tokens.json"
        if not path.exists():
            model = build_layered_model(read(self.source, {})[0], torch.device("cpu"), False, self.work)
            dataset = Dataset(None, TOKENS, 0, False)
            text = encode_dataset(model.source.checkpoint, dataset)
            with torch.no_grad():
                *fitted, held_out = batches_for(model, dataset, text, 0, lambda _: None)
            path.write_text(json.dumps([each for batch in (held_out, *fitted) for each in batch.tolist()]))
        return path

    @torch.no_grad()
    def predictions(self, folder):
        """In FP32, so that only the weights differ."""
        ids = AutoTokenizer.from_pretrained(self.source)(self.text, return_tensors="pt", verbose=False).input_ids
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return [model(each).logits[0].log_softmax(-1) for each in ids[:, : accuracy.TOKENS].split(512, 1)]

    @cached_property
    def wanted(self):
        return self.predictions(self.source)

    def kl(self, folder):
        pairs = zip(self.wanted, self.predictions(folder), strict=True)
        return torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean().item()

    def measure(self, scheme, tool, python=None):
        kept, output = self.work / f"{scheme}-{tool}.json", self.work / f"{scheme}-{tool}"
        if not kept.exists():
            shutil.rmtree(output, ignore_errors=True)
            if python is None:
                qconvert.quantize(self.source, scheme, output=output, layout="dense", scale_rule="max")
            else:
                arguments = Path(__file__).with_name("gptq_tools.py"), tool, self.source, scheme, self.tokens, output
                environment = os.environ | {"OMP_NUM_THREADS": "1"}
                subprocess.run([python, "-P", *arguments], check=True, stdout=sys.stderr, env=environment)
            figures = json.loads((output / "figures.json").read_text()) if python else {}
            kept.write_text(json.dumps(figures | {"kl": self.kl(output)}))
            shutil.rmtree(output)
        return json.loads(kept.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--peer", help="a Python interpreter that has llm-compressor and auto-round")
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=TOOLS)
    arguments, lines = parser.parse_args(), []
    for model, scheme, tool in product(arguments.models, arguments.schemes, arguments.tools):
        bench = Bench(model, arguments.work)
        plain = bench.measure(scheme, "max")
        found = bench.measure(scheme, tool, sys.executable if tool == "qconvert" else arguments.peer)
        cells = bench.work.name, scheme, tool, f"{found['kl']:.4f}", f"{found['kl'] / plain['kl']:.3f}"
        lines.append(f"| {' | '.join(cells)} | {found['seconds']:.0f} | {found['peak'] / 1e9:.1f} |")
    print("| Model | Scheme | Tool | KL | Ratio to `max` | Seconds | Peak, GB |\n|---|---|---|--:|--:|--:|--:|")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
