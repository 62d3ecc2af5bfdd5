"""Taking some rows of a tile, or some blocks of its scales, as a new tile."""

from dataclasses import replace

import numpy as np

from qconvert.backends.base import Array, FloatTile, Scales, Tile


def select_rows(tile: Tile, rows: slice) -> Tile:
    """Returns those rows, C-contiguous. Each has a copy of its scales, so the rows need not be whole blocks."""
    if isinstance(tile, FloatTile):
        return FloatTile(np.ascontiguousarray(tile.bits[rows]), tile.format)
    block_height, block_width = tile.scales.block
    block_of_each_row = np.arange(len(tile.codes))[rows] // block_height
    scales = select_blocks(tile.scales, block_of_each_row, block=(1, block_width))
    return replace(tile, codes=np.ascontiguousarray(tile.codes[rows]), scales=scales)


def select_blocks(scales: Scales, index: Array | tuple[Array, ...], block: tuple[int, int]) -> Scales:
    """Indexes the grids of scales, zero points and biases alike. The result has blocks of the shape `block`."""
    selected = replace(scales, block=block, values=FloatTile(scales.values.bits[index], scales.values.format))
    if scales.zeros is not None:
        selected.zeros = scales.zeros[index]
    if scales.biases:
        selected.biases = FloatTile(scales.biases.bits[index], scales.biases.format)
    return selected
