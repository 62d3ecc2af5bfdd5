"""Reading tiles from a store.

A tile lies in a backend's reusable buffers, which `slot` names. It holds until the next read into the same slot.
"""

from dataclasses import replace

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, QuantizedTile, Scales, Tile, carrier
from qconvert.io.store import Store
from qconvert.layouts.common.reader_and_writer import misfit
from qconvert.runtime import numpy_decoding
from qconvert.runtime.tiles.cutting import Span, locate_in_members
from qconvert.runtime.tiles.lookup_decoding import look_up
from qconvert.runtime.tiles.merging import merged_rows
from qconvert.runtime.tiles.packed_rows import Matrix, read_rows
from qconvert.runtime.tiles.selection import select_blocks, select_rows
from qconvert.runtime.tiles.small_tensors import read_numbers
from qconvert.runtime.tiles.stored_forms import GLOBAL_SCALE_BYTES, data_matrix, grid_matrix, is_single
from qconvert.schemes.formats import F32
from qconvert.schemes.scheme import Scheme
from qconvert.weights.packing import Part
from qconvert.weights.weight import Slice, Stack, View, Weight, geometry_of, weights_in


def read_tile(backend: Backend, store: Store, view: View, span: Span, slot: str = "tile") -> Tile:
    """Reads a span of any view, with any adapter merged, as a tile that a backend takes."""
    if isinstance(view, Weight):
        return _read_weight(backend, store, view, span, slot)
    if isinstance(view, Slice):
        return _read_slice(backend, store, view, span, slot)
    return _read_stack(backend, store, view, span, slot)


def _read_weight(backend: Backend, store: Store, weight: Weight, span: Span, slot: str) -> Tile:
    def read_unmerged(stored: Weight, start: int, stop: int) -> Tile:
        tile = read_stored(backend, store, stored, Span(span.matrix, start, stop), slot)
        return make_regular(store, stored, tile)

    if weight.update and weight.update.terms:
        return merged_rows(backend, store, weight, read_unmerged, span, slot)
    return read_unmerged(weight, span.start, span.stop)


def _read_slice(backend: Backend, store: Store, view: Slice, span: Span, slot: str) -> Tile:
    """Reads all the rows from the slice's first to its last, and then drops those between its steps."""
    first = view.first + span.start * view.step
    last = view.first + (span.stop - 1) * view.step
    tile = _read_weight(backend, store, view.weight, Span(view.index, first, last + 1), slot)
    if view.step == 1:
        return tile
    return select_rows(tile, slice(None, None, view.step))


def _read_stack(backend: Backend, store: Store, stack: Stack, span: Span, slot: str) -> Tile:
    """Gathers rows from the stack's members. The rows of several are decoded, since each has different scales."""
    members = stack.members[span.matrix]
    if len(members) == 1:
        return read_tile(backend, store, members[0], span._replace(matrix=0), slot)
    member_numbers, member_rows = locate_in_members(stack, span.matrix, np.arange(span.start, span.stop))
    columns = geometry_of(members[0])[2]
    gathered = np.empty((span.stop - span.start, columns), np.float32)
    for number, member in enumerate(members):
        is_from_member = member_numbers == number
        wanted = member_rows[is_from_member]
        if len(wanted):
            tile = read_tile(backend, store, member, Span(0, int(wanted[0]), int(wanted[-1]) + 1), slot)
            gathered[is_from_member] = numpy_decoding.to_float32(backend.host, tile)
    return numpy_decoding.as_tile(gathered)


def read_stored(backend: Backend, store: Store, weight: Weight, span: Span, slot: str) -> Tile:
    """Reads a span with its codes and scales as they are stored. Before a backend gets it, call `make_regular`."""
    if weight.lookup:
        return numpy_decoding.as_tile(look_up(store, weight, span))
    data = _read_matrix(backend, store, data_matrix(weight), span, slot)
    if weight.scheme is None:
        assert weight.format
        return FloatTile(data.view(carrier(weight.format)), weight.format)
    columns = weight.geometry[2]
    if weight.scale is None:
        scales = Scales((len(data), columns), numpy_decoding.as_tile(np.ones((1, 1))))
    else:
        scales = _read_scales(backend, store, weight, span, slot)
    return QuantizedTile(weight.scheme.element, columns, data, scales)


def _read_matrix(backend: Backend, store: Store, matrix: Matrix, span: Span, slot: str) -> Array:
    buffer = backend.buffer(slot, (span.stop - span.start) * matrix.row_bytes)
    return read_rows(backend.host, store, matrix, span.matrix % matrix.batch, span.start, span.stop, buffer)


