"""How much each column matters to a search. It is computed on the host, so it is the same on every backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from qconvert.backends.base import Array, Backend
from qconvert.backends.cpu.operands import LANES
from qconvert.io.store import Store
from qconvert.plan.operations import Importance, Operation, Quantize
from qconvert.runtime import numpy_decoding
from qconvert.runtime.passes import map_tiles
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles.cutting import Span, spans
from qconvert.runtime.tiles.read_tiles import read_tile
from qconvert.runtime.tiles.small_tensors import read_numbers
from qconvert.weights.weight import View, geometry_of

# No column counts for less than this share of its block's heaviest, so none is clipped for nothing.
FLOOR = 1e-4
TILE_VALUES = 1 << 19  # small enough to stay in cache between reading and summing


@dataclass
class _Feeder:
    """A weight whose output channels are the input columns of another."""

    view: View
    input_squares: Array | None  # the estimated mean square of each of the feeder's inputs; None for equal ones
    output_squares: list[Array] = field(default_factory=list)  # the same for its outputs, a piece from each tile


def importances(pool: Pool, store: Store, operations: Sequence[Operation]) -> list[Array | None]:
    """Returns, for each operation, a weight of at most 1 for each column, or None if all columns count alike."""
    keys = [_sharing_key(operation) for operation in operations]
    distinct = dict(zip(keys, operations, strict=True))
    all_squares = input_squares(pool, store, list(distinct.values()))
    results = {}
    for (key, operation), squares in zip(distinct.items(), all_squares, strict=True):
        results[key] = None if squares is None else _relative_to_block(operation, squares)
    return [results[key] for key in keys]


def _sharing_key(operation: Operation) -> object:
    """Returns a key that is equal for operations whose columns weigh the same, as experts' do after one norm."""
    importance = operation.importance if isinstance(operation, Quantize) else None
    if importance is None:
        return None
    if importance.own_columns:
        return id(operation)
    return id(importance), operation.scheme, geometry_of(operation.source)[2]


def input_squares(pool: Pool, store: Store, operations: Sequence[Operation]) -> list[Array | None]:
    """Returns, for each operation, the mean square of each input column: measured, or estimated from weights.

    It is None for an operation that weighs no columns, or whose estimate is not finite.
    """
    estimates = []
    tilings = []
    for number, operation in enumerate(operations):
        if isinstance(operation, Quantize) and operation.importance:
            importance = operation.importance
            gains = _squared_gains(pool, store, operation.source, importance)
            feeders = [_Feeder(view, gains) for view in importance.feeders]
            estimates.append((number, importance, gains, feeders))
            tilings += [(feeder, spans(feeder.view, TILE_VALUES)) for feeder in feeders]
    results: list[Array | None] = [None] * len(operations)
    if not estimates:
        return results
    for feeder, squares in map_tiles(pool, _output_squares_of_tile, (store,), tilings):
        feeder.output_squares.append(squares)
    for number, importance, gains, feeders in estimates:
        results[number] = _mean_squares(operations[number].source, importance, gains, feeders)
    return results


def _squared_gains(pool: Pool, store: Store, source: View, importance: Importance) -> Array | None:
    """Returns the squared gains of the norm that comes before, times the weight's column squares if those count."""
    gains = None
    if importance.gain is not None:
        with np.errstate(all="ignore"):
            gains = np.square(read_numbers(store, importance.gain.data.tensor) + np.float32(importance.gain_offset))
    if not importance.own_columns:
        return gains
    tiles = map_tiles(pool, _column_squares_of_tile, (store,), [(source, spans(source, TILE_VALUES))])
    column_squares = _floored(np.sum([squares for _, squares in tiles], axis=0))
    if gains is None:
        return column_squares
    product: Array = column_squares * _floored(gains)
    return product


def _column_squares_of_tile(backend: Backend, stores: Sequence[Store], view: View, span: Span) -> Array:
    values = numpy_decoding.to_float32(backend.untallied, read_tile(backend, stores[0], view, span))
    with np.errstate(all="ignore"):
        squares: Array = np.square(values).sum(axis=0, dtype=np.float64)
    return squares


def _output_squares_of_tile(backend: Backend, stores: Sequence[Store], feeder: _Feeder, span: Span) -> Array:
    """Returns each row's sum of squares, with each column weighed by the mean square of its input."""
    tile = read_tile(backend, stores[0], feeder.view, span)
    columns = tile.shape[1]
    column_weights = np.zeros(columns + LANES, np.float32)  # kernels read past the end
    column_weights[:columns] = 1 if feeder.input_squares is None else feeder.input_squares
    with np.errstate(all="ignore"):
        return backend.host.weighted_squares(tile, column_weights)


def _mean_squares(source: View, importance: Importance, gains: Array | None, feeders: list[_Feeder]) -> Array | None:
    """Returns the calibrated mean squares if there are any, or else an estimate from the feeders or from the gains."""
    if importance.squares is not None:
        return np.frombuffer(importance.squares, np.float32)
    estimate = gains
    outputs = [np.concatenate(feeder.output_squares) for feeder in feeders if feeder.output_squares]
    if outputs:
        with np.errstate(all="ignore"):
            product = np.prod(outputs, axis=0, dtype=np.float64)
        # With grouped queries, each of a feeder's heads serves several heads of the inputs.
        heads = product.reshape(-1, importance.head_size or len(product))
        estimate = heads.repeat(geometry_of(source)[2] // len(product), axis=0).reshape(-1)
    if estimate is None or not np.isfinite(estimate).all():  # a NaN is reported by the check of its tensor
        return None
    return _floored(estimate)


def _floored(estimate: Array) -> Array:
    """Raises an estimate to its median.

    A model often gives its largest activations small gains, so a low estimate is no sign of a quiet column.
    """
    floored: Array = np.maximum(estimate, np.median(estimate))
    return floored


def _relative_to_block(operation: Operation, squares: Array) -> Array:
    """Divides each column's mean square by the largest in its block.

    Only ratios inside a block bear on its scale, so this gives each block the search's whole range.
    """
    assert operation.scheme
    columns = len(squares)
    block_width = operation.scheme.block[1] or columns
    block_peaks = np.maximum.reduceat(squares, np.arange(0, columns, block_width))
    heaviest = block_peaks.repeat(block_width)[:columns]
    shares = np.divide(squares, heaviest, out=np.ones(columns), where=heaviest > 0)
    padded = np.pad(np.maximum(shares, FLOOR).astype(np.float32), (0, LANES))  # kernels read past the end
    return padded[:columns]
