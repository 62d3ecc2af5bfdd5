"""From what a running model's parameters were given, to statistics under the names that `quantize` writes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.errors import InputError
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.recording import MatrixKey
from qconvert.models.names import in_any_expert
from qconvert.models.roles import OPTIONAL, Role
from qconvert.plan import expert_views
from qconvert.plan.source import StoredModel

# An expert's own tokens are joined by this many of its layer's average, which is all that an idle expert has.
PRIOR_TOKENS = 8
# An expert's last projection takes that expert's own hidden units, about which the others say nothing.
_LAST_PROJECTIONS = ("down_proj", "w2", "wo", "fc2", "output_linear")


@dataclass
class InputSums:
    """What one matrix has been given so far."""

    squares: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))  # summed, by column
    tokens: int = 0
    maxima: dict[int, float] = field(default_factory=dict)  # the largest magnitude, by the sequence's number


class LayerStatistics(NamedTuple):
    """The inputs of one linear layer."""

    squares: Tensor  # the mean square of each column
    maxima: Tensor  # the largest magnitude in each sequence


@dataclass(frozen=True)
class ModelStatistics:
    """The inputs of a model's linear layers."""

    modules: dict[str, LayerStatistics] = field(default_factory=dict)
    # Experts' layers that no token was routed to.
    idle: list[str] = field(default_factory=list)
    # Weights that are quantized by default, and that the text never reached.
    unseen: list[str] = field(default_factory=list)


def input_statistics(model: LayeredModel, recorded: Mapping[MatrixKey, InputSums]) -> ModelStatistics:
    """Returns the statistics of each linear layer in the model's files, given what its matrices saw as it ran."""
    source = model.source
    # A family is one projection in all the experts of a layer, named with a star for their numbers. Any other linear
    # layer is a family by itself.
    families: dict[str, dict[str, InputSums]] = defaultdict(dict)
    for module, key in _linear_layers(model):
        families[in_any_expert(module)][module] = recorded.get(key, InputSums())

    statistics = ModelStatistics()
    for family, members in families.items():
        if any(sums.tokens for sums in members.values()):
            _add_family(statistics, source, family, members)
            continue
        for module in members:
            weight = f"{module}.weight"
            if weight not in source.model.shapes or source.model.role(weight) not in OPTIONAL:
                statistics.unseen.append(weight)
    return statistics


def _add_family(
    statistics: ModelStatistics, source: StoredModel, family: str, members: Mapping[str, InputSums]
) -> None:
    """Adds the statistics of a family that some token reached."""
    pooled = _pooled(family, list(members.values()))
    prior = pooled.squares
    if family.endswith(_LAST_PROJECTIONS):
        prior = prior.mean().expand_as(prior)

    for module, sums in members.items():
        if len(members) == 1:
            statistics.modules[module] = pooled
            continue
        squares = (sums.squares + PRIOR_TOKENS * prior) / (sums.tokens + PRIOR_TOKENS)
        # Engines keep one input scale for a layer's experts, and a few tokens would give too low a maximum.
        statistics.modules[module] = LayerStatistics(squares, pooled.maxima)
        if not sums.tokens:
            statistics.idle.append(module)

    # The dense layout rounds a stack whole, under the stack's own name.
    stack = expert_views.stack_led_by(source.model, family)
    if stack:
        statistics.modules[stack] = LayerStatistics(prior, pooled.maxima)


def _pooled(family: str, members: Sequence[InputSums]) -> LayerStatistics:
    """Returns the statistics of all the tokens that any member of a family was given."""
    squares = torch.stack([sums.squares for sums in members if sums.tokens]).sum(0)
    squares /= sum(sums.tokens for sums in members)
    if not squares.float().isfinite().all():
        raise InputError(f"The inputs of {family} are not finite. Check the model with `qconvert verify`.")

    maxima: dict[int, float] = {}
    for sums in members:
        for sequence, largest in sums.maxima.items():
            maxima[sequence] = max(maxima.get(sequence, 0.0), largest)
    return LayerStatistics(squares, torch.tensor([maxima[sequence] for sequence in sorted(maxima)]))


def _linear_layers(model: LayeredModel) -> Iterator[tuple[str, MatrixKey]]:
    """Yields the name that `quantize` gives each layer that it could quantize, with its matrix in the loaded model.

    The files and the loaded model may differ in whether they stack their experts.
    """
    source = model.source
    for name, weight in source.reading.weights.items():
        role = source.model.role(name)
        key = model.matrix_keys(name)[0] if name in model.parameters_of else MatrixKey(name)
        if role is Role.STACKED_EXPERTS and expert_views.has_names_apart(source.model, name):
            for member, view in expert_views.slices_of(source.model, weight).items():
                yield member.removesuffix(".weight"), MatrixKey(key.parameter, view.index)
        elif role in (Role.LINEAR, Role.CONV1D) or role in OPTIONAL:
            yield weight.module, key
