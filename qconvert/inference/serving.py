"""Running a checkpoint as it will be served: with inputs, keys and values rounded as its config tells an engine to."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.inference.activation_rounding import ActivationRounder
from qconvert.inference.attention import needs_cache, stored_attention_names, watching_attention
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.recording import MatrixKey, watching_inputs
from qconvert.io import header
from qconvert.io.store import Store
from qconvert.layouts.served import CacheRounding, Rounding, cache_roundings, input_rounding
from qconvert.runtime.measure.weight_samples import RangeStore
from qconvert.runtime.tiles.small_tensors import read_numbers
from qconvert.weights.weight import Weight

_INTEGER_DTYPES = {"I8": np.int8, "U8": np.uint8, "I32": np.int32, "I64": np.int64}

# For one tensor: a single rounder, or one for each expert of a stack or each head of an attention module.
Rounders = Sequence[ActivationRounder]


@dataclass
class InputRounding:
    """Rounds the inputs of some matrices. `watching_inputs` takes it as its callback."""

    rounders: Mapping[MatrixKey, Rounders]
    has_rounded: bool = False
    # The last inputs with their rounder and result, since layers such as q, k and v take the same.
    _last: tuple[Tensor, ActivationRounder, Tensor] | None = None

    def __call__(self, key: MatrixKey, inputs: Tensor) -> Tensor | None:
        rounders = self.rounders.get(key) or self.rounders.get(MatrixKey(key.parameter))
        if not rounders:
            return None
        rounder = rounders[(key.expert or 0) % len(rounders)]
        if self._last is None or self._last[0] is not inputs or self._last[1] != rounder:
            self._last = (inputs, rounder, rounder(inputs))
        self.has_rounded = True
        return self._last[2]


@dataclass
class Serving:
    """The roundings of one checkpoint. `as_served` makes one."""

    model: LayeredModel
    inputs: Mapping[str, Rounding]  # by stored weight
    caches: Mapping[str, CacheRounding]  # by attention module, under its name in the running model
    # What has been rounded so far, of "weights", "activations" and "kv_cache".
    simulated: set[str] = field(default_factory=set)

    @property
    def use_cache(self) -> bool:
        """The `use_cache` with which the model must be called."""
        return bool(self.caches) and needs_cache(self.model)

    @contextmanager
    def layer(self, number: int) -> Generator[None]:
        """Holds one layer in memory, and has it round what an engine would."""
        model = self.model
        layer = model.layers[number]
        prefix = model.name_of(layer)
        with ExitStack() as stack:
            store = stack.enter_context(model.loaded_layer(number))
            rounding = stack.enter_context(self._input_rounding(store, model.weights_of(number)))
            if rounding.rounders:
                stack.enter_context(watching_inputs(layer, rounding, prefix))
            if self.caches:
                cache_rounders = _CacheRounders(self)
                on_keys_and_values = cache_rounders.round_keys_and_values
                stack.enter_context(watching_attention(layer, prefix, on_keys_and_values, cache_rounders.round_queries))
            yield

    @contextmanager
    def outside(self, parameters: Sequence[str]) -> Generator[None]:
        """Holds parameters from outside the layers in memory, and has them round what an engine would."""
        model = self.model
        with ExitStack() as stack:
            store = stack.enter_context(model.loaded_outside(parameters))
            rounding = stack.enter_context(self._input_rounding(store, model.weights_for(parameters)))
            if rounding.rounders:
                stack.enter_context(watching_inputs(model.model, rounding, skipped=model.layers))
            yield

    @contextmanager
    def _input_rounding(self, store: Store, weights: Iterable[Weight]) -> Generator[InputRounding]:
        """Yields the rounding of these weights' inputs, and afterwards notes whether any were rounded."""
        rounders: dict[MatrixKey, Rounders] = {}
        for weight in weights:
            if weight.scheme or weight.name in self.model.source.history:
                self.simulated.add("weights")
            if weight.name not in self.inputs:
                continue
            weight_rounders = _read_rounders(store, self.inputs[weight.name])
            for key in self.model.matrix_keys(weight.name):
                # Where the model joins two stored layers into one, the larger scale serves both, as in an engine.
                rounders[key] = max(rounders.get(key, weight_rounders), weight_rounders, key=_first_scale)
        rounding = InputRounding(rounders)
        yield rounding
        if rounding.has_rounded:
            self.simulated.add("activations")


