"""A CUDA device as torch shows it, on a machine that may have none. Tensors stay on the CPU, and no kernel runs."""

import importlib.abc
import importlib.machinery
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

MEMORY = 80 << 30
PROCESSORS = 132
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# In an error: the work has met the limit of the pretence, and no fault of the checkpoint.
_NEEDS_GPU = re.compile(
    r"Could not run|exchangeDevice|driver|forked subprocess|cuda device|CUDA tensor|== .cuda|is_cuda|CUDA GPUs"
    r"|_AbsentType",
    re.I,
)


class NeedsGpuError(Exception):
    """A kernel was called."""


def nothing(*arguments: Any, **keywords: Any) -> None:
    return None


def pretend_card(capability: int) -> types.SimpleNamespace:
    """Has torch describe a GPU of this compute capability, and returns that description."""
    os.environ.update(_ENVIRONMENT)
    major, minor = divmod(capability, 10)
    card = types.SimpleNamespace(
        name="pretended",
        major=major,
        minor=minor,
        total_memory=MEMORY,
        multi_processor_count=PROCESSORS,
        is_integrated=False,
        shared_memory_per_block_optin=227 << 10,
    )
    idle = type("Idle", (), {"__init__": nothing})
    replace(torch.cuda, get_device_properties=lambda *_, **__: card, Stream=idle, Event=idle, synchronize=nothing)
    replace(torch.cuda, get_device_capability=lambda *_, **__: (major, minor), empty_cache=nothing)
    replace(torch.accelerator, empty_cache=nothing, synchronize=nothing, device_index=nullcontext)
    return card


def replace(owner: object, **attributes: object) -> None:
    """Sets attributes of a module or a class."""
    for name, value in attributes.items():
        setattr(owner, name, value)


class CudaOnCpu(TorchFunctionMode):
    """Puts on the CPU whatever names a CUDA device outright, as scratch buffers do."""

    def __torch_function__(self, function: Any, kinds: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return arguments[0]
        keywords = dict(keywords or {})
        keywords.pop("pin_memory", None)
        if _is_cuda(keywords.get("device")):
            keywords["device"] = "cpu"
        if function is torch.Tensor.to and len(arguments) > 1 and _is_cuda(arguments[1]):
            arguments = [arguments[0], "cpu", *arguments[2:]]
        return function(*arguments, **keywords)


def _is_cuda(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return isinstance(device, int)


@contextmanager
def until_gpu_is_needed() -> Generator[None, None, None]:
    """Ends the block without an error where it cannot go on without a real GPU."""
    try:
        yield
    except NeedsGpuError:
        pass
    except Exception as error:
        last_line = traceback.extract_tb(error.__traceback__)[-1].line
        if not _NEEDS_GPU.search(str(error) or last_line or ""):
            raise


class _AbsentType(type):
    """Makes any name of an absent package a class, so that it can be imported, inherited from, called and annotated."""

    def __getattr__(cls, name: str) -> Any:
        return _absent(name)

    def __getitem__(cls, key: object) -> Any:
        return cls

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if any(map(torch.is_tensor, [*arguments, *keywords.values()])):
            raise NeedsGpuError(cls.__name__)
        return cls


def _absent(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _AbsentType(name, (), {})


class _KernelPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports an empty stand-in for each module of some packages."""

    def __init__(self, packages: Collection[str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        lookup: Callable[[str], Any] = _absent
        replace(module, __getattr__=lookup)


def stand_in_for(packages: Collection[str]) -> None:
    """Has these packages of GPU kernels import without a GPU, whether or not they are installed."""
    sys.meta_path.insert(0, _KernelPackages(packages))
