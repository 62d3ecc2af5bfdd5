"""What must be measured before a batch of weights is quantized: shared scales, and the importance of columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, Backend
from qconvert.errors import InputError
from qconvert.io.store import Store
from qconvert.plan.operations import Operation, Quantize
from qconvert.runtime import numpy_decoding
from qconvert.runtime.importance import importances
from qconvert.runtime.passes import Work, run_pass
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles.cutting import Span, position, spans
from qconvert.runtime.tiles.read_tiles import read_tile
from qconvert.runtime.tiles.stored_forms import is_single
from qconvert.weights.weight import Slice, Stack, View, geometry_of

_ScaleKey = tuple[str, int]  # a fused set, and a matrix's number. Matrices with one key have one scale


class Prepared(NamedTuple):
    """An operation, with what had to be measured before it."""

    operation: Operation
    shared: Array | None = None  # for each matrix, what its rounder takes from the fused set's largest magnitude
    importance: Array | None = None  # for each column

    def arguments(self, span: Span) -> tuple[Array | None, Array | None]:
        """Returns the shared scale of the span's matrix, and the importance of its columns."""
        if self.shared is None:
            return None, self.importance
        return self.shared[span.matrix : span.matrix + 1], self.importance


def prepare(pool: Pool, source: Store, operations: Sequence[Operation]) -> list[Prepared]:
    """Measures what each operation needs before its first tile. Weights that share a scale must be given together."""
    shared_scales = _shared_scales(pool, source, operations)
    pairs = zip(operations, importances(pool, source, operations), strict=True)
    return [Prepared(operation, shared_scales.get(operation.target.name), weights) for operation, weights in pairs]


def _shared_scales(pool: Pool, source: Store, operations: Sequence[Operation]) -> dict[str, Array]:
    """Returns one FP32 number for each matrix, by target name, for the operations whose scheme shares a scale."""
    keyed_operations = []
    keyed_matrices = []
    works = []
    for operation in operations:
        if isinstance(operation, Quantize) and operation.scheme.shares_scale:
            keys = _scale_keys(operation)
            keyed_operations.append((operation, keys))
            for key, matrix in zip(keys, _matrices(operation.source), strict=True):
                keyed_matrices.append((operation, key))
                works.append(Work(matrix, (matrix,)))
    amax: dict[_ScaleKey, float] = {}
    for (operation, key), tally in zip(keyed_matrices, run_pass(pool, _measure_tile, (source,), works), strict=True):
        if tally.peak == math.inf:
            refuse_bad_values(pool.backend, source, Prepared(operation))
        amax[key] = max(amax.get(key, 0.0), tally.peak)
    scales = {}
    for operation, keys in keyed_operations:
        scales[operation.target.name] = np.array([operation.rounder.shared(amax[key]) for key in keys], np.float32)
    return scales


def _measure_tile(backend: Backend, stores: Sequence[Store], view: View, span: Span) -> None:
    backend.measure(backend.upload(read_tile(backend, stores[0], view, span)))


def _scale_keys(operation: Quantize) -> list[_ScaleKey]:
    """Returns a key for each matrix of the weight. They are all equal if the target stores one scale for them all."""
    batch = geometry_of(operation.source)[0]
    scale = operation.target.overall_scale
    if scale and is_single(scale):
        return [(operation.scale_set, 0)] * batch
    return [(operation.scale_set, matrix) for matrix in range(batch)]


def _matrices(view: View) -> list[View]:
    """Returns each matrix of a view's batch as a view by itself."""
    if isinstance(view, Stack):
        return [Stack((members,), view.interleaved) for members in view.members]
    batch, rows, _ = geometry_of(view)
    if isinstance(view, Slice) or batch == 1:
        return [view]
    return [Slice(view, index, first=0, step=1, rows=rows) for index in range(batch)]


def refuse_bad_values(backend: Backend, source: Store, prepared: Prepared) -> None:
    """Raises InputError for the first value that is not finite or would overflow the target's dtype, if any does."""
    operation = prepared.operation
    target = operation.target
    host = backend.host
    for span in spans(operation.source, host.tile_values, target, operation.block_rows):
        tile = read_tile(host, source, operation.source, span)
        values = numpy_decoding.to_float32(host, tile)
        if place := numpy_decoding.first_beyond(values):
            kind = "NaN" if np.isnan(numpy_decoding.decode(tile)[place]) else "infinite"
            where = position(operation.source, span, *place)
            raise InputError(f"{where} is {kind}. Repair the checkpoint, or export it again.")
        if target.scheme or not target.format:
            continue
        if isinstance(operation, Quantize) and (prepared.shared is not None or not operation.scheme.shares_scale):
            shared, importance = prepared.arguments(span)
            rounded = operation.encode(host, tile, shared, importance, compare=False)
            values = numpy_decoding.to_float32(host, rounded)
        if place := numpy_decoding.first_beyond(values, target.format.overflow):
            where = position(operation.source, span, *place)
            dtype = target.format.name
            raise InputError(f"{where} is {values[place]:.6g}, which overflows {dtype}. Use a wider --dtype.")
