"""Cutting a weight into tiles of whole rows, and finding a tile's element in the stored tensor again."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from qconvert.backends.base import Array
from qconvert.io.header import Tensor
from qconvert.runtime.tiles.packed_rows import ROW_ALIGNMENT
from qconvert.schemes.formats import E8M0
from qconvert.weights.weight import Slice, Stack, View, Weight, dense, geometry_of, weights_in

Rows = TypeVar("Rows", int, Array)

# A transposed tensor takes one read for each stored row, so its tiles are taller, to keep those reads long.
TRANSPOSED_TILE_VALUES = 1 << 22
# A tile of a tensor's bytes starts on a multiple of this, so that it splits no value of any dtype.
BYTE_ALIGNMENT = 8


class Span(NamedTuple):
    """The place of a tile: the rows from `start` up to `stop`, of one matrix in a weight's batch."""

    matrix: int
    start: int
    stop: int


def as_bytes(tensor: Tensor) -> Weight:
    """Returns the tensor as a weight of one column of bytes, so that the rows of its spans count bytes."""
    return dense(Tensor(tensor.name, str(E8M0.dtype), (tensor.nbytes, 1)))


def spans(view: View, tile_values: int, counterpart: View | None = None, block_rows: int = 1) -> Iterator[Span]:
    """Cuts a view into tiles of about `tile_values` values.

    Each tile starts on a multiple of `block_rows`, and on a row where both the view and its counterpart may be written.
    The counterpart has the same geometry, and is what the view is converted to or compared with.
    """
    batch, rows, columns = geometry_of(view)
    if not (rows and columns):
        return
    alignment = block_rows
    for weight in (weights_in(view)[0], weights_in(counterpart or view)[0]):
        if weight.data.packing.transposed:
            tile_values = max(tile_values, TRANSPOSED_TILE_VALUES)
        if _packs_rows_together(weight):
            alignment = block_rows * ROW_ALIGNMENT
    height = max(tile_values // columns, 1)
    if height > ROW_ALIGNMENT:
        height -= height % ROW_ALIGNMENT
    height = max(height - height % alignment, alignment)
    for matrix in range(batch):
        for start in range(0, rows, height):
            yield Span(matrix, start, min(start + height, rows))


def _packs_rows_together(weight: Weight) -> bool:
    """Whether several rows share a stored word or a swizzled tile, so that they cannot be written apart."""
    parts = (weight.data, weight.scale, weight.zero)
    return any(part.packing.across or part.packing.swizzled for part in parts if part)


def locate_in_members(stack: Stack, matrix: int, rows: Rows) -> tuple[Rows, Rows]:
    """Returns, for rows of one matrix in a stack, which member holds each, and which row of that member it is."""
    members = stack.members[matrix]
    if stack.interleaved:
        return rows % len(members), rows // len(members)
    member_height = geometry_of(members[0])[1]
    return rows // member_height, rows % member_height


def position(view: View, span: Span, row: int, column: int) -> str:
    """Spells where a tile's element lies in the stored tensor, such as `up_proj.weight[3, 17]`, for a message."""
    matrix = span.matrix
    row += span.start
    if isinstance(view, Stack):
        member, member_row = locate_in_members(view, matrix, row)
        return position(view.members[matrix][member], Span(0, member_row, member_row + 1), 0, column)
    if isinstance(view, Slice):
        matrix = view.index
        row = view.first + row * view.step
    weight = weights_in(view)[0]
    _, rows, columns = weight.geometry
    within_matrix = column * rows + row if weight.transposed else row * columns + column
    return f"{weight.name}{tensor_index(matrix * rows * columns + within_matrix, weight.shape)}"


def tensor_index(flat_index: int, shape: tuple[int, ...]) -> list[int]:
    """Returns the index along each axis of the value that is number `flat_index` in a tensor of this shape."""
    return [int(index) for index in np.unravel_index(flat_index, shape)]
