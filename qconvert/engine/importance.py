"""How much each column matters to a search. It is computed with NumPy alone, so it is the same on every backend."""

from collections.abc import Sequence

import numpy as np

from qconvert.backends.base import Array, Backend
from qconvert.checkpoint.store import Store
from qconvert.engine import values
from qconvert.engine.pool import Pool
from qconvert.engine.tiles import Span, read_numbers, read_tile, spans
from qconvert.layouts.weight import View, geometry_of
from qconvert.plan.plan import Guide, Task

# No column counts for less than this share of its block's heaviest, so none is clipped for nothing.
FLOOR = 1e-4
TILE_VALUES = 1 << 19  # NumPy makes several passes, so its tiles are small enough to stay in cache


def importances(pool: Pool, store: Store, tasks: Sequence[Task]) -> list[Array | None]:
    """For each task, weights of at most 1, or None for equal ones."""
    found = input_squares(pool, store, tasks)
    return [None if raw is None else _relative(task, raw) for task, raw in zip(tasks, found, strict=True)]


def input_squares(pool: Pool, store: Store, tasks: Sequence[Task]) -> list[Array | None]:
    """For each task that has a sound guide, the mean square of each input column: measured, or estimated."""
    gains = [_gain(store, task.guide) if task.guide else None for task in tasks]
    work = [
        (number, place, feeder, span)
        for number, task in enumerate(tasks)
        for place, feeder in enumerate(task.guide.feeders if task.guide else ())
        for span in spans(feeder, TILE_VALUES)
    ]

    def row_norms(backend: Backend, item: tuple[int, int, View, Span]) -> Array:
        number, _, feeder, span = item
        with np.errstate(all="ignore"):
            squares = np.square(values.decode(read_tile(backend, store, feeder, span)))
            if (gain := gains[number]) is not None:
                squares *= gain
            norms: Array = squares.sum(axis=1)
        return norms

    pieces: dict[int, dict[int, list[Array]]] = {}
    for (number, place, *_), norms in zip(work, pool.map(row_norms, work), strict=True):
        pieces.setdefault(number, {}).setdefault(place, []).append(norms)
    return [
        _raw(task, task.guide, gain, list(pieces.get(number, {}).values())) if task.guide else None
        for number, (task, gain) in enumerate(zip(tasks, gains, strict=True))
    ]


def _gain(store: Store, guide: Guide) -> Array | None:
    if guide.gain is None:
        return None
    with np.errstate(all="ignore"):
        return np.square(read_numbers(store, guide.gain.data.tensor) + np.float32(guide.gain_offset))


def _raw(task: Task, guide: Guide, gain: Array | None, feeders: list[list[Array]]) -> Array | None:
    if guide.squares is not None:
        return np.frombuffer(guide.squares, np.float32)
    estimate = gain
    if feeders:
        with np.errstate(all="ignore"):
            product = np.prod([np.concatenate(norms) for norms in feeders], axis=0, dtype=np.float64)
        repeats = geometry_of(task.source)[2] // len(product)
        estimate = product.reshape(-1, guide.head_size or len(product)).repeat(repeats, axis=0).reshape(-1)
    if estimate is None or not np.isfinite(estimate).all():  # a NaN is reported by the check of its own tensor
        return None
    # A model often gives its largest activations small gains, so a low estimate is no sign of a quiet column.
    floored: Array = np.maximum(estimate, np.median(estimate))
    return floored


def _relative(task: Task, raw: Array) -> Array:
    """Only ratios inside a block bear on its scale, so each block gets the search's whole range."""
    assert task.scheme
    width = task.scheme.block[1] or len(raw)
    heaviest = np.maximum.reduceat(raw, np.arange(0, len(raw), width)).repeat(width)[: len(raw)]
    shares = np.divide(raw, heaviest, out=np.ones(len(raw)), where=heaviest > 0)
    return np.maximum(shares, FLOOR).astype(np.float32)
