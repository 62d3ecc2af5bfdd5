"""How time and memory grow with bytes, with one tensor's size, and with the number of tensors.

    python -m benchmarks.growth WORK [--only NAME]...

WORK is an empty folder with 60 GB free. Each source starts out of the page cache, since the largest cannot fit in it.
"""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.timing import QCONVERT, gigabytes, machine, prepare, timed

CASES = {
    "1×": (partial(checkpoints.llama, gigabytes=3.5), []),
    "10×": (partial(checkpoints.llama, gigabytes=35), []),
    "one tensor": (partial(checkpoints.one_tensor, gigabytes=8), []),
    "9,000 tensors": (partial(checkpoints.moe, layers=12, experts=256, hidden=128, inner=128), []),
    "90,000 tensors": (partial(checkpoints.moe, layers=116, experts=256, hidden=128, inner=128), []),
    "300,000 tensors, dry run": (
        partial(checkpoints.moe, layers=386, experts=256, hidden=128, inner=16),
        ["--dry-run"],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", action="append", choices=CASES, metavar="NAME")
    options = parser.parse_args()
    source, output = options.work / "growth-source", options.work / "growth-out"
    print(f"{machine()}; fp8-block128, one run each\n")
    print("| Case | GB | Tensors | Seconds | Seconds a GB | Peak MB |\n|---|--:|--:|--:|--:|--:|")
    for name in options.only or CASES:
        make, flags = CASES[name]
        make(source)
        count = len(json.loads((source / "model.safetensors.index.json").read_text())["weight_map"])
        prepare(source, output, cold=True)
        seconds, megabytes = timed(
            [*QCONVERT, "quantize", source, "-s", "fp8-block128", "-o", output, "--device", "cpu", *flags]
        )
        size = gigabytes(source)
        print(
            f"| {name} | {size:.1f} | {count:,} | {seconds:.1f} | {seconds / size:.2f} | {megabytes:.0f} |", flush=True
        )
        for folder in (source, output):
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
