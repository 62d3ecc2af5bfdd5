"""Weighing a weight's errors by their harm to the source's predictions, which is what `--method tune` adds to GPTQ.

With g the gradient at the weight's outputs and x its inputs, an error Δ costs Σ(gᵀΔx)² over the tokens. That is taken
as a product of two parts. The size of each token's g weighs the token in the Hessian, and the directions of all g make
the metric by which `row_feedback.py` has rows make up for each other.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.methods.gptq.least_squares import correlations_of
from qconvert.methods.gptq.row_feedback import OutputMetric
from qconvert.methods.gptq.token_sums import TokenBatch, add_to_upper_half, mirrored

# A token's harm is known from one random gradient, and a few tokens have most of it. So a token counts by this power
# of its harm, taken as a multiple of the median within these bounds. The gain that it had before makes up the rest.
HARM_POWER = 0.6
LEAST_HARM = 1e-3
GREATEST_HARM = 1e3
# Rows make up for each other within blocks of at most so many.
BLOCK_ROWS = 1024
# The dampings of the metric that held-out tokens choose among. The ratio of rows to tokens is added to each.
DAMPINGS = (0.1, 0.4, 1.6)
# Rows stay independent unless the held-out tokens promise at most this share of the harm.
LEAST_PROMISE = 0.99


class Gradients(NamedTuple):
    """The gradients at a weight's outputs, with a row for each token."""

    fitted: Sequence[Tensor]  # by batch
    held_out: Tensor | None


def metric_of(
    weight: Tensor, batches: Sequence[TokenBatch], gradients: Gradients
) -> tuple[list[TokenBatch], OutputMetric | None]:
    """Returns the batches with each token counting by its harm, and the metric if held-out tokens bear it out."""
    # A row's rounding error goes with its size.
    row_noise = weight.square().mean(1).sqrt()
    harms = [(rows.to(weight) * row_noise).square().sum(1, keepdim=True) for rows in gradients.fitted]
    all_harms = torch.cat(harms)
    if not all_harms.isfinite().all() or not all_harms.any():
        return list(batches), None
    usual_harm = all_harms[all_harms > 0].median()

    weighed = []
    for batch, harm in zip(batches, harms, strict=True):
        gains = (harm / usual_harm).clamp(LEAST_HARM, GREATEST_HARM) ** (HARM_POWER / 2)
        if batch.token_gains is not None:
            gains *= batch.token_gains.to(gains) ** (1 - HARM_POWER)
        weighed.append(batch._replace(token_gains=gains))
    if gradients.held_out is None:
        return weighed, None

    def directions(rows: Tensor) -> Sequence[Tensor]:
        """Returns the gradients of each block, scaled so that all tokens do the same harm."""
        widened = rows.to(weight)
        harm = (widened * row_noise).square().sum(1, keepdim=True)
        return _in_blocks(widened * harm.clamp(min=LEAST_HARM * usual_harm).rsqrt())

    noise_by_block = _in_blocks(row_noise)
    grams = [weight.new_zeros(len(noise), len(noise)) for noise in noise_by_block]
    for rows in gradients.fitted:
        for gram, block in zip(grams, directions(rows), strict=True):
            add_to_upper_half(gram, block)
    metric = OutputMetric([mirrored(gram) for gram in grams], len(all_harms), damping=math.inf)
    return weighed, _with_best_damping(metric, directions(gradients.held_out), noise_by_block)


def _in_blocks(tensor: Tensor) -> Sequence[Tensor]:
    """Splits a tensor whose last axis runs over the weight's rows."""
    return tensor.tensor_split(-(-tensor.shape[-1] // BLOCK_ROWS), dim=-1)


def _with_best_damping(
    metric: OutputMetric, held_out: Sequence[Tensor], row_noise: Sequence[Tensor]
) -> OutputMetric | None:
    """Returns the metric with the damping that leaves the least harm on held-out gradients, or None if none helps.

    That needs no rounding. Feedback through the unit triangular factor U turns the rows' independent errors Z into
    ZU⁻¹, so the harm that remains of a gradient g is that which U⁻¹g would do with no feedback.
    """
    tokens = row_noise[0].new_tensor([metric.tokens])
    plain_harm = 0.0
    harms = dict.fromkeys(DAMPINGS, 0.0)
    for gram, rows, noise in zip(metric.blocks, held_out, row_noise, strict=True):
        plain_harm += (rows * noise).square().sum().item()
        correlations = correlations_of([gram], tokens, group_width=1, floor=0)
        (order,) = correlations.order
        for damping in DAMPINGS:
            (factor,) = correlations.upper_factor(damping + len(gram) / tokens)
            remaining = torch.linalg.solve_triangular(factor / factor.diagonal(), rows.T[order], upper=True)
            harms[damping] += (remaining * noise[order, None]).square().sum().item()
    best = min(DAMPINGS, key=harms.__getitem__)
    return metric._replace(damping=best) if harms[best] < LEAST_PROMISE * plain_harm else None
