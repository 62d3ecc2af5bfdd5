"""Spending a budget of bits: which fused sets gain most from a finer scheme, for the bytes that it adds."""

import glob
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from qconvert.layouts.base import WriterOptions
from qconvert.layouts.compressed_tensors import CompressedTensorsWriter
from qconvert.layouts.weight import geometry_of, weights_in
from qconvert.models.names import BLOCK, experts_of
from qconvert.models.roles import Role
from qconvert.models.stacks import experts_in_stack
from qconvert.plan.operations import InScheme, Operation, Quantize
from qconvert.plan.source import StoredModel


class Noise(NamedTuple):
    """The expected squares of a layer's output, and of the error that rounding adds to it."""

    signal: float
    error: float


def fused_sets(source: StoredModel, operations: Iterable[Operation]) -> dict[str, list[InScheme]]:
    """The rounded operations, by the set that must have one scheme."""
    sets = defaultdict(list)
    for op in operations:
        if isinstance(op, InScheme):
            weight = weights_in(op.source)[0]
            stacked = source.model.role(weight.name) is Role.STACKED_EXPERTS
            sets[experts_in_stack(weight.name) if stacked else source.model.scheme_set(weight.module)].append(op)
    return dict(sets)


def patterns_for(members: Sequence[Operation]) -> list[str]:
    """Recipe patterns for a fused set. A layer's many experts need only one."""
    modules = (weights_in(op.source)[0].module for op in members)
    return list(
        dict.fromkeys(glob.escape(experts) if (experts := experts_of(module)) else module for module in modules)
    )


def stored_bits(source: StoredModel, members: Iterable[InScheme]) -> int:
    """Scales included. The dense layout counts as the compressed-tensors file whose values it holds."""
    writer, size = CompressedTensorsWriter(WriterOptions(source.model, None, ragged=False, experts=False)), 0
    for op in members:
        batch, rows, columns = geometry_of(op.source)
        if op.target.scheme:
            size += op.target.nbytes
        else:
            size += batch * writer.weight("", (rows, columns), op.scheme, op.scale_format).nbytes
    return 8 * size


def harms(sets: Mapping[str, Sequence[Operation]], noise: Mapping[str, Noise]) -> dict[str, float]:
    """An estimate, in no unit, of what rounding each set costs the model.

    It is a layer's error relative to its output, which is much the same everywhere, raised where that output is
    loud for a layer of its kind. A set's experts are averaged, since a token meets only a few of them.
    """

    def kind(op: Operation) -> tuple[str, bool]:
        return BLOCK.sub(".", op.target.name), isinstance(op, Quantize) and bool(
            op.importance and op.importance.squares
        )

    signals = defaultdict(list)
    for members in sets.values():
        for op in members:
            signals[kind(op)].append(noise[op.target.name].signal)
    usual = {key: statistics.median(found) for key, found in signals.items()}

    def harm(members: Sequence[Operation]) -> float:
        shares = defaultdict(list)
        for op in members:
            signal, error = noise[op.target.name]
            shares[kind(op)].append(error and error / math.sqrt(signal) / math.sqrt(usual[kind(op)] or signal))
        return sum(map(statistics.fmean, shares.values()))

    return {key: harm(members) for key, members in sets.items()}


def fill(order: Iterable[str], costs: Mapping[str, int], room: float) -> list[str]:
    """Each set in turn that still fits."""
    taken = []
    for key in order:
        if costs[key] <= room:
            taken.append(key)
            room -= costs[key]
    return taken
