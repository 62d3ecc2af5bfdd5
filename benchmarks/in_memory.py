"""Conversions where no disk hides their cost, beside an earlier version and beside bare file traffic.

    python -m benchmarks.in_memory WORK EARLIER_CHECKOUT [--runs 7] [--gigabytes 3.5] [--only NAME]...

WORK is an empty folder in memory, such as one under /dev/shm, with 12 GB free at the default size.
"""

import argparse
import compileall
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.bare_io import traffic
from benchmarks.timing import QCONVERT, gigabytes, machine, timed

ROOT = Path(__file__).resolve().parent.parent
SOURCES = {
    "large": checkpoints.llama,
    "small": partial(checkpoints.moe, layers=116, experts=256, hidden=128, inner=128),
    "many": partial(checkpoints.moe, layers=386, experts=256, hidden=128, inner=16),
    "tiny": partial(shutil.copytree, ROOT / "fixtures" / "tiny-llama"),
}
# The source, the flags, and how many times as many runs it takes to time it.
JOBS = {
    "fp8-block128": ("large", "-s fp8-block128", 1),
    "fp8-token": ("large", "-s fp8-token", 1),
    "int8-row": ("large", "-s int8-row", 1),
    "nvfp4, max": ("large", "-s nvfp4 --scale-rule max", 1),
    "nvfp4, search": ("large", "-s nvfp4 --scale-rule search", 1),
    "90,000 tensors": ("small", "-s fp8-block128", 0.4),
    "90,000 tensors, nvfp4": ("small", "-s nvfp4", 0.4),
    "300,000 tensors, dry run": ("many", "-s fp8-block128 --dry-run", 0.4),
    "tiny": ("tiny", "-s fp8-block128", 4),
}
GOALS = [
    ("fp8-block128", "fp8-block128, bare traffic", 2),
    ("nvfp4, max", "nvfp4, max, bare traffic", 2),
    ("nvfp4, search", "nvfp4, max", 1.5),
    ("90,000 tensors, a GB", "fp8-block128, a GB", 5),
]


def command(checkout, source, output, flags):
    """`-P` keeps the current folder, which is this checkout, off the path."""
    python = ["env", f"PYTHONPATH={checkout}", QCONVERT[0], "-P", *QCONVERT[1:]]
    return [*python, "quantize", source, *flags.split(), "-o", output, "--device", "cpu"]


def measure(checkouts, source, output, flags, runs):
    """All take turns. A conversion of each comes first, untimed, to compile its kernels."""
    timings, bare = [[] for _ in checkouts], []
    for _ in range(runs + 1):
        for checkout, own in zip(checkouts, timings, strict=True):
            shutil.rmtree(output, ignore_errors=True)
            own.append(timed(command(checkout, source, output, flags)))
        if source.name == "large":
            share = gigabytes(output) / gigabytes(source)
            shutil.rmtree(output)
            started = time.perf_counter()
            traffic(source, output, 2, 1, share, True)
            bare.append(time.perf_counter() - started)
    return [own[1:] for own in timings], bare[1:]


def lock_share(py_spy, checkout, source, output):
    """Of one worker's samples, those in which it holds Python's lock. Loading modules and kernels is left out."""
    counts = []
    for flags in (["--gil"], []):
        shutil.rmtree(output, ignore_errors=True)
        with tempfile.NamedTemporaryFile("r") as log:
            spy = [py_spy, "record", "--nonblocking", "-r", "1000", "-f", "raw", "-o", log.name, *flags, "--"]
            spy += command(checkout, source, output, "-s fp8-block128 --threads 1")
            subprocess.run(spy, capture_output=True)
            stacks = [line for line in log if "_serve" in line and not re.search("importlib|numba|llvmlite", line)]
        counts.append(sum(int(line.split()[-1]) for line in stacks))
    return counts[0] / counts[1]


def spread(seconds):
    return f"{statistics.median(seconds):.3g} ({min(seconds):.3g}–{max(seconds):.3g})" if seconds else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("earlier", type=Path)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--gigabytes", type=float, default=3.5, help="of the source with large tensors")
    parser.add_argument("--only", action="append", choices=JOBS, metavar="NAME")
    parser.add_argument("--py-spy", metavar="PROGRAM", help="also measure the share of time under Python's lock")
    options = parser.parse_args()
    checkouts, output = (options.earlier.resolve(), ROOT), options.work / "out"
    for checkout in checkouts:
        compileall.compile_dir(checkout / "qconvert", quiet=1)
    print(f"{machine()}; medians, with ranges\n")
    print("| Job | Seconds | Earlier | × as fast | Bare traffic | Peak MB | Earlier |\n|---|--:|--:|--:|--:|--:|--:|")
    medians = {}
    for name in options.only or JOBS:
        kind, flags, factor = JOBS[name]
        if not (source := options.work / kind).exists():
            SOURCES[kind](source, *([options.gigabytes] if kind == "large" else []))
        timings, bare = measure(checkouts, source, output, flags, max(round(options.runs * factor), 1))
        old, new = ([run.seconds for run in own] for own in timings)
        peaks = " | ".join(f"{max(run.megabytes for run in own):.0f}" for own in timings[::-1])
        ratio = statistics.median(old) / statistics.median(new)
        print(f"| {name} | {spread(new)} | {spread(old)} | {ratio:.2f} | {spread(bare)} | {peaks} |", flush=True)
        medians[name] = statistics.median(new)
        medians[f"{name}, a GB"] = medians[name] / gigabytes(source)
        if bare:
            medians[f"{name}, bare traffic"] = statistics.median(bare)
    print("\n| Time of | Over that of | Ratio | Goal |\n|---|---|--:|--:|")
    for name, peer, goal in GOALS:
        if name in medians and peer in medians:
            print(f"| {name} | {peer} | {medians[name] / medians[peer]:.2f} | {goal} |")
    if options.py_spy:
        old, new = (lock_share(options.py_spy, each, options.work / "large", output) for each in checkouts)
        print(f"\nOne worker holds Python's lock for {new:.1%} of its time, and the earlier version's for {old:.1%}.")
    shutil.rmtree(output, ignore_errors=True)


if __name__ == "__main__":
    main()
