"""Writing tiles into a store."""

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, Scales, Tile
from qconvert.io.store import Store
from qconvert.runtime import numpy_decoding
from qconvert.runtime.tiles.cutting import Span
from qconvert.runtime.tiles.packed_rows import Matrix, write_rows
from qconvert.runtime.tiles.stored_forms import GLOBAL_SCALE_BYTES, data_matrix, grid_matrix, is_single
from qconvert.schemes.formats import F32, Format
from qconvert.weights.packing import Part
from qconvert.weights.weight import Weight


def write_tile(backend: Backend, store: Store, weight: Weight, span: Span, tile: Tile) -> None:
    """Writes a tile's values, or its codes and scales, to their span of the weight's tensors."""
    if isinstance(tile, FloatTile):
        _write_matrix(backend, store, data_matrix(weight), span.matrix, span.start, tile.bits)
    else:
        _write_matrix(backend, store, data_matrix(weight), span.matrix, span.start, tile.codes)
        write_scales(backend, store, weight, span, tile.scales)


def write_scales(backend: Backend, store: Store, weight: Weight, span: Span, scales: Scales) -> None:
    """Writes a span's scales, biases, zero points and global scale.

    A number that serves every row is written by every tile, so that all tiles make the same calls and can be replayed.
    """
    assert weight.scale and weight.scale_format in (scales.values.format, F32)  # kept, or widened
    if weight.scale.tensor.nbytes:
        _write_grids(backend, store, weight, span, scales)
    if weight.global_scale and scales.global_scale is not None:
        value = scales.global_scale
        if scales.global_divides != weight.global_divides:
            value = np.reciprocal(value)
        offset = 0 if is_single(weight.global_scale) else GLOBAL_SCALE_BYTES * span.matrix
        store.write(weight.global_scale.tensor.name, offset, value.view(np.uint8))


def _write_grids(backend: Backend, store: Store, weight: Weight, span: Span, scales: Scales) -> None:
    """Writes the parts that have one field for each block."""
    scheme = weight.scheme
    format = weight.scale_format
    assert scheme and format and weight.scale
    block_height = scheme.block[0]

    def write_grid(part: Part, bits: int, grid: Array) -> None:
        matrix = grid_matrix(weight, part, bits)
        if block_height:
            _write_matrix(backend, store, matrix, span.matrix, span.start // block_height, grid)
        else:  # a block spans all the rows, so the stored grid has only one
            _write_matrix(backend, store, matrix, span.matrix, 0, grid[:1])

    write_grid(weight.scale, format.bits, _as_stored(scales.values, format))
    if weight.bias:
        biases = scales.biases or _zero_points_as_biases(backend, scales, scheme.element.midpoint, format)
        write_grid(weight.bias, format.bits, _as_stored(biases, format))
    if weight.zero and scales.zeros is not None:
        write_grid(weight.zero, scheme.element.bits, scales.zeros)


def _write_matrix(backend: Backend, store: Store, matrix: Matrix, index: int, start: int, rows: Array) -> None:
    write_rows(backend.host, store, matrix, index % matrix.batch, start, rows.view(np.uint8))


def _as_stored(grid: FloatTile, format: Format) -> Array:
    """Returns the grid's numbers in `format`, which is either the one that they have or FP32."""
    return grid.bits if grid.format == format else numpy_decoding.widen(grid)


def _zero_points_as_biases(backend: Backend, scales: Scales, midpoint: int, format: Format) -> FloatTile:
    """Returns the biases, −scale × zero point, with which an affine scheme gives the same values."""
    zeros = np.float32(midpoint) if scales.zeros is None else scales.zeros
    biases = -numpy_decoding.widen(scales.values) * zeros
    return backend.untallied.decode(numpy_decoding.as_tile(biases), format, compare=False)
