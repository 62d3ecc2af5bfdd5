"""Carrying out a batch of operations, from a source store into an output store, and reading the result back."""

import math
from collections.abc import Sequence

import numpy as np

from qconvert.backends.base import Backend, FloatTile, carrier
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.io.header import Tensor
from qconvert.io.store import Store
from qconvert.output.shard_file import ShardFile
from qconvert.plan.operations import Copy, InScheme, Operation, Quantize
from qconvert.plan.verification import Check
from qconvert.rounding.search import Search
from qconvert.runtime import numpy_decoding
from qconvert.runtime.chosen_codes import read_chosen
from qconvert.runtime.host_check import check_on_host
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.passes import Work, run_pass
from qconvert.runtime.pool import Pool
from qconvert.runtime.preparation import Prepared, prepare, refuse_bad_values
from qconvert.runtime.tile_digests import digest_of_tiles, digest_tensors, digest_tile
from qconvert.runtime.tiles.cutting import BYTE_ALIGNMENT, Span, as_bytes
from qconvert.runtime.tiles.read_tiles import read_stored, read_tile, read_to_keep
from qconvert.runtime.tiles.small_tensors import read_numbers, wrong_constants
from qconvert.runtime.tiles.write_tiles import write_scales, write_tile
from qconvert.schemes.formats import BY_DTYPE
from qconvert.weights.weight import Extra, Weight, input_scale_of, weights_in

SEARCH_ROWS = 16  # the CPU searches the blocks of so many rows at once
# By target name, the measurement that was taken of a weight as it was written, and the digest of its tiles.
Written = dict[str, tuple[Measurement, int]]


def convert_batch(
    pool: Pool, source: Store, output: ShardFile, operations: Sequence[Operation], checks: Sequence[Check]
) -> Written:
    """Writes every operation's target, and returns what was measured on the way. `checks` give sizes for progress."""
    _refuse_wrong_constants(source, operations)
    copies: list[Work[Tensor]] = []
    conversions: list[Work[Prepared]] = []
    for prepared, check in zip(prepare(pool, source, operations), checks, strict=True):
        if moved := prepared.operation.moved:
            copies += _copy_works(moved, check.size)
        else:
            conversions.append(_conversion_work(prepared, check.size))
    written = _copy_tensors(pool, source, output, copies, operations)
    written |= _convert_weights(pool, source, output, conversions)
    for operation in operations:
        for extra in operation.target.extras:
            output.write(extra.tensor.name, 0, _content_of(extra, pool.backend.host, source, operation))
    return written


def convert_tile(backend: Backend, stores: Sequence[Store], prepared: Prepared, span: Span) -> None:
    """Reads one tile of a weight, converts it and writes it. Its errors and its digest go to the backend's tally."""
    source, output = stores
    operation = prepared.operation
    if operation.keeps_codes:
        assert operation.scheme
        kept = read_to_keep(backend, source, operation.source, span, operation.scheme)
        write_tile(backend, output, operation.target, span, kept)
        return
    original = read_tile(backend, source, operation.source, span)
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
    write_tile(backend, output, operation.target, span, tile)


def _copy_tile(backend: Backend, stores: Sequence[Store], tensor: Tensor, span: Span) -> None:
    """Copies some of a tensor's bytes. Their digest and their largest magnitude go to the backend's tally."""
    source, output = stores
    buffer = backend.buffer("tile", span.stop - span.start)
    source.read(tensor.name, span.start, buffer)
    backend.host.digest(buffer, span.start)
    if format := BY_DTYPE.get(tensor.dtype):
        backend.measure(FloatTile(buffer.view(carrier(format))[None], format))
    output.write(tensor.name, span.start, buffer)


def _refuse_wrong_constants(source: Store, operations: Sequence[Operation]) -> None:
    weights = {}  # by name, since many operations may read one stack of experts
    for operation in operations:
        for weight in weights_in(operation.source):
            weights[weight.name] = weight
    for weight in weights.values():
        for finding in wrong_constants(source, weight):
            raise BrokenCheckpointError(finding)


def _copy_works(tensors: Sequence[Tensor], size: int) -> list[Work[Tensor]]:
    """Describes the copying of one weight's tensors. The first of them counts for all of its `size` in progress."""
    works = []
    for tensor in tensors:
        view = as_bytes(tensor)
        works.append(Work(tensor, (view, view), (tensor.dtype,), BYTE_ALIGNMENT, size=size))
        size = 0
    return works


def _conversion_work(prepared: Prepared, size: int) -> Work[Prepared]:
    """Describes the conversion of one weight. Codes that are kept or were chosen earlier need Python for each tile."""
    operation = prepared.operation
    arrays = tuple(array for array in (prepared.shared, prepared.importance) if array is not None)
    rounder = operation.rounder if isinstance(operation, Quantize) else None
    needs_python = operation.keeps_codes or (isinstance(operation, Quantize) and operation.chosen)
    variant = None if needs_python else (type(operation), rounder, len(arrays))
    block_rows = operation.block_rows
    if isinstance(rounder, Search):
        block_rows = math.lcm(block_rows, SEARCH_ROWS)
    views = (operation.source, operation.target)
    return Work(prepared, views, variant, block_rows, arrays, size, operation.is_affine)


