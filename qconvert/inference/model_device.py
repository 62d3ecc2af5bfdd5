"""Where a model runs. It runs in torch alone, so a GPU needs neither Triton nor the probe of our own kernels."""

import warnings
from collections.abc import Generator
from contextlib import contextmanager

import torch

from qconvert.backends.cuda import driver
from qconvert.backends.select import Device, choose
from qconvert.errors import ResourceError


def choose_model_device(device: str, threads: int | None, one_gpu: bool = False) -> Device:
    """Returns where a model will run, and why, given `--device` in its plain spelling.

    For the CPU, CUDA is not even asked what it has. With `one_gpu`, only the first of the chosen GPUs is taken.
    """
    threads = choose("cpu", threads, 0).threads
    if device in ("cpu", "reference"):
        return Device("cpu", "as asked", threads)

    usable, why_none = _usable_gpus()
    if not usable:
        if device == "auto":
            return Device("cpu", why_none, threads)
        raise ResourceError(f"--device {device}: {why_none}. Use --device cpu.")

    chosen = _gpu_indices(device) or usable
    for index in chosen:
        if index not in usable:
            raise ResourceError(f"--device {device}: there is no cuda:{index}. Choose from {_device_name(usable)}.")
    if one_gpu:
        chosen = chosen[:1]
    reason = "torch can run the model there" if device == "auto" else "as asked"
    return Device(_device_name(chosen), reason, threads)


def _usable_gpus() -> tuple[list[int], str]:
    """Returns the indices of the GPUs that torch can use, and what to say if there are none."""
    if driver.load() is None:
        return [], driver.NONE_FOUND
    with warnings.catch_warnings(action="ignore"):  # torch warns of a driver that is too old
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return list(range(count)), "torch finds no GPU that it can use (it may be a CPU build, or the driver too old)"


def _gpu_indices(device: str) -> list[int]:
    """Returns the indices in a name such as "cuda:0,2". A plain "cuda" or "auto" has none."""
    indices = device.partition(":")[2]
    return [int(index) for index in indices.split(",") if index]


def _device_name(indices: list[int]) -> str:
    return "cuda:" + ",".join(map(str, indices))


@contextmanager
def seeded(seed: int, device: torch.device) -> Generator[None]:
    """Seeds the generators of the CPU and of this one device, and restores them afterwards.

    torch's own defaults would start every GPU, also for a model that runs on the CPU.
    """
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield
