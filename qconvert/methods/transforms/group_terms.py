"""From a layer's wiring and its inputs to the terms that smooth each group, and that rotate attention's values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends.reference import TORCH_DTYPES
from qconvert.inference.recording import MatrixKey
from qconvert.methods.planned_rounding import Rounding
from qconvert.methods.transforms.channel_tracing import MatrixGroup, NormGroup
from qconvert.methods.transforms.layer_weights import LayerWeights, Terms, add_terms, factor_bytes
from qconvert.methods.transforms.smoothing import Channels, Consumer, search_smoothing
from qconvert.plan.steps.transform.stored_transform import ROTATION_SIZES
from qconvert.runtime.tiles.hadamard import rotate_columns
from qconvert.schemes.formats import F32
from qconvert.weights.adapter_terms import Rescale, Rotate

# The largest factor. It keeps a gain within the range of FP16.
LARGEST_FACTOR = 128.0
# And where the factors go into rows that share a scale, which then has to cover them all.
LARGEST_FACTOR_UNDER_SHARED_SCALE = 4.0
# An expert that fewer tokens reached is left as it is.
LEAST_TOKENS = 32
# Of the experts that take a norm's outputs, so many stand for all.
SAMPLED_EXPERTS = 2


class GroupChange(NamedTuple):
    """The terms for one group."""

    terms: Terms
    is_smoothed: bool
    is_rotated: bool = False


@dataclass(frozen=True)
class GroupFitter:
    """Chooses the terms for the groups of one layer that is in memory."""

    weights: LayerWeights
    roundings: Mapping[str, Rounding]  # by the name of each stored weight that is to be quantized

    def rounding_of(self, family: str) -> Rounding | None:
        return self.roundings.get(self.weights.placements[family][0].name)

    def smooth_norm(self, group: NormGroup, outputs: Tensor) -> GroupChange | None:
        """Returns the best smoothing of a norm's channels, given its outputs, or None if they are best as they are."""
        consumers = []
        for family in group.consumers:
            if rounding := self.rounding_of(family):
                keys = list(self.weights.keys_of(family).values())[:SAMPLED_EXPERTS]
                consumers += [Consumer(self.weights.matrix(key), rounding) for key in keys]
        if not consumers:
            return None
        sources = torch.arange(outputs.shape[1], device=outputs.device)
        smoothing = search_smoothing([Channels(outputs, consumers, sources, LARGEST_FACTOR)])
        if smoothing.factors is None:
            return None

        factors = factor_bytes(self._exact_factors(group, smoothing.factors[0]))
        terms: Terms = {self.weights.vectors[group.gain]: [Rescale(-1, factors, divides=True, offset=group.offset)]}
        if bias := self.weights.bias_of(group.gain):
            terms[self.weights.vectors[bias]] = [Rescale(-1, factors, divides=True)]
        for family in group.consumers:
            for placement in self.weights.placements[family]:
                terms[placement.name] = [Rescale(placement.input_axis, factors)]
        return GroupChange(terms, is_smoothed=True)

    def _exact_factors(self, group: NormGroup, factors: Tensor) -> Tensor:
        """Returns factors near these, under which what stays unquantized needs no rounding to be stored."""
        if not all(map(self.rounding_of, group.consumers)):  # such as a router, which small errors can mislead
            factors = factors.log2().round().exp2()
        source = self.weights.model.source
        dtype = TORCH_DTYPES[source.dense_format(source.reading.weights[self.weights.vectors[group.gain]]) or F32]
        gain: Tensor = self.weights.model.model.get_parameter(group.gain) + group.offset
        new_gain = (gain / factors - group.offset).to(dtype).float() + group.offset
        return torch.where(new_gain * gain > 0, gain / new_gain, 1.0)

    def smooth_matrix(
        self, group: MatrixGroup, inputs: Mapping[MatrixKey, Tensor], rotation: int = 0
    ) -> tuple[GroupChange | None, float]:
        """Returns the best smoothing of a group, after any rotation of this size, and the error that it leaves."""
        rounding = self.rounding_of(group.consumer)
        assert rounding
        members = {}
        for expert, key in self.weights.keys_of(group.consumer).items():
            if key in inputs and (expert is None or len(inputs[key]) >= LEAST_TOKENS):
                consumer = Consumer(_rotated(self.weights.matrix(key), rotation), rounding)
                rows = _rotated(inputs[key], rotation)
                sources = group.feeding_rows.to(rows.device)
                members[expert] = Channels(rows, [consumer], sources, self._largest_factor(group.producer))
        if not members:
            return None, 0.0
        smoothing = search_smoothing(list(members.values()))
        terms = self._rotation_terms(group, rotation) if rotation else {}
        if smoothing.factors:
            add_terms(terms, self._rescaling_terms(group, dict(zip(members, smoothing.factors, strict=True))))
        change = GroupChange(terms, is_smoothed=bool(smoothing.factors), is_rotated=bool(rotation))
        return change if terms else None, smoothing.error

    def _largest_factor(self, producer: str) -> float:
        rounding = self.rounding_of(producer)
        if rounding and (rounding.weights.shares_scale or rounding.weights.block[0] != 1):
            return LARGEST_FACTOR_UNDER_SHARED_SCALE
        return LARGEST_FACTOR

    def rotation_size(self, group: MatrixGroup) -> int:
        """Returns the size of a rotation that may pass through a group, as within attention's heads, or else 0."""
        rows, _ = self.weights.shape_of(group.producer)
        config = self.weights.model.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", None)
        columns = len(group.feeding_rows)
        is_whole_producer = set(group.feeding_rows.tolist()) == set(range(rows))
        is_expert = None not in self.weights.keys_of(group.consumer)
        if is_expert or not is_whole_producer or not isinstance(heads, int) or columns % heads:
            return 0
        return next((size for size in ROTATION_SIZES if (columns // heads) % size == 0), 0)

    def rotation_only(self, group: MatrixGroup, size: int) -> GroupChange:
        return GroupChange(self._rotation_terms(group, size), is_smoothed=False, is_rotated=True)

    def _rotation_terms(self, group: MatrixGroup, size: int) -> Terms:
        terms: Terms = {}
        for placement in self.weights.placements[group.consumer]:
            terms[placement.name] = [Rotate(placement.input_axis, size)]
        for placement in self.weights.placements[group.producer]:
            terms[placement.name] = [Rotate(placement.output_axis, size)]
            if bias := self.weights.bias_of(placement.key.parameter):
                terms[self.weights.vectors[bias]] = [Rotate(-1, size)]
        return terms

    def _rescaling_terms(self, group: MatrixGroup, by_expert: Mapping[int | None, Tensor]) -> Terms:
        """Returns the terms that multiply the consumer's columns by an expert's factors, and divide the producer's."""
        is_fed = group.feeding_rows >= 0
        column_ones = torch.ones(len(is_fed))
        row_count, _ = self.weights.shape_of(group.producer)

        def column_factors(experts: Sequence[int | None]) -> Tensor:
            return torch.stack([by_expert.get(expert, column_ones).cpu() for expert in experts])

        terms: Terms = {}
        for placement in self.weights.placements[group.consumer]:
            terms[placement.name] = [Rescale(placement.input_axis, factor_bytes(column_factors(placement.experts)))]
        for placement in self.weights.placements[group.producer]:
            factors = torch.ones(len(placement.experts), row_count)
            factors[:, group.feeding_rows[is_fed]] = column_factors(placement.experts)[:, is_fed]
            if (factors[:, placement.rows] != 1).any():
                own_factors = factor_bytes(factors[:, placement.rows])
                terms[placement.name] = [Rescale(placement.output_axis, own_factors, divides=True)]
            if bias := self.weights.bias_of(placement.key.parameter):
                terms[self.weights.vectors[bias]] = [Rescale(-1, factor_bytes(factors), divides=True)]
        return terms


def _rotated(matrix: Tensor, size: int) -> Tensor:
    """Returns a matrix with its columns rotated in runs of this size, or as it is for 0."""
    if not size:
        return matrix
    values = matrix.to("cpu", torch.float32, copy=True)
    rotate_columns(values.numpy(), size)
    return values.to(matrix.device)
