"""`--target mlx` beside `mlx_lm.convert`, at 4 bits in groups of 64: the tables in docs/mlx.md.

    python -m benchmarks.beside_mlx WORK [--model ID] [--gigabytes SIZE]

Each output is measured by `verify --logits`, as in releases.py.
With --gigabytes, only time and memory are measured, on the speed benchmark's checkpoint of that size.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from benchmarks.checkpoints import llama, with_tokenizer
from benchmarks.predictions import downloaded
from benchmarks.releases import FITTED_TOKENS, Bench
from benchmarks.timing import QCONVERT, timed

OURS = [*QCONVERT, "quantize", "-q", "--scheme", "int4-group64", "--target", "mlx"]
TOOLS = {
    "`mlx_lm.convert -q`": [sys.executable, "-m", "mlx_lm", "convert", "-q", "--mlx-path", "OUT", "--hf-path"],
    "qconvert `--scale-rule max`": [*OURS, "--scale-rule", "max", "-o", "OUT"],
    "qconvert": [*OURS, "-o", "OUT"],
    "qconvert `--method gptq`": [*OURS, "--method", "gptq", "--tokens", FITTED_TOKENS, "-o", "OUT"],
}


def run(command, source, output):
    """With the output synced."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    return timed(["sh", "-c", '"$@" && sync', "sh", *(output if word == "OUT" else word for word in command), source])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gigabytes", type=float)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    bench = None if arguments.gigabytes else Bench(downloaded(arguments.model), arguments.work, tokens=2048)
    # mlx-lm converts nothing without a tokenizer.
    source = bench.source if bench else with_tokenizer(llama(arguments.work / "source", arguments.gigabytes))
    output = arguments.work / "output"
    columns = ["Seconds", "Peak, MB", "Weights, bytes", *(["KL", "Ratio"] if bench else [])]
    print(f"| Tool | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    theirs = None
    for tool, command in list(TOOLS.items())[: None if bench else 3]:
        rounds = [run(command, source, output) for _ in range(1 if "gptq" in tool else 3)]
        seconds, megabytes = sorted(rounds)[len(rounds) // 2]
        cells = [tool, f"{seconds:.1f}", f"{megabytes:,.0f}"]
        cells.append(f"{sum(file.stat().st_size for file in output.glob('*.safetensors')):,}")
        if bench:
            kl = bench.measure(output)["summary"]["logits"]["kl"]
            theirs = theirs or kl
            cells += f"{kl:.4f}", f"{kl / theirs:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
