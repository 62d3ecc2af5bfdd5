"""How close each setting leaves a model to its source, in KL divergence on held-out text: docs/accuracy.md's tables.

    python benchmarks/accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct --work scratch/ --peer peer-venv/bin/python

Each figure is kept in the work folder as it is measured, so a run that is stopped carries on where it was.
"""

import argparse
import json
import random
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

import qconvert
from qconvert.inference.logits import compare_predictions, source_predictions
from qconvert.pipeline import read
from qconvert.plan.quantize.bit_budget import FINER, fill, fused_sets, patterns_for, stored_bits
from qconvert.plan.quantize.planner import plan_quantize
from qconvert.plan.recipe import make_recipe
from qconvert.plan.request import Request
from qconvert.schemes.scaling import ScaleRule

TOKENS, BUDGET, DRAWS = 3072, 5.5, 3
TOPICS = ("objects", "execmodel", "exceptions", "import", "formatstrings", "comparisons", "types", "typesseq")
HELD_OUT = "\n\n".join(" ".join(topics[name].split())[:2400] for name in TOPICS)
CORE = ("int8-row", "fp8-tensor", "fp8-token", "fp8-group128", "fp8-block128", "nvfp4")
SEARCHED = ("mxfp4", "int4-group32", "int8-row")
PEER = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq

scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
scheme.weights.observer = sys.argv[3]
model_free_ptq(sys.argv[1], sys.argv[2], scheme, ignore=["lm_head", "re:.*embed.*"], max_workers=1, device="cpu")
"""
OBSERVER = "nvfp4_expanded_mse"  # the data-free search that llm-compressor recommends for NVFP4


@dataclass
class Bench:
    source: Path
    work: Path
    layout: str | None
    device: str

    @cached_property
    def baseline(self):
        text = self.work / "held-out.txt"
        text.write_text(HELD_OUT, encoding="utf-8")
        return source_predictions(read(self.source, {})[0], text, self.device, False, TOKENS)

    @cached_property
    def calibration(self):
        path = self.work / "calibration.safetensors"
        if not path.exists():
            qconvert.calibrate(self.source, path, device=self.device)
        return path

    def row(self, label, make, unit=None):
        """`make` writes a checkpoint to the folder that it is given, and returns the record of its verification."""
        kept, output = self.work / f"{label.replace(' ', '_').replace(',', '')}.json", self.work / "output"
        if not kept.exists():
            shutil.rmtree(output, ignore_errors=True)
            record = make(output)
            rounded = [row for row in record["tensors"] if row["quantized"]]
            figures = compare_predictions(read(output, {})[0], self.baseline, self.device, False) | {
                "bits": rounded
                and 8 * sum(row["bytes"] for row in rounded) / sum(row["parameters"] for row in rounded),
                "worst": record["summary"]["max_relative_error"],
            }
            kept.write_text(json.dumps(figures))
            shutil.rmtree(output)
        found = json.loads(kept.read_text())
        cells = (
            *(label, f"{found['bits']:.2f}" if found["bits"] else "", f"{found['kl']:.4f}"),
            f"{found['kl'] / (unit or found)['kl']:.2f}",
            *(f"{found['top1_agreement']:.1%}", f"{found['perplexity']:.2f}", f"{found['worst']:.3f}"),
        )
        print("| " + " | ".join(cells) + " |", flush=True)
        return found

    def ours(self, label, scheme, unit=None, calibrated=False, scale_rule="max", **options):
        def make(output):
            calibration = self.calibration if calibrated else None
            return qconvert.quantize(
                self.source,
                scheme,
                output=output,
                layout=self.layout,
                calibration=calibration,
                device=self.device,
                scale_rule=scale_rule,
                **options,
            )

        return self.row(f"{scheme}, {label}", make, unit)

    def peer(self, python, unit):
        def make(output):
            theirs = self.work / "peer"
            if not any(theirs.glob("*.safetensors")):
                subprocess.run(
                    [python, "-c", PEER, self.source, theirs, OBSERVER], check=True, stdout=subprocess.DEVNULL
                )
            # transformers runs a packed NVFP4 file only in a BF16 model, so it gets the same values, dense.
            qconvert.dequantize(theirs, output=output)
            return qconvert.verify(theirs, self.source)

        self.row(f"nvfp4, llm-compressor {OBSERVER}", make, unit)

    def random_lifts(self, seed):
        """Fused sets in a random order, each lifted if the budget still has room for it."""
        opened = read(self.source, {})[0]
        coarse, fine = (
            fused_sets(opened, plan_quantize(opened, Request(make_recipe(name), ScaleRule(), self.layout)).operations)
            for name in ("nvfp4", FINER[0].name)
        )
        costs = {key: stored_bits(opened, fine[key]) - stored_bits(opened, coarse[key]) for key in coarse}
        tasks = [task for members in coarse.values() for task in members]
        room = BUDGET * sum(task.target.parameters for task in tasks) - stored_bits(opened, tasks)
        taken = fill(random.Random(seed).sample(list(costs), len(costs)), costs, room)
        return {pattern: FINER[0].name for key in taken for pattern in patterns_for(coarse[key])}


def nvfp4(bench, plain):
    bench.ours("search", "nvfp4", plain, scale_rule="search")
    bench.ours("search, calibrated", "nvfp4", plain, calibrated=True, scale_rule="search")


def core(bench, plain):
    for scheme in CORE[:-1]:
        bench.ours("max", scheme)
    bench.ours("max, dynamic", "int8-row", activations="dynamic")


def budget(bench, plain):
    bench.ours(f"budget {BUDGET}", "nvfp4", plain, budget=BUDGET)
    bench.ours(f"budget {BUDGET}, calibrated", "nvfp4", plain, calibrated=True, budget=BUDGET)
    for seed in range(DRAWS):
        bench.ours(f"random lifts {seed}", "nvfp4", plain, set=bench.random_lifts(seed))


def static(bench, plain):
    bench.ours("max, static", "fp8-tensor", calibrated=True, activations="static")
    bench.ours("search, calibrated, static", "nvfp4", plain, calibrated=True, scale_rule="search", activations="static")


def schemes(bench, plain):
    for scheme in SEARCHED:
        unit = bench.ours("max, weights only", scheme, activations="none")
        bench.ours("search, weights only", scheme, unit, activations="none", scale_rule="search")


PARTS = {part.__name__: part for part in (nvfp4, core, budget, static, schemes)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files and figures")
    parser.add_argument("--peer", help="a Python interpreter that has llm-compressor")
    parser.add_argument("--layout", help="dense, for a model whose layers loaders do not run quantized")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    source = Path(arguments.model)
    if not source.exists():
        source = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(source, arguments.work, arguments.layout, arguments.device)
    print("| Setting | Bits | KL | Ratio to `max` | Top-1 | Perplexity | Worst tensor |\n|---" + "|--:" * 6 + "|")
    plain = bench.ours("max", "nvfp4")
    for name in arguments.parts:
        PARTS[name](bench, plain)
    if arguments.peer:
        bench.peer(arguments.peer, plain)
    print(f"\nThe source's perplexity is {plain['source_perplexity']:.2f}, over {plain['tokens']:,} tokens.")


if __name__ == "__main__":
    main()
