"""The kernels as functions of device tensors. They queue work on the current stream and never wait for it."""

import math
import threading
from contextlib import nullcontext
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
MOST_HELD = 16384  # values that a program keeps in registers
# Triton compiles and loads a kernel at its first launch, with no lock of its own.
_FIRST_LAUNCH = threading.Lock()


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


class Workspace:
    """One worker's device tensors. Each slot holds one at a time, in bytes that are reused."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.launched: set[tuple[object, ...]] = set()  # kernels, with all that they may be compiled for
        self._slots: dict[str, tuple[Tensor, dict[object, Tensor]]] = {}

    def tensor(self, slot: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if slot not in self._slots or self._slots[slot][0].numel() < size:
            self._slots[slot] = torch.empty(size, dtype=torch.uint8, device=self._device), {}
        held, views = self._slots[slot]
        if (shape, dtype) not in views:
            views[shape, dtype] = held[:size].view(dtype).view(shape)
        return views[shape, dtype]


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


def peaks(space: Workspace, tile: Matrix) -> Tensor:
    """The bits of FP32 magnitudes whose greatest is the tile's; one is NaN if any value is."""
    return _decode(space, tile, tile.operand.data, None)


def decode(space: Workspace, tile: Matrix, format: Format) -> tuple[Tensor, Tensor]:
    """The bit patterns, and `peaks` from before they were rounded."""
    out = space.tensor("decoded", tile.shape, carrier(format))
    return out, _decode(space, tile, out, format)


def _decode(space: Workspace, tile: Matrix, out: Tensor, format: Format | None) -> Tensor:
    patch = PATCH_VALUES // PATCH_COLUMNS, PATCH_COLUMNS
    programs = _count(tile.shape, patch)
    partial = space.tensor("partial", (programs,), torch.int32)
    _run(space, kernels.decode, programs, 2, tile.operand, out, partial, *tile.shape, tile.kind, format, *patch)
    return partial


def compare(space: Workspace, reference: Matrix, candidate: Matrix, step_grid: tuple[int, int], gain: float) -> Tensor:
    """A row a patch: the fields of `Errors` after its count."""
    patch = 2 * PATCH_VALUES // PATCH_COLUMNS, PATCH_COLUMNS  # fewer sums to download
    programs = _count(reference.shape, patch)
    partial = space.tensor("partial", (programs, 7), torch.float32)
    tiles = reference.operand, candidate.operand
    constants = reference.kind, candidate.kind, *step_grid, *patch
    # More warps, since each value is held in several forms.
    _run(space, kernels.compare, programs, 8, *tiles, partial, gain, *reference.shape, *constants)
    return partial


def encode(
    space: Workspace, tile: Matrix, scaling: Scaling, search: tuple[Tensor, Tensor] | None = None
) -> tuple[Matrix, Tensor]:
    """The encoded tile, and the source's `peaks`. A search needs its offsets (int32) and column weights (FP32)."""
    scheme, (rows, columns) = scaling.scheme, tile.shape
    block, grid = scheme.block_shape(rows, columns), scheme.grid(rows, columns)
    target = coded(
        scheme.element,
        columns,
        space.tensor("codes", (rows, code_bytes(scheme.element, columns)), torch.uint8),
        block,
        dense(space.tensor("scales", grid, carrier(scaling.scale_format)), scaling.scale_format),
        space.tensor("zeros", grid, torch.uint8) if scheme.zero_point else None,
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
        programs = -(-blocks // each)
        partial = space.tensor("partial", (programs,), torch.int32)
        _run(
            space,
            nvfp4.encode,
            programs,
            2,
            tile.operand.data,
            target.operand,
            partial,
            blocks,
            target.kind,
            rule,
            each,
        )
        return target, partial
    cut, region = _cut(scaling, block, columns)
    programs = _count(tile.shape, region)
    partial = space.tensor("partial", (programs,), torch.int32)
    tensors = tile.operand, target.operand, partial, *(search or (partial, partial))
    numbers = float(scaling.amax or 0), rows, columns, *region, block[0] * block[1]
    # A thread holds up to 64 values, or 32 in a search.
    warps = min(max(cut.rows * cut.columns // (1024 if search else 2048), 2), 16)
    _run(space, kernels.encode, programs, warps, *tensors, *numbers, tile.kind, target.kind, rule, cut)
    return target, partial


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


def _run(space: Workspace, kernel: Any, programs: int, warps: int, *arguments: object) -> None:
    variant = kernel, *(argument for argument in arguments if not isinstance(argument, Tensor | Operand | float))
    with nullcontext() if variant in space.launched else _FIRST_LAUNCH:
        # A fused multiply-add rounds once where the reference rounds twice. Loops are too short to pipeline.
        kernel[(programs,)](*arguments, num_warps=warps, num_stages=1, enable_fp_fusion=False)
        space.launched.add(variant)
