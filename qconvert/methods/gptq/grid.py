"""A weight as points on its scheme's grid, in FP32 torch tensors. GPTQ rounds in this form, and packs codes last.

Throughout, `shared` is what the rounder takes from the largest magnitude of the weight's fused set: NVFP4's global
scale, or the one scale of a per-tensor scheme. It is None for a scheme that shares nothing.
"""

from typing import NamedTuple

from torch import Tensor

from qconvert.backends import reference
from qconvert.inference.grid_rounding import to_grid
from qconvert.rounding.nearest import RoundToNearest


class Rounded(NamedTuple):
    """A rounded weight. `scales` and `zeros` have one entry for each block."""

    grid: Tensor  # each value, in units of its step
    scales: Tensor
    zeros: Tensor  # zero points or, in an affine scheme, biases


class ValueScales(NamedTuple):
    """A weight's scales, spread out so that each value has an entry."""

    steps: Tensor  # what a grid value is multiplied by
    zero_points: Tensor


def round_to_nearest(weight: Tensor, rounder: RoundToNearest, shared: float | None) -> Rounded:
    """Rounds each value by itself, under the scales that its block's largest magnitude gives."""
    scales, zeros = reference.choose_scales(weight, rounder.scaling, shared)
    steps, zero_points = spread_scales(rounder, shared, scales, zeros, weight.shape)
    return Rounded(to_grid(weight / steps, rounder.scaling.scheme, zero_points), scales, zeros)


def values_of(rounded: Rounded, rounder: RoundToNearest, shared: float | None) -> Tensor:
    """Returns the values that a rounded weight stands for."""
    steps = spread_scales(rounder, shared, rounded.scales, rounded.zeros, rounded.grid.shape).steps
    return rounded.grid * steps


def steps_of(rounder: RoundToNearest, shared: float | None, scales: Tensor) -> Tensor:
    """Returns the blocks' scales with any global scale applied to them."""
    scaling = rounder.scaling
    if scaling.scheme.global_scale and shared:
        return reference.combine(scales, shared, scaling.global_divides)
    return scales


def spread_scales(
    rounder: RoundToNearest, shared: float | None, scales: Tensor, zeros: Tensor, shape: tuple[int, ...]
) -> ValueScales:
    """Returns a step and a zero point for each value of a weight of this shape, from those of its blocks."""
    scheme = rounder.scaling.scheme
    block = scheme.block_shape(*shape)
    zero_points = -zeros / scales if scheme.affine else zeros
    steps = steps_of(rounder, shared, scales)
    return ValueScales(reference.spread(steps, block, shape), reference.spread(zero_points, block, shape))
