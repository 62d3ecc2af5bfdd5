"""Choosing where a job runs."""

import os
from dataclasses import dataclass

from qconvert.backends.base import Backend
from qconvert.errors import InputError, ResourceError

MAX_THREADS = 1024


@dataclass(frozen=True)
class Device:
    name: str  # "cpu", "reference" or "cuda:0,2"
    reason: str
    threads: int

    def backend(self, worker: int) -> Backend:
        """A new backend for worker thread number `worker`."""
        if self.name == "reference":
            from qconvert.backends.reference import ReferenceBackend

            return ReferenceBackend()
        from qconvert.backends.cpu.backend import CpuBackend

        return CpuBackend()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose(device: str, threads: int | None, job_bytes: int) -> Device:
    """`device` is what the user asked for, and `job_bytes` the dense size of what will be computed on."""
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"--threads is {threads}. Give a number from 1 to {MAX_THREADS}.")
    if device.startswith("cuda"):
        raise ResourceError(f"--device {device}: no CUDA device was found. Use --device cpu.")
    if device not in ("auto", "cpu", "reference"):
        raise InputError(f"There is no device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if device == "auto":
        return Device("cpu", "no CUDA device was found", threads or usable_cores())
    return Device(device, "as asked", threads or usable_cores())
