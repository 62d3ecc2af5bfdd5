"""The kernels as functions of device tensors. They queue work on the current stream and never wait for it."""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.backends.base import code_bytes
from qconvert.backends.cuda import kernels, nvfp4
from qconvert.schemes.formats import BF16, E4M3, Format
from qconvert.schemes.scaling import Scaling
from qconvert.schemes.scheme import NVFP4, TENSOR

PATCH_VALUES, PATCH_COLUMNS = 2048, 1024
WARP_VALUES = 2048
LEAST_WARPS, MOST_WARPS = 2, 16
COMPARE_WARPS = 8  # sixteen values a thread, since each is held in several forms
MOST_HELD = 16384  # values that a program keeps in registers
# Triton compiles and loads a kernel at its first launch, with no lock of its own.
_LAUNCHING = threading.Lock()


@dataclass(frozen=True)
class Kind:
    """What a kernel is compiled for. Triton's cache knows it, like `Rule` and `Cut`, by its repr."""

    element: Format
    coded: bool = False
    scale_format: Format | None = None
    height: int = 0  # of a block; 0 is the whole tile
    width: int = 0
    zero_point: bool = False
    divides: bool = False
    odd: bool = False  # half of each row's last byte is spare


class Operand(NamedTuple):
    """Tensors hold raw bit patterns, in the dtype that `carrier` gives. One that the kind lacks is never read."""

    data: Tensor
    scales: Tensor
    zeros: Tensor
    stride: int
    global_scale: float


@dataclass(frozen=True, slots=True)
class Matrix:
    """A tile in device memory."""

    shape: tuple[int, int]
    kind: Kind
    operand: Operand


@dataclass(frozen=True)
class Rule:
    """`Scaling` without the numbers that change from weight to weight, which would each compile a kernel."""

    boost: float
    divisor: float
    floor: float
    power_carry: int
    given_amax: bool
    global_scale: bool
    moderate: bool  # narrow scales under an ordinary global one, so that no divisor nears the ends of FP32's range
    candidates: int
    cost_gain: float


@dataclass(frozen=True)
class Cut:
    """How `kernels.encode` cuts a tile into patches."""

    rows: int
    columns: int
    blocks: int  # across a patch
    span: int  # columns of each
    tall: bool  # the rows of a patch share their scales
    fits: bool  # no block is larger than a patch
    uniform: bool  # one known scale serves the whole tile


def carrier(format: Format) -> torch.dtype:
    return {32: torch.int32, 16: torch.int16}.get(format.bits, torch.uint8)


def dense(bits: Tensor, format: Format) -> Matrix:
    rows, columns = bits.shape
    return Matrix((rows, columns), Kind(format), Operand(bits, bits, bits, columns, 1.0))


def coded(
    element: Format,
    columns: int,
    codes: Tensor,
    block: tuple[int, int],
    scales: Matrix,
    zeros: Tensor | None,
    global_scale: float,
    divides: bool,
) -> Matrix:
    rows, stride = codes.shape
    # A side that covers the tile is not compiled in, since a last tile may be of any height.
    height, width = (0 if side >= max(size, 2) else side for side, size in zip(block, (rows, columns), strict=True))
    odd = element.bits == 4 and columns % 2 == 1
    divides = bool(divides) and global_scale != 1
    kind = Kind(element, True, scales.kind.element, height, width, zeros is not None, divides, odd)
    operand = Operand(codes, scales.operand.data, codes if zeros is None else zeros, stride, float(global_scale))
    return Matrix((rows, columns), kind, operand)


def peaks(tile: Matrix) -> Tensor:
    """FP32 magnitudes whose greatest is the tile's; one is NaN if any value is."""
    return _decode(tile, tile.operand.data, None)


def decode(tile: Matrix, format: Format) -> tuple[Tensor, Tensor]:
    """The bit patterns, and `peaks` from before they were rounded."""
    out = tile.operand.data.new_empty(tile.shape, dtype=carrier(format))
    return out, _decode(tile, out, format)


def _decode(tile: Matrix, out: Tensor, format: Format | None) -> Tensor:
    patch = PATCH_VALUES // PATCH_COLUMNS, PATCH_COLUMNS
    partial = out.new_empty(_count(tile.shape, patch), dtype=torch.int32)
    _run(kernels.decode, len(partial), LEAST_WARPS, tile.operand, out, partial, *tile.shape, tile.kind, format, *patch)
    return partial.view(torch.float32)


