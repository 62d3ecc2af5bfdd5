"""GPTQ (Frantar et al. 2022): each column's rounding error is made up for by the columns that are rounded after it.

For a weight W, with inputs X̂ in the model as quantized so far and wanted outputs Y, the codes Q minimise
‖X̂Qᵀ − Y‖² + ‖(Q − W)Λ‖². The diagonal Λ stands for inputs that the tokens did not show. It is large when they are few,
and then this is the scale search. Blocks keep their columns, so the result needs no `g_idx`.

`least_squares.py` sets the problem up, and `column_rounding.py` does the rounding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qconvert.backends import reference
from qconvert.methods.gptq.column_rounding import round_by_groups, round_under_fixed_scales
from qconvert.methods.gptq.grid import Rounded, round_to_nearest, spread_scales, values_of
from qconvert.methods.gptq.least_squares import Moments, Problem, set_up_problem
from qconvert.rounding.nearest import RoundToNearest
from qconvert.rounding.search import Search

# At first, every column is taken to have this share of the mean input besides its own. Each retry multiplies it.
FIRST_FLOOR = 1e-4
FLOOR_GROWTH = 10
# A weight's own error may be so many times plain rounding's, up to this share of its norm.
MAX_ERROR_GROWTH = 2.4
MAX_RELATIVE_ERROR = 0.38
# This many times plain rounding's is allowed even past that share.
ALLOWED_ERROR_GROWTH = 1.3
# In the search for fixed scales, no column counts for less than this share of the one with the largest inputs.
MIN_IMPORTANCE = 1e-4


def compensate(
    weights: Sequence[Tensor], moments: Moments, rounder: RoundToNearest, shared: float | None
) -> list[Rounded]:
    """Rounds FP32 weights that take one input. `moments.pull` has their outputs side by side.

    A column with very large inputs can have the others make up for it with changes far larger than themselves. So the
    solution is tried again, with a higher floor under every column's input, until each weight stays near its source.
    """
    limits = [_error_limit(weight, rounder, shared) for weight in weights]
    floor = FIRST_FLOOR
    while True:
        rounded, errors = _solve(weights, moments, rounder, shared, floor)
        if floor > 1 or all(error <= limit for error, limit in zip(errors, limits, strict=True)):
            return rounded
        floor *= FLOOR_GROWTH


def _error_limit(weight: Tensor, rounder: RoundToNearest, shared: float | None) -> Tensor:
    """Returns the largest norm that a weight's own error may have."""
    nearest = values_of(round_to_nearest(weight, rounder, shared), rounder, shared)
    plain_error = (nearest - weight).norm()
    limit: Tensor = min(MAX_ERROR_GROWTH * plain_error, MAX_RELATIVE_ERROR * weight.norm())
    always_allowed: Tensor = ALLOWED_ERROR_GROWTH * plain_error
    return max(limit, always_allowed)


def _solve(
    weights: Sequence[Tensor], moments: Moments, rounder: RoundToNearest, shared: float | None, floor: float
) -> tuple[list[Rounded], list[Tensor]]:
    """Returns the rounded weights, and the norm of each one's distance from its target."""
    heights = [len(weight) for weight in weights]
    block_rows, block_columns = rounder.scaling.scheme.block
    # A scale that covers part of one row can be chosen when its columns' turn comes. Any other is needed at the start.
    group_width = block_columns if block_rows == 1 else None
    problem = set_up_problem(torch.cat(list(weights)), heights, moments, group_width or 1, floor)
    if group_width:
        rounded = _split(round_by_groups(problem, rounder, shared, group_width), heights)
    else:
        rounded = _round_with_scales_first(problem, heights, rounder, shared, importance=moments.hessian.diagonal())
    errors = [error.norm() for error in problem.target.split(heights, 1)]
    return rounded, errors


def _split(stacked: Rounded, heights: list[int]) -> list[Rounded]:
    """Takes apart weights that were rounded as one, and whose blocks are one row high."""
    grids = stacked.grid.split(heights)
    scales = stacked.scales.split(heights)
    zeros = stacked.zeros.split(heights)
    return list(map(Rounded, grids, scales, zeros))


def _round_with_scales_first(
    problem: Problem, heights: list[int], rounder: RoundToNearest, shared: float | None, importance: Tensor
) -> list[Rounded]:
    """Chooses each weight's scales from its target, and then rounds all the weights under those."""
    targets = problem.target[problem.order.argsort()].T.split(heights)
    block_scales = []
    value_scales = []
    for target in targets:
        scales, zeros = _choose_scales(target.contiguous(), rounder, shared, importance)
        block_scales.append((scales, zeros))
        value_scales.append(spread_scales(rounder, shared, scales, zeros, target.shape))

    steps = torch.cat([spread.steps for spread in value_scales]).T[problem.order]
    zero_points = torch.cat([spread.zero_points for spread in value_scales]).T[problem.order]
    grids = round_under_fixed_scales(problem, rounder.scaling.scheme, steps, zero_points).split(heights)
    return [Rounded(grid, scales, zeros) for grid, (scales, zeros) in zip(grids, block_scales, strict=True)]


def _choose_scales(
    weight: Tensor, rounder: RoundToNearest, shared: float | None, importance: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a weight's scales and zero points. A search weighs each column's error by its `importance`."""
    scales, zeros = reference.choose_scales(weight, rounder.scaling, shared)
    if not isinstance(rounder, Search):
        return scales, zeros
    shares = (importance / importance.max()).nan_to_num(1).clamp(min=MIN_IMPORTANCE)
    return reference.search_scales(weight, scales, zeros, 1.0, rounder.scaling, rounder.candidates, shares)
