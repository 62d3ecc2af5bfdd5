"""NumPy decoding, for scales, diagnostics and the rare forms that the kernels do not take."""

from functools import cache

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, QuantizedTile, Tile
from qconvert.schemes.formats import BF16, F16, F32, Format


@cache
def _value_table(format: Format) -> Array:
    """Returns the FP32 value of every byte, as a code of a format that has at most 8 bits."""
    return np.array([format.value(code % (1 << format.bits)) for code in range(256)], np.float32)


def widen(tile: FloatTile) -> Array:
    """Returns the tile's values as FP32. If they are FP32 already, the result shares the tile's memory."""
    if tile.format == F32:
        return tile.bits.view(np.float32)
    if tile.format == F16:
        return tile.bits.view(np.float16).astype(np.float32)
    if tile.format == BF16:
        return np.left_shift(tile.bits, 16, dtype=np.uint32).view(np.float32)
    return _value_table(tile.format).take(tile.bits)


def as_tile(values: Array) -> FloatTile:
    """Returns a matrix of numbers as an FP32 tile."""
    return FloatTile(np.ascontiguousarray(values, np.float32).view(np.uint32), F32)


def decode(tile: Tile, groups: Array | None = None, divides: bool = False) -> Array:
    """Returns any tile's values as FP32, finite or not.

    `groups` gives each column's block, as GPTQ's `g_idx` does. With `divides`, codes are divided by their scales.
    """
    if isinstance(tile, FloatTile):
        return widen(tile)
    scales = tile.scales
    levels = _value_table(tile.element).take(_one_code_a_byte(tile))
    if scales.zeros is not None:
        levels -= _for_each_value(tile, scales.zeros.astype(np.float32) - tile.element.midpoint, groups)
    if scales.biases:
        levels += tile.element.midpoint
    with np.errstate(all="ignore"):
        block_scales = widen(scales.values)
        global_scale = np.float32(1) if scales.global_scale is None else scales.global_scale
        combined = block_scales / global_scale if scales.global_divides else block_scales * global_scale
        steps = _for_each_value(tile, combined, groups)
        values: Array = levels / steps if divides else levels * steps
        if scales.biases:
            values = values + _for_each_value(tile, widen(scales.biases), groups)
    return values


def to_float32(backend: Backend, tile: Tile) -> Array:
    """Returns the values that `decode` gives, by the faster kernels. They hold until the backend next decodes."""
    return widen(backend.decode(tile, F32, compare=False))


def _one_code_a_byte(tile: QuantizedTile) -> Array:
    if tile.element.bits != 4:
        return tile.codes
    nibbles = np.stack((tile.codes & 15, tile.codes >> 4), axis=-1)
    return nibbles.reshape(len(tile.codes), -1)[:, : tile.columns]


def _for_each_value(tile: QuantizedTile, grid: Array, groups: Array | None) -> Array:
    """Expands a grid with one number for each block to the shape of the tile."""
    block_height, block_width = tile.scales.block
    grid_columns = np.arange(tile.columns) // block_width if groups is None else groups
    grid_rows = np.arange(len(tile.codes)) // block_height
    return grid.take(grid_columns, axis=1).take(grid_rows, axis=0)


def first_beyond(values: Array, limit: float = np.inf) -> tuple[int, int] | None:
    """Returns the row and column of the first value that is NaN or no smaller in magnitude than the limit."""
    is_beyond = ~(np.abs(values) < np.float64(limit))
    if not is_beyond.any():
        return None
    row, column = divmod(int(is_beyond.argmax()), values.shape[1])
    return row, column
