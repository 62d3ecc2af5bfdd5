"""GPTQ (Frantar et al. 2022): each column's rounding error is made up for by the columns that are rounded after it.

For a weight W, with inputs X̂ in the model as quantized so far and wanted outputs Y, the codes Q minimise
‖X̂Qᵀ − Y‖² + ‖(Q − W)Λ‖². The diagonal Λ stands for inputs that the tokens did not show. It is large when they are few,
and then this is the scale search. Blocks keep their columns, so the result needs no `g_idx`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends import reference
from qconvert.rounding.nearest import RoundToNearest
from qconvert.rounding.search import Search
from qconvert.schemes.scheme import Scheme

PRIOR_TOKENS, PRIOR_SHARE = 8, 0.01  # of a typical input, which every column is taken to have besides its own
FLOOR = 1e-4  # the same, as a share of the mean input
DAMPING = 0.01  # of each column's own input, with columns / tokens more
# The correction for earlier layers' error moves a weight by at most this share of its norm, and changes its gain by at
# most this much. A larger one is tried again with more damping, and in the end dropped.
REACH, SHIFT, RETREATS = 0.15, 0.035, 8
GROWTH, WORST = 2.4, 0.38  # a weight's own error may be this many times plain rounding's, up to this share of its norm
PANEL = 128  # columns whose errors reach the later ones in one product


@dataclass
class Moments:
    """Sums over tokens, for the weights that take one input."""

    hessian: Tensor  # X̂ᵀX̂
    pull: Tensor  # X̂ᵀ(Y − X̂Wᵀ)
    tokens: int


class Rounded(NamedTuple):
    """All as FP32. `scales` and `zeros` have one entry a block. In an affine scheme, `zeros` are the biases."""

    grid: Tensor  # each value in units of its scale
    scales: Tensor
    zeros: Tensor


class Problem(NamedTuple):
    """Columns are in the order in which they will be rounded, and lie along the first axis."""

    order: Tensor
    target: Tensor  # the best unquantized weight; rounding leaves the error in its place
    feedback: Tensor  # row i: how much of column i's distance from its target each later column takes on
    cost: Tensor  # of each column's squared error, given that the later ones make up for it


def round_to_nearest(weight: Tensor, rounder: RoundToNearest, shared: float | None) -> Rounded:
    scales, zeros = reference.choose_scales(weight, rounder.scaling, shared)
    steps, offsets = _spread(rounder, shared, scales, zeros, weight.shape)
    return Rounded(to_grid(weight / steps, rounder.scaling.scheme, offsets), scales, zeros)


def values_of(rounded: Rounded, rounder: RoundToNearest, shared: float | None) -> Tensor:
    return rounded.grid * _spread(rounder, shared, rounded.scales, rounded.zeros, rounded.grid.shape)[0]


def compensate(
    weights: Sequence[Tensor], moments: Moments, rounder: RoundToNearest, shared: float | None
) -> list[Rounded]:
    """For FP32 weights that take one input, and whose outputs `moments` has side by side. It is used up."""
    plain = [(values_of(round_to_nearest(each, rounder, shared), rounder, shared) - each).norm() for each in weights]
    floor = FLOOR
    while True:  # a very loud column can have quiet ones make up for it with changes far larger than themselves
        found, errors = _compensate(weights, moments, rounder, shared, floor)
        limits = (max(min(GROWTH * e, WORST * w.norm()), 1.3 * e) for e, w in zip(plain, weights, strict=True))
        if floor > 1 or all(error <= limit for error, limit in zip(errors, limits, strict=True)):
            return found
        floor *= 10


def _compensate(
    weights: Sequence[Tensor], moments: Moments, rounder: RoundToNearest, shared: float | None, floor: float
) -> tuple[list[Rounded], list[Tensor]]:
    """With each weight's distance from its target."""
    scheme, heights = rounder.scaling.scheme, [len(weight) for weight in weights]
    width = scheme.block[1] if scheme.block[0] == 1 else None
    problem = _problem(torch.cat(list(weights)), heights, moments, width or 1, floor)
    if width:
        parts = (part.split(heights) for part in _by_groups(problem, rounder, shared, width))
        found = [Rounded(*each) for each in zip(*parts, strict=True)]
    else:
        targets = problem.target[problem.order.argsort()].T.split(heights)
        chosen = [_fixed_scales(target.contiguous(), rounder, shared, moments.hessian.diagonal()) for target in targets]
        spread = [_spread(rounder, shared, *pair, target.shape) for pair, target in zip(chosen, targets, strict=True)]
        steps, zeros = (torch.cat(parts).T[problem.order] for parts in zip(*spread, strict=True))
        grids = _by_columns(problem, scheme, steps, zeros).split(heights)
        found = [Rounded(grid, *pair) for grid, pair in zip(grids, chosen, strict=True)]
    return found, [errors.norm() for errors in problem.target.split(heights, 1)]


