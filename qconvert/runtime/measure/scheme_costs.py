"""Measuring what a scheme would cost each weight, without writing anything."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import numpy as np

from qconvert.backends.base import Array, Backend
from qconvert.backends.select import Device
from qconvert.checkpoint.contents import Checkpoint
from qconvert.io.store import Store
from qconvert.plan.files.sharding import batches, extents_of, source_size, units_of
from qconvert.plan.operations import Operation, Quantize
from qconvert.plan.quantize.bit_budget import Noise
from qconvert.plan.verification import BATCH_BYTES
from qconvert.runtime import numpy_decoding
from qconvert.runtime.importance import input_squares
from qconvert.runtime.passes import map_tiles
from qconvert.runtime.pool import Pool
from qconvert.runtime.preparation import Prepared, prepare, refuse_bad_values
from qconvert.runtime.tiles.cutting import Span, spans
from qconvert.runtime.tiles.read_tiles import read_tile


@dataclass
class _Trial:
    """One weight that is quantized on trial, and the sums of its tiles so far."""

    prepared: Prepared
    input_squares: Array | None  # by which each column's squares are weighed
    signal: float = 0.0
    error: float = 0.0


def survey(checkpoint: Checkpoint, operations: Sequence[Operation], device: Device) -> dict[str, Noise]:
    """Quantizes each operation's weight, and returns the sums of squares of its values and its errors, by target name.

    Each column counts by the mean square of its input, where the operation has a measure or an estimate of that.
    """
    groups = []
    extents = []
    for units in batches(units_of(operations), source_size, BATCH_BYTES):
        group = list(chain.from_iterable(units))
        groups.append(group)
        extents.append(extents_of(checkpoint, chain.from_iterable(operation.inputs for operation in group)))
    noise: dict[str, Noise] = {}
    with Pool(device) as pool, closing(checkpoint.origin.stream(extents, None)) as stores:
        for group in groups:
            noise |= _survey_batch(pool, next(stores), group)
    return noise


def _survey_batch(pool: Pool, store: Store, operations: Sequence[Operation]) -> dict[str, Noise]:
    """NumPy takes the sums, over tiles of one size, so that a choice made by them does not depend on the device."""
    prepared_operations = prepare(pool, store, operations)
    tilings = []
    for prepared, squares in zip(prepared_operations, input_squares(pool, store, operations), strict=True):
        operation = prepared.operation
        tiles = spans(operation.source, Backend.tile_values, operation.target, operation.block_rows)
        tilings.append((_Trial(prepared, squares), tiles))
    for trial, (signal, error) in map_tiles(pool, _noise_of_tile, (store,), tilings):
        trial.signal += signal
        trial.error += error
    return {trial.prepared.operation.target.name: Noise(trial.signal, trial.error) for trial, _ in tilings}


def _noise_of_tile(backend: Backend, stores: Sequence[Store], trial: _Trial, span: Span) -> tuple[float, float]:
    """Returns the weighed sums of squares of a tile's values, and of their errors once quantized."""
    operation = trial.prepared.operation
    assert isinstance(operation, Quantize)
    backend = backend.supporting(operation.is_affine)
    tile = read_tile(backend, stores[0], operation.source, span)
    shared, importance = trial.prepared.arguments(span)
    quantized = operation.encode(backend, backend.upload(tile), shared, importance, compare=False)
    rounded = numpy_decoding.to_float32(backend.host, backend.download(quantized))
    values = numpy_decoding.decode(tile)
    if not np.isfinite(values).all():
        refuse_bad_values(backend, stores[0], trial.prepared)
    return _weighed_squares(values, trial.input_squares), _weighed_squares(rounded - values, trial.input_squares)


def _weighed_squares(values: Array, column_weights: Array | None) -> float:
    by_column = np.einsum("ij,ij->j", values, values, dtype=np.float64)
    if column_weights is not None:
        by_column = by_column * column_weights
    return float(by_column.sum())
