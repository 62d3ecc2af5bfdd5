"""GPTQ's inner loops: rounding the columns in turn, and passing each one's error on to those that follow.

As in a `Problem`, a weight's columns lie along the first axis here. `wanted` is the target, plus the share of earlier
columns' errors that each column has taken on so far.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends import reference
from qconvert.inference.grid_rounding import to_grid
from qconvert.methods.gptq.grid import Rounded, steps_of
from qconvert.methods.gptq.least_squares import Problem
from qconvert.rounding.nearest import RoundToNearest
from qconvert.rounding.search import Search
from qconvert.schemes.scheme import Scheme

# The errors of so many columns reach the later ones in one matrix product.
PANEL = 128


class _Candidates(NamedTuple):
    """The scales that are tried for one group of columns, each by candidate and row."""

    scales: Tensor  # as they would be stored
    zeros: Tensor  # likewise; one row stands for all candidates, unless the scheme is affine
    steps: Tensor
    zero_points: Tensor


def round_by_groups(problem: Problem, rounder: RoundToNearest, shared: float | None, width: int) -> Rounded:
    """Rounds a weight whose scales each cover `width` columns of one row. The target is left holding the error.

    A group is rounded under every candidate scale when its turn comes, and each row keeps its cheapest outcome.
    """
    order, target, feedback, _ = problem
    columns, rows = target.shape
    wanted = target.clone()
    grid = torch.empty_like(target)
    group_count = -(-columns // width)
    scales, zeros = target.new_empty((2, group_count, rows))
    offsets, shifts = _search_moves(rounder, target)
    stored_group_numbers = (order[::width] // width).tolist()

    for panel_start in range(0, columns, PANEL):
        panel_end = min(panel_start + PANEL, columns)
        for start in range(panel_start, panel_end, width):
            group = slice(start, min(start + width, panel_end))
            candidates = _candidates_for(wanted[group].T, rounder, shared, offsets, shifts)
            outcomes, loss = _round_columns(
                problem, wanted, group, candidates.steps[None], candidates.zero_points[None], rounder.scaling.scheme
            )

            best = loss.argmin(0, keepdim=True)
            grid[group] = outcomes.gather(1, best.expand(len(outcomes), 1, rows))[:, 0]
            number = stored_group_numbers[start // width]
            scales[number] = candidates.scales.gather(0, best)[0]
            zeros[number] = candidates.zeros.expand_as(candidates.scales).gather(0, best)[0]

            target[group] -= grid[group] * candidates.steps.gather(0, best)  # from here on, it holds the error
            rest_of_panel = slice(group.stop, panel_end)
            wanted[rest_of_panel].addmm_(feedback[group, rest_of_panel].T, target[group])
        panel = slice(panel_start, panel_end)
        wanted[panel_end:].addmm_(feedback[panel, panel_end:].T, target[panel])
    return Rounded(grid[order.argsort()].T, scales.T, zeros.T)


def round_under_fixed_scales(problem: Problem, scheme: Scheme, steps: Tensor, zero_points: Tensor) -> Tensor:
    """Returns a weight's grid values, given a step and a zero point for each. The target is left holding the error."""
    order, target, feedback, _ = problem
    wanted = target.clone()
    grid = torch.empty_like(target)
    for start in range(0, len(target), PANEL):
        panel = slice(start, start + PANEL)
        outcomes, _loss = _round_columns(problem, wanted, panel, steps[panel, None], zero_points[panel, None], scheme)
        grid[panel] = outcomes[:, 0]
        target[panel] -= grid[panel] * steps[panel]
        wanted[panel.stop :].addmm_(feedback[panel, panel.stop :].T, target[panel])
    return grid[order.argsort()].T


def _search_moves(rounder: RoundToNearest, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how each candidate's scale and bias differ from the plain ones, as columns on the device of `like`.

    A rule that does not search has one candidate, which moves neither.
    """
    offsets = rounder.candidates.offsets if isinstance(rounder, Search) else (0,)
    shifts = rounder.candidates.shifts if isinstance(rounder, Search) else ()
    offset_column = torch.tensor(offsets, dtype=torch.int32, device=like.device)[:, None]
    shift_column = like.new_tensor(shifts or (0,))[:, None]
    return offset_column, shift_column


def _candidates_for(
    group: Tensor, rounder: RoundToNearest, shared: float | None, offsets: Tensor, shifts: Tensor
) -> _Candidates:
    """Returns the scales to try for one group. Unlike the rest here, `group` has the weight's rows as its rows."""
    scaling = rounder.scaling
    plain_scales, plain_zeros = reference.choose_scales(group, scaling, shared)
    plain_scales = plain_scales.T
    plain_zeros = plain_zeros.T
    scales = reference.candidate_of(plain_scales, offsets, scaling.scale_format)
    steps = steps_of(rounder, shared, scales)
    if not scaling.scheme.affine:
        return _Candidates(scales, plain_zeros, steps, zero_points=plain_zeros)
    biases = reference.bias_below((scales - plain_scales) * shifts - plain_zeros, scaling.scale_format)
    return _Candidates(scales, biases, steps, zero_points=-biases / steps)


def _round_columns(
    problem: Problem, wanted: Tensor, columns: slice, steps: Tensor, zero_points: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Rounds some columns in turn, under each candidate's scales, and changes neither `problem` nor `wanted`.

    `steps` and `zero_points` are by column, candidate and row, and one column of them may stand for all. Returns the
    grid values in that shape, and the loss by candidate and row.
    """
    wanted = wanted[columns]
    target = problem.target[columns]
    cost = problem.cost[columns]
    # Row i: how much of each earlier column's error column i takes on.
    shares = problem.feedback[columns, columns].T.contiguous()

    count = len(wanted)
    column_shape = steps.shape[1:]
    steps = steps.expand(count, *column_shape)
    zero_points = zero_points.expand(count, -1, -1)
    grid = wanted.new_empty((count, *column_shape))
    errors = wanted.new_empty((count, *column_shape))
    flat_errors = errors.flatten(1)  # a view
    loss = wanted.new_zeros(column_shape)

    for column in range(count):
        taken_on = shares[column, :column] @ flat_errors[:column]
        value = taken_on.view(column_shape).add_(wanted[column])
        grid[column] = to_grid(value / steps[column], scheme, zero_points[column])
        rounded = grid[column] * steps[column]
        torch.sub(target[column], rounded, out=errors[column])
        loss.addcmul_(value.sub_(rounded).square_(), cost[column])
    return grid, loss
