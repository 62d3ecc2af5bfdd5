"""GPTQ (Frantar et al. 2022): each column's rounding error is made up for by the columns that are rounded after it.

For a weight W, with inputs X̂ in the model as quantized so far and wanted outputs Y, the codes Q minimise
‖X̂Qᵀ − Y‖² + ‖(Q − W)Λ‖². The diagonal Λ stands for inputs that the tokens did not show. It is large when they are few,
and then this is the scale search. Blocks keep their columns, so the result needs no `g_idx`.

`least_squares.py` sets the problem up, and `column_rounding.py` does the rounding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.methods.gptq.column_rounding import RoundedColumns, round_by_groups, round_under_fixed_scales
from qconvert.methods.gptq.grid import Rounded, nearest_values, searched_scales, spread_scales
from qconvert.methods.gptq.least_squares import Bounds, Moments, Problem, set_up_problem
from qconvert.methods.gptq.row_feedback import OutputMetric, round_in_waves, select_rows
from qconvert.rounding.nearest import RoundToNearest
from qconvert.schemes.formats import INT8

# At first, every column is taken to have this share of the mean input besides its own. Each retry multiplies it.
FIRST_FLOOR = 1e-4
FLOOR_GROWTH = 10
# A weight's own error may be so many times plain rounding's, up to this share of its norm.
MAX_ERROR_GROWTH = 2.4
MAX_RELATIVE_ERROR = 0.38
# This many times plain rounding's is allowed even past that share.
ALLOWED_ERROR_GROWTH = 1.3
# To make up for earlier error, a weight moves by at most this share of its norm. The gate gives int8 less room.
MAX_CORRECTION = 0.15
MAX_INT8_CORRECTION = 0.12


class Task(NamedTuple):
    """FP32 weights that take one input and share any scale. The sums have their outputs side by side."""

    weights: Sequence[Tensor]
    moments: Moments
    shared: float | None
    metric: OutputMetric | None = None  # None if all outputs count alike


class _Solution(NamedTuple):
    """The outcome of one task, with an entry for each of its weights."""

    rounded: list[Rounded]
    errors: list[Tensor]  # the norm of its distance from its target


def compensate(
    weights: Sequence[Tensor], moments: Moments, rounder: RoundToNearest, shared: float | None
) -> list[Rounded]:
    """Rounds the weights of a single task."""
    return compensate_batch([Task(weights, moments, shared)], rounder)[0]


def compensate_batch(tasks: Sequence[Task], rounder: RoundToNearest) -> list[list[Rounded]]:
    """Rounds the weights of tasks that have the same shapes, all at once.

    A column with very large inputs can have the others make up for it with changes far larger than themselves. So a
    task is solved again, with a higher floor under every column's input, until each weight stays near its source.
    """
    limits = [[_error_limit(weight, rounder, task.shared) for weight in task.weights] for task in tasks]
    results: dict[int, list[Rounded]] = {}
    floor = FIRST_FLOOR
    while len(results) < len(tasks):
        pending = [number for number in range(len(tasks)) if number not in results]
        weighed = [number for number in pending if tasks[number].metric]
        plain = [number for number in pending if not tasks[number].metric]
        pending = weighed + plain
        solutions = []
        for numbers in filter(None, (weighed, plain)):
            solutions += _solve([tasks[number] for number in numbers], rounder, floor)
        for number, (rounded, errors) in zip(pending, solutions, strict=True):
            if floor > 1 or all(error <= limit for error, limit in zip(errors, limits[number], strict=True)):
                results[number] = rounded
        floor *= FLOOR_GROWTH
    return [results[number] for number in range(len(tasks))]


def _error_limit(weight: Tensor, rounder: RoundToNearest, shared: float | None) -> Tensor:
    """Returns the largest norm that a weight's own error may have."""
    plain_error = nearest_values(weight, rounder, shared).sub_(weight).norm()
    limit = torch.minimum(MAX_ERROR_GROWTH * plain_error, MAX_RELATIVE_ERROR * weight.norm())
    return torch.maximum(limit, ALLOWED_ERROR_GROWTH * plain_error)