def as_served(model: LayeredModel) -> Serving:
    """Reads what the checkpoint's config asks to round. Raises InputError for a rounding that cannot be simulated."""
    reading = model.source.reading
    inputs = {}
    for weight in reading.weights.values():
        rounding = input_rounding(reading, weight) if weight.name in model.parameters_of else None
        if rounding:
            inputs[weight.name] = rounding
    stored_caches = cache_roundings(reading, model.source.checkpoint.config)
    caches = {}
    for module, stored_module in stored_attention_names(model).items():
        cache_rounding = stored_caches.get(stored_module) or stored_caches.get("")
        if cache_rounding:
            caches[module] = cache_rounding
    return Serving(model, inputs, caches)


@dataclass
class _CacheRounders:
    """Rounds keys, values and queries. Their scales are few, and are read as each module first runs."""

    serving: Serving
    _rounders: dict[Rounding, Rounders] = field(default_factory=dict)

    def round_keys_and_values(self, module: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        cache = self.serving.caches.get(module)
        if cache is None:
            return keys, values
        self.serving.simulated.add("kv_cache")
        return self._round(cache.keys, keys), self._round(cache.values, values)

    def round_queries(self, module: str, queries: Tensor) -> Tensor:
        cache = self.serving.caches.get(module)
        if cache is None or cache.queries is None:
            return queries
        return self._round(cache.queries, queries)

    def _round(self, rounding: Rounding, tensor: Tensor) -> Tensor:
        """Rounds a tensor whose second axis runs over heads."""
        if rounding not in self._rounders:
            self._rounders[rounding] = _read_rounders(RangeStore(self.serving.model.source.checkpoint), rounding)
        rounders = self._rounders[rounding]
        heads = tensor.chunk(len(rounders), dim=1)
        return torch.cat([rounder(head) for rounder, head in zip(rounders, heads, strict=True)], dim=1)


def _read_rounders(store: Store, rounding: Rounding) -> Rounders:
    """Returns a rounder for each of a rounding's stored scales, or one if it has none."""
    rounder = partial(
        ActivationRounder,
        rounding.scheme,
        powers_of_two=rounding.powers_of_two,
        limit=rounding.limit,
        outlier_threshold=rounding.outlier_threshold,
    )
    if rounding.scale is None:
        return [rounder(1.0 if rounding.is_static else None)]
    scales = _numbers(store, rounding.scale)
    if not all(0 < scale < np.inf for scale in scales):
        problem = "it is not a positive, finite number"
        effect = "What it scales becomes NaN or zero"
        raise BrokenCheckpointError(Finding(FindingCode.LOAD, rounding.scale.name, problem, effect, "Calibrate again"))
    if rounding.scale_divides:
        scales = [1 / scale for scale in scales]
    zero_points = _numbers(store, rounding.zero) if rounding.zero else [0.0]
    return [rounder(scale, zero_points[number % len(zero_points)]) for number, scale in enumerate(scales)]


def _numbers(store: Store, tensor: header.Tensor) -> list[float]:
    if tensor.dtype not in _INTEGER_DTYPES:
        return [float(number) for number in read_numbers(store, tensor)]
    raw = bytearray(tensor.nbytes)
    store.read(tensor.name, 0, raw)
    return [float(number) for number in np.frombuffer(raw, _INTEGER_DTYPES[tensor.dtype])]


def _first_scale(rounders: Rounders) -> float:
    return rounders[0].scale or 0.0
