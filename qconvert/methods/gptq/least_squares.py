"""From sums over tokens to GPTQ's rounding problem: the order of the columns, and how each one's error is passed on.

Problems of one shape, such as those of a layer's experts, are set up as a batch. Its members lie along the first axis.
"""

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
# The correction for earlier layers' error changes a weight's gain by at most this share. One that is too large, in
# that or in its norm, is tried again with more damping, and in the end dropped.
MAX_GAIN_CHANGE = 0.035
CORRECTION_ATTEMPTS = 8


@dataclass
class Moments:
    """Sums over tokens, for the weights that take one input. X̂ and Y are as in `solver.py`."""

    hessian: Tensor  # X̂ᵀX̂
    pull: Tensor  # X̂ᵀ(Y − X̂Wᵀ): how the error of earlier layers pulls the best weight away from W
    tokens: float
    # X̂ and Y − X̂Wᵀ for tokens that are not in the sums. They tell how far the pull can be trusted.
    held_out: tuple[Tensor, Tensor] | None = None


class Problem(NamedTuple):
    """What rounding needs. After the member's axis come the columns, in the order in which they are rounded."""

    order: Tensor  # each column's place in the weight
    target: Tensor  # the best unquantized weight
    feedback: Tensor  # row i: how much of column i's distance from its target each later column takes on
    cost: Tensor  # of each column's squared error, given that the later ones make up for it


class Correlations(NamedTuple):
    """Gram matrices with a unit diagonal, for which FP32 suffices however unequal the channels are.

    The factor that rounding needs is upper triangular, which is the Cholesky factor of the channels in reverse. So
    `matrices` and `norms` have them in the reverse of `order`.
    """

    order: Tensor  # the channels with the largest sums first
    matrices: Tensor
    norms: Tensor  # what each channel was divided by

    def upper_factor(self, damping: Tensor) -> Tensor:
        """Returns the upper triangular C for which CCᵀ is each damped Gram matrix, with its channels in `order`."""
        return _cholesky(self.matrices, damping).mul_(self.norms[:, :, None]).flip(1, 2)


class Bounds(NamedTuple):
    """What keeps a batch's weights near their source."""

    floor: float  # every column is taken to have this share of the mean input, besides its own
    correction: float  # the share of its norm by which a weight may move, to make up for earlier error


def set_up_problem(
    weights: Sequence[Tensor], heights: Sequence[int], moments: Sequence[Moments], group_width: int, bounds: Bounds
) -> Problem:
    """Returns the problem for a batch. Each of `weights` is a member's matrices, stacked, of `heights` rows each.

    Columns stay in their groups of `group_width`.
    """
    tokens = weights[0].new_tensor([max(member.tokens, 1) for member in moments])
    correlations = correlations_of([member.hessian for member in moments], tokens, group_width, bounds.floor)
    order = correlations.order
    damping = DAMPING + order.shape[1] / tokens

    target = torch.stack([weight.T.contiguous()[columns] for weight, columns in zip(weights, order, strict=True)])
    if any(member.pull.any() for member in moments):
        _correct_target(target, heights, moments, correlations, damping, bounds.correction)

    # H = UDUᵀ, with U unit upper triangular. This takes no inverse.
    upper = correlations.upper_factor(damping)
    pivots = upper.diagonal(dim1=1, dim2=2).clone()
    cost = (pivots / pivots.amax(1, keepdim=True)).square()
    return Problem(order, target, upper.div_(pivots[:, None]), cost)


def correlations_of(grams: Sequence[Tensor], tokens: Tensor, group_width: int, floor: float) -> Correlations:
    """Orders and normalises Gram matrices of one size, each of which is a sum over so many tokens."""
    squares = torch.stack([gram.diagonal() for gram in grams])
    order = _channel_order(squares, group_width)
    backwards = order.flip(1)
    norms = (squares + _prior(squares, tokens, floor)[:, None]).sqrt().gather(1, backwards)
    matrices = grams[0].new_empty((len(grams), *grams[0].shape))
    for matrix, gram, channels in zip(matrices, grams, backwards, strict=True):
        torch.gather(gram[channels], 1, channels.expand_as(gram), out=matrix)
    return Correlations(order, matrices.div_(norms[:, None]).div_(norms[:, :, None]), norms)


