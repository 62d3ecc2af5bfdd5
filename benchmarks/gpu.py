"""Everything that needs a GPU, in one command: python -m benchmarks.gpu

It runs the parity tests on the card, then prints Markdown tables: kernel bandwidth, whole conversions beside the
limits of PCIe and storage, CPU thread scaling, and the job size from which `--device auto` should take the GPU.
It uses the first visible GPU. Without one it measures storage and the CPU, and exits with status 3.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import qconvert
from benchmarks.checkpoints import llama
from qconvert.backends import devices, select
from qconvert.schemes.scheme import SCHEMES

ROOT = Path(__file__).parent.parent
WHOLE_SCHEMES = ["fp8-block128", "int8-row", "nvfp4"]
CHUNK = 8 << 20
GPU = "cuda:0"


def median_seconds(work, runs, after=lambda: None):
    """The first run is not counted: it compiles kernels and fills caches."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
        after()
    return statistics.median(times[1:])


def shard_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def conversion(source, runs, scheme="fp8-block128", **options):
    """The seconds of a verified conversion in this process, start-up left out, and the bytes that it writes."""
    output, sizes = source.with_name("output"), []

    def clear():
        sizes.append(shard_bytes(output))
        shutil.rmtree(output)

    took = median_seconds(lambda: qconvert.quantize(source, scheme=scheme, output=output, **options), runs, clear)
    return took, sizes[0]


def whole_process(source, runs, device):
    output = source.with_name("output")
    command = [sys.executable, "-c", "from qconvert.cli import main; main()", "quantize", source, "-o", output]
    command += ["--scheme", "fp8-block128", "--device", device, "--quiet"]
    return median_seconds(
        lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), runs, lambda: shutil.rmtree(output)
    )


def storage_rates(source, threads, runs):
    """Bytes a second read from the source and written to new files beside it, by threads that do nothing else."""
    shards, copies = sorted(source.glob("*.safetensors")), source.with_name("copies")
    chunks = [(shard, at) for shard in shards for at in range(0, shard.stat().st_size, CHUNK)]
    buffers = [bytearray(b"\1") * CHUNK for _ in range(threads)]

    def work(worker, writing):
        for shard, at in chunks[worker::threads]:
            file = os.open(copies / shard.name, os.O_WRONLY | os.O_CREAT) if writing else os.open(shard, os.O_RDONLY)
            (os.pwritev if writing else os.preadv)(file, [buffers[worker]], at)
            os.close(file)

    def run(writing):
        copies.mkdir()
        list(pool.map(work, range(threads), [writing] * threads))

    with ThreadPoolExecutor(threads) as pool:
        read, write = (median_seconds(lambda w=w: run(w), runs, lambda: shutil.rmtree(copies)) for w in (False, True))
    return shard_bytes(source) / read, len(chunks) * CHUNK / write


def report_conversions(source, runs, links, storage):
    (up, down), (read, write), size = links, storage, shard_bytes(source)
    print(f"PCIe: {up / 1e9:.1f} GB/s up, {down / 1e9:.1f} GB/s down. Start-up is left out.\n")
    print("| Scheme | Seconds | Slowest limit | Of it, each byte once (goal: 80%) | Of it, as really moved |")
    print("|---|---|---|---|---|")
    for scheme in WHOLE_SCHEMES:
        took, written = conversion(source, runs, scheme, device=GPU)
        limits = {"PCIe": max(size / up, written / down), "read": size / read, "write": written / write}
        # Verification reads the source again, and the output. A shared scale takes a measuring pass first.
        fetched = size * (2 + SCHEMES[scheme].shares_scale) + written
        slowest, moved = max(limits, key=limits.get), max(fetched / min(up, read), written / min(down, write))
        print(f"| {scheme} | {took:.2f} | {slowest} | {limits[slowest] / took:.0%} | {moved / took:.0%} |")


def report_threads(source, runs):
    cores, alone = select.usable_cores(), None
    print("| Threads | Seconds | GB/s of source | Speed-up |\n|---|---|---|---|")
    for threads in sorted({cores, *(count for count in (1, 2, 4, 8, 12, 16, 32, 64) if count < cores)}):
        took, _ = conversion(source, runs, device="cpu", threads=threads)
        alone = alone or took
        print(f"| {threads} | {took:.2f} | {shard_bytes(source) / took / 1e9:.2f} | {alone / took:.1f} |")


