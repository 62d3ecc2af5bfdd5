"""Cutting weights into tiles of whole rows, and moving tiles between stores and backends."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, QuantizedTile, Tile, carrier
from qconvert.errors import Finding
from qconvert.layouts.base import misfit
from qconvert.layouts.packing import Part
from qconvert.layouts.weight import Slice, Stack, View, Weight, geometry_of, weights_in
from qconvert.runtime import values
from qconvert.runtime.packing import ROW_ALIGNMENT, Matrix, read_rows, write_rows
from qconvert.schemes.formats import BY_DTYPE, F32, Format
from qconvert.storage.header import Tensor
from qconvert.storage.store import Store

# A transposed tensor is read in one run a stored row, so its tiles are taller, to keep the runs long.
TRANSPOSED_TILE_VALUES = 1 << 22


class Span(NamedTuple):
    """Rows of one matrix in a batch."""

    matrix: int
    start: int
    stop: int


Item = tuple[int, Span]  # a task's number, and some of its rows or, for a copy, its bytes


def byte_spans(size: int, tile_values: int) -> list[Span]:
    step = 2 * (tile_values + -tile_values % 8)
    return [Span(0, start, min(start + step, size)) for start in range(0, size, step)]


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
        place, row = divmod(row, len(members))[::-1] if view.interleaved else divmod(row, members[0].geometry[1])
        weight, matrix = members[place], 0
    elif isinstance(view, Slice):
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
    places, inner = np.divmod(rows, len(members))[::-1] if view.interleaved else np.divmod(rows, members[0].geometry[1])
    gathered = np.empty((len(rows), members[0].geometry[2]), np.float32)
    for place, member in enumerate(members):
        if len(wanted := inner[places == place]):
            tile = _read_weight(backend, store, member, Span(0, int(wanted[0]), int(wanted[-1]) + 1), slot)
            gathered[places == place] = values.to_float32(backend, tile)
    return values.as_tile(gathered)


def read_to_keep(backend: Backend, store: Store, view: View, span: Span) -> Tile:
    """The stored codes, with scales that multiply."""
    weight = weights_in(view)[0]
    if not weight.scale_divides:
        return read_tile(backend, store, view, span)
    plain = weight._replace(scale_divides=False)
    tile = read_tile(backend, store, replace(view, weight=plain) if isinstance(view, Slice) else plain, span)
    assert isinstance(tile, QuantizedTile)
    with np.errstate(all="ignore"):  # verification names a scale that is not finite
        return replace(tile, scales=values.as_tile(np.reciprocal(values.widen(tile.scales))))


def read_numbers(store: Store, tensor: Tensor) -> Array:
    """A whole small float tensor, flat, as FP32."""
    raw, format = np.empty(tensor.nbytes, np.uint8), BY_DTYPE[tensor.dtype]
    store.read(tensor.name, 0, raw)
    return values.widen(FloatTile(raw.view(carrier(format)), format))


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
    return read_rows(store, matrix, span.matrix % matrix.batch, span.start, span.stop, buffer)


def read_stored(backend: Backend, store: Store, weight: Weight, span: Span, slot: str) -> Tile:
    """The tile as it is stored. If the weight is not regular, `regular` must follow."""
    scheme, data = weight.scheme, _read(backend, store, _data(weight), span, slot)
    if scheme is None:
        assert weight.format
        return FloatTile(data.view(carrier(weight.format)), weight.format)
    _, rows, columns = weight.geometry
    block, format = scheme.block_shape(rows, columns), weight.scale_format
    if weight.scale is None or format is None:
        return QuantizedTile(scheme.element, columns, data, (len(data), columns), values.as_tile(np.ones((1, 1))))
    bands = Span(span.matrix, span.start // block[0], -(-span.stop // block[0]))
    scales = _read(backend, store, _grid(weight, weight.scale, format.bits), bands, f"{slot}.scales").view(
        carrier(format)
    )
    zeros = None
    if weight.zero:
        zeros = _read(backend, store, _grid(weight, weight.zero, scheme.element.bits), bands, f"{slot}.zeros")
    if len(scales) > 1 and span.start % block[0]:  # the tile starts inside a block, so give each row its own
        each = np.arange(span.start, span.stop) // block[0] - bands.start
        scales, zeros, block = scales[each], None if zeros is None else zeros[each], (1, block[1])
    global_scale = 1.0
    if weight.global_scale:
        numbers = read_numbers(store, weight.global_scale.tensor)
        global_scale = float(numbers[span.matrix % len(numbers)])
    return QuantizedTile(
        scheme.element, columns, data, block, FloatTile(scales, format), zeros, global_scale, weight.global_divides
    )


def regular(store: Store, weight: Weight, tile: Tile) -> Tile:
    """A tile that a backend takes."""
    if isinstance(tile, FloatTile) or weight.is_regular:
        return tile
    groups = None
    if weight.groups:
        groups = np.empty(tile.columns, np.int32)
        store.read(weight.groups.tensor.name, 0, groups.view(np.uint8))
        if groups.min() < 0 or groups.max() >= tile.scales.shape[1]:
            raise misfit(
                weight.groups.tensor.name, f"it names a group outside the {tile.scales.shape[1]} that have scales"
            )
    return values.as_tile(values.decode(tile, groups, weight.scale_divides))


def _read_weight(backend: Backend, store: Store, weight: Weight, span: Span, slot: str) -> Tile:
    return regular(store, weight, read_stored(backend, store, weight, span, slot))


def _every(tile: Tile, step: int) -> Tile:
    if isinstance(tile, FloatTile):
        return FloatTile(tile.bits[::step].copy(), tile.format)
    bands = np.arange(0, len(tile.codes), step) // tile.block[0]
    return replace(
        tile,
        codes=tile.codes[::step].copy(),
        block=(1, tile.block[1]),
        scales=FloatTile(tile.scales.bits[bands], tile.scales.format),
        zeros=None if tile.zeros is None else tile.zeros[bands],
    )


def write_tile(store: Store, weight: Weight, span: Span, tile: Tile) -> None:
    if isinstance(tile, FloatTile):
        write_rows(store, _data(weight), span.matrix, span.start, tile.bits.view(np.uint8))
        return
    write_rows(store, _data(weight), span.matrix, span.start, tile.codes)
    write_scales(store, weight, span, tile)


def write_scales(store: Store, weight: Weight, span: Span, tile: QuantizedTile) -> None:
    scheme, format = weight.scheme, weight.scale_format
    assert scheme and format and weight.scale
    height = scheme.block[0]
    if (height or span.start == 0) and weight.scale.tensor.nbytes:
        first, count = (span.start // height, None) if height else (0, 1)
        matrix = _grid(weight, weight.scale, format.bits)
        write_rows(
            store, matrix, span.matrix % matrix.batch, first, _stored_as(tile.scales, format)[:count].view(np.uint8)
        )
        if weight.zero and tile.zeros is not None:
            matrix = _grid(weight, weight.zero, scheme.element.bits)
            write_rows(store, matrix, span.matrix % matrix.batch, first, tile.zeros[:count])
    if weight.global_scale and span.start == 0:
        value = np.array([tile.global_scale], np.float32)
        value = value if tile.global_divides == weight.global_divides else np.reciprocal(value)
        offset = 0 if is_single(weight.global_scale) else 4 * span.matrix
        store.write(weight.global_scale.tensor.name, offset, value.view(np.uint8))


def _stored_as(scales: FloatTile, format: Format) -> Array:
    """Scales are only ever kept or widened."""
    assert format in (scales.format, F32)
    return scales.bits if scales.format == format else values.widen(scales)
