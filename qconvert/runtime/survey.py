"""Measuring what a scheme would cost each weight, without writing anything."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from qconvert.backends.base import Backend, NonFiniteError
from qconvert.backends.select import Device
from qconvert.plan.budget import Noise
from qconvert.plan.operations import Operation
from qconvert.plan.plan import BATCH_BYTES
from qconvert.plan.sharding import batches, extents_of, source_size, units_of
from qconvert.runtime import values
from qconvert.runtime.convert import Encoder, refusal, task_spans
from qconvert.runtime.importance import input_squares
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles import Item, read_tile
from qconvert.schemes.scaling import ScaleRule
from qconvert.storage.checkpoint import Checkpoint
from qconvert.storage.store import Store


def survey(
    checkpoint: Checkpoint, operations: Sequence[Operation], rule: ScaleRule, device: Device
) -> dict[str, Noise]:
    """By the name of each operation's target. Every operation chooses scales, and its guide weighs the columns."""
    waves = [[op for unit in units for op in unit] for units in batches(units_of(operations), source_size, BATCH_BYTES)]
    extents = [extents_of(checkpoint, (weight for op in wave for weight in op.inputs)) for wave in waves]
    found: dict[str, Noise] = {}
    with Pool(device) as pool, closing(checkpoint.origin.stream(extents, None)) as stores:
        for wave in waves:
            found |= _survey_wave(pool, next(stores), wave, rule)
    return found


def _survey_wave(pool: Pool, store: Store, operations: Sequence[Operation], rule: ScaleRule) -> dict[str, Noise]:
    encoder, squares = Encoder.measure(pool, store, operations, rule), input_squares(pool, store, operations)

    # Summed by NumPy over tiles of one size, so that the choice does not depend on the device.
    def measure(backend: Backend, item: Item) -> tuple[float, float]:
        number, span = item
        tile = read_tile(backend, store, operations[number].source, span)
        try:
            rounded = values.to_float32(backend, encoder.encode(backend, number, span, tile))
        except NonFiniteError:
            raise refusal(operations[number], span, tile) from None
        x, weights = values.decode(tile), 1.0 if squares[number] is None else squares[number]
        signal, error = (np.einsum("ij,ij->j", y, y, dtype=np.float64) * weights for y in (x, rounded - x))
        return float(signal.sum()), float(error.sum())

    items = [(number, span) for number, op in enumerate(operations) for span in task_spans(op, Backend.tile_values)]
    sums = np.zeros((len(operations), 2))
    for (number, _), pair in zip(items, pool.map(measure, items), strict=True):
        sums[number] += pair
    return {op.target.name: Noise(*pair) for op, pair in zip(operations, sums.tolist(), strict=True)}