def compare(reference: Matrix, candidate: Matrix, step_grid: tuple[int, int], gain: float) -> Tensor:
    """A row a patch: the fields of `ErrorSums` after its count."""
    patch = 2 * PATCH_VALUES // PATCH_COLUMNS, PATCH_COLUMNS  # fewer sums to download
    partial = reference.operand.data.new_empty((_count(reference.shape, patch), 7), dtype=torch.float32)
    tiles = reference.operand, candidate.operand
    constants = reference.kind, candidate.kind, *step_grid, *patch
    _run(kernels.compare, len(partial), COMPARE_WARPS, *tiles, partial, gain, *reference.shape, *constants)
    return partial


def encode(tile: Matrix, scaling: Scaling, search: tuple[Tensor, Tensor] | None = None) -> tuple[Matrix, Tensor]:
    """The encoded tile, and the source's `peaks`. A search needs its offsets (int32) and column weights (FP32)."""
    scheme, (rows, columns), like = scaling.scheme, tile.shape, tile.operand.data
    block, grid = scheme.block_shape(rows, columns), scheme.grid(rows, columns)
    target = coded(
        scheme.element,
        columns,
        like.new_empty((rows, code_bytes(scheme.element, columns)), dtype=torch.uint8),
        block,
        dense(like.new_empty(grid, dtype=carrier(scaling.scale_format)), scaling.scale_format),
        like.new_empty(grid, dtype=torch.uint8) if scheme.zero_point else None,
        scaling.global_scale,
        scaling.global_divides,
    )
    rule = Rule(
        scaling.boost,
        scaling.divisor,
        scaling.floor,
        scaling.power_carry,
        scaling.amax is not None,
        scaling.global_scale != 1,
        scheme.global_scale and scaling.scale_format == E4M3 and 2.0**-32 < scaling.global_scale < 2.0**32,
        len(scaling.offsets),
        scaling.cost_gain,
    )
    if scheme == NVFP4 and tile.kind == Kind(BF16) and rule.moderate and not search and not scheme.is_ragged(columns):
        blocks, each = grid[0] * grid[1], PATCH_VALUES // 16
        partial = like.new_empty(-(-blocks // each), dtype=torch.int32)
        arguments = like.view(torch.int32), target.operand, partial, blocks, target.kind, rule, each
        _run(nvfp4.encode, len(partial), LEAST_WARPS, *arguments)
        return target, partial.view(torch.float32)
    cut, region = _cut(scaling, block, columns)
    partial = like.new_empty(_count(tile.shape, region), dtype=torch.int32)
    tensors = tile.operand, target.operand, partial, *(search or (partial, partial))
    numbers = float(scaling.amax or 0), rows, columns, *region, block[0] * block[1]
    held = cut.rows * cut.columns * (2 if search else 1)  # a search holds a weight for each value
    warps = min(max(held // WARP_VALUES, LEAST_WARPS), MOST_WARPS)
    _run(kernels.encode, len(partial), warps, *tensors, *numbers, tile.kind, target.kind, rule, cut)
    return target, partial.view(torch.float32)


def _cut(scaling: Scaling, block: tuple[int, int], columns: int) -> tuple[Cut, tuple[int, int]]:
    """The patch, and the rows and columns that one program owns."""
    scheme = scaling.scheme
    uniform = scheme.block == TENSOR and scaling.amax is not None and not scheme.zero_point
    height, width = (1, PATCH_COLUMNS) if uniform else block
    if width >= columns and not uniform:
        width = max(width, PATCH_COLUMNS if height == 1 else 32)
    span, tall = min(_power_of_two(width), MOST_HELD), height > 1
    across = max(span, 32 if tall else PATCH_COLUMNS)
    down = min(_power_of_two(height), MOST_HELD // across) if tall else max(PATCH_VALUES // across, 1)
    cut = Cut(down, across, across // span, span, tall, height <= down and width <= across, uniform)
    return cut, (height if tall else down, -(-width // across) * across)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _count(shape: tuple[int, int], patch: tuple[int, int]) -> int:
    return -(-shape[0] // patch[0]) * -(-shape[1] // patch[1])


def _run(kernel: Any, programs: int, warps: int, *arguments: object) -> None:
    with _LAUNCHING:
        # A fused multiply-add rounds once where the reference rounds twice. Loops are too short to pipeline.
        kernel[(programs,)](*arguments, num_warps=warps, num_stages=1, enable_fp_fusion=False)
