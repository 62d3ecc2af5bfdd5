"""Everything that needs a GPU, in one command that takes at most ten minutes and needs no network.

    python -m benchmarks.gpu

It uses the first visible GPU, sizes its checkpoints to the machine, and prints Markdown. Each part has a process of its
own and a share of the time, so one that fails or hangs does not cost the others. The exit status is 1 if a part failed
or was cut short. Without a GPU it measures the CPU's threads, and exits with status 3.
"""

import argparse
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import parts
from benchmarks.gpu.parts import PARTS, Setup
from benchmarks.gpu.whole import GPU
from benchmarks.timing import compile_bytecode, machine
from qconvert.backends import devices
from qconvert.io.system import memory_bytes, usable_cores

SPARE_SECONDS = 15  # for starting, and for deleting files
ROOM_FACTOR = 2.2  # a source, its output, and a smaller source


def parsed_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="for the whole run")
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--folder", type=Path, default=Path("/dev/shm"), help="a folder in memory")
    parser.add_argument("--gigabytes", type=float, help="of the largest checkpoint; by default, to fit the machine")
    parser.add_argument("--runs", type=int, default=3, help="timed runs behind each median")
    parser.add_argument("--model", type=Path, help="a small trained decoder; by default, one is trained on the spot")
    parser.add_argument("--layers", type=int, default=3, help="of the 8B-shaped model; fewer than 32 give a projection")
    parser.add_argument("--rehearse", action="store_true", help="run every part tiny, under Triton's interpreter")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is no folder. Give --folder.")
    room = min(shutil.disk_usage(options.folder).free, 0.8 * memory_bytes()) / ROOM_FACTOR / 1e9
    if options.gigabytes is None:
        options.gigabytes = min(room, usable_cores())  # a core converts a gigabyte in about a second
    if options.gigabytes > room:
        parser.error(f"{options.folder} has room for {room:.1f} GB of source. Give --folder or fewer --gigabytes.")
    if options.layers < 2:
        parser.error("--layers must be at least 2.")
    return options


def outcome_of(name, setup, seconds):
    """Runs a part for at most so many seconds, or with None to its end."""
    process = multiprocessing.get_context("spawn").Process(target=parts.run, args=(name, setup))
    process.start()
    try:
        process.join(seconds)
        status = process.exitcode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.join()
    return {None: "cut short", 0: "ran"}.get(status, "failed")


def main():
    options = parsed_options()
    deadline = time.monotonic() + 60 * options.minutes - SPARE_SECONDS
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    compile_bytecode()

    _, *gpus = devices.describe()
    print(f"- {machine()}")
    for row in gpus:
        print(f"- {row['device']}: {row['name']}; {row['note']}; matmul confirmed for {row['confirmed']}")
    if options.rehearse:
        print("- A rehearsal: no GPU is used, and no figure below says anything of one.")
    # Also where the probe failed, since the tests say more than it does.
    has_gpu = options.rehearse or any(row["device"] == GPU for row in gpus)
    names = [name for name in PARTS if name in (options.only or PARTS) and (has_gpu or name == "threads")]

    rows = []
    for number, name in enumerate(names):
        print(f"\n## {name.capitalize()}\n")
        started = time.monotonic()
        # What one part leaves of its time goes to those after it.
        share = PARTS[name].seconds / sum(PARTS[later].seconds for later in names[number:])
        limit = None if options.rehearse else (deadline - started) * share
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            setup = Setup(
                Path(scratch), options.gigabytes, options.runs, options.model, options.layers, options.rehearse
            )
            outcome = outcome_of(name, setup, limit)
        rows.append((name, outcome, f"{time.monotonic() - started:.0f}"))

    print("\n| Part | Outcome | Seconds |\n|---|---|--:|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    if any(outcome != "ran" for _, outcome, _ in rows):
        sys.exit("\nRepeat a part with --only, and give it longer with --minutes.")
    if not has_gpu:
        print("\nThere is no usable GPU, so nothing was measured on one.", file=sys.stderr)
        sys.exit(3)


if __name__ == "__main__":
    main()
