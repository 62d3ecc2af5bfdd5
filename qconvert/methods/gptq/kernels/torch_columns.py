"""The definition of GPTQ's loop over columns, in plain torch. It also serves a GPU on which Triton does not run."""

from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.inference.grid_rounding import to_grid
from qconvert.schemes.formats import F32
from qconvert.schemes.scheme import Scheme


class Columns(NamedTuple):
    """Some consecutive columns of a batch of problems, in FP32. Every tensor's first axis is the batch's member."""

    wanted: Tensor  # by column and row: the target, plus what it has taken on from columns before these
    target: Tensor  # by column and row
    feedback: Tensor  # row i: how much of column i's distance from its target each later column takes on
    cost: Tensor  # of each column's squared error
    steps: Tensor  # by column, candidate and row; one column may stand for all
    zero_points: Tensor  # of the same shape


class Outcome(NamedTuple):
    """Each row under its cheapest candidate. Of two that cost the same, that is the earlier."""

    grid: Tensor  # by member, column and row
    candidate: Tensor  # by member and row


class GridFacts(NamedTuple):
    """What a compiled kernel needs to round as `to_grid` does."""

    is_affine: bool
    is_integer: bool
    largest: float  # an integer format's top code, or a float format's largest value
    least_power: float  # a float format's least normal value
    magic: float  # adding and taking away this many of a value's power of two rounds it


def grid_facts(scheme: Scheme) -> GridFacts:
    element = scheme.element
    if element.is_integer:
        return GridFacts(scheme.affine, True, float(element.top_code), 1.0, 1.5 * 2.0**F32.mantissa_bits)
    magic = 1.5 * 2.0 ** (F32.mantissa_bits - element.mantissa_bits)
    return GridFacts(False, False, element.largest, 2.0**element.min_exponent, magic)


def round_columns(columns: Columns, scheme: Scheme) -> Outcome:
    """Rounds the columns in turn under each candidate's scales, and changes none of its arguments."""
    members, count, rows = columns.wanted.shape
    shape = (members, count, columns.steps.shape[2], rows)
    steps = columns.steps.expand(shape)
    zero_points = columns.zero_points.expand(shape)
    wanted = columns.wanted[:, :, None].expand(shape).clone()
    grid = torch.empty_like(wanted)
    loss = torch.zeros_like(wanted[:, 0])

    for column in range(count):
        value = wanted[:, column]
        grid[:, column] = to_grid(value / steps[:, column], scheme, zero_points[:, column])
        rounded = grid[:, column] * steps[:, column]
        loss += (value - rounded).square() * columns.cost[:, column, None, None]
        error = columns.target[:, column, None] - rounded
        later = slice(column + 1, count)
        wanted[:, later] += columns.feedback[:, column, later, None, None] * error[:, None]

    best = loss.argmin(1)
    chosen = grid.gather(2, best[:, None, None].expand(members, count, 1, rows))
    return Outcome(chosen[:, :, 0], best)
