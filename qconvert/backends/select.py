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
SEARCH_FACTOR = 5  # how many times the max rule's time the search takes
BYTES_LOST_PER_TENSOR = 20 * 10**6

DEVICE_NAME = re.compile(r"auto|cpu|reference|cuda(:[0-9]{1,4}(,[0-9]{1,4})*)?")


@dataclass(frozen=True)
class Device:
    """Where a job runs, why there, and on how many worker threads."""

    name: str  # "cpu", "reference" or "cuda:0,2"
    reason: str
    threads: int

    def backend(self, worker: int) -> "Backend":
        """Returns a new backend for worker thread number `worker`. Workers take the GPUs in turn."""
        if self.name == "reference":
            from qconvert.backends.reference_backend import ReferenceBackend

            return ReferenceBackend()
        if self.name == "cpu":
            from qconvert.backends.cpu.backend import CpuBackend

            return CpuBackend()
        from qconvert.backends.cuda.backend import CudaBackend
        from qconvert.backends.cuda.card import Card

        indices = _gpu_indices(self.name)
        return CudaBackend(Card(indices[worker % len(indices)]))


def workload(size: int, tensors: int, search: bool = False) -> int:
    """Returns what a GPU would take off the CPU, as bytes to convert by the max rule. A small tensor gains nothing."""
    work = size * SEARCH_FACTOR if search else size
    return work - tensors * BYTES_LOST_PER_TENSOR


def checked_name(device: str, threads: int | None) -> str:
    """Returns the device's plain spelling. This refuses only what no machine could do, so a dry run can ask too."""
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"--threads is {threads}. Give a number from 1 to {MAX_THREADS}.")
    name = "".join(device.lower().split())
    if not DEVICE_NAME.fullmatch(name):
        raise InputError(f"There is no device {device!r}. Use auto, cpu, cuda, cuda:N or a list such as cuda:0,2.")
    indices = _gpu_indices(name)
    if len(set(indices)) < len(indices):
        raise InputError(f"--device {name} names a GPU twice. Name each once; --threads sets the number of workers.")
    return name


def choose(device: str, threads: int | None, job_bytes: int, encodings: Collection[Encoding] = ()) -> Device:
    """Returns where a job runs. `device` is what the user asked for, and `job_bytes` the job's `workload`.

    A GPU is used only once it has given the CPU's bytes in each of the job's `encodings`.
    """
    name = checked_name(device, threads)
    cpu_threads = threads or min(usable_cores(), DEFAULT_CPU_THREADS)
    if name in ("cpu", "reference"):
        return Device(name, "as asked", cpu_threads)
    if name != "auto":
        return _cuda_device(_requested_gpus(name, encodings), "as asked", threads)
    indices, reason = _gpus_worth_using(job_bytes, min(cpu_threads, usable_cores()), encodings)
    if indices:
        return _cuda_device(indices, reason, threads)
    return Device("cpu", reason, cpu_threads)


def _requested_gpus(name: str, encodings: Collection[Encoding]) -> list[int]:
    """Returns the GPUs that a name such as "cuda" or "cuda:0,2" means. It is an error if any of them cannot be used."""
    visible, why_none = visible_gpus()
    if not visible:
        raise ResourceError(f"--device {name}: {why_none}. Use --device cpu.")
    indices = _gpu_indices(name) or list(visible)
    for index in indices:
        if index not in visible:
            raise ResourceError(f"--device {name}: there is no cuda:{index}. Choose from {_cuda_name(visible)}.")
    for index in indices:
        failure = _probe_failure(index, encodings)
        if failure:
            raise ResourceError(f"--device {name}: {failure}. Use --device cpu, or see `qconvert devices`.")
    return indices


def _gpus_worth_using(job_bytes: int, cpu_threads: int, encodings: Collection[Encoding]) -> tuple[list[int], str]:
    """Returns the GPUs that `auto` takes, if any, and why. Each check takes longer than the one before."""
    if driver.load() is None:
        return [], driver.NONE_FOUND
    if job_bytes < AUTO_CUDA_BYTES_PER_THREAD * cpu_threads:
        return [], "the job or its tensors are too small to repay starting CUDA"
    visible, why_none = visible_gpus()
    if not visible:
        return [], why_none
    working = []
    reasons = []
    for index in visible:
        failure = _probe_failure(index, encodings)
        if failure is None:
            working.append(index)
        elif failure not in reasons:
            reasons.append(failure)
    if working:
        reasons.insert(0, f"{_cuda_name(working)} passed the parity probe")
    return working, "; ".join(reasons)


def visible_gpus() -> tuple[dict[int, driver.Gpu], str]:
    """Returns the GPUs by index, and what to say if there are none."""
    try:
        return {gpu.index: gpu for gpu in driver.gpus()}, driver.NONE_FOUND
    except driver.DriverError as error:
        return {}, str(error)


def _probe_failure(index: int, encodings: Collection[Encoding]) -> str | None:
    from qconvert.backends.cuda import probe  # it imports torch

    return probe.failure(index, encodings)


def _cuda_device(indices: Sequence[int], reason: str, threads: int | None) -> Device:
    """Returns the device of these GPUs, or of as many of them as there are threads."""
    if not threads:
        # Two workers a card at the least, so that one can copy while the other computes.
        threads = max(2 * len(indices), min(usable_cores(), DEFAULT_CUDA_THREADS))
    return Device(_cuda_name(indices[:threads]), reason, threads)


def _cuda_name(indices: Iterable[int]) -> str:
    return f"cuda:{','.join(map(str, indices))}"


def _gpu_indices(name: str) -> list[int]:
    return [int(index) for index in re.findall("[0-9]+", name)]
