"""What NVIDIA's driver says is there. Asking torch instead would cost two seconds on machines with no GPU."""

import ctypes
from dataclasses import dataclass

_LIBRARY = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
NONE_FOUND = "no CUDA device was found"


@dataclass(frozen=True)
class Gpu:
    index: int  # among the visible devices, as torch counts them
    name: str
    capability: tuple[int, int]
    memory_bytes: int


class DriverError(Exception):
    """The driver is installed and does not work, as after an upgrade without a restart."""


def load() -> ctypes.CDLL | None:
    """Loading the library does not start CUDA."""
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return None


def gpus() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves visible."""
    library = load()
    if library is None or (status := library.cuInit(0)) == _NO_DEVICE:
        return []
    _check(status)
    count = ctypes.c_int()
    _check(library.cuDeviceGetCount(ctypes.byref(count)))
    return [_gpu(library, index) for index in range(count.value)]


def _gpu(library: ctypes.CDLL, index: int) -> Gpu:
    handle, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    _check(library.cuDeviceGet(ctypes.byref(handle), index))
    _check(library.cuDeviceGetName(name, len(name), handle))
    _check(library.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, handle))
    _check(library.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, handle))
    _check(library.cuDeviceTotalMem_v2(ctypes.byref(memory), handle))
    return Gpu(index, name.value.decode(), (major.value, minor.value), memory.value)


def _check(status: int) -> None:
    if status:
        raise DriverError(f"the NVIDIA driver answered with CUDA error {status} (see nvidia-smi)")
