"""Small trials on a real GPU: whether our kernels give the CPU's bytes there, and which formats it multiplies."""

from collections.abc import Collection, Iterator
from importlib.util import find_spec
from itertools import chain

import numpy as np
import torch

from qconvert.backends.base import Array, Backend, FloatTile, QuantizedTile
from qconvert.errors import ResourceError
from qconvert.schemes.formats import BF16, E4M3
from qconvert.schemes.scaling import Encoding, Scaling
from qconvert.schemes.scheme import NVFP4, SCHEMES

_SIDE = 128
_INT8 = Scaling(SCHEMES["int8-row"], BF16, 1.0, 127.5, BF16.smallest, 0, True)
_NVFP4 = Scaling(NVFP4, E4M3, 1.0, 6.0, E4M3.smallest, 0, True)


def failure(index: int, encodings: Collection[Encoding] = ()) -> str | None:
    """Why qconvert cannot use this GPU for a job with these encodings, if it cannot."""
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use CUDA here (install a CUDA build that suits the driver)"
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    from qconvert.backends.cpu.backend import CpuBackend
    from qconvert.backends.cuda.backend import CudaBackend
    from qconvert.backends.cuda.card import Card, first_line

    try:
        different = mismatch(CudaBackend(Card(index)), CpuBackend(), encodings)
    except Exception as error:  # whatever stops the first kernel: the driver, a compiler, a missing header
        cause = error.__cause__ if isinstance(error, ResourceError) else None
        return f"the parity probe failed on cuda:{index}: {first_line(cause or error)}"
    return different and f"the parity probe failed on cuda:{index}: its {different} differ from the CPU's"


def mismatch(backend: Backend, trusted: Backend, encodings: Collection[Encoding] = ()) -> str | None:
    """What first differs between two backends, in two fixed trials and in one for each of a job's encodings."""

    def results(each: Backend) -> Iterator[tuple[str, Array]]:
        return chain(_fixed_trials(each), *(_trial_of(each, encoding) for encoding in encodings))

    for (what, got), (_, expected) in zip(results(backend), results(trusted), strict=True):
        if not np.allclose(got, expected, rtol=1e-4 if what == "statistics" else 0, atol=0):
            return what
    return None


def _ordinary_weights(count: int) -> Array:
    """BF16 bit patterns of normally distributed values."""
    values = np.random.default_rng(0).standard_normal(count, np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _trial_of(backend: Backend, encoding: Encoding) -> Iterator[tuple[str, Array]]:
    """Each kernel that the encoding takes, on a matrix of two blocks a side. Affine schemes never run on a GPU."""
    scaling, candidates = encoding
    scheme, side = scaling.scheme, 2 * _SIDE
    if scheme.affine:
        return
    x = backend.upload(FloatTile(_ordinary_weights(side * side).reshape(side, side), BF16))
    shared = np.array([3.7], np.float32) if scheme.shares_scale else None
    scales = backend.choose_scales(x, scaling, shared)
    if candidates:
        scales = backend.search_scales(x, scales, scaling, candidates, np.linspace(0.1, 1, side, dtype=np.float32))
    stored = backend.download(backend.encode(x, scales, scheme.element))
    assert isinstance(stored, QuantizedTile)
    yield f"{scheme.name} codes or scales", np.append(stored.codes, stored.scales.values.bits)
    if stored.scales.zeros is not None:
        yield f"{scheme.name} zero points", stored.scales.zeros
    yield "statistics", np.array(backend.collect().errors.ee)


def _fixed_trials(backend: Backend) -> Iterator[tuple[str, Array]]:
    """int8 of every other finite BF16 value, subnormals included, and NVFP4 of ordinary weights, there and back."""
    patterns = np.arange(0, 1 << 16, 2, dtype=np.uint16)
    patterns[patterns & 0x7FFF > BF16.top_code] = 0
    weights = _ordinary_weights(patterns.size)
    for bits, scaling, shared in ((patterns, _INT8, None), (weights, _NVFP4, np.array([600.1], np.float32))):
        x, scheme = backend.upload(FloatTile(bits.reshape(-1, 256), BF16)), scaling.scheme
        encoded = backend.encode(x, backend.choose_scales(x, scaling, shared), scheme.element, scaling is _NVFP4)
        stored = backend.download(encoded)
        assert isinstance(stored, QuantizedTile)
        yield f"{scheme.name} codes or scales", np.append(stored.codes, stored.scales.values.bits)
    yield "statistics", np.array(backend.collect().errors.ee)
    decoded = backend.download(backend.decode(encoded, BF16, compare=False))
    assert isinstance(decoded, FloatTile)
    yield "decoded values", decoded.bits


def multiplies(device: str, format: str) -> bool:
    """Whether a product of two matrices of ones, in "bf16", "fp8" or "fp4", runs and comes out right."""

    def filled(byte: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.full(shape, byte, dtype=torch.uint8, device=device).view(dtype)

    try:
        if format == "bf16":
            ones = torch.ones(_SIDE, _SIDE, dtype=torch.bfloat16, device=device)
            product = ones @ ones
        else:
            if format == "fp8":
                ones, scale = filled(0x38, torch.float8_e4m3fn, _SIDE, _SIDE), torch.ones((), device=device)
            else:  # the scales are all alike, so their swizzle makes no difference
                ones = filled(0x22, torch.float4_e2m1fn_x2, _SIDE, _SIDE // 2)
                scale = filled(0x38, torch.float8_e4m3fn, _SIDE * _SIDE // 16)
            # The second operand must be column-major.
            product = torch._scaled_mm(ones, ones.t(), scale, scale, out_dtype=torch.bfloat16)
        return bool((product == _SIDE).all())
    except (RuntimeError, ValueError, AssertionError):  # the last is how a CPU-only torch declines
        return False
