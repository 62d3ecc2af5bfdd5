"""Carrying out a batch of operations, from a source store into an output store."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, carrier
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.io.header import Tensor
from qconvert.io.store import Store
from qconvert.output.shard_file import ShardFile
from qconvert.plan.operations import Copy, InScheme, Operation, Quantize
from qconvert.plan.verification import Check
from qconvert.rounding.search import Search
from qconvert.runtime import numpy_decoding, tiles
from qconvert.runtime.chosen_codes import read_chosen
from qconvert.runtime.host_check import check_on_host
from qconvert.runtime.importance import importances
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.passes import Work, run_pass
from qconvert.runtime.pool import Pool
from qconvert.runtime.tile_digests import digest_of_tiles, digest_tensors, digest_tile
from qconvert.runtime.tiles import Span
from qconvert.schemes.formats import BY_DTYPE
from qconvert.weights.weight import Extra, Slice, Stack, View, Weight, geometry_of, input_scale_of, weights_in

SEARCH_ROWS = 16  # the CPU searches so many blocks at once
Made = dict[str, tuple[Measurement, int]]  # for each weight that was measured as it was made: that, and its digest


class Prepared(NamedTuple):
    """An operation, with what had to be measured before it."""

    operation: Operation
    shared: Array | None = None  # for each matrix, what its rounder takes from the fused set's largest magnitude
    importance: Array | None = None

    def arguments(self, span: Span) -> tuple[Array | None, Array | None]:
        return None if self.shared is None else self.shared[span.matrix : span.matrix + 1], self.importance


def convert_tile(backend: Backend, stores: Sequence[Store], prepared: Prepared, span: Span) -> None:
    """Reads one tile of a weight, converts it and writes it. Its errors and its digest go to the backend's tally."""
    source, output = stores
    operation = prepared.operation
    if operation.keeps_codes:
        assert operation.scheme
        kept = tiles.read_to_keep(backend, source, operation.source, span, operation.scheme)
        tiles.write_tile(backend, output, operation.target, span, kept)
        return
    original = tiles.read_tile(backend, source, operation.source, span)
    shared, importance = prepared.arguments(span)
    if isinstance(operation, Quantize) and (chosen := read_chosen(operation, span, shared)):
        tile = operation.adopt(backend.host, original, chosen)
    else:
        tile = backend.download(operation.apply(backend, backend.upload(original), shared, importance))
        if backend.is_remote:
            check_on_host(backend, operation, span, original, tile, shared, importance)
    digest_tile(backend, operation.target, span, tile)
    if not isinstance(tile, FloatTile):
        backend.host.scan_scales(tile.scales)
    tiles.write_tile(backend, output, operation.target, span, tile)


def _copy_tile(backend: Backend, stores: Sequence[Store], tensor: Tensor, span: Span) -> None:
    buffer = backend.buffer("tile", span.stop - span.start)
    stores[0].read(tensor.name, span.start, buffer)
    backend.host.digest(buffer, span.start)
    if format := BY_DTYPE.get(tensor.dtype):
        backend.measure(FloatTile(buffer.view(carrier(format))[None], format))
    stores[1].write(tensor.name, span.start, buffer)


def _read_back_tile(backend: Backend, stores: Sequence[Store], weight: Weight, span: Span) -> None:
    digest_tile(backend, weight, span, tiles.read_stored(backend, stores[0], weight, span, "tile"))


def _measure_tile(backend: Backend, stores: Sequence[Store], view: View, span: Span) -> None:
    backend.measure(backend.upload(tiles.read_tile(backend, stores[0], view, span)))


def convert_batch(
    pool: Pool, source: Store, output: ShardFile, operations: Sequence[Operation], checks: Sequence[Check]
) -> Made:
    for weight in {weight.name: weight for op in operations for weight in weights_in(op.source)}.values():
        for finding in tiles.wrong_constants(source, weight):
            raise BrokenCheckpointError(finding)
    copies, works = list[Work[Tensor]](), list[Work[Prepared]]()
    for prepared, check in zip(prepare(pool, source, operations), checks, strict=True):
        op, size = prepared.operation, check.size
        for tensor in (moved := op.moved):
            views = (tiles.as_bytes(tensor),) * 2
            copies.append(Work(tensor, views, (tensor.dtype,), 8, size=size * (tensor is moved[0])))
        if not moved:
            rounder = op.rounder if isinstance(op, Quantize) else None
            arrays = tuple(array for array in prepared[1:] if array is not None)
            is_chosen = isinstance(op, Quantize) and op.chosen
            variant = None if op.keeps_codes or is_chosen else (type(op), rounder, len(arrays))
            block_rows = math.lcm(op.block_rows, SEARCH_ROWS if isinstance(rounder, Search) else 1)
            works.append(Work(prepared, (op.source, op.target), variant, block_rows, arrays, size, op.is_affine))
    tallies = run_pass(pool, _copy_tile, (source, output), copies, on_host=True, did=output.grew)
    kept = {op.target.name for op in operations if isinstance(op, Copy)}
    made = {
        work.subject.name: (Measurement(identical=True), tally.digest)
        for work, tally in zip(copies, tallies, strict=True)
        if work.subject.name in kept and tally.peak < math.inf
    }
    for work, tally in zip(works, run_pass(pool, convert_tile, (source, output), works, did=output.grew), strict=True):
        op = work.subject.operation
        limit = op.target.format.overflow if op.target.format else math.inf
        if not (math.isfinite(tally.errors.ee) and tally.peak < limit):
            refuse_bad_values(pool.backend, source, work.subject)
        if not op.target.parameters and op.target.scale:
            _write_empty(pool.backend.host, output, op)
        elif tally.errors.count and tally.errors.is_reliable and not tally.flagged:
            made[op.target.name] = Measurement(tally.errors), tally.digest
    for op in operations:
        for extra in op.target.extras:
            output.write(extra.tensor.name, 0, _content(pool.backend.host, source, op, extra))
    return made


