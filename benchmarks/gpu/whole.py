"""Whole conversions in memory-backed storage: beside its limits, by threads and by device."""

import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import qconvert
from benchmarks.bare_io import traffic
from qconvert.backends import select
from qconvert.schemes.scheme import SCHEMES

GPU = "cuda:0"
TRAFFIC_GOAL = 1.25  # a whole run's time on a GPU, over the file traffic's
SPEED_UP_GOAL, GOAL_CORES = 12, 16


def verdict(met):
    return "met" if met else "missed"


def shard_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def measure(work, source, runs):
    """The median seconds of `work(output)`, and the bytes that it writes."""
    output, times = source.with_name("output"), []
    for _ in range(runs):
        start = time.perf_counter()
        work(output)
        times.append(time.perf_counter() - start)
        written = shard_bytes(output)
        with ThreadPoolExecutor() as threads:  # freeing the pages takes as long as filling them
            list(threads.map(os.unlink, output.iterdir()))
        output.rmdir()
    return statistics.median(times), written


def conversion(source, runs, scheme="fp8-block128", **options):
    """In this process, so start-up is left out."""

    def work(output):
        assert qconvert.quantize(source, scheme, scale_rule="max", transform="none", output=output, **options)["passed"]

    return measure(work, source, runs)


def whole_process(program, source, device, flags):
    command = [*program, "quantize", source, "--device", device, "--quiet", *flags, "-o"]
    return measure(lambda output: subprocess.run([*command, output], check=True), source, 1)[0]


def report_conversions(source, runs, links):
    (up, down), size, cores = links, shard_bytes(source), select.usable_cores()

    def moving(**what):
        return measure(partial(traffic, source, threads=cores, **what), source, runs)[0]

    read = moving(reads=1)
    print(f"{size / 1e9:.1f} GB of source. PCIe moves {up / 1e9:.0f} GB/s up and {down / 1e9:.0f} GB/s down.\n")
    print(f"| Scheme | Seconds | PCIe | Read | Write | All file traffic | Ours over that | Goal of {TRAFFIC_GOAL}× |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    for scheme in ("fp8-block128", "int8-row", "nvfp4"):
        conversion(source, 1, scheme, device=GPU)  # compiles, and pins memory
        took, written = conversion(source, runs, scheme, device=GPU)
        limits = max(size / up, written / down), read, moving(share=written / size)
        # A shared scale takes a measuring pass first, and verification reads the output back.
        floor = moving(reads=1 + SCHEMES[scheme].shares_scale, share=written / size, back=True)
        seconds = " | ".join(f"{each:.2f}" for each in (took, *limits, floor))
        print(f"| {scheme} | {seconds} | {took / floor:.2f}× | {verdict(took <= TRAFFIC_GOAL * floor)} |")


def report_threads(source, runs):
    cores, size, times = select.usable_cores(), shard_bytes(source), {}
    _, written = conversion(source, 1, device="cpu")
    print(f"{size / 1e9:.1f} GB of source.\n")
    print("| Threads | Seconds | GB/s | Speed-up | All file traffic, seconds |\n|--:|--:|--:|--:|--:|")
    for threads in sorted({cores, *(count for count in (1, 2, 4, 8, 10, GOAL_CORES, 32, 64) if count < cores)}):
        took = times[threads] = conversion(source, runs, device="cpu", threads=threads)[0]
        floor, _ = measure(
            partial(traffic, source, threads=threads, reads=1, share=written / size, back=True), source, runs
        )
        print(f"| {threads} | {took:.2f} | {size / took / 1e9:.1f} | {times[1] / took:.1f} | {floor:.2f} |")
    outcome = f"It cannot be judged on {cores}"
    if GOAL_CORES in times:
        gain = times[1] / times[GOAL_CORES]
        outcome = f"At {gain:.1f}×, it is {verdict(gain >= SPEED_UP_GOAL)}"
    print(f"\nGoal: {SPEED_UP_GOAL}× one thread on {GOAL_CORES} cores, where the file traffic allows. {outcome}.")


def report_auto(program, small, cases):
    """Each case is a label, a source and flags. Runs on the small source first fill the caches of kernels."""
    devices = ("cpu", GPU, "auto")
    for kernel_flags in {tuple(flag for flag in flags if "threads" not in flag) for _, _, flags in cases}:
        for device in devices[:2]:
            whole_process(program, small, device, kernel_flags)
    print("| Job | GB | `cpu` | `cuda` | `auto` | `auto` over the better |\n|---|--:|--:|--:|--:|--:|")
    for label, source, flags in cases:
        cpu, cuda, auto = (whole_process(program, source, device, flags) for device in devices)
        times = f"{cpu:.1f} | {cuda:.1f} | {auto:.1f}"
        print(f"| {label} | {shard_bytes(source) / 1e9:.1f} | {times} | {auto / min(cpu, cuda):.2f} |")
