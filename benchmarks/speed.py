"""Whole conversions beside a synced copy of the same source, and beside other tools.

    python -m benchmarks.speed WORK [--peer PYTHON] [--runs 3] [--only NAME]... [--chart FILE]

WORK is an empty folder on the disk to be measured, with 25 GB free. PYTHON has llmcompressor and peft.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import checkpoints
from benchmarks.bare_io import seconds_to_store
from benchmarks.chart import draw
from benchmarks.timing import QCONVERT, Timing, compile_bytecode, copy_command, gigabytes, machine, prepare, timed

PEER_QUANTIZE = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(sys.argv[1], sys.argv[2], scheme={!r}, ignore=["lm_head", "re:.*embed_tokens"], device="cpu")
"""
PEER_DEQUANTIZE = """
import sys
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint
convert_checkpoint(sys.argv[1], sys.argv[2], CompressedTensorsDequantizer(sys.argv[1], ignore=["re:.*(tokens|norm)"]))
"""
PEER_CAST = """
import sys
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float16").save_pretrained(sys.argv[2])
"""
PEER_MERGE = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM
base = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto")
PeftModel.from_pretrained(base, sys.argv[1] + "/../adapter").merge_and_unload().save_pretrained(sys.argv[2])
"""


class Job(NamedTuple):
    name: str
    source: str
    arguments: str
    peer: str | None = None
    cold: bool = False


JOBS = [
    Job("int8-row", "dense", "quantize -s int8-row", PEER_QUANTIZE.format("W8A8")),
    Job("fp8-tensor", "dense", "quantize -s fp8-tensor"),
    Job("fp8-token", "dense", "quantize -s fp8-token", PEER_QUANTIZE.format("FP8_DYNAMIC")),
    Job("fp8-group128", "dense", "quantize -s fp8-group128"),
    Job("fp8-block128", "dense", "quantize -s fp8-block128", PEER_QUANTIZE.format("FP8_BLOCK")),
    Job("nvfp4", "dense", "quantize -s nvfp4"),
    Job("nvfp4, max", "dense", "quantize -s nvfp4 --scale-rule max", PEER_QUANTIZE.format("NVFP4A16")),
    Job("dequantize fp8-block128", "fp8-block128", "dequantize", PEER_DEQUANTIZE),
    Job("dequantize nvfp4", "nvfp4", "dequantize", PEER_DEQUANTIZE),
    Job("fp8-block128 to nvfp4, max", "fp8-block128", "quantize -s nvfp4 --scale-rule max"),
    Job("fp8-block128, small experts", "experts", "quantize -s fp8-block128"),
    Job("fp8-block128, cold cache", "dense", "quantize -s fp8-block128", cold=True),
    Job("cast to float16", "dense", "convert --dtype float16", PEER_CAST),
    Job("merge at rank 16", "dense", "convert --adapter {work}/adapter", PEER_MERGE),
]


def make_sources(work: Path, size: float) -> None:
    if not (work / "dense").exists():
        checkpoints.llama(work / "dense", size)
        checkpoints.adapter(work / "adapter", work / "dense", 16)
        # Experts of 1 MB a matrix, in the same bytes.
        checkpoints.moe(work / "experts", max(round((gigabytes(work / "dense") - 0.13) / 0.408), 1), 128, 1024, 512)
        for scheme in ("fp8-block128", "nvfp4"):
            timed([*QCONVERT, "quantize", work / "dense", "-s", scheme, "-o", work / scheme])


def measure(job: Job, work: Path, runs: int, peer: str | None) -> dict:
    """Copy, conversion, bare I/O and peer take turns. The copy is always of the dense checkpoint."""
    source, output, copies, ours, peers = work / job.source, work / "out", [], [], []
    floors = {False: [], True: []}
    for _ in range(runs):
        prepare(work / "dense", output, job.cold)
        copies.append(timed(copy_command(work / "dense", output)))
        prepare(source, output, job.cold)
        ours.append(
            timed(
                [
                    *QCONVERT,
                    *(word.format(work=work) for word in job.arguments.split()),
                    source,
                    "-o",
                    output,
                    "--device",
                    "cpu",
                ]
            )
        )
        size = gigabytes(output) * 1e9
        for direct, times in floors.items():
            prepare(source, output)
            times.append(seconds_to_store(output, size, direct))
        if peer and job.peer and not peers:  # once, since it takes longer than all the rest
            prepare(source, output)
            peers.append(timed([peer, "-c", job.peer, source, output]))
    shutil.rmtree(output)
    result = {
        "job": job.name,
        "copy": _median(copies),
        "seconds": _median(ours),
        "cached": statistics.median(floors[False]),
        "direct": statistics.median(floors[True]),
        "megabytes": max(run.megabytes for run in ours),
        "spread": [[min(each).seconds, max(each).seconds] for each in (ours, copies)],
    }
    return result | ({"peer": _median(peers), "peer_megabytes": max(run.megabytes for run in peers)} if peers else {})


def _median(timings: list[Timing]) -> float:
    return statistics.median(timing.seconds for timing in timings)


def start_up(work: Path) -> None:
    small = checkpoints.llama(work / "small", 0.05)
    for name, arguments in (("--help", ["--help"]), ("inspect", ["inspect", work / "nvfp4"])):
        print(f"{name}: {_median([timed([*QCONVERT, *arguments]) for _ in range(25)]):.2f} s")
    for arguments in ("-s fp8-block128", "-s nvfp4", "-s nvfp4 --scale-rule max"):
        with tempfile.TemporaryDirectory() as cache:
            command = [*QCONVERT, "quantize", small, *arguments.split(), "-o", work / "out", "--overwrite"]
            first, *later = (timed(command, {"NUMBA_CACHE_DIR": cache}) for _ in range(4))
        print(f"first run, {arguments}: {first.seconds - _median(later):.1f} s more, {first.megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=3.5)
    parser.add_argument("--only", action="append", choices=[job.name for job in JOBS], metavar="NAME")
    parser.add_argument("--chart", type=Path, help="draw the jobs that have a peer, as SVG")
    options = parser.parse_args()
    compile_bytecode()
    make_sources(options.work, options.gigabytes)
    print(f"{machine()}; {gigabytes(options.work / 'dense'):.2f} GB of BF16; medians of {options.runs}, with ranges\n")
    print("| Job | Seconds | Bare I/O: cached, direct | Copy | × copy | Peak MB | Peer | × faster | Peer's MB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    results = []
    for job in JOBS:
        if not options.only or job.name in options.only:
            results.append(r := measure(job, options.work, options.runs, options.peer))
            ours, copy = (
                f"{r[key]:.1f} ({low:.1f}–{high:.1f})"
                for key, (low, high) in zip(("seconds", "copy"), r["spread"], strict=True)
            )
            peer = (
                f"{r['peer']:.0f} | {r['peer'] / r['seconds']:.1f} | {r['peer_megabytes']:.0f}"
                if "peer" in r
                else "| |"
            )
            against = f"{r['cached']:.1f}, {r['direct']:.1f} | {copy} | {r['seconds'] / r['copy']:.2f}"
            print(f"| {job.name} | {ours} | {against} | {r['megabytes']:.0f} | {peer} |", flush=True)
    (options.work / "results.json").write_text(json.dumps(results, indent=2))
    if options.chart:
        options.chart.write_text(draw([result for result in results if "peer" in result]))
    if not options.only:
        print()
        start_up(options.work)


if __name__ == "__main__":
    main()
