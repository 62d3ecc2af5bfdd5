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

Shape = tuple[int, int]

PATCH_VALUES = 2048
PATCH_COLUMNS = 1024
LEAST_PATCH_COLUMNS = 32
MOST_PATCH_VALUES = 16384  # what a program can keep in registers
VALUES_PER_WARP = 2048
LEAST_WARPS = 2
MOST_WARPS = 16
COMPARE_WARPS = 8  # sixteen values a thread, since each is held in several forms
COMPARE_FIELDS = 7  # those of `ErrorSums` after its count
NVFP4_BLOCK = 16
NVFP4_TURNS = 8  # a program takes that many patches, one after another
NVFP4_WARPS = 4
# Triton compiles and loads a kernel at its first launch, with no lock of its own.
_LAUNCHING = threading.Lock()


@dataclass(frozen=True)
class TileType:
    """What a kernel is compiled for. Triton's cache knows it, like `Scaling` and `BlockPatch`, by its repr."""

    element: Format
    quantized: bool = False
    scale_format: Format | None = None
    block_rows: int = 0  # 0 is the whole tile
    block_columns: int = 0
    zero_point: bool = False
    global_scale: bool = False
    global_divides: bool = False
    moderate: bool = False  # narrow scales under an ordinary global one: no divisor nears the ends of FP32's range
    spare_nibble: bool = False  # half of each row's last byte is unused


class Operand(NamedTuple):
    """A tile as a kernel's argument: tensors of raw bit patterns. One that its type lacks is never read."""

    data: Any
    scales: Any
    zeros: Any
    stride: int  # the items in a row of `data`
    global_scale: float


@dataclass(frozen=True)
class BlockPatch:
    """The shape of a patch for choosing or searching scales, and how blocks lie in it."""

    rows: int
    columns: int
    blocks: int  # across the patch
    span: int  # the columns of each of those
    tall: bool  # the patch's rows share their scales
    fits: bool  # no block is larger than the patch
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
    """Returns the bits of each patch's largest magnitude, in FP32. One is NaN if any value is."""
    return _decode(tile, None)


def decode(tile: Tile, format: Format) -> tuple[FloatTile, Tensor]:
    """Returns the tile's values in a format, and their `peaks` from before they were rounded."""
    out = FloatTile(_empty(tile, tile.shape, format), format)
    return out, _decode(tile, out)


def _decode(tile: Tile, out: FloatTile | None) -> Tensor:
    source, source_type = _operand(tile)
    patch = _plain_patch(PATCH_VALUES)
    programs = _programs(tile.shape, patch)
    partial: Tensor = _empty(tile, (programs,), F32)
    out_bits = partial if out is None else out.bits  # the kernel needs some tensor there, even if it stores nothing
    format = None if out is None else out.format
    _run(kernels.decode, programs, LEAST_WARPS, source, out_bits, partial, *tile.shape, source_type, format, *patch)
    return partial


def compare(reference: Tile, candidate: Tile, gain: float) -> Tensor:
    """Returns the FP32 bits of the fields of `ErrorSums` after its count: a row a field, and a column a patch."""
    reference_operand, reference_type = _operand(reference)
    candidate_operand, candidate_type = _operand(candidate)
    mantissa_bits, min_exponent = step_grid(candidate_type.element, candidate_type.quantized)
    patch = _plain_patch(2 * PATCH_VALUES)  # a larger patch leaves fewer sums to download
    programs = _programs(reference.shape, patch)
    partial: Tensor = _empty(reference, (COMPARE_FIELDS, programs), F32)
    arguments = (reference_operand, candidate_operand, partial, float(gain), *reference.shape)
    constants = (reference_type, candidate_type, mantissa_bits, min_exponent, *patch)
    _run(kernels.compare, programs, COMPARE_WARPS, *arguments, *constants)
    return partial


def prepare_scales(x: Tile, scaling: Scaling, shared: Array | None) -> ScaleChoice:
    """Allocates a tile's scales, for `choose_scales` or `choose_and_encode` to fill."""
    scheme = scaling.scheme
    grid = scheme.grid(*x.shape)
    scales = Scales(
        block=scheme.block_shape(*x.shape),
        values=FloatTile(_empty(x, grid, scaling.scale_format), scaling.scale_format),
        zeros=_empty(x, grid, INT8) if scheme.zero_point else None,
        global_scale=shared if scheme.global_scale else None,
        global_divides=scaling.global_divides,
    )
    is_uniform = scheme.block == TENSOR and not scheme.zero_point and not scheme.global_scale
    amax = shared.item() if is_uniform and shared is not None else None
    return ScaleChoice(x, scaling, scales, amax)


