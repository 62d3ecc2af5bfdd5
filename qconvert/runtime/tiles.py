"""Cutting weights into tiles of whole rows, and moving tiles between stores and backends."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, QuantizedTile, Scales, Tile, carrier
from qconvert.errors import Finding
from qconvert.io.header import Tensor
from qconvert.io.store import Store
from qconvert.layouts.common.interfaces import misfit
from qconvert.runtime import numpy_decoding
from qconvert.runtime.lookup_decoding import look_up
from qconvert.runtime.merging import merged_rows
from qconvert.runtime.packed_rows import ROW_ALIGNMENT, Matrix, is_direct, read_rows, write_rows
from qconvert.schemes.formats import BY_DTYPE, E8M0, F32, Format
from qconvert.schemes.scheme import Scheme
from qconvert.weights.packing import PLAIN, SIGNED, Part
from qconvert.weights.weight import Slice, Stack, View, Weight, dense, geometry_of, weights_in

# A transposed tensor is read in one run a stored row, so its tiles are taller, to keep the runs long.
TRANSPOSED_TILE_VALUES = 1 << 22


class Span(NamedTuple):
    """Rows of one matrix in a batch."""

    matrix: int
    start: int
    stop: int


def as_bytes(tensor: Tensor) -> Weight:
    """A column of its bytes, so that a span counts those."""
    return dense(Tensor(tensor.name, str(E8M0.dtype), (tensor.nbytes, 1)))


def form_of(view: View) -> Hashable | None:
    """Equal for views that differ only in their names. None if a glance shows that it has no `plain_rows`."""
    if not isinstance(view, Weight):
        inner = isinstance(view, Slice) and view.step == 1 and form_of(view.weight)
        return (inner, view.index, view.first, view.rows) if inner and isinstance(view, Slice) else None
    scheme = view.scheme and (
        view.scheme.element,
        view.scheme.block,
        view.scheme.scale_format,
        view.scheme.affine,
        view.zero is None,
    )
    form: list[Hashable] = [view.shape, scheme, view.scale is None, view.global_divides]
    for part in view.parts:
        if part.packing not in (PLAIN, SIGNED):
            return None
        form += (part.tensor.dtype, part.tensor.shape, part.packing.signed)
    return None if view.scale_divides or view.groups or view.transposed or view.update or view.lookup else tuple(form)


def plain_rows(view: View) -> int:
    """If kernels can read and write its tiles as they are stored, the rows on which tiles must start; or else 0."""
    weight = weights_in(view)[0]
    if weight.scheme is None:
        return int(is_direct(_data(weight)))
    height, format = weight.scheme.block[0] or 1, weight.scale_format
    if not (weight.scale and format and weight.is_regular and ROW_ALIGNMENT % height == 0):
        return 0
    matrices = [_data(weight), *(_grid(weight, part, format.bits) for part in (weight.scale, weight.bias) if part)]
    matrices += [_grid(weight, weight.zero, weight.scheme.element.bits)] if weight.zero else []
    narrow_global = weight.global_scale and weight.global_scale.tensor.dtype != F32.dtype
    off_grid = isinstance(view, Slice) and view.first % height
    return height if all(map(is_direct, matrices)) and not (narrow_global or off_grid) else 0


def spans(view: View, tile_values: int, other: View | None = None, block_rows: int = 1) -> Iterator[Span]:
    """Tiles for a view and its counterpart. They start on whole blocks, and wherever `other` may be written."""
    batch, rows, columns = geometry_of(view)
    if not (rows and columns):
        return
    alignment = block_rows
    for weight in (weights_in(view)[0], weights_in(other or view)[0]):
        if weight.data.packing.transposed:
            tile_values = max(tile_values, TRANSPOSED_TILE_VALUES)
        if any(
            part and (part.packing.across or part.packing.swizzled) for part in (weight.data, weight.scale, weight.zero)
        ):
            alignment = block_rows * ROW_ALIGNMENT
    height = max(tile_values // columns, 1)
    height -= height % ROW_ALIGNMENT if height > ROW_ALIGNMENT else 0
    height = max(height - height % alignment, alignment)
    for matrix in range(batch):
        for start in range(0, rows, height):
            yield Span(matrix, start, min(start + height, rows))


def position(view: View, span: Span, row: int, column: int) -> str:
    """Where a tile's element lies in the stored tensor, for a message."""
    weight, matrix, row = weights_in(view)[0], span.matrix, span.start + row
    if isinstance(view, Stack):
        members = view.members[matrix]
        place, row = divmod(row, len(members))[::-1] if view.interleaved else divmod(row, geometry_of(members[0])[1])
        return position(members[place], Span(0, row, row + 1), 0, column)
    if isinstance(view, Slice):
        matrix, row = view.index, view.first + row * view.step
    _, rows, columns = weight.geometry
    flat = matrix * rows * columns + (column * rows + row if weight.transposed else row * columns + column)
    return f"{weight.name}{[int(index) for index in np.unravel_index(flat, weight.shape)]}"


