"""Spending a budget of bits: which fused sets gain most from a finer scheme, for the bytes that it adds."""

import glob
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from qconvert.layouts.base import Circumstances
from qconvert.layouts.compressed_tensors import CompressedTensorsWriter
from qconvert.layouts.weight import geometry_of, weights_in
from qconvert.models.fusion import experts_of
from qconvert.models.roles import Role
from qconvert.models.stacks import layer_of
from qconvert.plan.plan import Task
from qconvert.plan.source import Opened


class Noise(NamedTuple):
    """The expected squares of a layer's output, and of the error that rounding adds to it."""

    signal: float
    error: float


def fused_sets(source: Opened, tasks: Iterable[Task]) -> dict[str, list[Task]]:
    """The rounded tasks, by the set that must have one scheme."""
    sets = defaultdict(list)
    for task in tasks:
        if task.scale_format:
            weight = weights_in(task.source)[0]
            stacked = source.model.role(weight.name) is Role.STACKED_EXPERTS
            sets[layer_of(weight.name) if stacked else source.model.scheme_set(weight.module)].append(task)
    return dict(sets)


def patterns_for(members: Sequence[Task]) -> list[str]:
    """Recipe patterns for a fused set. A layer's many experts need only one."""
    modules = (weights_in(task.source)[0].module for task in members)
    return list(
        dict.fromkeys(glob.escape(experts) if (experts := experts_of(module)) else module for module in modules)
    )


def stored_bits(source: Opened, members: Iterable[Task]) -> int:
    """Scales included. The dense layout counts as the compressed-tensors file whose values it holds."""
    writer, size = CompressedTensorsWriter(Circumstances(source.model, None, ragged=False, experts=False)), 0
    for task in members:
        assert task.scheme and task.scale_format
        batch, rows, columns = geometry_of(task.source)
        if task.target.scheme:
            size += task.target.nbytes
        else:
            size += batch * writer.weight("", (rows, columns), task.scheme, task.scale_format).nbytes
    return 8 * size


def harms(sets: Mapping[str, Sequence[Task]], noise: Mapping[str, Noise]) -> dict[str, float]:
    """An estimate, in no unit, of what rounding each set costs the model.

    It is a layer's error relative to its output, which is much the same everywhere, raised where that output is
    loud for a layer of its kind. A set's experts are averaged, since a token meets only a few of them.
    """

    def kind(task: Task) -> tuple[str, bool]:
        return re.sub(r"\.\d+\.", ".", task.target.name), bool(task.guide and task.guide.squares)

    signals = defaultdict(list)
    for members in sets.values():
        for task in members:
            signals[kind(task)].append(noise[task.target.name].signal)
    usual = {key: statistics.median(found) for key, found in signals.items()}

    def harm(members: Sequence[Task]) -> float:
        shares = defaultdict(list)
        for task in members:
            signal, error = noise[task.target.name]
            shares[kind(task)].append(error and error / math.sqrt(signal) / math.sqrt(usual[kind(task)] or signal))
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