def _read_scales(backend: Backend, store: Store, weight: Weight, span: Span, slot: str) -> Scales:
    """Reads the scales, biases, zero points and global scale that serve a span of a quantized weight.

    If the span starts inside one block and runs into the next, each of its rows gets a copy of its block's.
    """
    scheme = weight.scheme
    format = weight.scale_format
    assert scheme and format and weight.scale
    _, rows, columns = weight.geometry
    block_height, block_width = scheme.block_shape(rows, columns)
    grid_span = Span(span.matrix, span.start // block_height, -(-span.stop // block_height))
    is_off_grid = grid_span.stop - grid_span.start > 1 and span.start % block_height > 0

    def read_grid(part: Part, bits: int, name: str) -> Array:
        grid = _read_matrix(backend, store, grid_matrix(weight, part, bits), grid_span, f"{slot}.{name}")
        if is_off_grid:
            return grid[np.arange(span.start, span.stop) // block_height - grid_span.start]
        return grid

    block = (1 if is_off_grid else block_height, block_width)
    values = FloatTile(read_grid(weight.scale, format.bits, "scales").view(carrier(format)), format)
    scales = Scales(block, values, global_divides=weight.global_divides)
    if weight.bias:
        scales.biases = FloatTile(read_grid(weight.bias, format.bits, "biases").view(carrier(format)), format)
    if weight.zero:
        scales.zeros = read_grid(weight.zero, scheme.element.bits, "zeros")
    if weight.global_scale:
        scales.global_scale = _read_global_scale(backend, store, weight.global_scale, span.matrix, slot)
    return scales


def _read_global_scale(backend: Backend, store: Store, part: Part, matrix: int, slot: str) -> Array:
    """Returns a matrix's global scale, as an array of one FP32 number."""
    index = 0 if is_single(part) else matrix
    if part.tensor.dtype != F32.dtype:
        return read_numbers(store, part.tensor)[index : index + 1]
    buffer = backend.buffer(f"{slot}.overall", GLOBAL_SCALE_BYTES)
    store.read(part.tensor.name, GLOBAL_SCALE_BYTES * index, buffer)
    return buffer.view(np.float32)


def make_regular(store: Store, weight: Weight, tile: Tile) -> Tile:
    """Returns a stored tile in a form that backends take: as it is, or decoded if kernels cannot apply its scales."""
    if isinstance(tile, FloatTile) or weight.is_regular:
        return tile
    groups = None
    if weight.groups:
        name = weight.groups.tensor.name
        groups = np.empty(tile.columns, np.int32)
        store.read(name, 0, groups.view(np.uint8))
        group_count = tile.scales.values.shape[1]
        if groups.min() < 0 or groups.max() >= group_count:
            raise misfit(name, f"it names a group outside the {group_count} that have scales")
    return numpy_decoding.as_tile(numpy_decoding.decode(tile, groups, weight.scale_divides))


def read_to_keep(backend: Backend, store: Store, view: View, span: Span, scheme: Scheme) -> QuantizedTile:
    """Reads the stored codes, unchanged, as a tile of `scheme`, which must be able to hold the view's scheme.

    The tile's scales multiply, even if the stored ones divide.
    """
    weight = weights_in(view)[0]
    if weight.scale_divides:  # `read_tile` would decode the codes
        multiplying = weight._replace(scale_divides=False)
        view = replace(view, weight=multiplying) if isinstance(view, Slice) else multiplying
    tile = read_tile(backend, store, view, span)
    assert isinstance(tile, QuantizedTile)
    if weight.scale_divides:
        with np.errstate(all="ignore"):  # verification names a scale that is not finite
            reciprocals = numpy_decoding.as_tile(np.reciprocal(numpy_decoding.widen(tile.scales.values)))
        tile = replace(tile, scales=replace(tile.scales, values=reciprocals))
    if weight.scheme_name == scheme.name:
        return tile
    return _in_smaller_blocks(tile, scheme)


def _in_smaller_blocks(tile: QuantizedTile, scheme: Scheme) -> QuantizedTile:
    """Returns the same values, with each scale repeated for every block of `scheme` that lies inside its block."""
    rows, columns = tile.shape
    block = scheme.block_shape(rows, columns)
    grid_rows = np.arange(0, rows, block[0]) // tile.scales.block[0]
    grid_columns = np.arange(0, columns, block[1]) // tile.scales.block[1]
    scales = select_blocks(tile.scales, np.ix_(grid_rows, grid_columns), block)
    if scales.zeros is None and scheme.zero_point:
        scales.zeros = np.full(scales.values.shape, scheme.element.midpoint, np.uint8)
    return replace(tile, scales=scales)
