"""Converting one wave of operations from a source store into an output store."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qconvert.backends.base import Array, Backend, NonFiniteError, QuantizedTile, Tile
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.layouts.weight import Extra, Weight, input_scale_of, weights_in
from qconvert.plan.operations import Copy, FakeQuantize, InScheme, Operation, Quantize, Repack
from qconvert.runtime import values
from qconvert.runtime.digests import Compared, Known, digest
from qconvert.runtime.importance import importances
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles import (
    Item,
    Span,
    byte_spans,
    is_single,
    position,
    read_numbers,
    read_tile,
    read_to_keep,
    spans,
    write_scales,
    write_tile,
    wrong_constants,
)
from qconvert.schemes.formats import BY_DTYPE
from qconvert.schemes.scaling import ScaleRule, scaling
from qconvert.storage.header import Tensor
from qconvert.storage.store import Store


@dataclass(frozen=True)
class Encoder:
    """Encodes tiles of a wave's operations, with what had to be measured first."""

    source: Store
    operations: Sequence[Operation]
    rule: ScaleRule
    amax: dict[tuple[str, int], float]
    importance: Sequence[Array | None]

    @classmethod
    def measure(cls, pool: Pool, source: Store, operations: Sequence[Operation], rule: ScaleRule) -> "Encoder":
        def peak(backend: Backend, item: Item) -> float:
            tile = read_tile(backend, source, operations[item[0]].source, item[1])
            if not math.isfinite(found := backend.amax(tile)):
                raise refusal(operations[item[0]], item[1], tile)
            return found

        shared = [
            (number, op) for number, op in enumerate(operations) if isinstance(op, Quantize) and op.scheme.shares_scale
        ]
        items = [(number, span) for number, op in shared for span in spans(op.source, pool.tile_values)]
        amax: dict[tuple[str, int], float] = defaultdict(float)
        for (number, span), found in zip(items, pool.map(peak, items), strict=True):
            key = _scale_key(operations[number], span)
            amax[key] = max(amax[key], found)
        return cls(source, operations, rule, amax, importances(pool, source, operations))

    def encode(self, backend: Backend, number: int, span: Span, tile: Tile) -> QuantizedTile:
        op = self.operations[number]
        assert isinstance(op, Quantize)
        amax = self.amax.get(_scale_key(op, span), 0.0) if op.scheme.shares_scale else None
        divides = op.target.global_divides or isinstance(op, FakeQuantize)
        return backend.encode(
            tile, scaling(op.scheme, op.scale_format, self.rule, amax, divides), self.importance[number]
        )


def _scale_key(op: Operation, span: Span) -> tuple[str, int]:
    assert isinstance(op, Quantize)
    shared = op.target.global_scale or op.target.scale
    return op.scale_set, 0 if shared and is_single(shared) else span.matrix


def _copied(op: Operation) -> list[Tensor]:
    """The operation's tensors, if it only moves their bytes."""
    source, target = op.source, op.target
    if isinstance(op, Copy):
        return [target.data.tensor]
    if not isinstance(op, Repack) or not isinstance(source, Weight) or source.data != target.data:
        return []
    parts, held = ((w.data, w.scale, w.zero, w.global_scale, w.groups) for w in (target, source))
    alike = (source.scale_divides, source.global_divides) == (target.scale_divides, target.global_divides)
    if alike and all(part in (None, same) for part, same in zip(parts, held, strict=True)):
        return [part.tensor for part in parts if part]
    return []


def task_spans(op: Operation, tile_values: int) -> list[Span]:
    """For a copy, they are runs of bytes, and `matrix` counts its tensors."""
    if tensors := _copied(op):
        each = enumerate(byte_spans(tensor.nbytes, tile_values) for tensor in tensors)
        return [span._replace(matrix=place) for place, runs in each for span in runs]
    return list(spans(op.source, tile_values, op.target, op.block_rows))


def convert_wave(pool: Pool, source: Store, output: Store, operations: Sequence[Operation], rule: ScaleRule) -> Known:
    for weight in {weight.name: weight for op in operations for weight in weights_in(op.source)}.values():
        for finding in wrong_constants(source, weight):
            raise BrokenCheckpointError(finding)
    encoder = Encoder.measure(pool, source, operations, rule)

    def run(backend: Backend, item: Item) -> Compared | None:
        number, span = item
        op = operations[number]
        if tensors := _copied(op):
            name, buffer = tensors[span.matrix].name, backend.buffer("tile", span.stop - span.start)
            source.read(name, span.start, buffer)
            output.write(name, span.start, buffer)
            return None
        result = tile = (read_to_keep if isinstance(op, Repack) and op.target.scheme else read_tile)(
            backend, source, op.source, span
        )
        try:
            if isinstance(op, Quantize):
                result = encoder.encode(backend, number, span, tile)
            if op.target.scheme is None:
                assert op.target.format
                result = backend.decode(result, op.target.format)
        except NonFiniteError:
            raise refusal(op, span, result) from None
        write_tile(output, op.target, span, result)
        return Compared(digest(result), backend.compare(tile, result))

    items = [(number, span) for number, op in enumerate(operations) for span in task_spans(op, pool.tile_values)]
    done = zip(items, pool.map(run, items), strict=True)
    for op in operations:
        for extra in op.target.extras:
            output.write(extra.tensor.name, 0, _content(pool.backend, source, op, extra))
        if op.target.scale and not op.target.parameters and not _copied(op):
            _write_empty(pool.backend, output, op, rule)
    return {(operations[number].target.name, span): compared for (number, span), compared in done if compared}


def _write_empty(backend: Backend, output: Store, op: Operation, rule: ScaleRule) -> None:
    """A weight with no values may still have scales, and they must be sound."""
    assert isinstance(op, InScheme)
    batch, rows, columns = op.target.geometry
    ones = values.as_tile(np.ones((max(rows, 1), max(columns, 1))))
    amax = 1.0 if op.scheme.shares_scale else None
    tile = backend.encode(ones, scaling(op.scheme, op.scale_format, rule, amax, op.target.global_divides))
    for matrix in range(batch):
        write_scales(output, op.target, Span(matrix, 0, rows), tile)


def _content(backend: Backend, source: Store, op: Operation, extra: Extra) -> bytes:
    if extra.content is not None:
        return extra.content
    scale, inverse = op.input_scale if isinstance(op, InScheme) else None, False
    if scale is None:
        held = input_scale_of(weights_in(op.source)[0])
        assert held
        scale, inverse = float(read_numbers(source, held.tensor)[0]), held.kind == "input_scale_inverse"
    if not 0 < scale < math.inf:
        raise InputError(f"{op.target.module} has the input scale {scale}. Calibrate again, or use --activations none.")
    format = BY_DTYPE[extra.tensor.dtype]
    value = 1 / scale if inverse != (extra.kind == "input_scale_inverse") else scale
    stored = backend.decode(values.as_tile(np.array([[min(max(value, format.smallest), format.largest)]])), format)
    return stored.bits.tobytes() * math.prod(extra.tensor.shape)


def refusal(op: Operation, span: Span, tile: Tile) -> InputError:
    found, format = values.decode(tile), op.target.format
    if place := values.first_beyond(found):
        problem = f"is {'NaN' if np.isnan(found[place]) else 'infinite'}. Repair the checkpoint, or export it again"
    else:
        assert format
        place = values.first_beyond(found, format.overflow) or (0, 0)
        problem = f"is {found[place]:.6g}, which overflows {format.name}. Use a wider --dtype"
    return InputError(f"{position(op.source, span, *place)} {problem}.")