def _prior(squares: Tensor, tokens: Tensor, floor: float) -> Tensor:
    """Returns the summed square that each member's channels are taken to have, besides what the tokens showed."""
    live = torch.where(squares > 0, squares, torch.nan)
    typical = live.nanmedian(1).values.nan_to_num(1.0)
    return typical * (PRIOR_TOKENS / tokens + PRIOR_SHARE) + floor * squares.mean(1)


def _channel_order(squares: Tensor, group_width: int) -> Tensor:
    """Returns the channels with the largest sums first, while there are many left to make up for them.

    A group's channels stay together, and a short last group stays last.
    """
    members, channels = squares.shape
    group_count = channels // group_width
    in_whole_groups = group_count * group_width
    groups = squares[:, :in_whole_groups].reshape(members, group_count, group_width)
    within_groups = groups.argsort(dim=2, descending=True, stable=True)
    group_order = groups.amax(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
    grouped = within_groups.take_along_dim(group_order, 1) + group_order * group_width
    last_group = squares[:, in_whole_groups:].argsort(dim=1, descending=True, stable=True) + in_whole_groups
    return torch.cat([grouped.flatten(1), last_group], 1)


def _correct_target(
    target: Tensor,
    heights: Sequence[int],
    moments: Sequence[Moments],
    correlations: Correlations,
    damping: Tensor,
    largest_move: float,
) -> None:
    """Moves each member's target in place, to make up for earlier error, if a small enough move can be found."""
    order, matrices, norms = correlations
    pull = torch.stack([member.pull[columns.flip(0)] for member, columns in zip(moments, order, strict=True)])
    pull /= norms[:, :, None]
    pending = torch.arange(len(target), device=target.device)
    ridge = 2 * damping
    for _ in range(CORRECTION_ATTEMPTS):
        moves = torch.cholesky_solve(pull, _cholesky(matrices, ridge)).div_(norms[:, :, None])
        is_too_large = []
        for member, reversed_move in zip(pending.tolist(), moves, strict=True):
            move = reversed_move.contiguous().flip(0)
            move *= _trust(move, order[member], moments[member].held_out)
            pairs = zip(target[member].split(list(heights), 1), move.split(list(heights), 1), strict=True)
            is_small = all(_is_small_move(weight, part, largest_move) for weight, part in pairs)
            if is_small:
                target[member] += move
            is_too_large.append(not is_small)
        if not any(is_too_large):
            return
        left = torch.tensor(is_too_large, device=target.device)
        pending, pull, matrices, norms, ridge = (tensor[left] for tensor in (pending, pull, matrices, norms, ridge))
        ridge *= 3


def _trust(move: Tensor, order: Tensor, held_out: tuple[Tensor, Tensor] | None) -> float:
    """Returns the share of a move that does best on the held-out tokens, or 1 if there are none.

    Much of the earlier error, such as that of rounded inputs, is noise, which a move can only seem to make up for.
    """
    if held_out is None:
        return 1.0
    inputs, missing = held_out
    change = inputs[:, order] @ move
    return ((change * missing).sum() / change.square().sum()).nan_to_num(1.0).clamp(0, 1).item()


def _is_small_move(weight: Tensor, move: Tensor, largest_move: float) -> bool:
    energy = weight.square().sum()
    if not move.square().sum() <= largest_move**2 * energy:
        return False
    return bool((weight * move).sum().abs() <= MAX_GAIN_CHANGE * energy)


def _cholesky(matrices: Tensor, damping: Tensor) -> Tensor:
    """Returns the Cholesky factors of the damped matrices, whose diagonals it overwrites.

    It adds more damping to those that rounding has left short of positive definite.
    """
    matrices.diagonal(dim1=1, dim2=2).copy_(1 + damping[:, None])
    factors: Tensor
    factors, failures = torch.linalg.cholesky_ex(matrices)
    # Past a damping of the matrix's size the diagonal dominates, and more cannot help.
    is_retried = (failures != 0) & (damping <= matrices.shape[1])
    if is_retried.any():
        factors[is_retried] = _cholesky(matrices[is_retried], 4 * damping[is_retried])
    return factors
