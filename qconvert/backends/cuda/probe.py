"""Small trials on a real GPU: whether our kernels give the CPU's bytes there, and which formats it multiplies."""

import math
from importlib.util import find_spec

import numpy as np
import torch

from qconvert.backends.base import Backend, FloatTile
from qconvert.errors import ResourceError
from qconvert.schemes.formats import BF16
from qconvert.schemes.scaling import ScaleRule, scaling
from qconvert.schemes.scheme import SCHEMES

_SIDE = 128


def failure(index: int) -> str | None:
    """Why qconvert cannot use this GPU, if it cannot."""
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use CUDA here (install a CUDA build that suits the driver)"
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    from qconvert.backends.cpu.backend import CpuBackend
    from qconvert.backends.cuda.backend import CudaBackend
    from qconvert.backends.cuda.card import Card, first_line

    try:
        different = mismatch(CudaBackend(Card(index)), CpuBackend())
    except Exception as error:  # whatever stops the first kernel: the driver, a compiler, a missing header
        cause = error.__cause__ if isinstance(error, ResourceError) else None
        return f"the parity probe failed on cuda:{index}: {first_line(cause or error)}"
    return different and f"the parity probe failed on cuda:{index}: its {different} differ from the CPU's"


def mismatch(backend: Backend, trusted: Backend) -> str | None:
    """What first differs, over every other finite BF16 value, subnormals included, and over ordinary weights."""
    patterns = np.arange(0, 1 << 16, 2, dtype=np.uint16)
    patterns[patterns & 0x7FFF > BF16.top_code] = 0
    weights = (np.random.default_rng(0).standard_normal(patterns.size, np.float32).view(np.uint32) >> 16).astype("u2")
    for bits, name in ((patterns, "int8-row"), (weights, "nvfp4")):
        tile, scheme = FloatTile(bits.reshape(-1, 256), BF16), SCHEMES[name]
        amax = trusted.amax(tile) if scheme.shares_scale else None
        chosen = scaling(scheme, scheme.scale_format or BF16, ScaleRule(), amax, True)
        got, expected = backend.encode(tile, chosen), trusted.encode(tile, chosen)
        if not (np.array_equal(got.codes, expected.codes) and np.array_equal(got.scales.bits, expected.scales.bits)):
            return f"{name} codes or scales"
    if not np.array_equal(backend.decode(expected, BF16).bits, trusted.decode(expected, BF16).bits):
        return "decoded values"
    if not math.isclose(backend.compare(tile, expected).ee, trusted.compare(tile, expected).ee, rel_tol=1e-4):
        return "statistics"
    return None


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
