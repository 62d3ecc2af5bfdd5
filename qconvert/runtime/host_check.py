"""Checking a GPU's work on the CPU.

A card compares its result with its own copy of the source, so it cannot see a fault in a copy to it or from it. Every
backend gives the same bytes, so the CPU converts some rows of each tile again, and the two must agree.
"""

import zlib
from dataclasses import replace

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, Tile
from qconvert.errors import ResourceError
from qconvert.plan.operations import Operation
from qconvert.runtime.tiles import Span

CHECKED_VALUES = 1 << 18  # of each tile; a GPU's holds 64 times as many


def check_on_host(
    backend: Backend,
    operation: Operation,
    span: Span,
    original: Tile,
    converted: Tile,
    shared: Array | None,
    importance: Array | None,
) -> None:
    """Raises ResourceError unless the CPU makes the same bytes of a band of `original` as the device has."""
    start, stop = _band(operation, span, original.shape[1])
    expected = operation.apply(backend.untallied, _rows(original, start, stop), shared, importance)
    if not np.isfinite(backend.untallied.collect().errors.ee):
        return  # the source holds a NaN or an infinity, which the conversion goes on to name
    pairs = zip(_arrays(_rows(expected, 0, stop - start)), _arrays(_rows(converted, start, stop)), strict=True)
    if not all(np.array_equal(*pair) for pair in pairs):
        raise ResourceError(
            f"The GPU's result for {operation.target.name} differs from the CPU's in rows {span.start + start:,} to "
            f"{span.start + stop - 1:,}, so the card or its driver is at fault. Run again with --device cpu."
        )


def _band(operation: Operation, span: Span, columns: int) -> tuple[int, int]:
    """The rows of a tile to check, in whole blocks. They differ from tile to tile, so that all places get checked."""
    rows = span.stop - span.start
    height = max(CHECKED_VALUES // columns // operation.block_rows, 1) * operation.block_rows
    bands = -(-rows // height)
    start = zlib.crc32(repr((operation.target.name, span)).encode()) % bands * height
    return start, min(start + height, rows)


def _rows(tile: Tile, start: int, stop: int) -> Tile:
    """Some rows of a tile, each with its own copy of its scales."""
    if isinstance(tile, FloatTile):
        return FloatTile(tile.bits[start:stop], tile.format)
    scales = tile.scales
    height, width = scales.block
    bands = np.arange(start, stop) // height
    own = replace(
        scales,
        block=(1, width),
        values=replace(scales.values, bits=scales.values.bits[bands]),
        zeros=None if scales.zeros is None else scales.zeros[bands],
    )
    return replace(tile, codes=tile.codes[start:stop], scales=own)


def _arrays(tile: Tile) -> list[Array]:
    """All that is stored of a tile."""
    if isinstance(tile, FloatTile):
        return [tile.bits]
    zeros = [] if tile.scales.zeros is None else [tile.scales.zeros]
    return [tile.codes, tile.scales.values.bits, *zeros]