def _solve(tasks: Sequence[Task], rounder: RoundToNearest, floor: float) -> list[_Solution]:
    """Solves tasks of which all have a metric, or none has."""
    heights = [len(weight) for weight in tasks[0].weights]
    scheme = rounder.scaling.scheme
    bounds = Bounds(floor, MAX_INT8_CORRECTION if scheme.element == INT8 else MAX_CORRECTION)
    block_rows, block_columns = scheme.block
    # A scale that covers part of one row can be chosen when its columns' turn comes. Any other is needed at the start.
    group_width = block_columns if block_rows == 1 else None
    stacked = [torch.cat(list(task.weights)) for task in tasks]
    problem = set_up_problem(stacked, heights, [task.moments for task in tasks], group_width or 1, bounds)
    del stacked
    if group_width:
        result, block_scales = _round_with_group_scales(problem, tasks, rounder, group_width, floor)
    else:
        result, block_scales = _round_with_scales_first(problem, tasks, rounder, floor)

    solutions = []
    for order, grid, errors, scales in zip(problem.order, result.grid, result.errors, block_scales, strict=True):
        grids = grid[order.argsort()].T.contiguous().split(heights)
        rounded = [Rounded(grid, *weight_scales) for grid, weight_scales in zip(grids, scales, strict=True)]
        solutions.append(_Solution(rounded, [error.norm() for error in errors.split(heights, 1)]))
    return solutions


# By task and weight: the scales and the zeros of its blocks.
_BlockScales = list[list[tuple[Tensor, Tensor]]]


def _round_with_group_scales(
    problem: Problem, tasks: Sequence[Task], rounder: RoundToNearest, width: int, floor: float
) -> tuple[RoundedColumns, _BlockScales]:
    """Rounds weights whose blocks are one row high and `width` columns wide."""
    shared = None
    if rounder.scaling.scheme.global_scale:
        shared = problem.target.new_tensor([task.shared or 1.0 for task in tasks])

    def round_rows(target: Tensor, _rows: Tensor | None) -> RoundedColumns:
        return round_by_groups(problem._replace(target=target), rounder, shared, width)

    metrics = [task.metric for task in tasks if task.metric]
    result = round_in_waves(problem.target, metrics, floor, round_rows) if metrics else round_rows(problem.target, None)
    assert result.scales is not None and result.zeros is not None
    heights = [len(weight) for weight in tasks[0].weights]
    block_scales = []
    for order, scales, zeros in zip(problem.order, result.scales, result.zeros, strict=True):
        turn_of_group = order[::width].argsort()
        weight_scales = scales[turn_of_group].T.contiguous().split(heights)
        weight_zeros = zeros[turn_of_group].T.contiguous().split(heights)
        block_scales.append(list(zip(weight_scales, weight_zeros, strict=True)))
    return result, block_scales


def _round_with_scales_first(
    problem: Problem, tasks: Sequence[Task], rounder: RoundToNearest, floor: float
) -> tuple[RoundedColumns, _BlockScales]:
    """Chooses each weight's scales from its target, and then rounds all the weights under those."""
    heights = [len(weight) for weight in tasks[0].weights]
    block_scales: _BlockScales = []
    steps = torch.empty_like(problem.target)
    zero_points = torch.empty_like(problem.target)
    for member, (task, order) in enumerate(zip(tasks, problem.order, strict=True)):
        importance = task.moments.hessian.diagonal()
        block_scales.append([])
        value_scales = []
        for target in problem.target[member][order.argsort()].T.contiguous().split(heights):
            scales, zeros = searched_scales(target, rounder, task.shared, importance)
            block_scales[member].append((scales, zeros))
            value_scales.append(spread_scales(rounder, task.shared, scales, zeros, target.shape))
        steps[member] = torch.cat([spread.steps for spread in value_scales]).T.contiguous()[order]
        zero_points[member] = torch.cat([spread.zero_points for spread in value_scales]).T.contiguous()[order]

    scheme = rounder.scaling.scheme

    def round_rows(target: Tensor, rows: Tensor) -> RoundedColumns:
        wave = problem._replace(target=target)
        return round_under_fixed_scales(wave, scheme, select_rows(steps, rows), select_rows(zero_points, rows))

    metrics = [task.metric for task in tasks if task.metric]
    if metrics:
        return round_in_waves(problem.target, metrics, floor, round_rows), block_scales
    return round_under_fixed_scales(problem, scheme, steps, zero_points), block_scales
