"""Measuring what a scheme would cost each weight, without writing anything."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from qconvert.backends.base import Backend
from qconvert.backends.select import Device
from qconvert.checkpoint.contents import Checkpoint
from qconvert.io.store import Store
from qconvert.plan.files.sharding import batches, extents_of, source_size, units_of
from qconvert.plan.operations import Operation, Quantize
from qconvert.plan.quantize.bit_budget import Noise
from qconvert.plan.verification import BATCH_BYTES
from qconvert.runtime import numpy_decoding
from qconvert.runtime.convert_batch import prepare, refuse_bad_values
from qconvert.runtime.importance import input_squares
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles import Span, read_tile, spans
from qconvert.schemes.scaling import ScaleRule


def survey(
    checkpoint: Checkpoint, operations: Sequence[Operation], rule: ScaleRule, device: Device
) -> dict[str, Noise]:
    """By the name of each operation's target. Every operation chooses scales, and its guide weighs the columns."""
    groups = [
        [op for unit in units for op in unit] for units in batches(units_of(operations), source_size, BATCH_BYTES)
    ]
    extents = [extents_of(checkpoint, (weight for op in group for weight in op.inputs)) for group in groups]
    found: dict[str, Noise] = {}
    with Pool(device) as pool, closing(checkpoint.origin.stream(extents, None)) as stores:
        for group in groups:
            found |= _survey_batch(pool, next(stores), group)
    return found


def _survey_batch(pool: Pool, store: Store, operations: Sequence[Operation]) -> dict[str, Noise]:
    prepared, squares = prepare(pool, store, operations), input_squares(pool, store, operations)

    # Summed by NumPy over tiles of one size, so that the choice does not depend on the device.
    def measure(backend: Backend, item: tuple[int, Span]) -> tuple[float, float]:
        (number, span), op = item, operations[item[0]]
        assert isinstance(op, Quantize)
        backend = backend.supporting(op.is_affine)
        tile = read_tile(backend, store, op.source, span)
        coded = op.encode(backend, backend.upload(tile), *prepared[number].arguments(span), compare=False)
        rounded = numpy_decoding.to_float32(backend.host, backend.download(coded))
        x, weights = numpy_decoding.decode(tile), 1.0 if squares[number] is None else squares[number]
        if not np.isfinite(x).all():
            refuse_bad_values(backend, store, prepared[number])
        signal, error = (np.einsum("ij,ij->j", y, y, dtype=np.float64) * weights for y in (x, rounded - x))
        return float(signal.sum()), float(error.sum())

    cuts = (spans(op.source, Backend.tile_values, op.target, op.block_rows) for op in operations)
    items = [(number, span) for number, cut in enumerate(cuts) for span in cut]
    sums = np.zeros((len(operations), 2))
    for (number, _), pair in zip(items, pool.map(measure, items), strict=True):
        sums[number] += pair
    return {op.target.name: Noise(*pair) for op, pair in zip(operations, sums.tolist(), strict=True)}
