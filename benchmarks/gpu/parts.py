"""The parts of the GPU run, in their order. Each is called in a new process, and imports what it needs."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import checkpoints
from benchmarks.gpu import rehearsal, whole
from benchmarks.gpu.whole import GPU
from benchmarks.timing import QCONVERT

ROOT = Path(__file__).parents[2]
GPU_TESTS = ["tests/backends/cuda", "tests/methods/gptq/test_column_kernels.py"]
FP8, SEARCH = ["-sfp8-block128"], ["-snvfp4", "--scale-rule=search"]
TINY = checkpoints.Widths(hidden=128, inner=128, vocabulary=384)


class Setup(NamedTuple):
    scratch: Path
    gigabytes: float
    runs: int
    model: Path | None
    layers: int
    is_rehearsal: bool

    @property
    def torch_device(self):
        return "cpu" if self.is_rehearsal else GPU

    def llama(self, share):
        """A checkpoint of this share of the largest size, in enough shards that each thread has one to write."""
        folder = self.scratch / f"llama-{share}"
        if self.is_rehearsal:
            return checkpoints.dense(folder, 1, TINY)
        gigabytes = self.gigabytes * share
        return checkpoints.llama(folder, gigabytes, min(gigabytes * 1e9 / 32, 5e8))


def parity(setup):
    chosen = ["-k", "interpret"] if setup.is_rehearsal else ["-m", "gpu"]
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "16", *chosen, *GPU_TESTS]
    sys.exit(subprocess.call(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def methods(setup):
    if setup.is_rehearsal:
        rehearsal.interpret_gptq()
    from benchmarks.gpu import models

    layers, steps, tokens = (1, 60, 512) if setup.is_rehearsal else (2, 400, 4096)
    model = setup.model or models.trained(setup.scratch / "trained", layers, steps, setup.torch_device)
    if not models.report_methods(model, setup.scratch, tokens):
        sys.exit("The GPU's KL is not the CPU's.")


def kernels(setup):
    if setup.is_rehearsal:
        rehearsal.interpret_here()
    from benchmarks.gpu import kernels

    shape = (128, 256) if setup.is_rehearsal else kernels.large_shape(GPU)
    kernels.report(setup.torch_device, shape)


def conversions(setup):
    from benchmarks.gpu import kernels

    with rehearsal.interpreted_card(setup.is_rehearsal):
        whole.report_conversions(setup.llama(1 / 2), setup.runs, kernels.link_rates(setup.torch_device))


def gptq(setup):
    if setup.is_rehearsal:
        rehearsal.interpret_gptq()
    from benchmarks.gpu import models

    widths, tokens = (TINY, 512) if setup.is_rehearsal else (checkpoints.LLAMA_3_8B, None)
    models.report_gptq_time(setup.scratch, TINY, widths, setup.layers, tokens)


def threads(setup):
    whole.report_threads(setup.llama(1 / 8), setup.runs)


def auto(setup):
    small, large = setup.llama(1 / 8), setup.llama(1)
    sizes = (1, 2, 128, 128, 384) if setup.is_rehearsal else (max(round(setup.gigabytes / 8), 1), 128, 2048, 768)
    cases = [
        ("FP8", large, FP8),
        ("FP8, two threads", large, [*FP8, "--threads=2"]),
        ("FP8, 3 MB experts", checkpoints.moe(setup.scratch / "experts", *sizes), FP8),
        ("NVFP4, search", large, SEARCH),
    ]
    whole.report_auto(rehearsal.COMMAND if setup.is_rehearsal else QCONVERT, small, cases)


class Part(NamedTuple):
    function: Callable[[Setup], None]
    seconds: int  # its share of ten minutes


PARTS = {
    "parity": Part(parity, 120),
    "methods": Part(methods, 100),
    "kernels": Part(kernels, 55),
    "conversions": Part(conversions, 70),
    "gptq": Part(gptq, 120),
    "threads": Part(threads, 30),
    "auto": Part(auto, 90),
}


def run(name, setup):
    os.setpgid(0, 0)  # so that whatever it starts ends with it
    sys.stdout.reconfigure(line_buffering=True)
    PARTS[name].function(setup)
