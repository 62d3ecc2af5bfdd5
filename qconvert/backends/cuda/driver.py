"""What NVIDIA's driver says is there. Asking torch instead would cost two seconds on machines with no GPU."""

import ctypes
from dataclasses import dataclass

_LIBRARY = "libcuda.so.1"
_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_CAPABILITY_MINOR = 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
NONE_FOUND = "no CUDA device was found"


@dataclass(frozen=True)
class Gpu:
    """A GPU as the driver describes it."""

    index: int  # among the visible devices, as torch counts them
    name: str
    capability: tuple[int, int]
    memory_bytes: int


class DriverError(Exception):
    """The driver is installed and does not work, as after an upgrade without a restart."""


def load() -> ctypes.CDLL | None:
    """Returns the driver's library, or None if it is not installed. Loading it does not start CUDA."""
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        return None


def gpus() -> list[Gpu]:
    """Starts CUDA, and returns the GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    library = load()
    if library is None:
        return []
    status = library.cuInit(0)
    if status == _NO_DEVICE:
        return []
    _check(status)
    count = ctypes.c_int()
    _check(library.cuDeviceGetCount(ctypes.byref(count)))
    return [_gpu(library, index) for index in range(count.value)]


def _gpu(library: ctypes.CDLL, index: int) -> Gpu:
    handle = ctypes.c_int()
    _check(library.cuDeviceGet(ctypes.byref(handle), index))
    name = ctypes.create_string_buffer(256)
    _check(library.cuDeviceGetName(name, len(name), handle))
    major = _attribute(library, handle, _CAPABILITY_MAJOR)
    minor = _attribute(library, handle, _CAPABILITY_MINOR)
    memory_bytes = ctypes.c_size_t()
    _check(library.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), handle))
    return Gpu(index, name.value.decode(), (major, minor), memory_bytes.value)


def _attribute(library: ctypes.CDLL, handle: ctypes.c_int, attribute: int) -> int:
    value = ctypes.c_int()
    _check(library.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle))
    return value.value


def _check(status: int) -> None:
    if status:
        raise DriverError(f"the NVIDIA driver answered with CUDA error {status} (see nvidia-smi)")
