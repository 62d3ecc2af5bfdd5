"""The kernels as functions of tiles on the device. They queue work on the current stream and never wait for it."""

import threading
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.backends.base import Array, FloatTile, QuantizedTile, Scales, Tile, code_bytes, step_grid
from qconvert.backends.cuda import kernels, nvfp4
from qconvert.schemes.formats import BF16, E4M3, F32, INT8, Format
from qconvert.schemes.scaling import Scaling
from qconvert.schemes.scheme import NVFP4, TENSOR

PATCH_VALUES, PATCH_COLUMNS = 2048, 1024
WARP_VALUES = 2048
LEAST_WARPS, MOST_WARPS = 2, 16
COMPARE_WARPS = 8  # sixteen values a thread, since each is held in several forms
MOST_HELD = 16384  # values that a program keeps in registers
NVFP4_TURNS, NVFP4_WARPS = 8, 4  # a program takes that many patches, one after another
# Triton compiles and loads a kernel at its first launch, with no lock of its own.
_LAUNCHING = threading.Lock()


@dataclass(frozen=True)
class Kind:
    """What a kernel is compiled for. Triton's cache knows it, like `Scaling` and `Cut`, by its repr."""

    element: Format
    coded: bool = False
    scale_format: Format | None = None
    height: int = 0  # of a block; 0 is the whole tile
    width: int = 0
    zero_point: bool = False
    global_scale: bool = False
    divides: bool = False
    moderate: bool = False  # narrow scales under an ordinary global one: no divisor nears the ends of FP32's range
    odd: bool = False  # half of each row's last byte is spare


class Operand(NamedTuple):
    """Tensors of raw bit patterns. One that the kind lacks is never read."""

    data: Any
    scales: Any
    zeros: Any
    stride: int
    global_scale: float


@dataclass(frozen=True)
class Cut:
    """How a tile is cut into patches for choosing or searching its scales."""

    rows: int
    columns: int
    blocks: int  # across a patch
    span: int  # columns of each
    tall: bool  # the rows of a patch share their scales
    fits: bool  # no block is larger than a patch
    uniform: bool  # one known scale serves the whole tile


@dataclass(slots=True)
class ScaleChoice:
    """Scales that have their memory, and all that it takes to fill it."""

    x: Tile
    scaling: Scaling
    scales: Scales
    amax: float | None  # stands in for the tile's own

    @property
    def element(self) -> Format:
        return self.scaling.scheme.element


def peaks(tile: Tile) -> Tensor:
    """The bits of FP32 magnitudes whose greatest is the tile's; one is NaN if any value is."""
    return _decode(tile, None)


def decode(tile: Tile, format: Format) -> tuple[FloatTile, Tensor]:
    """With `peaks` from before the values were rounded."""
    out = FloatTile(_empty(tile, tile.shape, format), format)
    return out, _decode(tile, out)


def _decode(tile: Tile, out: FloatTile | None) -> Tensor:
    (source, kind), patch = _operand(tile), _patch()
    programs = _count(tile.shape, patch)
    partial: Tensor = _empty(tile, (programs,), F32)
    bits, format = (out.bits, out.format) if out else (partial, None)
    _run(kernels.decode, programs, LEAST_WARPS, source, bits, partial, *tile.shape, kind, format, *patch)
    return partial


def compare(reference: Tile, candidate: Tile, gain: float) -> Tensor:
    """The FP32 bits of the fields of `ErrorSums` after its count: a row a field, and a column a patch."""
    (x, x_kind), (y, y_kind), patch = _operand(reference), _operand(candidate), _patch(2)  # fewer sums to download
    programs = _count(reference.shape, patch)
    partial: Tensor = _empty(reference, (7, programs), F32)
    constants = x_kind, y_kind, *step_grid(y_kind.element, y_kind.coded), *patch
    _run(kernels.compare, programs, COMPARE_WARPS, x, y, partial, float(gain), *reference.shape, *constants)
    return partial


def prepare_scales(x: Tile, scaling: Scaling, shared: Array | None) -> ScaleChoice:
    scheme, grid = scaling.scheme, scaling.scheme.grid(*x.shape)
    scales = Scales(
        scheme.block_shape(*x.shape),
        FloatTile(_empty(x, grid, scaling.scale_format), scaling.scale_format),
        _empty(x, grid, INT8) if scheme.zero_point else None,
        shared if scheme.global_scale else None,
        scaling.global_divides,
    )
    uniform = scheme.block == TENSOR and not scheme.zero_point and not scheme.global_scale
    return ScaleChoice(x, scaling, scales, shared.item() if uniform and shared is not None else None)