def report_threshold(sources, runs):
    """Time is a start-up cost plus a rate on either device. `auto` should switch where the two lines cross."""
    sizes, leads = [shard_bytes(source) for source in sources], []
    print("| GB | cpu, seconds | cuda | auto | auto over the better (goal: 1.10) |\n|---|---|---|---|---|")
    for source, size in zip(sources, sizes, strict=True):
        cpu, cuda, auto = (whole_process(source, runs, device) for device in ("cpu", GPU, "auto"))
        leads.append(cpu - cuda)
        print(f"| {size / 1e9:.2f} | {cpu:.2f} | {cuda:.2f} | {auto:.2f} | {auto / min(cpu, cuda):.2f} |")
    slope, at_zero = statistics.linear_regression(sizes, leads)
    threads = select.choose("cpu", None, 0).threads
    print(f"\nAUTO_CUDA_BYTES_PER_THREAD in qconvert/backends/select.py is {select.AUTO_CUDA_BYTES_PER_THREAD:.1e}.")
    if slope <= 0:
        print(f"Measured: the GPU gains nothing on {threads} CPU threads as jobs grow, so no size repays starting it.")
    else:
        crossing = max(-at_zero / slope, 0)
        beyond = ", extrapolated" if crossing > max(sizes) else ""
        print(f"Measured: {crossing / threads:.1e} ({crossing / 1e9:.1f} GB on {threads} threads{beyond}).")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("/dev/shm"), help="memory-backed, 2.5 × the size free")
    parser.add_argument("--gigabytes", type=float, default=8, help="size of the checkpoint")
    parser.add_argument("--runs", type=int, default=3, help="timed runs behind each median")
    parser.add_argument("--skip-tests", action="store_true", help="the parity tests compile for some minutes")
    options = parser.parse_args()
    if not options.folder.is_dir() or shutil.disk_usage(options.folder).free < 2.5e9 * options.gigabytes:
        parser.error(f"{options.folder} lacks {2.5 * options.gigabytes:g} GB. Give --folder or fewer --gigabytes.")
    sys.stdout.reconfigure(line_buffering=True)

    rows = devices.describe()
    for row in rows:
        print(f"- {row['device']}: {row['name']}; {row['note']}; matmul confirmed for {row['confirmed']}")
    has_gpu = any(row["device"] == GPU and row["usable"] for row in rows)
    if len(rows) > 1 and not options.skip_tests:  # also where the probe failed, since they say more than it does
        print("\n## Parity\n")
        if subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/backends"], cwd=ROOT).returncode:
            sys.exit("The tests failed on the GPU, so nothing was timed.")
    if has_gpu:
        from benchmarks import gpu_kernels

        print("\n## Kernels\n")
        # Far larger than any L2 cache, and a fortieth of memory at most: eager torch makes FP32 temporaries.
        gpu_kernels.report(GPU, (min(65536, rows[1]["memory_bytes"] // 40 // 16384 // 128 * 128), 8192))

    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        sources = [Path(scratch, f"llama-{part}") for part in ((16, 4, 1) if has_gpu else (1,))]
        for source in sources:
            llama(source, options.gigabytes / int(source.name.removeprefix("llama-")))
        source = sources[-1]
        storage = storage_rates(source, select.usable_cores(), options.runs)
        print(f"\n## Whole conversions of {shard_bytes(source) / 1e9:.2f} GB, verified\n")
        print(f"{options.folder}: {storage[0] / 1e9:.1f} GB/s read, {storage[1] / 1e9:.1f} GB/s written.")
        if has_gpu:
            report_conversions(source, options.runs, gpu_kernels.link_rates(GPU), storage)
        print("\n## CPU threads\n")
        report_threads(source, options.runs)
        if has_gpu:
            print("\n## The threshold of --device auto\n")
            report_threshold(sources, options.runs)
    if not has_gpu:
        print("\nThere is no usable GPU, so nothing was measured on one.", file=sys.stderr)
        sys.exit(3)


if __name__ == "__main__":
    main()
