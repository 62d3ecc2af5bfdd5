"""Measuring what a scheme would cost each weight, without writing anything."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from qconvert.backends.base import Backend, NonFiniteError
from qconvert.backends.select import Device
from qconvert.checkpoint.checkpoint import Checkpoint
from qconvert.checkpoint.store import Store
from qconvert.engine import values
from qconvert.engine.convert import Encoder, refusal, task_spans
from qconvert.engine.importance import input_squares
from qconvert.engine.pool import Pool
from qconvert.engine.tiles import Item, read_tile
from qconvert.plan.budget import Noise
from qconvert.plan.plan import WAVE_BYTES, Task
from qconvert.plan.sharding import batches, extents_of, source_size, units_of
from qconvert.schemes.scaling import ScaleRule


def survey(checkpoint: Checkpoint, tasks: Sequence[Task], rule: ScaleRule, device: Device) -> dict[str, Noise]:
    """By the name of each task's target. Every task chooses scales, and its guide weighs the columns."""
    waves = [[task for unit in units for task in unit] for units in batches(units_of(tasks), source_size, WAVE_BYTES)]
    extents = [extents_of(checkpoint, (weight for task in wave for weight in task.needs)) for wave in waves]
    found: dict[str, Noise] = {}
    with Pool(device) as pool, closing(checkpoint.origin.stream(extents, None)) as stores:
        for wave in waves:
            found |= _survey_wave(pool, next(stores), wave, rule)
    return found


def _survey_wave(pool: Pool, store: Store, tasks: Sequence[Task], rule: ScaleRule) -> dict[str, Noise]:
    encoder, squares = Encoder.measure(pool, store, tasks, rule), input_squares(pool, store, tasks)

    # Summed by NumPy over tiles of one size, so that the choice does not depend on the device.
    def measure(backend: Backend, item: Item) -> tuple[float, float]:
        number, span = item
        tile = read_tile(backend, store, tasks[number].source, span)
        try:
            rounded = values.to_float32(backend, encoder.encode(backend, number, span, tile))
        except NonFiniteError:
            raise refusal(tasks[number], span, tile) from None
        x, weights = values.decode(tile), 1.0 if squares[number] is None else squares[number]
        signal, error = (np.einsum("ij,ij->j", y, y, dtype=np.float64) * weights for y in (x, rounded - x))
        return float(signal.sum()), float(error.sum())

    items = [(number, span) for number, task in enumerate(tasks) for span in task_spans(task, Backend.tile_values)]
    sums = np.zeros((len(tasks), 2))
    for (number, _), pair in zip(items, pool.map(measure, items), strict=True):
        sums[number] += pair
    return {task.target.name: Noise(*pair) for task, pair in zip(tasks, sums.tolist(), strict=True)}