def choose_scales(choice: ScaleChoice, codes: Any = None) -> None:
    """With `codes`, it fills them in the same pass over the tile."""
    x, scaling, (rows, columns) = choice.x, choice.scaling, choice.x.shape
    (source, source_kind), (target, kind) = _operand(x), _coded(choice.element, x.shape, codes, choice.scales)
    whole_nvfp4 = scaling.scheme == NVFP4 and columns % 16 == 0 and kind.moderate and source_kind == Kind(BF16)
    if whole_nvfp4 and codes is not None:
        blocks, each = rows * columns // 16, PATCH_VALUES // 16
        arguments = source.data.view(torch.int32), target, blocks, kind, scaling, each, NVFP4_TURNS
        _run(nvfp4.encode, -(-blocks // (each * NVFP4_TURNS)), NVFP4_WARPS, *arguments)
        return
    cut, region = _cut(choice.scales.block, columns, choice.amax is not None)
    numbers = choice.amax or 0.0, rows, columns, *region
    constants = source_kind, kind, scaling, cut, codes is not None
    _run(kernels.choose_scales, _count(x.shape, region), _warps(cut), source, target, *numbers, *constants)


def choose_and_encode(choice: ScaleChoice) -> QuantizedTile:
    encoded = _unfilled(choice.x, choice.scales, choice.element)
    choose_scales(choice, encoded.codes)
    return encoded


def search_scales(x: Tile, scales: Scales, scaling: Scaling, table: Tensor) -> Scales:
    """`table` holds the bits of each column's weight, and then the candidates' offsets."""
    (source, source_kind), (given, kind) = _operand(x), _coded(scaling.scheme.element, x.shape, None, scales)
    best = FloatTile(_empty(x, scales.values.shape, scaling.scale_format), scaling.scale_format)
    cut, region = _cut(scales.block, x.shape[1], False)
    arguments = source, given, best.bits, table, *x.shape, *region, scales.block[0] * scales.block[1]
    constants = source_kind, kind, best.format, len(table) - x.shape[1], cut
    _run(kernels.search_scales, _count(x.shape, region), _warps(cut, 2), *arguments, *constants)  # values and weights
    return replace(scales, values=best)


def encode(x: Tile, scales: Scales, element: Format) -> QuantizedTile:
    encoded, patch = _unfilled(x, scales, element), _patch()
    (source, source_kind), (target, kind) = _operand(x), _operand(encoded)
    _run(kernels.encode, _count(x.shape, patch), LEAST_WARPS, source, target, *x.shape, source_kind, kind, *patch)
    return encoded


def _empty(beside: Tile, shape: tuple[int, ...], format: Format) -> Any:
    like: Any = beside.bits if isinstance(beside, FloatTile) else beside.codes
    return like.new_empty(shape, dtype={32: torch.int32, 16: torch.int16}.get(format.bits, torch.uint8))


def _unfilled(x: Tile, scales: Scales, element: Format) -> QuantizedTile:
    rows, columns = x.shape
    return QuantizedTile(element, columns, _empty(x, (rows, code_bytes(element, columns)), element), scales)


def _operand(tile: Tile) -> tuple[Operand, Kind]:
    if isinstance(tile, FloatTile):
        return Operand(tile.bits, tile.bits, tile.bits, tile.shape[1], 1.0), Kind(tile.format)
    return _coded(tile.element, tile.shape, tile.codes, tile.scales)


def _coded(element: Format, shape: tuple[int, int], codes: Any, scales: Scales) -> tuple[Operand, Kind]:
    # A side that covers the tile is not compiled in, since a last tile may be of any height.
    height, width = (0 if side >= max(size, 2) else side for side, size in zip(scales.block, shape, strict=True))
    bits, format = scales.values.bits, scales.values.format
    overall = 1.0 if scales.global_scale is None else scales.global_scale.item()
    kind = Kind(
        element,
        True,
        format,
        height,
        width,
        zero_point=scales.zeros is not None,
        global_scale=overall != 1,
        divides=overall != 1 and bool(scales.global_divides),
        moderate=scales.global_scale is not None and format == E4M3 and 2.0**-32 < overall < 2.0**32,
        odd=element.bits == 4 and shape[1] % 2 == 1,
    )
    data, zeros = (bits if tensor is None else tensor for tensor in (codes, scales.zeros))
    return Operand(data, bits, zeros, code_bytes(element, shape[1]), overall), kind


def _patch(times: int = 1) -> tuple[int, int]:
    return times * PATCH_VALUES // PATCH_COLUMNS, PATCH_COLUMNS


def _cut(block: tuple[int, int], columns: int, uniform: bool) -> tuple[Cut, tuple[int, int]]:
    """The patch, and the rows and columns that one program owns."""
    height, width = (1, PATCH_COLUMNS) if uniform else block
    if width >= columns and not uniform:
        width = max(width, PATCH_COLUMNS if height == 1 else 32)
    span, tall = min(_power_of_two(width), MOST_HELD), height > 1
    across = max(span, 32 if tall else PATCH_COLUMNS)
    down = min(_power_of_two(height), MOST_HELD // across) if tall else max(PATCH_VALUES // across, 1)
    cut = Cut(down, across, across // span, span, tall, height <= down and width <= across, uniform)
    return cut, (height if tall else down, -(-width // across) * across)


def _warps(cut: Cut, held: int = 1) -> int:
    return min(max(cut.rows * cut.columns * held // WARP_VALUES, LEAST_WARPS), MOST_WARPS)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _count(shape: tuple[int, int], patch: tuple[int, int]) -> int:
    return -(-shape[0] // patch[0]) * -(-shape[1] // patch[1])


def _run(kernel: Any, programs: int, warps: int, *arguments: object) -> None:
    with _LAUNCHING:
        # A fused multiply-add rounds once where the reference rounds twice. No loop is pipelined: on an H200
        # that gave wrong NVFP4 bytes, for a cause that is not known.
        kernel[(programs,)](*arguments, num_warps=warps, num_stages=1, enable_fp_fusion=False)
