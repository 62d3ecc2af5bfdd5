"""The devices of this machine, and what each can do."""

import platform
from typing import Any

from qconvert.backends.cuda import driver
from qconvert.backends.select import visible_gpus
from qconvert.io.system import memory_bytes, usable_cores

# The compute capability from which an architecture has matrix units for a format.
ADVERTISED_FROM = {"bf16": (8, 0), "fp8": (8, 9), "fp4": (10, 0)}


def describe() -> list[dict[str, Any]]:
    """Returns one row a device, the CPU first. A GPU converts to every scheme, whichever formats it can multiply."""
    gpus, why_none = visible_gpus()
    gpu_rows = [_gpu_row(gpu) for gpu in gpus.values()]
    return [_cpu_row(None if gpus else why_none), *gpu_rows]


def _cpu_row(why_no_gpu: str | None) -> dict[str, Any]:
    cores = usable_cores()
    note = "1 usable core" if cores == 1 else f"{cores} usable cores"
    if why_no_gpu is not None:
        note += f"; {why_no_gpu}"
    return {
        "device": "cpu",
        "name": platform.machine(),
        "compute_capability": None,
        "memory_bytes": memory_bytes(),
        "advertised": [],
        "confirmed": [],
        "usable": True,
        "note": note,
    }


def _gpu_row(gpu: driver.Gpu) -> dict[str, Any]:
    """Describes a GPU, after running the parity probe on it and a product in each format that it advertises."""
    from qconvert.backends.cuda import probe  # it imports torch

    device = f"cuda:{gpu.index}"
    major, minor = gpu.capability
    failure = probe.failure(gpu.index)
    advertised = [format for format, least in ADVERTISED_FROM.items() if gpu.capability >= least]
    # Only those are tried: torch emulates BF16 on older cards, which would pass for hardware.
    confirmed = [format for format in advertised if probe.multiplies(device, format)]
    return {
        "device": device,
        "name": gpu.name,
        "compute_capability": f"{major}.{minor}",
        "memory_bytes": gpu.memory_bytes,
        "advertised": advertised,
        "confirmed": confirmed,
        "usable": failure is None,
        "note": failure or "passed the parity probe",
    }
