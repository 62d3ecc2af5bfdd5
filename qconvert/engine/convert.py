"""Converting one wave of tasks from a source store into an output store."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qconvert.backends.base import Array, Backend, Coded, NonFiniteError, Tile
from qconvert.checkpoint.header import Tensor
from qconvert.checkpoint.store import Store
from qconvert.engine import values
from qconvert.engine.digests import Compared, Known, digest
from qconvert.engine.importance import importances
from qconvert.engine.pool import Pool
from qconvert.engine.tiles import (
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
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.layouts.weight import Extra, Weight, weights_in
from qconvert.plan.guidance import input_scale_of
from qconvert.plan.plan import Task
from qconvert.schemes.formats import BY_DTYPE
from qconvert.schemes.scaling import ScaleRule, scaling


@dataclass(frozen=True)
class Encoder:
    """Encodes tiles of a wave's tasks, with what had to be measured first."""

    source: Store
    tasks: Sequence[Task]
    rule: ScaleRule
    amax: dict[tuple[str, int], float]
    importance: Sequence[Array | None]

    @classmethod
    def measure(cls, pool: Pool, source: Store, tasks: Sequence[Task], rule: ScaleRule) -> "Encoder":
        def peak(backend: Backend, item: Item) -> float:
            tile = read_tile(backend, source, tasks[item[0]].source, item[1])
            if not math.isfinite(found := backend.amax(tile)):
                raise refusal(tasks[item[0]], item[1], tile)
            return found

        shared = [
            (number, task)
            for number, task in enumerate(tasks)
            if task.scale_set and task.scheme and task.scheme.shares_scale
        ]
        items = [(number, span) for number, task in shared for span in spans(task.source, pool.tile_values)]
        amax: dict[tuple[str, int], float] = defaultdict(float)
        for (number, span), found in zip(items, pool.map(peak, items), strict=True):
            key = _scale_key(tasks[number], span)
            amax[key] = max(amax[key], found)
        return cls(source, tasks, rule, amax, importances(pool, source, tasks))

    def encode(self, backend: Backend, number: int, span: Span, tile: Tile) -> Coded:
        task = self.tasks[number]
        assert task.scheme and task.scale_format
        amax = self.amax.get(_scale_key(task, span), 0.0) if task.scheme.shares_scale else None
        divides = task.target.global_divides or task.action == "round"
        return backend.encode(
            tile, scaling(task.scheme, task.scale_format, self.rule, amax, divides), self.importance[number]
        )


def _scale_key(task: Task, span: Span) -> tuple[str, int]:
    shared = task.target.global_scale or task.target.scale
    return task.scale_set, 0 if shared and is_single(shared) else span.matrix


def _copied(task: Task) -> list[Tensor]:
    """The task's tensors, if it only moves their bytes."""
    source, target = task.source, task.target
    if task.action == "copy":
        return [target.data.tensor]
    if task.action != "repack" or not isinstance(source, Weight) or source.data != target.data:
        return []
    parts, held = ((w.data, w.scale, w.zero, w.global_scale, w.groups) for w in (target, source))
    alike = (source.scale_divides, source.global_divides) == (target.scale_divides, target.global_divides)
    if alike and all(part in (None, same) for part, same in zip(parts, held, strict=True)):
        return [part.tensor for part in parts if part]
    return []


def task_spans(task: Task, tile_values: int) -> list[Span]:
    """For a copy, they are runs of bytes, and `matrix` counts its tensors."""
    if tensors := _copied(task):
        each = enumerate(byte_spans(tensor.nbytes, tile_values) for tensor in tensors)
        return [span._replace(matrix=place) for place, runs in each for span in runs]
    return list(spans(task.source, tile_values, task.target, task.block_rows))


def convert_wave(pool: Pool, source: Store, output: Store, tasks: Sequence[Task], rule: ScaleRule) -> Known:
    for weight in {weight.name: weight for task in tasks for weight in weights_in(task.source)}.values():
        for finding in wrong_constants(source, weight):
            raise BrokenCheckpointError(finding)
    encoder = Encoder.measure(pool, source, tasks, rule)

    def run(backend: Backend, item: Item) -> Compared | None:
        number, span = item
        task = tasks[number]
        if tensors := _copied(task):
            name, buffer = tensors[span.matrix].name, backend.buffer("tile", span.stop - span.start)
            source.read(name, span.start, buffer)
            output.write(name, span.start, buffer)
            return None
        result = tile = (read_to_keep if task.action == "repack" else read_tile)(backend, source, task.source, span)
        try:
            if task.action in ("encode", "round"):
                result = encoder.encode(backend, number, span, tile)
            if task.action in ("decode", "round"):
                assert task.target.format
                result = backend.decode(result, task.target.format)
        except NonFiniteError:
            raise refusal(task, span, result) from None
        write_tile(output, task.target, span, result)
        return Compared(digest(result), backend.compare(tile, result))

    items = [(number, span) for number, task in enumerate(tasks) for span in task_spans(task, pool.tile_values)]
    done = zip(items, pool.map(run, items), strict=True)
    for task in tasks:
        for extra in task.target.extras:
            output.write(extra.tensor.name, 0, _content(pool.backend, source, task, extra))
        if task.target.scale and not task.target.parameters and not _copied(task):
            _write_empty(pool.backend, output, task, rule)
    return {(tasks[number].target.name, span): compared for (number, span), compared in done if compared}


def _write_empty(backend: Backend, output: Store, task: Task, rule: ScaleRule) -> None:
    """A weight with no values may still have scales, and they must be sound."""
    assert task.scheme and task.scale_format
    batch, rows, columns = task.target.geometry
    ones = values.as_tile(np.ones((max(rows, 1), max(columns, 1))))
    amax = 1.0 if task.scheme.shares_scale else None
    tile = backend.encode(ones, scaling(task.scheme, task.scale_format, rule, amax, task.target.global_divides))
    for matrix in range(batch):
        write_scales(output, task.target, Span(matrix, 0, rows), tile)


def _content(backend: Backend, source: Store, task: Task, extra: Extra) -> bytes:
    if extra.content is not None:
        return extra.content
    scale, inverse = task.input_scale, False
    if scale is None:
        held = input_scale_of(weights_in(task.source)[0])
        assert held
        scale, inverse = float(read_numbers(source, held.tensor)[0]), held.kind == "input_scale_inverse"
    if not 0 < scale < math.inf:
        raise InputError(
            f"{task.target.module} has the input scale {scale}. Calibrate again, or use --activations none."
        )
    format = BY_DTYPE[extra.tensor.dtype]
    value = 1 / scale if inverse != (extra.kind == "input_scale_inverse") else scale
    stored = backend.decode(values.as_tile(np.array([[min(max(value, format.smallest), format.largest)]])), format)
    return stored.bits.tobytes() * math.prod(extra.tensor.shape)


def refusal(task: Task, span: Span, tile: Tile) -> InputError:
    found, format = values.decode(tile), task.target.format
    if place := values.first_beyond(found):
        problem = f"is {'NaN' if np.isnan(found[place]) else 'infinite'}. Repair the checkpoint, or export it again"
    else:
        assert format
        place = values.first_beyond(found, format.overflow) or (0, 0)
        problem = f"is {found[place]:.6g}, which overflows {format.name}. Use a wider --dtype"
    return InputError(f"{position(task.source, span, *place)} {problem}.")