def choose_scales(choice: ScaleChoice, codes: Any = None) -> None:
    """Fills the choice's scales. If `codes` is given, it is filled in the same pass over the tile."""
    rows, columns = choice.x.shape
    source, source_type = _operand(choice.x)
    target, target_type = _quantized_operand(choice.element, choice.x.shape, codes, choice.scales)
    encodes = codes is not None

    is_whole_nvfp4 = choice.scaling.scheme == NVFP4 and columns % NVFP4_BLOCK == 0
    if encodes and is_whole_nvfp4 and target_type.moderate and source_type == TileType(BF16):
        _encode_nvfp4(source, target, target_type, choice.scaling, blocks=rows * columns // NVFP4_BLOCK)
        return

    patch, region = _block_patch(choice.scales.block, columns, uniform=choice.amax is not None)
    arguments = (source, target, choice.amax or 0.0, rows, columns, *region)
    constants = (source_type, target_type, choice.scaling, patch, encodes)
    _run(kernels.choose_scales, _programs(choice.x.shape, region), _warps(patch), *arguments, *constants)


def _encode_nvfp4(source: Operand, target: Operand, target_type: TileType, scaling: Scaling, blocks: int) -> None:
    blocks_per_turn = PATCH_VALUES // NVFP4_BLOCK
    programs = _divide_up(blocks, blocks_per_turn * NVFP4_TURNS)
    words = source.data.view(torch.int32)
    _run(nvfp4.encode, programs, NVFP4_WARPS, words, target, blocks, target_type, scaling, blocks_per_turn, NVFP4_TURNS)


def choose_and_encode(choice: ScaleChoice) -> QuantizedTile:
    """Fills the choice's scales, and returns the tile encoded under them, reading it once."""
    encoded = _unfilled(choice.x, choice.scales, choice.element)
    choose_scales(choice, encoded.codes)
    return encoded


def search_scales(x: Tile, scales: Scales, scaling: Scaling, table: Tensor) -> Scales:
    """Returns each block's best scale. `table` holds the bits of each column's weight, then the candidates' offsets."""
    rows, columns = x.shape
    source, source_type = _operand(x)
    initial, target_type = _quantized_operand(scaling.scheme.element, x.shape, None, scales)
    best = FloatTile(_empty(x, scales.values.shape, scaling.scale_format), scaling.scale_format)
    patch, region = _block_patch(scales.block, columns, uniform=False)
    block_size = scales.block[0] * scales.block[1]
    candidates = len(table) - columns
    warps = _warps(patch, copies=2)  # the values and their weights
    arguments = (source, initial, best.bits, table, rows, columns, *region, block_size)
    constants = (source_type, target_type, best.format, candidates, patch)
    _run(kernels.search_scales, _programs(x.shape, region), warps, *arguments, *constants)
    return replace(scales, values=best)


def encode(x: Tile, scales: Scales, element: Format) -> QuantizedTile:
    """Returns the tile encoded under scales that are already chosen."""
    encoded = _unfilled(x, scales, element)
    source, source_type = _operand(x)
    target, target_type = _operand(encoded)
    patch = _plain_patch(PATCH_VALUES)
    programs = _programs(x.shape, patch)
    _run(kernels.encode, programs, LEAST_WARPS, source, target, *x.shape, source_type, target_type, *patch)
    return encoded


def _empty(beside: Tile, shape: tuple[int, ...], format: Format) -> Any:
    """Allocates a tensor for a format's bit patterns, on the device that holds `beside`."""
    neighbour: Any = beside.bits if isinstance(beside, FloatTile) else beside.codes
    dtype = {32: torch.int32, 16: torch.int16}.get(format.bits, torch.uint8)
    return neighbour.new_empty(shape, dtype=dtype)


def _unfilled(x: Tile, scales: Scales, element: Format) -> QuantizedTile:
    """Returns a tile of the shape of `x` whose codes are yet to be written."""
    rows, columns = x.shape
    codes = _empty(x, (rows, code_bytes(element, columns)), element)
    return QuantizedTile(element, columns, codes, scales)


def _operand(tile: Tile) -> tuple[Operand, TileType]:
    if isinstance(tile, FloatTile):
        operand = Operand(tile.bits, scales=tile.bits, zeros=tile.bits, stride=tile.shape[1], global_scale=1.0)
        return operand, TileType(tile.format)
    return _quantized_operand(tile.element, tile.shape, tile.codes, tile.scales)


def _quantized_operand(element: Format, shape: Shape, codes: Any, scales: Scales) -> tuple[Operand, TileType]:
    """Returns a quantized tile as kernels take it. `codes` is None if only its scales are used."""
    rows, columns = shape
    scale_format = scales.values.format
    global_scale = 1.0 if scales.global_scale is None else scales.global_scale.item()
    tile_type = TileType(
        element,
        quantized=True,
        scale_format=scale_format,
        block_rows=_compiled_side(scales.block[0], rows),
        block_columns=_compiled_side(scales.block[1], columns),
        zero_point=scales.zeros is not None,
        global_scale=global_scale != 1,
        global_divides=global_scale != 1 and bool(scales.global_divides),
        moderate=scales.global_scale is not None and scale_format == E4M3 and 2.0**-32 < global_scale < 2.0**32,
        spare_nibble=element.bits == 4 and columns % 2 == 1,
    )
    stand_in = scales.values.bits
    operand = Operand(
        data=stand_in if codes is None else codes,
        scales=scales.values.bits,
        zeros=stand_in if scales.zeros is None else scales.zeros,
        stride=code_bytes(element, columns),
        global_scale=global_scale,
    )
    return operand, tile_type


def _compiled_side(block_side: int, tile_side: int) -> int:
    """Returns 0 for a side that covers the tile. That is not compiled in, since a last tile may be of any height."""
    return 0 if block_side >= max(tile_side, 2) else block_side


def _plain_patch(values: int) -> Shape:
    """Returns the shape of a patch of so many values, for a kernel that need not see whole blocks."""
    return values // PATCH_COLUMNS, PATCH_COLUMNS


def _block_patch(block: Shape, columns: int, uniform: bool) -> tuple[BlockPatch, Shape]:
    """Returns the patch for blocks of this shape, and the shape of the region that one program owns."""
    block_rows, block_columns = (1, PATCH_COLUMNS) if uniform else block
    tall = block_rows > 1
    least_columns = LEAST_PATCH_COLUMNS if tall else PATCH_COLUMNS
    if block_columns >= columns and not uniform:
        block_columns = max(block_columns, least_columns)  # a block that covers the row has the patch to itself
    span = min(_next_power_of_two(block_columns), MOST_PATCH_VALUES)
    patch_columns = max(span, least_columns)
    if tall:
        patch_rows = min(_next_power_of_two(block_rows), MOST_PATCH_VALUES // patch_columns)
        region_rows = block_rows
    else:
        patch_rows = max(PATCH_VALUES // patch_columns, 1)
        region_rows = patch_rows
    patch = BlockPatch(
        rows=patch_rows,
        columns=patch_columns,
        blocks=patch_columns // span,
        span=span,
        tall=tall,
        fits=block_rows <= patch_rows and block_columns <= patch_columns,
        uniform=uniform,
    )
    region_columns = _divide_up(block_columns, patch_columns) * patch_columns
    return patch, (region_rows, region_columns)


def _warps(patch: BlockPatch, copies: int = 1) -> int:
    """Returns how many warps a program needs, to keep so many arrays of the patch's size in registers."""
    wanted = patch.rows * patch.columns * copies // VALUES_PER_WARP
    return min(max(wanted, LEAST_WARPS), MOST_WARPS)


def _programs(shape: Shape, part: Shape) -> int:
    """Returns how many parts of one shape it takes to cover a tile."""
    return _divide_up(shape[0], part[0]) * _divide_up(shape[1], part[1])


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _run(kernel: Any, programs: int, warps: int, *arguments: object) -> None:
    with _LAUNCHING:
        # A fused multiply-add rounds once where the reference rounds twice. No loop is pipelined: on an H200
        # that gave wrong NVFP4 bytes, for a cause that is not known.
        kernel[(programs,)](*arguments, num_warps=warps, num_stages=1, enable_fp_fusion=False)