def read_tile(backend: Backend, store: Store, view: View, span: Span, slot: str = "tile") -> Tile:
    if isinstance(view, Weight):
        return _read_weight(backend, store, view, span, slot)
    if isinstance(view, Slice):
        first, last = view.first + span.start * view.step, view.first + (span.stop - 1) * view.step
        tile = _read_weight(backend, store, view.weight, Span(view.index, first, last + 1), slot)
        return tile if view.step == 1 else _every(tile, view.step)
    members, rows = view.members[span.matrix], np.arange(span.start, span.stop)
    if len(members) == 1:
        return read_tile(backend, store, members[0], span._replace(matrix=0), slot)
    _, height, columns = geometry_of(members[0])
    places, inner = np.divmod(rows, len(members))[::-1] if view.interleaved else np.divmod(rows, height)
    gathered = np.empty((len(rows), columns), np.float32)
    for place, member in enumerate(members):
        if len(wanted := inner[places == place]):
            tile = read_tile(backend, store, member, Span(0, int(wanted[0]), int(wanted[-1]) + 1), slot)
            gathered[places == place] = numpy_decoding.to_float32(backend.host, tile)
    return numpy_decoding.as_tile(gathered)


def read_to_keep(backend: Backend, store: Store, view: View, span: Span, scheme: Scheme) -> QuantizedTile:
    """The stored codes as a tile of `scheme`, which includes the view's own. Its scales multiply."""
    weight = weights_in(view)[0]
    if weight.scale_divides:
        plain = weight._replace(scale_divides=False)
        view = replace(view, weight=plain) if isinstance(view, Slice) else plain
    tile = read_tile(backend, store, view, span)
    assert isinstance(tile, QuantizedTile)
    if weight.scale_divides:
        with np.errstate(all="ignore"):  # verification names a scale that is not finite
            turned = numpy_decoding.as_tile(np.reciprocal(numpy_decoding.widen(tile.scales.values)))
        tile = replace(tile, scales=replace(tile.scales, values=turned))
    return tile if weight.scheme_name == scheme.name else _in_smaller_blocks(tile, scheme)


def _in_smaller_blocks(tile: QuantizedTile, scheme: Scheme) -> QuantizedTile:
    """The same values, with each scale repeated for every block of the scheme that lies inside its own."""
    scales, block = tile.scales, scheme.block_shape(*tile.shape)
    rows = np.arange(0, tile.shape[0], block[0]) // scales.block[0]
    columns = np.arange(0, tile.shape[1], block[1]) // scales.block[1]
    repeated = np.ix_(rows, columns)
    steps = replace(scales.values, bits=scales.values.bits[repeated])
    biases = scales.biases and replace(scales.biases, bits=scales.biases.bits[repeated])
    zeros = None
    if scales.zeros is not None:
        zeros = scales.zeros[repeated]
    elif scheme.zero_point:
        zeros = np.full(steps.shape, scheme.element.midpoint, np.uint8)
    return replace(tile, scales=replace(scales, block=block, values=steps, zeros=zeros, biases=biases))


