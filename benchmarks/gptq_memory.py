"""GPTQ's time and peak memory on synthetic models of one width and several depths.

    python -m benchmarks.gptq_memory WORK [GIGABYTES]...

WORK is an empty folder. The calibration text is this project's manual.
"""

import argparse
import shutil
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.timing import QCONVERT, gigabytes, machine, timed

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("sizes", type=float, nargs="*", default=[0.12, 5.5], metavar="GIGABYTES")
    options = parser.parse_args()
    source, output, text = (options.work / name for name in ("deep", "deep-out", "text.txt"))
    options.work.mkdir(parents=True, exist_ok=True)
    text.write_bytes(b"".join(page.read_bytes() for page in sorted((ROOT / "docs").glob("*.md"))))
    flags = ["-s", "nvfp4", "--method", "gptq", "--text", text, "--tokens", "1024", "--device", "cpu"]
    print(f"{machine()}; one run each\n\n| Model, GB | Seconds | Peak MB |\n|--:|--:|--:|")
    for size in options.sizes:
        checkpoints.with_tokenizer(checkpoints.llama(source, size, narrow=True))
        seconds, megabytes = timed([*QCONVERT, "quantize", source, *flags, "-o", output])
        print(f"| {gigabytes(source):.2f} | {seconds:.0f} | {megabytes:.0f} |", flush=True)
        for folder in (source, output):
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
