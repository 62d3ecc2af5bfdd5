"""Everything that needs a GPU, in one command: python -m benchmarks.gpu

It runs the parity tests on the card, then prints Markdown tables: kernel bandwidth, whole conversions beside the
limits of PCIe and storage, CPU thread scaling, and `--device auto` beside both devices. The first three are each
judged against a goal.
It uses the first visible GPU. Without one it measures the CPU, and exits with status 3.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from benchmarks import checkpoints, gpu_whole
from benchmarks.gpu_whole import GPU
from benchmarks.timing import compile_bytecode, machine
from qconvert.backends import devices

ROOT = Path(__file__).parent.parent
PARTS = ["parity", "kernels", "conversions", "threads", "auto"]
FP8, SEARCH = ["-sfp8-block128"], ["-snvfp4", "--scale-rule=search"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("/dev/shm"), help="memory-backed, 2.2 × the size free")
    parser.add_argument("--gigabytes", type=float, default=45, help="size of the largest checkpoint")
    parser.add_argument("--runs", type=int, default=3, help="timed runs behind each median")
    parser.add_argument("--only", action="append", choices=PARTS)
    options = parser.parse_args()
    size, runs, parts = options.gigabytes, options.runs, options.only or PARTS
    if not options.folder.is_dir() or shutil.disk_usage(options.folder).free < 2.2e9 * size:
        parser.error(f"{options.folder} lacks {2.2 * size:g} GB. Give --folder or fewer --gigabytes.")
    sys.stdout.reconfigure(line_buffering=True)
    compile_bytecode()

    rows = devices.describe()
    print(f"- {machine()}")
    for row in rows[1:]:
        print(f"- {row['device']}: {row['name']}; {row['note']}; matmul confirmed for {row['confirmed']}")
    has_gpu = any(row["device"] == GPU and row["usable"] for row in rows)

    def wanted(part, possible=has_gpu):
        if chosen := possible and part in parts:
            print(f"\n## {part.capitalize()}\n")
        return chosen

    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "auto", "--maxprocesses", "16", "tests/backends"]
    # Also where the probe failed, since the tests say more than it does.
    if wanted("parity", len(rows) > 1) and subprocess.run(tests, cwd=ROOT).returncode:
        sys.exit("The tests failed on the GPU, so nothing was timed.")
    if has_gpu:
        from benchmarks import gpu_kernels
    if wanted("kernels"):
        # Far larger than any L2 cache, and a fortieth of memory at most: eager torch makes FP32 temporaries.
        gpu_kernels.report(GPU, (min(65536, rows[1]["memory_bytes"] // 40 // 16384 // 128 * 128), 8192))

    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:

        @cache
        def llama(part):
            """In enough shards that each thread has one to write."""
            return checkpoints.llama(Path(scratch, f"llama-{part}"), size / part, min(size * 1e9 / part / 32, 5e8))

        if wanted("conversions"):
            gpu_whole.report_conversions(llama(3), runs, gpu_kernels.link_rates(GPU))
        if wanted("threads", True):
            gpu_whole.report_threads(llama(12), runs)
        if wanted("auto"):
            experts = checkpoints.moe(Path(scratch, "experts"), max(round(size / 12), 1), 128, 2048, 768)
            cases = [
                *(("FP8", llama(part), FP8) for part in (12, 3, 1)),
                ("FP8, two threads", llama(6), [*FP8, "--threads=2"]),
                ("FP8, 3 MB experts", experts, FP8),
                *(("NVFP4, search", llama(part), SEARCH) for part in (12, 3)),
            ]
            gpu_whole.report_auto(cases, runs)
    if not has_gpu:
        print("\nThere is no usable GPU, so nothing was measured on one.", file=sys.stderr)
        sys.exit(3)


if __name__ == "__main__":
    main()