def _copy_tensors(
    pool: Pool, source: Store, output: ShardFile, works: Sequence[Work[Tensor]], operations: Sequence[Operation]
) -> Written:
    """Copies tensors as bytes. An unquantized weight whose values are all finite is thereby measured as identical."""
    tallies = run_pass(pool, _copy_tile, (source, output), works, on_host=True, on_values_done=output.grew)
    copied_weights = {operation.target.name for operation in operations if isinstance(operation, Copy)}
    written = {}
    for work, tally in zip(works, tallies, strict=True):
        name = work.subject.name
        if name in copied_weights and tally.peak < math.inf:
            written[name] = (Measurement(identical=True), tally.digest)
    return written


def _convert_weights(pool: Pool, source: Store, output: ShardFile, works: Sequence[Work[Prepared]]) -> Written:
    """Converts weights tile by tile. The measurement of one is kept only if nothing in it calls for a closer look."""
    tallies = run_pass(pool, convert_tile, (source, output), works, on_values_done=output.grew)
    written = {}
    for work, tally in zip(works, tallies, strict=True):
        operation = work.subject.operation
        target = operation.target
        overflow = target.format.overflow if target.format else math.inf
        if not (math.isfinite(tally.errors.ee) and tally.peak < overflow):
            refuse_bad_values(pool.backend, source, work.subject)
        if not target.parameters and target.scale:
            _write_scales_of_empty_weight(pool.backend.host, output, operation)
        elif tally.errors.count and tally.errors.is_reliable and not tally.flagged:
            written[target.name] = (Measurement(tally.errors), tally.digest)
    return written


def _write_scales_of_empty_weight(backend: Backend, output: Store, operation: Operation) -> None:
    """Writes the scales of a matrix of ones. A weight with no values may still have scales, and they must be sound."""
    assert isinstance(operation, InScheme)
    batch, rows, columns = operation.target.geometry
    ones = numpy_decoding.as_tile(np.ones((max(rows, 1), max(columns, 1))))
    shared = None
    if operation.scheme.shares_scale:
        shared = np.array([operation.rounder.shared(1.0)], np.float32)
    scales = operation.rounder.choose_scales(backend, ones, shared, None)
    for matrix in range(batch):
        write_scales(backend, output, operation.target, Span(matrix, 0, rows), scales)


def _content_of(extra: Extra, backend: Backend, source: Store, operation: Operation) -> bytes:
    """Returns the bytes of a target's companion tensor, which is either a constant or an input scale."""
    if extra.content is not None:
        return extra.content
    scale, is_inverse = _input_scale(source, operation)
    if not 0 < scale < math.inf:
        module = operation.target.module
        raise InputError(f"{module} has the input scale {scale}. Calibrate again, or use --activations none.")
    wants_inverse = extra.kind == "input_scale_inverse"
    if is_inverse != wants_inverse:
        scale = 1 / scale
    format = BY_DTYPE[extra.tensor.dtype]
    clamped = min(max(scale, format.smallest), format.largest)
    rounded = backend.decode(numpy_decoding.as_tile(np.array([[clamped]])), format, compare=False)
    return rounded.bits.tobytes() * math.prod(extra.tensor.shape)


def _input_scale(source: Store, operation: Operation) -> tuple[float, bool]:
    """Returns the planned input scale, or else the source's, and whether that number is the scale's inverse."""
    if isinstance(operation, InScheme) and operation.input_scale is not None:
        return operation.input_scale, False
    stored = input_scale_of(weights_in(operation.source)[0])
    assert stored
    return float(read_numbers(source, stored.tensor)[0]), stored.kind == "input_scale_inverse"


def read_back(
    pool: Pool, output: Store, operations: Sequence[Operation], checks: Sequence[Check], written: Written
) -> tuple[dict[str, Measurement], dict[str, int]]:
    """Returns the measurements that still stand, by weight name, and the digest of every tensor in the output.

    A measurement stands if the layout's reader finds the weight in the file just as it was made. So a sound run reads
    its source once. Any other weight must be compared with the source afresh.
    """
    names = []
    for operation in operations:
        names += [tensor.name for tensor in operation.target.tensors]
    tensor_digests = digest_tensors(pool, output, names)
    confirmed = {}
    works = []
    for operation, check in zip(operations, checks, strict=True):
        weight = check.candidate
        if weight.name not in written or not weight.decodes_like(operation.target):
            continue
        measurement, digest = written[weight.name]
        if digest_of_tiles(weight, tensor_digests) == digest:
            confirmed[weight.name] = measurement
        elif not isinstance(operation, Copy):  # its rows may be packed or rearranged
            works.append(Work(weight, (weight,), block_rows=operation.block_rows))
    for work, tally in zip(works, run_pass(pool, _read_back_tile, (output,), works, on_host=True), strict=True):
        measurement, digest = written[work.subject.name]
        if tally.digest == digest:
            confirmed[work.subject.name] = measurement
    return confirmed, tensor_digests


def _read_back_tile(backend: Backend, stores: Sequence[Store], weight: Weight, span: Span) -> None:
    digest_tile(backend, weight, span, read_stored(backend, stores[0], weight, span, "tile"))
