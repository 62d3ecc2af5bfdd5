"""The CPU backend: lays tiles out for the kernels and calls them."""

import math
import struct
from functools import cache
from types import ModuleType

import numpy as np

from qconvert.backends.base import (
    Array,
    Backend,
    Bytes,
    ErrorSums,
    FloatTile,
    NonFiniteError,
    QuantizedTile,
    Tile,
    carrier,
    code_bytes,
    step_grid,
)
from qconvert.backends.cpu.operands import LANES, MAGNITUDE, SIGN, Kind, Operand, grid_of, rule_of
from qconvert.schemes.formats import F32, Format
from qconvert.schemes.scaling import Scaling

SLACK = 4 * LANES
_ONE = np.ones(1, np.float32)
Matrix = tuple[Kind, Operand]


@cache
def _kernels() -> ModuleType:
    """Numba takes half a second to start. Meanwhile other workers copy tensors, so the disk has begun."""
    from qconvert.backends.cpu import kernels

    return kernels


class CpuBackend(Backend):
    search_shrink = 4  # it keeps an FP32 copy

    def amax(self, tile: Tile) -> float:
        kind, source = self._input(tile, "a")
        kernel = _kernels().block_maxima(kind, MAGNITUDE, 0)
        return _float(kernel(source, tile.shape, tile.shape, np.zeros(1, np.int32)))

    def encode(self, tile: Tile, scaling: Scaling, importance: Array | None = None) -> QuantizedTile:
        scheme, (rows, columns) = scaling.scheme, tile.shape
        element, block, grid = scheme.element, scheme.block_shape(rows, columns), scheme.grid(rows, columns)
        source, count = self._input(tile, "a"), grid[0] * grid[1]
        zeros = None
        if scheme.zero_point:
            below = self._maxima("below", source, tile.shape, block, count, -1, SIGN)
            scales = self._maxima("scales", source, tile.shape, block, count, -1, 0)
            with np.errstate(over="ignore", invalid="ignore"):  # the slack past `count` holds zeros
                scales += below
                _kernels().choose_scales(scales, count, rule_of(scaling))
                zeros = np.minimum(np.rint(below / scales), np.float32(element.top_code))
        else:
            if scaling.amax is None:
                scales = self._maxima("scales", source, tile.shape, block, count, MAGNITUDE, 0)
            elif math.isfinite(self.amax(tile)):
                scales = np.full(count + LANES, scaling.amax, np.float32)
            else:
                raise NonFiniteError
            _kernels().choose_scales(scales, count, rule_of(scaling))
        if len(scaling.offsets) > 1:
            self._search(source, tile.shape, scaling, importance, scales, zeros)
        stored = self._cast_flat(scales.view(np.uint8), count, F32, scaling.scale_format, "stored")
        stride = code_bytes(element, columns)
        codes = self.buffer("codes", rows * stride + SLACK)
        steps = _combine(scales, scaling.global_scale, scaling.global_divides)
        target = _coded(codes, stride, element, steps, zeros, block, columns)
        _transcode(source, target, tile.shape)
        matrix = codes[:-SLACK].reshape(rows, stride)
        if element.bits == 4 and columns % 2:
            matrix[:, -1] &= 15
        return QuantizedTile(
            element,
            columns,
            matrix,
            block,
            FloatTile(stored.reshape(grid), scaling.scale_format),
            None if zeros is None else zeros[:count].astype(np.uint8).reshape(grid),
            scaling.global_scale,
            scaling.global_divides,
        )

    def decode(self, tile: Tile, format: Format) -> FloatTile:
        bits, amax = self._cast(self._input(tile, "a"), tile.shape, format, "decoded")
        if not amax < format.overflow:
            raise NonFiniteError
        return FloatTile(bits, format)

    def _compare(self, reference: Tile, candidate: Tile, gain: float) -> ErrorSums:
        rows, columns = reference.shape
        (x_kind, x), (y_kind, y) = self._input(reference, "a"), self._input(candidate, "b")
        divisors = y.scales
        if y_kind.coded and not divisors.min() >= F32.smallest:
            divisors = np.copysign(np.maximum(np.abs(divisors), np.float32(F32.smallest)), divisors)
        kernel = _kernels().compare(x_kind, y_kind, step_grid(candidate), gain != 1)
        xx, xe, ee, largest, steps, clipped, flushed = kernel(x, y, divisors, (rows, columns), gain)
        return ErrorSums(rows * columns, xx, xe, ee, _float(largest) / gain, _float(steps), clipped, flushed)

    def _input(self, tile: Tile, slot: str) -> Matrix:
        matrix = tile.bits if isinstance(tile, FloatTile) else tile.codes
        data, stride = matrix.reshape(-1).view(np.uint8), matrix.shape[1] * matrix.itemsize
        if tile.shape[1] % LANES or not data.flags.writeable:  # Numba would compile afresh for a read-only array
            roomy = self.buffer(f"{slot}.roomy", data.size + SLACK)
            roomy[: data.size] = data
            data = roomy
        if isinstance(tile, FloatTile):
            return _dense(data, stride, tile.format, tile.shape[1])
        stored = tile.scales.bits.reshape(-1)
        roomy = self.buffer(f"{slot}.scales", stored.nbytes + SLACK)
        roomy[: stored.nbytes] = np.ascontiguousarray(stored).view(np.uint8)
        scales = self._cast_flat(roomy, stored.size, tile.scales.format, F32, f"{slot}.wide")
        steps = _combine(scales.view(np.float32), tile.global_scale, tile.global_divides)
        zeros = None if tile.zeros is None else tile.zeros.reshape(-1).astype(np.float32)
        return _coded(data, stride, tile.element, steps, zeros, tile.block, tile.columns)

    def _cast_flat(self, data: Bytes, count: int, held: Format, format: Format, slot: str) -> Array:
        """`data` has slack, which is cast too: so that a ragged count needs no kernel of its own."""
        if held == format:
            return data[: count * held.bits // 8].view(carrier(format))
        width = count + -count % LANES
        return self._cast(_dense(data, 0, held, width), (1, width), format, slot, brief=True)[0][0, :count]

    def _cast(
        self, source: Matrix, shape: tuple[int, int], format: Format, slot: str, brief: bool = False
    ) -> tuple[Array, float]:
        stride = shape[1] * format.bits // 8
        data = self.buffer(slot, shape[0] * stride + SLACK)
        peak = _transcode(source, _dense(data, stride, format, shape[1]), shape, brief)
        return data[:-SLACK].view(carrier(format)).reshape(shape), peak

    def _maxima(
        self,
        slot: str,
        source: Matrix,
        shape: tuple[int, int],
        block: tuple[int, int],
        count: int,
        mask: int,
        flip: int,
    ) -> Array:
        out = self.buffer(slot, 4 * count + SLACK).view(np.int32)
        out.fill(0)
        if not math.isfinite(_float(_kernels().block_maxima(source[0], mask, flip)(source[1], shape, block, out))):
            raise NonFiniteError
        return out.view(np.float32)

    def _search(
        self,
        source: Matrix,
        shape: tuple[int, int],
        scaling: Scaling,
        importance: Array | None,
        scales: Array,
        zeros: Array | None,
    ) -> None:
        element, block = scaling.scheme.element, scaling.scheme.block_shape(*shape)
        size = -(-block[0] * block[1] // LANES) * LANES
        _kernels().search(
            self._cast(source, shape, F32, "searched")[0].view(np.float32),
            np.ones(shape[1], np.float32) if importance is None else np.require(importance, np.float32, ["C", "W"]),
            block,
            grid_of(element),
            rule_of(scaling),
            np.array(scaling.offsets, np.int32),
            scales,
            np.full_like(scales, element.midpoint) if zeros is None else zeros,
            self.buffer("turned", 2 * size * LANES * 4).view(np.float32),
        )


def _float(bits: int) -> float:
    value: float = struct.unpack("f", struct.pack("i", bits))[0]
    return value


def _combine(scales: Array, global_scale: float, divides: bool) -> Array:
    if global_scale == 1:
        return scales
    with np.errstate(all="ignore"):  # a broken file's scales are reported by the checks, not by a warning
        return scales / np.float32(global_scale) if divides else scales * np.float32(global_scale)


def _transcode(source: Matrix, target: Matrix, shape: tuple[int, int], brief: bool = False) -> float:
    return _float(_kernels().transcode(source[0], target[0], brief)(source[1], target[1], shape))


def _dense(data: Bytes, stride: int, format: Format, columns: int) -> Matrix:
    return Kind(format, ragged=columns % LANES > 0), Operand(data, stride, _ONE, _ONE, 1, 0, 0)


def _coded(
    data: Bytes, stride: int, element: Format, scales: Array, zeros: Array | None, block: tuple[int, int], columns: int
) -> Matrix:
    kind = Kind(element, True, block[1] < columns, zeros is not None, columns % LANES > 0)
    shift, across = block[1].bit_length() - 1, -(-columns // block[1])
    return kind, Operand(data, stride, scales, _ONE if zeros is None else zeros, block[0], shift, across)
