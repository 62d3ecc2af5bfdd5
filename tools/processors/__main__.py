"""Holds the CPU's kernels to the same bytes on other processors than this x86-64 one.

python -m tools.processors WORK [--only NAME]... [--no-tests]

For each processor, whole conversions must give this machine's shards, the kernels' machine code must use that
processor's vector registers, and the parity tests must pass. Arm is emulated.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from qconvert.backends.cpu.native import CHECKSUM_BYTES
from tools.processors import emulation

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "fixtures" / "tiny-llama"
PARITY_TESTS = ["tests/backends/cpu", "tests/methods/gptq/test_column_kernels.py", "-k", "not native and not triton"]
ARITHMETIC_KERNELS = ("transcode", "block_maxima", "choose_scales", "search_scales")


class Processor(NamedTuple):
    llvm_name: str
    vectors: str  # a pattern for an instruction that works on a whole vector register
    forbidden: str  # one for an instruction that the processor lacks, or that works on a single float
    emulated_as: str | None = None
    features: str = ""
    runs_tests: bool = True


NEON = r"\bv\d+\.(4s|8h|16b|2d)"
SCALAR_ARITHMETIC = r"\bf(div|madd|msub)\s+s\d"
PROCESSORS = {
    "Graviton2": Processor("neoverse-n1", NEON, SCALAR_ARITHMETIC, "neoverse-n1"),
    "Grace": Processor("neoverse-v2", NEON, SCALAR_ARITHMETIC, "max,sve128=on,pauth-impdef=on", runs_tests=False),
    "AVX2": Processor("haswell", "%ymm", "%zmm", features="+avx2,+fma,+f16c"),
    "SSE4": Processor("nehalem", "%xmm", "%[yz]mm"),
}


def shard_digests(python, environment):
    command = [python, "-m", "tools.processors.conversions", SOURCE]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def instructions(kernel, processor):
    objdump = "aarch64-linux-gnu-objdump" if processor.emulated_as else "objdump"
    with tempfile.NamedTemporaryFile() as code:
        code.write(kernel.read_bytes()[CHECKSUM_BYTES:])
        code.flush()
        listing = subprocess.check_output([objdump, "--disassemble", "--no-show-raw-insn", code.name], text=True)
    return re.findall(r"^ +[0-9a-f]+:\t(.*)", listing, re.MULTILINE)


def uses_vectors(cache, processor):
    """Prints, for each kind of kernel, the least share of vector instructions in any that was compiled."""
    is_sound = True
    for name in ARITHMETIC_KERNELS:
        shares, forbidden = [], []
        for kernel in cache.rglob(f"{name}_*.kernel"):
            lines = instructions(kernel, processor)
            shares.append(sum(bool(re.search(processor.vectors, line)) for line in lines) / len(lines))
            forbidden += [line for line in lines if re.search(processor.forbidden, line)]
        print(f"{name}: {len(shares)} kernels, with {min(shares):.0%} to {max(shares):.0%} vector instructions")
        if forbidden:
            print(f"{name} has {len(forbidden)} instructions such as {forbidden[0]}")
        is_sound &= min(shares) > 0 and not forbidden
    return is_sound


def passes(name, work, expected, with_tests):
    processor = PROCESSORS[name]
    python = sys.executable
    if processor.emulated_as:
        emulation.require_programs()
        emulation.install(work / "aarch64", ROOT)
        python = emulation.python(work / "aarch64", processor.emulated_as)
    cache = work / "kernels" / name
    shutil.rmtree(cache, ignore_errors=True)
    environment = os.environ | {
        "NUMBA_CPU_NAME": processor.llvm_name,
        "NUMBA_CPU_FEATURES": processor.features,
        "NUMBA_CACHE_DIR": str(cache),
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    digests = shard_digests(python, environment)
    differing = [shard for shard in expected if digests.get(shard) != expected[shard]]
    print(f"{len(expected) - len(differing)} of {len(expected)} shards have this machine's bytes", *differing, sep="\n")
    results = [not differing, uses_vectors(cache, processor)]
    if with_tests and processor.runs_tests:
        tests = [python, "-m", "pytest", "-q", "-n", str(min(os.cpu_count(), 4)), *PARITY_TESTS]
        results.append(subprocess.run(tests, cwd=ROOT, env=environment).returncode == 0)
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", action="append", choices=PROCESSORS)
    parser.add_argument("--no-tests", action="store_true", help="only convert, and look at the machine code")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    expected = shard_digests(sys.executable, os.environ)
    failed = []
    for name in options.only or PROCESSORS:
        print(f"\n## {name}\n")
        if not passes(name, options.work.resolve(), expected, not options.no_tests):
            failed.append(name)
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