def read_back(
    pool: Pool, output: Store, operations: Sequence[Operation], checks: Sequence[Check], made: Made
) -> tuple[dict[str, Measurement], dict[str, int]]:
    """The measurement of each weight that the layout's reader finds in the file just as it was made, and the digest of
    every tensor. So a sound run reads its source once. Any other weight is compared with the source afresh."""
    stored = digest_tensors(pool, output, (tensor.name for op in operations for tensor in op.target.tensors))
    known, works = {}, []
    for op, (weight, *_) in zip(operations, checks, strict=True):
        if weight.name in made and weight.decodes_like(op.target):
            if digest_of_tiles(weight, stored) == made[weight.name][1]:
                known[weight.name] = made[weight.name][0]
            elif not isinstance(op, Copy):  # its rows may be packed or rearranged
                works.append(Work(weight, (weight,), block_rows=op.block_rows))
    for work, tally in zip(works, run_pass(pool, _read_back_tile, (output,), works, True), strict=True):
        if tally.digest == made[name := work.subject.name][1]:
            known[name] = made[name][0]
    return known, stored


def prepare(pool: Pool, source: Store, operations: Sequence[Operation]) -> list[Prepared]:
    sharing = [op for op in operations if isinstance(op, Quantize) and op.scheme.shares_scale]
    matrices = [(op, *pair) for op in sharing for pair in zip(_scale_keys(op), _matrices(op.source), strict=True)]
    tallies = run_pass(pool, _measure_tile, (source,), [Work(view, (view,)) for *_, view in matrices])
    amax: dict[tuple[str, int], float] = {}
    for (op, key, _), tally in zip(matrices, tallies, strict=True):
        if tally.peak == math.inf:
            refuse_bad_values(pool.backend, source, Prepared(op))
        amax[key] = max(amax.get(key, 0.0), tally.peak)
    shared = {
        op.target.name: np.array([op.rounder.shared(amax[key]) for key in _scale_keys(op)], np.float32)
        for op in sharing
    }
    weighed = zip(operations, importances(pool, source, operations), strict=True)
    return [Prepared(op, shared.get(op.target.name), importance) for op, importance in weighed]


def _scale_keys(op: Quantize) -> list[tuple[str, int]]:
    """For each matrix. Those with one key have one scale."""
    is_single = (part := op.target.overall_scale) and tiles.is_single(part)
    return [(op.scale_set, 0 if is_single else matrix) for matrix in range(geometry_of(op.source)[0])]


def _matrices(view: View) -> list[View]:
    batch, rows, _ = geometry_of(view)
    if isinstance(view, Stack):
        return [Stack((members,), view.interleaved) for members in view.members]
    return (
        [view] if isinstance(view, Slice) or batch == 1 else [Slice(view, index, 0, 1, rows) for index in range(batch)]
    )


def refuse_bad_values(backend: Backend, source: Store, prepared: Prepared) -> None:
    """Names the first value that is not finite, or that would overflow the target's dtype, if there is one."""
    op, host = prepared.operation, backend.host
    for span in tiles.spans(op.source, host.tile_values, op.target, op.block_rows):
        tile = tiles.read_tile(host, source, op.source, span)
        if place := numpy_decoding.first_beyond(found := numpy_decoding.to_float32(host, tile)):
            kind = "NaN" if np.isnan(numpy_decoding.decode(tile)[place]) else "infinite"
            where = tiles.position(op.source, span, *place)
            raise InputError(f"{where} is {kind}. Repair the checkpoint, or export it again.")
        if op.target.scheme or not op.target.format:
            continue
        if isinstance(op, Quantize) and (prepared.shared is not None or not op.scheme.shares_scale):
            found = numpy_decoding.to_float32(host, op.encode(host, tile, *prepared.arguments(span), False))
        if place := numpy_decoding.first_beyond(found, op.target.format.overflow):
            where, name = tiles.position(op.source, span, *place), op.target.format.name
            raise InputError(f"{where} is {found[place]:.6g}, which overflows {name}. Use a wider --dtype.")


def _write_empty(backend: Backend, output: Store, op: Operation) -> None:
    """A weight with no values may still have scales, and they must be sound."""
    assert isinstance(op, InScheme)
    batch, rows, columns = op.target.geometry
    ones = numpy_decoding.as_tile(np.ones((max(rows, 1), max(columns, 1))))
    shared = np.array([op.rounder.shared(1.0)], np.float32) if op.scheme.shares_scale else None
    scales = op.rounder.choose_scales(backend, ones, shared, None)
    for matrix in range(batch):
        tiles.write_scales(backend, output, op.target, Span(matrix, 0, rows), scales)


def _content(backend: Backend, source: Store, op: Operation, extra: Extra) -> bytes:
    if extra.content is not None:
        return extra.content
    scale, inverse = op.input_scale if isinstance(op, InScheme) else None, False
    if scale is None:
        held = input_scale_of(weights_in(op.source)[0])
        assert held
        scale, inverse = float(tiles.read_numbers(source, held.tensor)[0]), held.kind == "input_scale_inverse"
    if not 0 < scale < math.inf:
        raise InputError(f"{op.target.module} has the input scale {scale}. Calibrate again, or use --activations none.")
    format = BY_DTYPE[extra.tensor.dtype]
    value = 1 / scale if inverse != (extra.kind == "input_scale_inverse") else scale
    clamped = numpy_decoding.as_tile(np.array([[min(max(value, format.smallest), format.largest)]]))
    return backend.decode(clamped, format, False).bits.tobytes() * math.prod(extra.tensor.shape)
