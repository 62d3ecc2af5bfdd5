"""From sums over tokens to GPTQ's rounding problem: the order of the columns, and how each one's error is passed on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Besides its own inputs, each column is taken to have a typical input for so many tokens, and for this share of all.
PRIOR_TOKENS = 8
PRIOR_SHARE = 0.01
# The damping, as a share of each column's own input. The ratio of columns to tokens is added to it.
DAMPING = 0.01
# The correction for earlier layers' error moves a weight by at most the first share of its norm, and changes its gain
# by at most the second. A larger one is tried again with more damping, and in the end dropped.
MAX_CORRECTION = 0.15
MAX_GAIN_CHANGE = 0.035
CORRECTION_ATTEMPTS = 8


@dataclass
class Moments:
    """Sums over tokens, for the weights that take one input. X̂ and Y are as in `solver.py`."""

    hessian: Tensor  # X̂ᵀX̂
    pull: Tensor  # X̂ᵀ(Y − X̂Wᵀ): how the error of earlier layers pulls the best weight away from W
    tokens: int


class Problem(NamedTuple):
    """What rounding needs. The weight's columns lie along the first axis, in the order in which they are rounded."""

    order: Tensor  # each column's place in the weight
    target: Tensor  # the best unquantized weight; rounding leaves the error in its place
    feedback: Tensor  # row i: how much of column i's distance from its target each later column takes on
    cost: Tensor  # of each column's squared error, given that the later ones make up for it


def set_up_problem(weight: Tensor, heights: Sequence[int], moments: Moments, group_width: int, floor: float) -> Problem:
    """Returns the problem for some weights, stacked into one, that have `heights` rows each.

    Columns stay in their groups of `group_width`. Every column is taken to have `floor` times the mean input too.
    """
    tokens = max(moments.tokens, 1)
    squares = moments.hessian.diagonal().clone()
    order = _column_order(squares, group_width)

    # The factor that is needed is upper triangular, which is the Cholesky factor of the columns in reverse.
    backwards = order.flip(0)
    # With a unit diagonal, FP32 suffices however unequal the columns are.
    norms = (squares + _prior(squares, tokens, floor)).sqrt()[backwards]
    correlations = moments.hessian[backwards][:, backwards].div_(norms).div_(norms[:, None])
    damping = DAMPING + weight.shape[1] / tokens

    target = weight.T[order]
    if moments.pull.any():
        pull = moments.pull[backwards] / norms[:, None]
        _correct_target(target, heights, pull, correlations, norms, damping)

    # H = UDUᵀ, with U unit upper triangular. This takes no inverse.
    upper = _cholesky(correlations, damping).mul_(norms[:, None]).flip(0, 1)
    pivots = upper.diagonal().clone()
    return Problem(order, target, feedback=upper.div_(pivots), cost=(pivots / pivots.max()).square())


def _prior(squares: Tensor, tokens: int, floor: float) -> Tensor:
    """Returns the summed square of the input that every column is taken to have, besides what the tokens showed."""
    live = squares[squares > 0]
    typical = live.median() if len(live) else squares.new_ones(())
    return typical * (PRIOR_TOKENS / tokens + PRIOR_SHARE) + floor * squares.mean()


def _column_order(squares: Tensor, group_width: int) -> Tensor:
    """Returns the columns with the largest inputs first, while there are many left to make up for them.

    A group's columns stay together, and a short last group stays last.
    """
    in_whole_groups = len(squares) // group_width * group_width
    groups = squares[:in_whole_groups].view(-1, group_width)
    within_groups = groups.argsort(dim=1, descending=True, stable=True)
    group_order = groups.amax(1).argsort(descending=True, stable=True)
    grouped = within_groups[group_order] + group_order[:, None] * group_width
    last_group = squares[in_whole_groups:].argsort(descending=True, stable=True) + in_whole_groups
    return torch.cat([grouped.flatten(), last_group])


def _correct_target(
    target: Tensor, heights: Sequence[int], pull: Tensor, correlations: Tensor, norms: Tensor, damping: float
) -> None:
    """Moves the target in place, to make up for the error of earlier layers, if a small enough move can be found.

    `pull`, `correlations` and `norms` have the columns in reverse.
    """
    weights = target.split(list(heights), 1)
    ridge = 2 * damping
    for _ in range(CORRECTION_ATTEMPTS):
        move = (torch.cholesky_solve(pull, _cholesky(correlations, ridge)) / norms[:, None]).flip(0)
        if all(map(_is_small_move, weights, move.split(list(heights), 1))):
            target += move
            return
        ridge *= 3


def _is_small_move(weight: Tensor, move: Tensor) -> bool:
    energy = weight.square().sum()
    if not move.square().sum() <= MAX_CORRECTION**2 * energy:
        return False
    return bool((weight * move).sum().abs() <= MAX_GAIN_CHANGE * energy)


def _cholesky(correlations: Tensor, damping: float) -> Tensor:
    """Returns the Cholesky factor of the damped matrix, whose diagonal it overwrites.

    It adds more damping where rounding has left the matrix short of positive definite.
    """
    factor: Tensor
    while True:
        correlations.diagonal().fill_(1 + damping)
        factor, failed = torch.linalg.cholesky_ex(correlations)
        if not failed or damping > len(correlations):  # by then the diagonal dominates
            return factor
        damping *= 4
