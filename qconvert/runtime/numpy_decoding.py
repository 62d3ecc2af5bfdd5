"""NumPy decoding, for scales, diagnostics and the rare forms that the kernels do not take."""

from functools import cache

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, QuantizedTile, Tile
from qconvert.schemes.formats import BF16, F16, F32, Format


@cache
def _table(format: Format) -> Array:
    return np.array([format.value(code % (1 << format.bits)) for code in range(256)], np.float32)


def widen(tile: FloatTile) -> Array:
    if tile.format == F32:
        return tile.bits.view(np.float32)
    if tile.format == F16:
        return tile.bits.view(np.float16).astype(np.float32)
    if tile.format == BF16:
        return np.left_shift(tile.bits, 16, dtype=np.uint32).view(np.float32)
    return _table(tile.format).take(tile.bits)


def as_tile(values: Array) -> FloatTile:
    return FloatTile(np.ascontiguousarray(values, np.float32).view(np.uint32), F32)


def decode(tile: Tile, groups: Array | None = None, divides: bool = False) -> Array:
    """FP32 values, finite or not. `groups` gives each column's block, and `divides` turns the scale over."""
    if isinstance(tile, FloatTile):
        return widen(tile)
    codes = tile.codes
    if tile.element.bits == 4:
        codes = np.stack((codes & 15, codes >> 4), axis=-1).reshape(len(codes), -1)[:, : tile.columns]
    values = _table(tile.element).take(codes)
    if (held := tile.scales).zeros is not None:
        values -= _spread(tile, held.zeros.astype(np.float32) - tile.element.midpoint, groups)
    if held.biases:
        values += tile.element.midpoint
    with np.errstate(all="ignore"):
        scales, overall = widen(held.values), np.float32(1) if held.global_scale is None else held.global_scale
        scales = _spread(tile, scales / overall if held.global_divides else scales * overall, groups)
        decoded: Array = values / scales if divides else values * scales
        return decoded + _spread(tile, widen(held.biases), groups) if held.biases else decoded


def to_float32(backend: Backend, tile: Tile) -> Array:
    """The same values, by the kernels."""
    return widen(backend.decode(tile, F32, compare=False))


def _spread(tile: QuantizedTile, grid: Array, groups: Array | None) -> Array:
    columns = np.arange(tile.columns) // tile.scales.block[1] if groups is None else groups
    return grid.take(columns, axis=1).take(np.arange(len(tile.codes)) // tile.scales.block[0], axis=0)


def first_beyond(values: Array, limit: float = np.inf) -> tuple[int, int] | None:
    """The first value that is NaN or no smaller in magnitude than the limit."""
    bad = ~(np.abs(values) < np.float64(limit))
    return divmod(int(bad.argmax()), values.shape[1]) if bad.any() else None
