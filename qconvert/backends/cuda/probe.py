"""Small trials on a real GPU: whether our kernels give the CPU's bytes there, and which formats it multiplies."""

from collections.abc import Collection, Iterator
from importlib.util import find_spec

import numpy as np
import torch

from qconvert.backends.base import Array, Backend, FloatTile, QuantizedTile, Tile
from qconvert.errors import ResourceError
from qconvert.schemes.formats import BF16, E4M3
from qconvert.schemes.scaling import Encoding, Scaling
from qconvert.schemes.scheme import NVFP4, SCHEMES

Results = Iterator[tuple[str, Array]]  # each with what it is, in the words of an error message

_SIDE = 128  # of the largest block, and of the matrices that are multiplied
_INT8_SCALING = Scaling(
    SCHEMES["int8-row"], BF16, boost=1.0, divisor=127.5, floor=BF16.smallest, power_carry=0, global_divides=True
)
_NVFP4_SCALING = Scaling(NVFP4, E4M3, boost=1.0, divisor=6.0, floor=E4M3.smallest, power_carry=0, global_divides=True)
_STATISTICS = "statistics"
_STATISTICS_TOLERANCE = 1e-4  # relative. Backends add them up in different orders
_E4M3_ONE = 0x38
_TWO_E2M1_ONES = 0x22


def failure(index: int, encodings: Collection[Encoding] = ()) -> str | None:
    """Returns why qconvert cannot use this GPU for a job with these encodings, or None if it can."""
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use CUDA here (install a CUDA build that suits the driver)"
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    from qconvert.backends.cpu.backend import CpuBackend
    from qconvert.backends.cuda.backend import CudaBackend
    from qconvert.backends.cuda.card import Card, first_line

    try:
        difference = mismatch(CudaBackend(Card(index)), CpuBackend(), encodings)
    except Exception as error:  # whatever stops the first kernel: the driver, a compiler, a missing header
        cause = error.__cause__ if isinstance(error, ResourceError) else None
        return f"the parity probe failed on cuda:{index}: {first_line(cause or error)}"
    if difference is None:
        return None
    return f"the parity probe failed on cuda:{index}: its {difference} differ from the CPU's"


def mismatch(backend: Backend, trusted: Backend, encodings: Collection[Encoding] = ()) -> str | None:
    """Returns what first differs between two backends, in two fixed trials and in one for each of a job's encodings."""
    results = _all_trials(backend, encodings)
    trusted_results = _all_trials(trusted, encodings)
    for (what, actual), (_, expected) in zip(results, trusted_results, strict=True):
        tolerance = _STATISTICS_TOLERANCE if what == _STATISTICS else 0
        if not np.allclose(actual, expected, rtol=tolerance, atol=0):
            return what
    return None


def _all_trials(backend: Backend, encodings: Collection[Encoding]) -> Results:
    yield from _int8_trial(backend)
    yield from _nvfp4_trial(backend)
    for encoding in encodings:
        if not encoding.scaling.scheme.affine:  # those never run on a GPU
            yield from _encoding_trial(backend, encoding)


def _int8_trial(backend: Backend) -> Results:
    """Encodes every other finite BF16 value, subnormals included."""
    patterns = np.arange(0, 1 << 16, 2, dtype=np.uint16)
    is_finite = (patterns & 0x7FFF) <= BF16.top_code
    patterns[~is_finite] = 0
    x = backend.upload(FloatTile(patterns.reshape(_SIDE, 2 * _SIDE), BF16))
    scheme = _INT8_SCALING.scheme
    scales = backend.choose_scales(x, _INT8_SCALING, None)
    encoded = backend.encode(x, scales, scheme.element, compare=False)
    yield from _stored_bytes(backend, encoded, scheme.name)


def _nvfp4_trial(backend: Backend) -> Results:
    """Encodes ordinary weights, compares the result with them, and decodes it."""
    x = _ordinary_weights(backend, _SIDE, 2 * _SIDE)
    global_scale = np.array([600.1], np.float32)
    scales = backend.choose_scales(x, _NVFP4_SCALING, global_scale)
    encoded = backend.encode(x, scales, NVFP4.element)
    yield from _stored_bytes(backend, encoded, NVFP4.name)
    yield _STATISTICS, np.array(backend.collect().errors.ee)
    decoded = backend.download(backend.decode(encoded, BF16, compare=False))
    assert isinstance(decoded, FloatTile)
    yield "decoded values", decoded.bits


def _encoding_trial(backend: Backend, encoding: Encoding) -> Results:
    """Runs each kernel that the encoding takes, on a matrix of at least two blocks a side."""
    scaling, candidates = encoding
    scheme = scaling.scheme
    side = 2 * _SIDE
    x = _ordinary_weights(backend, side, side)
    shared = np.array([3.7], np.float32) if scheme.shares_scale else None
    scales = backend.choose_scales(x, scaling, shared)
    if candidates is not None:
        importance = np.linspace(0.1, 1, side, dtype=np.float32)
        scales = backend.search_scales(x, scales, scaling, candidates, importance)
    yield from _stored_bytes(backend, backend.encode(x, scales, scheme.element), scheme.name)
    yield _STATISTICS, np.array(backend.collect().errors.ee)


def _ordinary_weights(backend: Backend, rows: int, columns: int) -> Tile:
    """Uploads a tile of normally distributed BF16 values, which are the same each time."""
    values = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
    bits = (values.view(np.uint32) >> 16).astype(np.uint16)
    return backend.upload(FloatTile(bits, BF16))


def _stored_bytes(backend: Backend, encoded: QuantizedTile, scheme_name: str) -> Results:
    """Downloads an encoded tile, and yields all that a checkpoint would hold of it."""
    stored = backend.download(encoded)
    assert isinstance(stored, QuantizedTile)
    yield f"{scheme_name} codes or scales", np.append(stored.codes, stored.scales.values.bits)
    if stored.scales.zeros is not None:
        yield f"{scheme_name} zero points", stored.scales.zeros


def multiplies(device: str, format: str) -> bool:
    """Whether a product of two matrices of ones, in "bf16", "fp8" or "fp4", runs and comes out right."""
    try:
        product = _product_of_ones(device, format)
        return bool((product == _SIDE).all())
    except (RuntimeError, ValueError, AssertionError):  # the last is how a CPU-only torch declines
        return False


def _product_of_ones(device: str, format: str) -> torch.Tensor:
    def filled(byte: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.full(shape, byte, dtype=torch.uint8, device=device).view(dtype)

    if format == "bf16":
        ones = torch.ones(_SIDE, _SIDE, dtype=torch.bfloat16, device=device)
        return ones @ ones
    if format == "fp8":
        ones = filled(_E4M3_ONE, torch.float8_e4m3fn, _SIDE, _SIDE)
        scale = torch.ones((), device=device)
    else:  # the scales are all alike, so their swizzle makes no difference
        ones = filled(_TWO_E2M1_ONES, torch.float4_e2m1fn_x2, _SIDE, _SIDE // 2)
        scale = filled(_E4M3_ONE, torch.float8_e4m3fn, _SIDE * _SIDE // 16)
    # The second operand must be column-major.
    return torch._scaled_mm(ones, ones.t(), scale, scale, out_dtype=torch.bfloat16)