def read_numbers(store: Store, tensor: Tensor) -> Array:
    """A whole small float tensor, flat, as FP32."""
    raw, format = np.empty(tensor.nbytes, np.uint8), BY_DTYPE[tensor.dtype]
    store.read(tensor.name, 0, raw)
    return numpy_decoding.widen(FloatTile(raw.view(carrier(format)), format))


def wrong_constants(store: Store, weight: Weight) -> Iterator[Finding]:
    """Companions, such as a stored shape, that do not hold what the weight was read as having."""
    for tensor, _, content in weight.extras:
        if content is not None:
            store.read(tensor.name, 0, held := bytearray(tensor.nbytes))
            if held != content:
                yield misfit(tensor.name, "its content does not fit the weight").finding


def _data(weight: Weight) -> Matrix:
    format = weight.format
    assert format
    return Matrix(weight.data, *weight.geometry, format.bits, nibbles=format.bits == 4)


def _grid(weight: Weight, part: Part, bits: int) -> Matrix:
    assert weight.scheme
    batch, rows, columns = weight.geometry
    return Matrix(part, 1 if is_single(part) else batch, *weight.scheme.grid(rows, columns), bits)


def is_single(part: Part) -> bool:
    """Whether it holds one number, which then serves every matrix of a batch."""
    return all(size == 1 for size in part.tensor.shape)


def _read(backend: Backend, store: Store, matrix: Matrix, span: Span, slot: str) -> Array:
    buffer = backend.buffer(slot, (span.stop - span.start) * matrix.row_bytes)
    return read_rows(backend.host, store, matrix, span.matrix % matrix.batch, span.start, span.stop, buffer)


def _write(backend: Backend, store: Store, matrix: Matrix, index: int, start: int, rows: Array) -> None:
    write_rows(backend.host, store, matrix, index % matrix.batch, start, rows.view(np.uint8))