def _problem(weight: Tensor, heights: list[int], moments: Moments, width: int, floor: float) -> Problem:
    hessian, columns = moments.hessian, weight.shape[1]
    squares = hessian.diagonal().clone()
    live = squares[squares > 0]
    typical = live.median() if len(live) else squares.new_ones(())
    prior = typical * (PRIOR_TOKENS / max(moments.tokens, 1) + PRIOR_SHARE) + floor * squares.mean()
    order = _order(squares, width)
    # With a unit diagonal, FP32 suffices however unequal the columns are.
    sizes = (squares + prior).sqrt()[order.flip(0)]
    hessian = hessian[order.flip(0)][:, order.flip(0)].div_(sizes).div_(sizes[:, None])
    damping = DAMPING + columns / max(moments.tokens, 1)
    target = weight.T[order]
    if moments.pull.any():
        pull = moments.pull[order.flip(0)] / sizes[:, None]
        ridge = 2 * damping
        for _ in range(RETREATS):
            move = (torch.cholesky_solve(pull, _factor(hessian, ridge)) / sizes[:, None]).flip(0)
            if all(map(_is_near, target.split(heights, 1), move.split(heights, 1))):
                target += move
                break
            ridge *= 3
    # H = UDUᵀ, with U unit upper triangular: the reversed Cholesky factor. It takes no inverse.
    upper = _factor(hessian, damping).mul_(sizes[:, None]).flip(0, 1)
    pivots = upper.diagonal().clone()
    return Problem(order, target, upper.div_(pivots), (pivots / pivots.max()).square())


def _is_near(weight: Tensor, move: Tensor) -> bool:
    energy = weight.square().sum()
    return bool(move.square().sum() <= REACH**2 * energy and (weight * move).sum().abs() <= SHIFT * energy)


def _order(squares: Tensor, width: int) -> Tensor:
    """Loud columns go first, while there are many to make up for them. A short last block stays last."""
    whole = len(squares) // width * width
    blocks = squares[:whole].view(-1, width)
    inner = blocks.argsort(dim=1, descending=True, stable=True)
    outer = blocks.amax(1).argsort(descending=True, stable=True)
    rest = squares[whole:].argsort(descending=True, stable=True) + whole
    return torch.cat([(inner[outer] + outer[:, None] * width).flatten(), rest])


def _factor(correlations: Tensor, damping: float) -> Tensor:
    """The Cholesky factor, with more damping where rounding has left the matrix short of positive definite."""
    while True:
        correlations.diagonal().fill_(1 + damping)
        factor, failed = torch.linalg.cholesky_ex(correlations)
        if not failed or damping > len(correlations):  # by then the diagonal dominates
            return factor  # type: ignore[no-any-return]
        damping *= 4


