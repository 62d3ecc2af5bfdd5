"""The time and memory of `verify --logits`, beside plain forward passes of both models in transformers.

    python -m benchmarks.measuring WORK HuggingFaceTB/SmolLM2-360M-Instruct --tokens 4096

Each side is a whole process that loads both checkpoints, runs them on the same tokens and takes the KL divergence.
qconvert's also verifies every weight. Both multiply through FP32, without which transformers would take many times as
long on a processor that has no BF16 instructions.
"""

import argparse
import gc
import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from benchmarks.predictions import downloaded, kl_divergence
from benchmarks.releases import Bench, processor_seconds
from benchmarks.timing import QCONVERT, machine, timed
from qconvert.inference.wide_products import WideProducts


def logits_in_transformers(folder, sequences):
    gc.collect()  # a quantized model has cycles of references, so the last one may still be in memory
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad(), WideProducts():
        return [model(sequence[None], use_cache=False).logits[0, :-1] for sequence in sequences]


def run_in_transformers(source, output, reference, result):
    """Takes the tokens from qconvert's file of the source's run, and writes the KL divergence to `result`."""
    stored = load_file(reference)
    sequences = stored["ids"].split(stored["lengths"].tolist())
    wanted = logits_in_transformers(source, sequences)
    got = logits_in_transformers(output, sequences)
    total = 0.0
    for source_logits, logits in zip(wanted, got, strict=True):
        total += len(logits) * kl_divergence(source_logits.float().log_softmax(-1), logits.float().log_softmax(-1))
    Path(result).write_text(json.dumps(total / sum(map(len, got))))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--scheme", default="fp8-token")
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    work = arguments.work / "measuring"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    bench = Bench(downloaded(arguments.model), work, arguments.tokens)
    output = work / "output"
    timed([*QCONVERT, "quantize", bench.source, "-s", arguments.scheme, "--target", "transformers", "-o", output])

    started = processor_seconds()
    ours = bench.measure(output)
    our_seconds = processor_seconds() - started
    code = "import sys; from benchmarks.measuring import run_in_transformers; run_in_transformers(*sys.argv[1:])"
    theirs = timed([sys.executable, "-c", code, bench.source, output, bench.reference, work / "kl.json"])
    their_seconds = processor_seconds() - started - our_seconds

    their_kl = json.loads((work / "kl.json").read_text())
    our_kl = ours["summary"]["logits"]["kl"]
    print(f"{machine()}; one run each\n\n| Tool | Processor seconds | Ratio | Peak, MB | KL |\n|---|--:|--:|--:|--:|")
    print(f"| transformers | {their_seconds:.0f} | 1.00 | {theirs.megabytes:.0f} | {their_kl:.4f} |")
    ratio = our_seconds / their_seconds
    print(f"| qconvert | {our_seconds:.0f} | {ratio:.2f} | {ours['verify_megabytes']:.0f} | {our_kl:.4f} |")
    shutil.rmtree(output)


if __name__ == "__main__":
    main()
