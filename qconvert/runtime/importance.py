"""How much each column matters to a search. It is computed on the host, so it is the same on every backend."""

from collections.abc import Sequence

import numpy as np

from qconvert.backends.base import Array, Backend
from qconvert.backends.cpu.operands import LANES
from qconvert.io.store import Store
from qconvert.plan.operations import Importance, Operation, Quantize
from qconvert.runtime import numpy_decoding
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles import Span, read_numbers, read_tile, spans
from qconvert.weights.weight import View, geometry_of

# No column counts for less than this share of its block's heaviest, so none is clipped for nothing.
FLOOR = 1e-4
TILE_VALUES = 1 << 19  # small enough to stay in cache between reading and summing


def importances(pool: Pool, store: Store, operations: Sequence[Operation]) -> list[Array | None]:
    """For each operation, weights of at most 1, or None for equal ones."""
    found = input_squares(pool, store, operations)
    return [None if raw is None else _relative(op, raw) for op, raw in zip(operations, found, strict=True)]


def input_squares(pool: Pool, store: Store, operations: Sequence[Operation]) -> list[Array | None]:
    """For each operation that has a sound source, the mean square of each input column: measured, or estimated."""
    sources = [op.importance if isinstance(op, Quantize) else None for op in operations]
    if not any(sources):
        return [None] * len(operations)
    gains = [_gain(store, each) if each else None for each in sources]
    work = [
        (number, place, feeder, span)
        for number, each in enumerate(sources)
        for place, feeder in enumerate(each.feeders if each else ())
        for span in spans(feeder, TILE_VALUES)
    ]

    def row_norms(backend: Backend, item: tuple[int, int, View, Span]) -> Array:
        number, _, feeder, span = item
        tile = read_tile(backend, store, feeder, span)
        gain = gains[number]
        weights = np.zeros(tile.shape[1] + LANES, np.float32)
        weights[: tile.shape[1]] = 1 if gain is None else gain
        with np.errstate(all="ignore"):
            return backend.host.weighted_squares(tile, weights)

    def column_squares(backend: Backend, item: tuple[View, Span]) -> Array:
        x = numpy_decoding.to_float32(backend.untallied, read_tile(backend, store, *item))
        with np.errstate(all="ignore"):
            squares: Array = np.square(x).sum(axis=0, dtype=np.float64)
        return squares

    for number, (op, each) in enumerate(zip(operations, sources, strict=True)):
        if each and each.own_columns:
            squares = np.sum([*pool.map(column_squares, [(op.source, s) for s in spans(op.source, TILE_VALUES)])], 0)
            gains[number] = _floored(squares) * (1 if (gain := gains[number]) is None else _floored(gain))
    pieces: dict[int, dict[int, list[Array]]] = {}
    for (number, place, *_), norms in zip(work, pool.map(row_norms, work), strict=True):
        pieces.setdefault(number, {}).setdefault(place, []).append(norms)
    return [
        _raw(op, each, gain, list(pieces.get(number, {}).values())) if each else None
        for number, (op, each, gain) in enumerate(zip(operations, sources, gains, strict=True))
    ]


def _gain(store: Store, source: Importance) -> Array | None:
    if source.gain is None:
        return None
    with np.errstate(all="ignore"):
        return np.square(read_numbers(store, source.gain.data.tensor) + np.float32(source.gain_offset))


def _raw(op: Operation, source: Importance, gain: Array | None, feeders: list[list[Array]]) -> Array | None:
    if source.squares is not None:
        return np.frombuffer(source.squares, np.float32)
    estimate = gain
    if feeders:
        with np.errstate(all="ignore"):
            product = np.prod([np.concatenate(norms) for norms in feeders], axis=0, dtype=np.float64)
        repeats = geometry_of(op.source)[2] // len(product)
        estimate = product.reshape(-1, source.head_size or len(product)).repeat(repeats, axis=0).reshape(-1)
    if estimate is None or not np.isfinite(estimate).all():  # a NaN is reported by the check of its own tensor
        return None
    return _floored(estimate)


def _floored(estimate: Array) -> Array:
    """A model often gives its largest activations small gains, so a low estimate is no sign of a quiet column."""
    floored: Array = np.maximum(estimate, np.median(estimate))
    return floored


def _relative(op: Operation, raw: Array) -> Array:
    """Only ratios inside a block bear on its scale, so each block gets the search's whole range."""
    assert op.scheme
    width = op.scheme.block[1] or len(raw)
    heaviest = np.maximum.reduceat(raw, np.arange(0, len(raw), width)).repeat(width)[: len(raw)]
    shares = np.divide(raw, heaviest, out=np.ones(len(raw)), where=heaviest > 0)
    return np.pad(np.maximum(shares, FLOOR).astype(np.float32), (0, LANES))[: len(raw)]  # kernels read past the end
