"""The devices of this machine, and what each can do."""

import platform
from typing import Any

from qconvert.backends.cuda import driver
from qconvert.backends.select import visible_gpus
from qconvert.io.system import memory_bytes, usable_cores

# The compute capability from which an architecture has matrix units for a format.
ADVERTISED_FROM = {"bf16": (8, 0), "fp8": (8, 9), "fp4": (10, 0)}


def describe() -> list[dict[str, Any]]:
    """One row a device, the CPU first. A GPU converts to every scheme, whichever formats it can multiply."""
    gpus, absent = visible_gpus()
    cores = usable_cores()
    cpu: dict[str, Any] = {
        "device": "cpu",
        "name": platform.machine(),
        "compute_capability": None,
        "memory_bytes": memory_bytes(),
        "advertised": [],
        "confirmed": [],
        "usable": True,
        "note": f"{cores} usable core{'s' * (cores != 1)}" + ("" if gpus else f"; {absent}"),
    }
    return [cpu, *map(_row, gpus.values())]


def _row(gpu: driver.Gpu) -> dict[str, Any]:
    from qconvert.backends.cuda import probe

    device, failure = f"cuda:{gpu.index}", probe.failure(gpu.index)
    advertised = [format for format, least in ADVERTISED_FROM.items() if gpu.capability >= least]
    return {
        "device": device,
        "name": gpu.name,
        "compute_capability": "{}.{}".format(*gpu.capability),
        "memory_bytes": gpu.memory_bytes,
        "advertised": advertised,
        # Only those are tried: torch emulates BF16 on older cards, which would pass for hardware.
        "confirmed": [format for format in advertised if probe.multiplies(device, format)],
        "usable": failure is None,
        "note": failure or "passed the parity probe",
    }
