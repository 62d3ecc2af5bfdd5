"""A weight as points on its scheme's grid, in FP32 torch tensors. GPTQ rounds in this form, and packs codes last.

Throughout, `shared` is what the rounder takes from the largest magnitude of the weight's fused set: NVFP4's global
scale, or the one scale of a per-tensor scheme. It is None for a scheme that shares nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends import reference
from qconvert.inference.grid_rounding import to_grid
from qconvert.rounding.nearest import RoundToNearest
from qconvert.rounding.search import Search
from qconvert.schemes.formats import F32

# In the search for scales, no column counts for less than this share of the most important one.
MIN_IMPORTANCE = 1e-4
# From this size, a weight on a CPU is searched by the backend's kernel, which gives the reference's scales sooner.
KERNEL_SEARCH_VALUES = 1 << 17


class Rounded(NamedTuple):
    """A rounded weight. `scales` and `zeros` have one entry for each block."""

    grid: Tensor  # each value, in units of its step
    scales: Tensor
    zeros: Tensor  # zero points or, in an affine scheme, biases


class ValueScales(NamedTuple):
    """A weight's scales, spread out so that each value has an entry."""

    steps: Tensor  # what a grid value is multiplied by
    zero_points: Tensor


def nearest_values(weight: Tensor, rounder: RoundToNearest, shared: float | None) -> Tensor:
    """Returns each value rounded by itself, under the scales that its block's largest magnitude gives."""
    scales, zeros = reference.choose_scales(weight, rounder.scaling, shared)
    steps, zero_points = spread_scales(rounder, shared, scales, zeros, weight.shape)
    return to_grid(weight / steps, rounder.scaling.scheme, zero_points).mul_(steps)


def searched_scales(
    weight: Tensor, rounder: RoundToNearest, shared: float | None, importance: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a weight's scales and zero points. A search weighs each column's error by its `importance`.

    The scheme must have neither a global scale nor biases.
    """
    scaling = rounder.scaling
    scales, zeros = reference.choose_scales(weight, scaling, shared)
    if not isinstance(rounder, Search):
        return scales, zeros
    shares = (importance / importance.max()).nan_to_num(1).clamp(min=MIN_IMPORTANCE)
    if not weight.is_cpu or weight.numel() < KERNEL_SEARCH_VALUES:
        return reference.search_scales(weight, scales, zeros, 1.0, scaling, rounder.candidates, shares)

    from qconvert.backends.cpu.backend import CpuBackend

    tile = reference.as_float_tile(weight, F32)
    initial = reference.as_scales(scaling.scheme.block_shape(*weight.shape), scales, zeros, scaling)
    found = CpuBackend().search_scales(tile, initial, scaling, rounder.candidates, shares.numpy())
    return torch.tensor(found.values.bits).view(reference.TORCH_DTYPES[scaling.scale_format]).float(), zeros


def values_of(rounded: Rounded, rounder: RoundToNearest, shared: float | None) -> Tensor:
    """Returns the values that a rounded weight stands for."""
    shape = rounded.grid.shape
    steps = steps_of(rounder, shared, rounded.scales)
    return rounded.grid * reference.spread(steps, rounder.scaling.scheme.block_shape(*shape), shape)


def steps_of(rounder: RoundToNearest, shared: float | Tensor | None, scales: Tensor) -> Tensor:
    """Returns the blocks' scales with any global scale applied to them."""
    scaling = rounder.scaling
    if scaling.scheme.global_scale and shared is not None:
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
