"""A few values of each weight, by which a model is told from its fine-tunes without reading it whole."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from qconvert.backends.base import Array
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.checkpoint.contents import Checkpoint
from qconvert.hub.byte_ranges import CONNECTIONS
from qconvert.inputs.calibration_file import WeightSample
from qconvert.io.store import Store
from qconvert.io.stored_digests import key_of
from qconvert.models.names import expert_in, glob_of
from qconvert.plan.source import StoredModel, roundings
from qconvert.runtime import numpy_decoding, tiles
from qconvert.schemes.formats import DENSE
from qconvert.weights.weight import Weight

MOST_WEIGHTS = 1024  # each costs one small read, or one request to the Hub
VALUES_OF_A_ROW = 32
# The most that rounding to a dtype changes a value, as a share of it.
_DTYPE_ERRORS = {"float32": 0.0, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_E5M2_ERROR = 2.0**-3
_FOUR_BIT_ERROR = 0.35
_NARROWER_ERROR = 0.8


class RangeStore(Store):
    """Reads only the bytes that are asked for, where a stream would download each tensor whole."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__({})
        self.checkpoint = checkpoint

    def read(self, name: str, offset: int, into: Any) -> None:
        extent = self.checkpoint.extent(name)
        view = memoryview(into)
        view[:] = self.checkpoint.origin.read(extent.file, extent.offset + offset, view.nbytes)


def sample_weights(source: StoredModel, among: Iterable[str] | None = None) -> dict[str, WeightSample]:
    """Returns a sample of each weight, with any adapter merged, or of those that are named in `among`.

    No file's name, place or sharding affects it. In a model of very many weights, the later experts are left out.
    """
    source = replace(source, cast=None)
    stored = source.reading.weights
    names = stored if among is None else [name for name in among if name in stored]
    first_weights = [stored[name] for name in sorted(names, key=_priority)[:MOST_WEIGHTS]]
    is_local = source.checkpoint.origin.is_local
    weights = [weight for weight in first_weights if _can_sample(weight, is_local)]
    with ThreadPoolExecutor(1 if is_local else CONNECTIONS) as threads:
        samples = threads.map(lambda weight: _sample(source, weight), weights)
        return {weight.name: sample for weight, sample in zip(weights, samples, strict=True)}


def _priority(name: str) -> tuple[int, bytes]:
    """Weights outside experts come first, then every layer's first expert, and so on. A hash spreads each rank."""
    expert = expert_in(name)
    rank = expert.number if expert else -1
    return rank, key_of(name)


def _can_sample(weight: Weight, is_local: bool) -> bool:
    if not weight.parameters or not (weight.scheme or weight.format in DENSE.values()):
        return False
    # A row of a transposed tensor takes one read for each column.
    return is_local or not weight.data.packing.transposed


def _sample(source: StoredModel, weight: Weight) -> WeightSample:
    """Returns evenly spaced values of the weight's middle row, followed by that row's largest magnitude."""
    backend = CpuBackend()
    middle = weight.geometry[1] // 2
    tile = tiles.read_tile(backend, RangeStore(source.checkpoint), weight, tiles.Span(0, middle, middle + 1))
    dtype = source.dense_format(weight)
    assert dtype
    if weight.scheme or weight.update:  # as `convert` would write it
        tile = backend.decode(tile, dtype, compare=False)
    row = np.nan_to_num(numpy_decoding.decode(tile)[0])
    step = -(-len(row) // VALUES_OF_A_ROW)
    values = np.append(row[::step], np.abs(row).max()).astype("<f4")
    rounded_to = frozenset({dtype.name, *roundings(source, weight)})
    return WeightSample(weight.shape, rounded_to, values.tobytes())


def differing_weight(first: Mapping[str, WeightSample], second: Mapping[str, WeightSample]) -> str | None:
    """Names a weight that both have, and that differs by more than rounding to their dtypes and schemes can explain.

    Weights that have been through the same roundings must be equal. The others are judged with their counterparts in
    the other layers, since a single row may have been flushed to zero.
    """
    judged_together: dict[tuple[str, float], list[str]] = defaultdict(list)
    for name in sorted(first.keys() & second.keys()):
        if first[name].shape != second[name].shape or len(first[name].values) != len(second[name].values):
            return name
        unshared_roundings = first[name].roundings ^ second[name].roundings
        tolerance = math.hypot(*map(_rounding_error, unshared_roundings))
        pattern = glob_of(name) if tolerance else name
        judged_together[pattern, tolerance].append(name)
    for (_, tolerance), names in judged_together.items():
        if _relative_distance(_joined(first, names), _joined(second, names)) > tolerance:
            return names[0]
    return None


def _rounding_error(name: str) -> float:
    """Returns a generous bound on the relative error of a dtype or a scheme, whose first digit is its width in bits."""
    if name in _DTYPE_ERRORS:
        return _DTYPE_ERRORS[name]
    if "e5m2" in name:
        return _E5M2_ERROR
    digit = re.search("[1-8]", name)
    bits = int(digit[0]) if digit else 4
    if bits < 4:
        return _NARROWER_ERROR
    return min(2.0 ** (4 - bits), _FOUR_BIT_ERROR)


def _joined(samples: Mapping[str, WeightSample], names: Iterable[str]) -> Array:
    """Returns the sampled values of these weights, one after another, as FP64."""
    joined = b"".join(samples[name].values for name in names)
    return np.frombuffer(joined, "<f4").astype(np.float64)


def _relative_distance(first: Array, second: Array) -> float:
    """Returns the norm of the difference, over the larger of the two norms."""
    larger_norm = max(np.linalg.norm(first), np.linalg.norm(second))
    if not larger_norm:
        return 0.0
    return float(np.linalg.norm(first - second) / larger_norm)