def _by_groups(problem: Problem, rounder: RoundToNearest, shared: float | None, width: int) -> Rounded:
    """A group is rounded under every candidate scale when its turn comes, and each row keeps its cheapest outcome."""
    order, target, feedback, cost = problem
    scaling, (columns, rows) = rounder.scaling, target.shape
    wanted, grid = target.clone(), torch.empty_like(target)
    scales, zeros = target.new_empty((2, -(-columns // width), rows))
    offsets = torch.tensor(_offsets(rounder), dtype=torch.int32, device=target.device)[:, None]
    shifts = target.new_tensor(rounder.candidates.shifts or (0,) if isinstance(rounder, Search) else (0,))[:, None]
    places = (order[::width] // width).tolist()
    for panel in range(0, columns, PANEL):
        end = min(panel + PANEL, columns)
        for start in range(panel, end, width):
            group = slice(start, min(start + width, end))
            own, zero = (each.T for each in reference.choose_scales(wanted[group].T, scaling, shared))
            candidates = reference.candidate_of(own, offsets, scaling.scale_format)
            steps, points = _steps(rounder, shared, candidates), zero
            if scaling.scheme.affine:
                zero = reference.bias_below((candidates - own) * shifts - zero, scaling.scale_format)
                points = -zero / steps
            part = wanted[group], target[group], feedback[group, group], cost[group]
            tried, loss = _round(*part, steps[None], points[None], scaling.scheme)
            best = loss.argmin(0, keepdim=True)
            grid[group] = tried.gather(1, best.expand(len(tried), 1, rows))[:, 0]
            for chosen, each in ((scales, candidates), (zeros, zero.expand_as(candidates))):
                chosen[places[start // width]] = each.gather(0, best)[0]
            target[group] -= grid[group] * steps.gather(0, best)  # from here on, it holds the error
            wanted[group.stop : end].addmm_(feedback[group, group.stop : end].T, target[group])
        wanted[end:].addmm_(feedback[panel:end, end:].T, target[panel:end])
    return Rounded(grid[order.argsort()].T, scales.T, zeros.T)


def _by_columns(problem: Problem, scheme: Scheme, steps: Tensor, zeros: Tensor) -> Tensor:
    """Under scales that are fixed beforehand, given for each value."""
    order, target, feedback, cost = problem
    wanted, grid = target.clone(), torch.empty_like(target)
    for start in range(0, len(target), PANEL):
        panel = slice(start, start + PANEL)
        grid[panel] = _round(
            wanted[panel],
            target[panel],
            feedback[panel, panel],
            cost[panel],
            steps[panel, None],
            zeros[panel, None],
            scheme,
        )[0][:, 0]
        target[panel] -= grid[panel] * steps[panel]
        wanted[panel.stop :].addmm_(feedback[panel, panel.stop :].T, target[panel])
    return grid[order.argsort()].T


def _round(
    wanted: Tensor, target: Tensor, feedback: Tensor, cost: Tensor, steps: Tensor, zeros: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Some columns in turn. `steps`, `zeros` and the grid are by column, candidate and row; the loss sums columns."""
    shape = len(wanted), *steps.shape[1:]
    steps, zeros = steps.expand(shape), zeros.expand(len(wanted), -1, -1)
    grid, errors, loss = wanted.new_empty(shape), wanted.new_empty(shape), wanted.new_zeros(shape[1:])
    taken, flat = feedback.T.contiguous(), errors.flatten(1)
    for column in range(len(wanted)):
        value = (taken[column, :column] @ flat[:column]).view(shape[1:]).add_(wanted[column])
        grid[column] = to_grid(value / steps[column], scheme, zeros[column])
        held = grid[column] * steps[column]
        torch.sub(target[column], held, out=errors[column])
        loss.addcmul_(value.sub_(held).square_(), cost[column])
    return grid, loss


def to_grid(t: Tensor, scheme: Scheme, zeros: Tensor) -> Tensor:
    """`reference.to_grid` in fewer passes, and in place. A bias acts as a zero point that need not be whole."""
    element = scheme.element
    if scheme.affine:
        return t.add_(zeros).clamp_(0, element.top_code).round_().sub_(zeros)
    if element.is_integer:
        return t.clamp_(-zeros, element.top_code - zeros).round_()
    t.clamp_(-element.largest, element.largest)
    # Adding and taking away 1.5 × 2^23 steps rounds to a whole step.
    power = (t.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**element.min_exponent)
    magic = 1.5 * 2.0 ** (23 - element.mantissa_bits)
    return t.add_(power, alpha=magic).sub_(power, alpha=magic)


def _offsets(rounder: RoundToNearest) -> Sequence[int]:
    return rounder.candidates.offsets if isinstance(rounder, Search) else (0,)


def _fixed_scales(
    weight: Tensor, rounder: RoundToNearest, shared: float | None, importance: Tensor
) -> tuple[Tensor, Tensor]:
    scales, zeros = reference.choose_scales(weight, rounder.scaling, shared)
    if isinstance(rounder, Search):
        shares = (importance / importance.max()).nan_to_num(1).clamp(min=1e-4)
        return reference.search_scales(weight, scales, zeros, 1.0, rounder.scaling, rounder.candidates, shares)
    return scales, zeros


def _steps(rounder: RoundToNearest, shared: float | None, scales: Tensor) -> Tensor:
    scaling = rounder.scaling
    return (
        reference.combine(scales, shared, scaling.global_divides) if scaling.scheme.global_scale and shared else scales
    )


def _spread(
    rounder: RoundToNearest, shared: float | None, scales: Tensor, zeros: Tensor, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    block = rounder.scaling.scheme.block_shape(*shape)
    zeros = -zeros / scales if rounder.scaling.scheme.affine else zeros
    return reference.spread(_steps(rounder, shared, scales), block, shape), reference.spread(zeros, block, shape)
