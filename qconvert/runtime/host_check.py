"""Checking a GPU's work on the CPU.

A card compares its result with its own copy of the source, so it cannot see a fault in a copy to it or from it. Every
backend gives the same bytes, so the CPU converts some rows of each tile again, and the two must agree.
"""

import zlib

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, Tile
from qconvert.errors import ResourceError
from qconvert.plan.operations import Operation
from qconvert.runtime.tiles.cutting import Span
from qconvert.runtime.tiles.selection import select_rows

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
    band = _band_to_check(operation, span, columns=original.shape[1])
    expected = operation.apply(backend.untallied, select_rows(original, band), shared, importance)
    if not np.isfinite(backend.untallied.collect().errors.ee):
        return  # the source holds a NaN or an infinity, which the conversion goes on to name
    on_cpu = _stored_arrays(select_rows(expected, slice(None)))  # with scales for each row, like the other side
    on_device = _stored_arrays(select_rows(converted, band))
    if all(np.array_equal(first, second) for first, second in zip(on_cpu, on_device, strict=True)):
        return
    first_row = span.start + band.start
    last_row = span.start + band.stop - 1
    raise ResourceError(
        f"The GPU's result for {operation.target.name} differs from the CPU's in rows {first_row:,} to "
        f"{last_row:,}, so the card or its driver is at fault. Run again with --device cpu."
    )


def _band_to_check(operation: Operation, span: Span, columns: int) -> slice:
    """Picks rows of a tile, in whole blocks. They differ from tile to tile, so that all places get checked."""
    rows = span.stop - span.start
    blocks = max(CHECKED_VALUES // columns // operation.block_rows, 1)
    height = blocks * operation.block_rows
    band_count = -(-rows // height)
    tile_hash = zlib.crc32(repr((operation.target.name, span)).encode())
    start = tile_hash % band_count * height
    return slice(start, min(start + height, rows))


def _stored_arrays(tile: Tile) -> list[Array]:
    """Returns a tile's values, or its codes, scales and any zero points."""
    if isinstance(tile, FloatTile):
        return [tile.bits]
    arrays = [tile.codes, tile.scales.values.bits]
    if tile.scales.zeros is not None:
        arrays.append(tile.scales.zeros)
    return arrays
