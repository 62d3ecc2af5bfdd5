"""Choosing where a job runs. Nothing here imports torch until the driver has shown a GPU."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qconvert.backends.cuda import driver
from qconvert.errors import InputError, ResourceError
from qconvert.io.system import usable_cores
from qconvert.schemes.scaling import Encoding

if TYPE_CHECKING:
    from qconvert.backends.base import Backend

MAX_THREADS = 1024
# A CPU worker holds up to 13 MB of tiles, and the rest of the process about 150 MB.
DEFAULT_CPU_THREADS = 10
# A CUDA worker pins about 80 MB. Reading and writing files is the slow part, so even one card takes many.
DEFAULT_CUDA_THREADS = 16
# Under this `workload` for each CPU thread, `auto` leaves CUDA alone. These are estimates: see docs/gpu.md.
AUTO_CUDA_BYTES_PER_THREAD = 5 * 10**9
SEARCH_FACTOR, BYTES_LOST_PER_TENSOR = 5, 20 * 10**6


@dataclass(frozen=True)
class Device:
    name: str  # "cpu", "reference" or "cuda:0,2"
    reason: str
    threads: int

    def backend(self, worker: int) -> "Backend":
        """A new backend for worker thread number `worker`."""
        if self.name == "reference":
            from qconvert.backends.reference import ReferenceBackend

            return ReferenceBackend()
        if self.name == "cpu":
            from qconvert.backends.cpu.backend import CpuBackend

            return CpuBackend()
        from qconvert.backends.cuda.backend import CudaBackend
        from qconvert.backends.cuda.card import Card

        indices = _indices(self.name)
        return CudaBackend(Card(indices[worker % len(indices)]))


def workload(size: int, tensors: int, search: bool = False) -> int:
    """What a GPU would take off the CPU, as bytes to convert by the max rule. On a small tensor it gains nothing."""
    return size * (SEARCH_FACTOR if search else 1) - tensors * BYTES_LOST_PER_TENSOR


def checked_name(device: str, threads: int | None) -> str:
    """The device's plain spelling. This refuses only what no machine could do, so a dry run can ask too."""
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"--threads is {threads}. Give a number from 1 to {MAX_THREADS}.")
    name = "".join(device.lower().split())
    if not re.fullmatch(r"auto|cpu|reference|cuda(:[0-9]{1,4}(,[0-9]{1,4})*)?", name):
        raise InputError(f"There is no device {device!r}. Use auto, cpu, cuda, cuda:N or a list such as cuda:0,2.")
    if len(set(asked := _indices(name))) < len(asked):
        raise InputError(f"--device {name} names a GPU twice. Name each once; --threads sets the number of workers.")
    return name


def choose(device: str, threads: int | None, job_bytes: int, encodings: Collection[Encoding] = ()) -> Device:
    """`device` is what the user asked for, and `job_bytes` the job's `workload`.

    A GPU is used only once it has given the CPU's bytes in each of the job's `encodings`.
    """
    name, cpu_threads = checked_name(device, threads), threads or min(usable_cores(), DEFAULT_CPU_THREADS)
    if name in ("cpu", "reference"):
        return Device(name, "as asked", cpu_threads)
    if name == "auto":
        working, reason = _worth_using(job_bytes, min(cpu_threads, usable_cores()), encodings)
        return _cuda(working, reason, threads) if working else Device("cpu", reason, cpu_threads)
    asked = _indices(name)
    visible, absent = visible_gpus()
    if not visible:
        raise ResourceError(f"--device {name}: {absent}. Use --device cpu.")
    if missing := [index for index in asked if index not in visible]:
        raise ResourceError(f"--device {name}: there is no cuda:{missing[0]}. Choose from {_name(visible)}.")
    for index in asked or visible:
        if failure := _failure(index, encodings):
            raise ResourceError(f"--device {name}: {failure}. Use --device cpu, or see `qconvert devices`.")
    return _cuda(asked or list(visible), "as asked", threads)


def _worth_using(job_bytes: int, cpu_threads: int, encodings: Collection[Encoding]) -> tuple[list[int], str]:
    """The GPUs that `auto` takes, and why. Each check is dearer than the one before."""
    if driver.load() is None:
        return [], driver.NONE_FOUND
    if job_bytes < AUTO_CUDA_BYTES_PER_THREAD * cpu_threads:
        return [], "the job or its tensors are too small to repay starting CUDA"
    visible, absent = visible_gpus()
    failures = {index: _failure(index, encodings) for index in visible}
    working = [index for index in visible if failures[index] is None]
    reasons = [f"{_name(working)} passed the parity probe"] if working else []
    return working, "; ".join(dict.fromkeys([*reasons, *filter(None, failures.values())])) or absent


def visible_gpus() -> tuple[dict[int, driver.Gpu], str]:
    """The GPUs by index, and what to say if there are none."""
    try:
        return {gpu.index: gpu for gpu in driver.gpus()}, driver.NONE_FOUND
    except driver.DriverError as error:
        return {}, str(error)


def _failure(index: int, encodings: Collection[Encoding]) -> str | None:
    from qconvert.backends.cuda import probe

    return probe.failure(index, encodings)


def _cuda(indices: Sequence[int], reason: str, threads: int | None) -> Device:
    # Two workers a card at the least, so that one can copy while the other computes.
    threads = threads or max(2 * len(indices), min(usable_cores(), DEFAULT_CUDA_THREADS))
    return Device(_name(indices[:threads]), reason, threads)


def _name(indices: Iterable[int]) -> str:
    return f"cuda:{','.join(map(str, indices))}"


def _indices(name: str) -> list[int]:
    return [int(index) for index in re.findall("[0-9]+", name)]
