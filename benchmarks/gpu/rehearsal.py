"""Stands Triton's interpreter in for a card, so that every line of the GPU run can be tried without one.

Run as a program, it is the `qconvert` command with such a card.
"""

import sys
import threading
from contextlib import contextmanager

import qconvert
from qconvert.backends import select
from qconvert.cli import run

COMMAND = [sys.executable, "-m", "benchmarks.gpu.rehearsal"]


def interpret_here():
    """Has this process interpret kernels as they are launched. It must not have imported triton yet."""
    import torch

    from tests.backends.cuda import interpreter

    interpreter.start()
    torch.cuda.synchronize = lambda: None


def interpret_gptq():
    """Whatever asks for CUDA gets the CPU, and GPTQ's loop over columns is then Triton's."""
    interpret_here()
    from qconvert.methods.gptq.kernels import numba_columns, triton_columns

    on_cpu = numba_columns.round_columns
    one_at_a_time = threading.Lock()  # the interpreter's state is global

    def interpreted(*arguments):
        with one_at_a_time:
            return triton_columns.round_columns(*arguments)

    def as_cpu(function):
        def call(*arguments, device, **options):
            numba_columns.round_columns = on_cpu if device == "cpu" else interpreted
            return function(*arguments, device="cpu", **options)

        return call

    qconvert.quantize = as_cpu(qconvert.quantize)
    qconvert.verify = as_cpu(qconvert.verify)


@contextmanager
def interpreted_card(is_wanted=True):
    """Within the block, a conversion on CUDA gets the real backend on a simulated stream."""
    if not is_wanted:
        yield
        return
    import pytest

    from tests.backends.cuda import interpreter

    usual_backend = select.Device.backend

    def backend(device, worker):
        return interpreter.host_backend() if device.name.startswith("cuda") else usual_backend(device, worker)

    with interpreter.process() as process, pytest.MonkeyPatch.context() as patch:
        interpreter.install(patch, process)
        patch.setattr("qconvert.backends.cuda.launch.PATCH_VALUES", 65536)  # fewer, larger programs interpret faster
        patch.setattr("torch.cuda.synchronize", lambda: None)
        patch.setattr(select, "_requested_gpus", lambda *_: [0])
        patch.setattr(select.Device, "backend", backend)
        yield


if __name__ == "__main__":
    with interpreted_card():
        status = run(sys.argv[1:])
    sys.exit(status)
