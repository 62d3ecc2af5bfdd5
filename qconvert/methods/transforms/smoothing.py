"""Smoothing (Xiao et al. 2023; Lin et al. 2024): dividing a layer's loud input channels, and multiplying its weights.

Each channel's factor is a power of its inputs' size over a power of its weights'. The measure of size and the exponent
are searched for each group, by the error that rounding would then leave in the outputs of some other tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.inference.activation_rounding import ActivationRounder
from qconvert.methods.planned_rounding import Rounding
from qconvert.schemes.scheme import Scheme

EXPONENTS = (0.25, 0.5, 0.65, 0.8, 1.0)
# So many tokens, and so many rows of each matrix, are rounded for each candidate.
TRIAL_TOKENS = 256
TRIAL_ROWS = 128
# Of a layer's experts, so many choose the exponent for all.
TRIAL_EXPERTS = 3
# Factors are kept only if they leave less than this share of the error.
LEAST_GAIN = 0.95
# No channel is taken to be quieter than this share of a usual one, since other text may wake it.
QUIETEST_SHARE = 0.25


class Consumer(NamedTuple):
    """A matrix that is to be quantized, with its output channels as rows."""

    matrix: Tensor
    rounding: Rounding


@dataclass(frozen=True)
class Channels:
    """Some input channels, and the matrices that take them."""

    inputs: Tensor  # a row for each token
    consumers: Sequence[Consumer]
    # For each channel, a number that is equal for those which must have one factor, or −1 for one that must have none.
    sources: Tensor
    largest_factor: float  # and the smallest is its inverse

    @cached_property
    def _trial_inputs(self) -> Tensor:
        """Some of the even tokens. Those include each sequence's first, which many models treat apart."""
        return self.inputs[:: 2 * max(len(self.inputs) // (2 * TRIAL_TOKENS), 1)]

    @cached_property
    def _trial_matrices(self) -> list[Tensor]:
        return [matrix[:: max(len(matrix) // TRIAL_ROWS, 1)].contiguous() for matrix, _ in self.consumers]

    @cached_property
    def _token_weights(self) -> list[Tensor]:
        """For each consumer, what makes a token's squared error relative to its outputs, or to a usual token's."""
        weights = []
        for matrix in self._trial_matrices:
            energies = (self._trial_inputs @ matrix.T).square().sum(1)
            weights.append(1 / energies.clamp(min=energies.median()).clamp(min=torch.finfo(torch.float32).tiny))
        return weights

    @cached_property
    def _weight_sizes(self) -> Tensor:
        """The root mean square of each channel's weights, with every row counting alike."""
        squares = self.inputs.new_zeros(self.inputs.shape[1])
        for matrix, _ in self.consumers:
            rows = matrix[:: max(len(matrix) // (4 * TRIAL_ROWS), 1)]
            squares += torch.nn.functional.normalize(rows, dim=1).square().mean(0)
        return self._shared(squares.sqrt())

    @cached_property
    def _input_sizes(self) -> list[Tensor]:
        return [self._shared(measure(self.inputs)) for measure in MEASURES]

    def _shared(self, sizes: Tensor) -> Tensor:
        """Returns sizes over their median, with the largest for all channels that have one source."""
        places = self.sources + 1
        largest = sizes.new_zeros(int(places.max()) + 1).scatter_reduce_(0, places, sizes, "amax")[places]
        usual = largest.median().clamp(min=torch.finfo(torch.float32).tiny)
        return (largest / usual).clamp(min=QUIETEST_SHARE)

    def factors(self, measure: int, exponent: float) -> Tensor:
        """Returns what each input channel is divided by, for one of `MEASURES`."""
        factors: Tensor = self._input_sizes[measure] ** exponent / self._weight_sizes ** (1 - exponent)
        return factors.clamp(1 / self.largest_factor, self.largest_factor).where(self.sources >= 0, 1)

    def error(self, factors: Tensor | float = 1.0) -> float:
        """Returns the consumers' relative squared errors, summed. The errors of different channels are taken to add."""
        inputs = self._trial_inputs / factors
        input_errors: dict[Scheme, Tensor] = {}
        total = 0.0
        trials = zip(self.consumers, self._trial_matrices, self._token_weights, strict=True)
        for (_, rounding), matrix, token_weights in trials:
            scaled = matrix * factors
            weight_errors = (rounding.weight_rounder(scaled) - scaled).square().sum(0)
            total += rounding.weight_error_share * float(token_weights @ inputs.square() @ weight_errors)
            if rounding.inputs is None:
                continue
            if rounding.inputs not in input_errors:
                input_errors[rounding.inputs] = (ActivationRounder(rounding.inputs)(inputs) - inputs).square()
            total += float(token_weights @ input_errors[rounding.inputs] @ scaled.square().sum(0))
        return total


def _relative_to_each_token(inputs: Tensor) -> Tensor:
    """Returns the odd tokens, each scaled down to a usual one's norm if it is louder."""
    rows = inputs[1::2]
    norms: Tensor = rows.norm(dim=1, keepdim=True)
    return rows / norms.clamp(min=norms.median()).clamp(min=torch.finfo(torch.float32).tiny)


def _root_mean_square(inputs: Tensor) -> Tensor:
    return _relative_to_each_token(inputs).square().mean(0).sqrt()


def _usual_peak(inputs: Tensor) -> Tensor:
    """The fourth root of the mean fourth power, which follows a channel's peaks but not one stray value."""
    return _relative_to_each_token(inputs).square().square().mean(0).sqrt().sqrt()


def _largest(inputs: Tensor) -> Tensor:
    """The largest magnitude, as SmoothQuant takes it. It alone sees the outliers of a sequence's first token."""
    return inputs.abs().amax(0)


MEASURES: Sequence[Callable[[Tensor], Tensor]] = (_root_mean_square, _usual_peak, _largest)


class Smoothing(NamedTuple):
    """The best factors for one group of channels, or for that group in each of a layer's experts."""

    factors: list[Tensor] | None  # None if it is best left as it is
    error: float


def search_smoothing(members: Sequence[Channels]) -> Smoothing:
    """Tries every measure and exponent, on the members that have the most tokens."""
    trials = sorted(members, key=lambda member: -len(member.inputs))[:TRIAL_EXPERTS]
    plain_error = sum(member.error() for member in trials)
    errors = {}
    for measure in range(len(MEASURES)):
        previous = plain_error
        for exponent in EXPONENTS:
            error = sum(member.error(member.factors(measure, exponent)) for member in trials)
            errors[measure, exponent] = error
            if not error < 1.05 * previous:  # it has passed its least
                break
            previous = error
    best = min(errors, key=errors.__getitem__)
    if not errors[best] < LEAST_GAIN * plain_error:
        return Smoothing(None, plain_error)
    return Smoothing([member.factors(*best) for member in members], errors[best])
