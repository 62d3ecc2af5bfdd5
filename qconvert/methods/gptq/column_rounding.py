"""GPTQ's rounding: the columns in turn, with each one's error passed on to those that follow.

As in a `Problem`, tensors are by member, column and row here, with the columns in the order in which they are rounded.
`wanted` is the target, plus the share of earlier columns' errors that each column has taken on so far.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends import reference
from qconvert.methods.gptq.grid import steps_of
from qconvert.methods.gptq.kernels import Columns, round_columns
from qconvert.methods.gptq.least_squares import Problem
from qconvert.rounding.nearest import RoundToNearest
from qconvert.rounding.search import Search
from qconvert.schemes.scheme import Scheme

# The errors of so many columns reach the later ones in one matrix product.
PANEL = 128
# Under fixed scales, a kernel is given so many columns at a time.
FIXED_WIDTH = 32


class RoundedColumns(NamedTuple):
    """A batch of rounded weights. `scales` and `zeros` have an entry for each group where `grid` has its columns."""

    grid: Tensor
    errors: Tensor  # the target, less the values that the grid stands for
    scales: Tensor | None = None  # None if they were fixed beforehand
    zeros: Tensor | None = None


class _Candidates(NamedTuple):
    """The scales that are tried for one group of columns, each by member, candidate and row."""

    scales: Tensor  # as they would be stored
    zeros: Tensor  # likewise
    steps: Tensor
    zero_points: Tensor


def round_by_groups(problem: Problem, rounder: RoundToNearest, shared: Tensor | None, width: int) -> RoundedColumns:
    """Rounds weights whose scales each cover `width` columns of one row. `shared` has each member's global scale.

    A group is rounded under every candidate scale when its turn comes, and each row keeps its cheapest outcome.
    """
    grid = torch.empty_like(problem.target)
    errors = torch.empty_like(problem.target)
    scales = []
    zeros = []
    offsets, shifts = _search_moves(rounder, grid)
    global_scales = None if shared is None else shared[:, None, None]
    for group, wanted in _groups_in_turn(problem, errors, width):
        candidates = _candidates_for(wanted, rounder, global_scales, offsets, shifts)
        columns = _columns_of(problem, group, wanted, candidates.steps[:, None], candidates.zero_points[:, None])
        outcome = round_columns(columns, rounder.scaling.scheme)
        best = outcome.candidate[:, None]
        grid[:, group] = outcome.grid
        errors[:, group] = columns.target - outcome.grid * candidates.steps.gather(1, best)
        scales.append(candidates.scales.gather(1, best))
        zeros.append(candidates.zeros.gather(1, best))
    return RoundedColumns(grid, errors, torch.cat(scales, 1), torch.cat(zeros, 1))


def round_under_fixed_scales(problem: Problem, scheme: Scheme, steps: Tensor, zero_points: Tensor) -> RoundedColumns:
    """Rounds weights, given a step and a zero point for each value."""
    grid = torch.empty_like(problem.target)
    errors = torch.empty_like(problem.target)
    for group, wanted in _groups_in_turn(problem, errors, FIXED_WIDTH):
        columns = _columns_of(problem, group, wanted, steps[:, group, None], zero_points[:, group, None])
        outcome = round_columns(columns, scheme)
        grid[:, group] = outcome.grid
        errors[:, group] = columns.target - outcome.grid * steps[:, group]
    return RoundedColumns(grid, errors)


def _groups_in_turn(problem: Problem, errors: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields each group of columns, and what is wanted of it. The caller fills in its `errors` before the next."""
    _, target, feedback, _ = problem
    columns = target.shape[1]
    panel_width = max(PANEL // width, 1) * width
    for panel_start in range(0, columns, panel_width):
        panel = slice(panel_start, min(panel_start + panel_width, columns))
        done = slice(0, panel_start)
        wanted = torch.baddbmm(target[:, panel], feedback[:, done, panel].mT, errors[:, done])
        for start in range(panel_start, panel.stop, width):
            group = slice(start, min(start + width, panel.stop))
            done = slice(panel_start, start)
            group_wanted = wanted[:, start - panel_start : group.stop - panel_start]
            yield group, torch.baddbmm(group_wanted, feedback[:, done, group].mT, errors[:, done])


def _columns_of(problem: Problem, group: slice, wanted: Tensor, steps: Tensor, zero_points: Tensor) -> Columns:
    feedback = problem.feedback[:, group, group]
    return Columns(wanted, problem.target[:, group], feedback, problem.cost[:, group], steps, zero_points)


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
    group: Tensor, rounder: RoundToNearest, shared: Tensor | None, offsets: Tensor, shifts: Tensor
) -> _Candidates:
    """Returns the scales to try for what is wanted of one group."""
    scaling = rounder.scaling
    least = group.amin(1, keepdim=True)
    greatest = group.amax(1, keepdim=True)
    plain_scales, plain_zeros = reference.scales_for_range(least, greatest, scaling, shared)
    scales = reference.candidate_of(plain_scales, offsets, scaling.scale_format)
    steps = steps_of(rounder, shared, scales)
    if not scaling.scheme.affine:
        zeros = plain_zeros.expand_as(scales)
        return _Candidates(scales, zeros, steps, zero_points=zeros)
    biases = reference.bias_below((scales - plain_scales) * shifts - plain_zeros, scaling.scale_format)
    return _Candidates(scales, biases, steps, zero_points=-biases / steps)
