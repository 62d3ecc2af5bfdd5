"""Searching for the fixed scale of some activations, keys or values.

A scale is known here by its reach: the largest magnitude that it can hold. Text that the pass never saw may go further
than the tokens did, so of the scales that do about as well as the best, the one of greatest reach is taken.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qconvert.inference.activation_rounding import ActivationRounder

# The reaches that are tried, in octaves above the largest magnitude. A float loses little by headroom, and its errors
# repeat from octave to octave. An integer's errors grow with its reach.
FLOAT_OCTAVES = (-2, -1, 0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2)
INTEGER_OCTAVES = tuple(step / 3 for step in range(-15, 2))
# More reach is worth this much more squared error.
PRICE_OF_REACH = 1.01
# The search sees about so many values in evenly spaced rows, and so many of the rows that reach furthest.
SAMPLE_VALUES = 1 << 18
LOUDEST_ROWS = 32


def search_reach(
    batches: Sequence[Tensor], rounder_for: Callable[[float], ActivationRounder], importance: Tensor | None = None
) -> float:
    """Returns the best reach for these rows, given the rounder of each reach and how much each column's error counts.

    The error is the sum of two shares: that of all the rows together, which keeps a few large ones from being clipped,
    and the mean of each row's own, which keeps those from drowning the rest.
    """
    magnitudes = [rows.abs().amax(1).float() for rows in batches]
    largest = torch.cat(magnitudes).max().item()
    if not largest:
        return 0.0
    rows, counts = _sample(batches, magnitudes)
    column_weights = rows.new_ones(rows.shape[1]) if importance is None else importance.to(rows)
    energies = ((rows / largest).square() @ column_weights).clamp(min=torch.finfo().tiny)
    row_weights = counts / (counts @ energies) + counts / (counts.sum() * energies)

    is_integer = rounder_for(largest).scheme.element.is_integer
    errors = {}
    for octaves in INTEGER_OCTAVES if is_integer else FLOAT_OCTAVES:
        reach = largest * 2**octaves
        squares = (rounder_for(reach)(rows) - rows).div_(largest).square_()
        errors[reach] = (row_weights @ squares @ column_weights).item()
    allowed = PRICE_OF_REACH * min(errors.values())
    return max((reach for reach, error in errors.items() if error <= allowed), default=largest)


def _sample(batches: Sequence[Tensor], magnitudes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns some of the rows in FP32, and how many rows each stands for. `magnitudes` has each row's largest."""
    all_magnitudes = torch.cat(list(magnitudes))
    # An odd stride meets every position of sequences whose length is a power of two.
    stride = len(all_magnitudes) * batches[0].shape[1] // SAMPLE_VALUES | 1
    counts = torch.zeros_like(all_magnitudes)
    counts[stride // 2 :: stride] = stride
    counts[all_magnitudes.argsort(descending=True, stable=True)[:LOUDEST_ROWS]] = 1
    counts_by_batch = counts.split([len(rows) for rows in batches])
    sampled = [rows[batch_counts > 0] for rows, batch_counts in zip(batches, counts_by_batch, strict=True)]
    return torch.cat(sampled).float(), counts[counts > 0]