def read_stored(backend: Backend, store: Store, weight: Weight, span: Span, slot: str) -> Tile:
    """The tile as it is stored. If the weight is not regular, `regular` must follow."""
    if weight.lookup:
        return numpy_decoding.as_tile(look_up(store, weight, span.matrix, span.start, span.stop))
    scheme, data = weight.scheme, _read(backend, store, _data(weight), span, slot)
    if scheme is None:
        assert weight.format
        return FloatTile(data.view(carrier(weight.format)), weight.format)
    _, rows, columns = weight.geometry
    block, format = scheme.block_shape(rows, columns), weight.scale_format
    if weight.scale is None or format is None:
        return QuantizedTile(
            scheme.element, columns, data, Scales((len(data), columns), numpy_decoding.as_tile(np.ones((1, 1))))
        )
    bands = Span(span.matrix, span.start // block[0], -(-span.stop // block[0]))

    def grid(part: Part, bits: int, name: str) -> Array:
        """If the tile starts inside a block, each row gets its own."""
        held = _read(backend, store, _grid(weight, part, bits), bands, f"{slot}.{name}")
        return held[np.arange(span.start, span.stop) // block[0] - bands.start] if is_off_grid else held

    is_off_grid = bands.stop - bands.start > 1 and span.start % block[0] > 0
    scales, biases = (
        FloatTile(grid(part, format.bits, name).view(carrier(format)), format) if part else None
        for name, part in (("scales", weight.scale), ("biases", weight.bias))
    )
    assert scales
    zeros = grid(weight.zero, scheme.element.bits, "zeros") if weight.zero else None
    overall = None
    if part := weight.global_scale:
        index = 0 if is_single(part) else span.matrix
        if part.tensor.dtype == F32.dtype:
            store.read(part.tensor.name, 4 * index, overall := backend.buffer(f"{slot}.overall", 4))
        else:
            overall = read_numbers(store, part.tensor)[index : index + 1]
        overall = overall.view(np.float32)
    held = Scales((1, block[1]) if is_off_grid else block, scales, zeros, overall, weight.global_divides, biases)
    return QuantizedTile(scheme.element, columns, data, held)


def regular(store: Store, weight: Weight, tile: Tile) -> Tile:
    """A tile that a backend takes."""
    if isinstance(tile, FloatTile) or weight.is_regular:
        return tile
    groups = None
    if weight.groups:
        groups = np.empty(tile.columns, np.int32)
        store.read(weight.groups.tensor.name, 0, groups.view(np.uint8))
        if groups.min() < 0 or groups.max() >= (count := tile.scales.values.shape[1]):
            raise misfit(weight.groups.tensor.name, f"it names a group outside the {count} that have scales")
    return numpy_decoding.as_tile(numpy_decoding.decode(tile, groups, weight.scale_divides))


def _read_weight(backend: Backend, store: Store, weight: Weight, span: Span, slot: str) -> Tile:
    def read(stored: Weight, start: int, stop: int) -> Tile:
        return regular(store, stored, read_stored(backend, store, stored, Span(span.matrix, start, stop), slot))

    if weight.update and weight.update.terms:
        return merged_rows(backend, store, weight, read, span, slot)
    return read(weight, span.start, span.stop)


def _every(tile: Tile, step: int) -> Tile:
    if isinstance(tile, FloatTile):
        return FloatTile(tile.bits[::step].copy(), tile.format)
    scales = tile.scales
    bands = np.arange(0, len(tile.codes), step) // scales.block[0]
    each, zeros = (
        replace(scales.values, bits=scales.values.bits[bands]),
        None if scales.zeros is None else scales.zeros[bands],
    )
    biases = scales.biases and replace(scales.biases, bits=scales.biases.bits[bands])
    scales = replace(scales, block=(1, scales.block[1]), values=each, zeros=zeros, biases=biases)
    return replace(tile, codes=tile.codes[::step].copy(), scales=scales)


def write_tile(backend: Backend, store: Store, weight: Weight, span: Span, tile: Tile) -> None:
    _write(
        backend, store, _data(weight), span.matrix, span.start, tile.bits if isinstance(tile, FloatTile) else tile.codes
    )
    if isinstance(tile, QuantizedTile):
        write_scales(backend, store, weight, span, tile.scales)


def write_scales(backend: Backend, store: Store, weight: Weight, span: Span, scales: Scales) -> None:
    """A number that serves every row is written by every tile, so that all tiles do the same."""
    scheme, format = weight.scheme, weight.scale_format
    assert scheme and format and weight.scale and format in (scales.values.format, F32)  # kept, or widened
    if weight.scale.tensor.nbytes:
        first, count = (span.start // scheme.block[0], None) if scheme.block[0] else (0, 1)
        biases = scales.biases or (
            _as_biases(backend, scales, scheme.element.midpoint, format) if weight.bias else None
        )
        for part, grid in ((weight.scale, scales.values), (weight.bias, biases)):
            if part and grid:
                stored = grid.bits if grid.format == format else numpy_decoding.widen(grid)
                _write(backend, store, _grid(weight, part, format.bits), span.matrix, first, stored[:count])
        if weight.zero and scales.zeros is not None:
            matrix = _grid(weight, weight.zero, scheme.element.bits)
            _write(backend, store, matrix, span.matrix, first, scales.zeros[:count])
    if weight.global_scale and (value := scales.global_scale) is not None:
        value = value if scales.global_divides == weight.global_divides else np.reciprocal(value)
        offset = 0 if is_single(weight.global_scale) else 4 * span.matrix
        store.write(weight.global_scale.tensor.name, offset, value.view(np.uint8))


def _as_biases(backend: Backend, scales: Scales, midpoint: int, format: Format) -> FloatTile:
    """Those that stand for the zero points."""
    zeros = np.float32(midpoint) if scales.zeros is None else scales.zeros
    return backend.untallied.decode(numpy_decoding.as_tile(-numpy_decoding.widen(scales.values) * zeros), format, False)
