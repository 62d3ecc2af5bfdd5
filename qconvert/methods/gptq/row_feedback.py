"""Feedback from row to row, for an error that is weighed on the outputs' side too (YAQA, Tseng et al. 2025).

GPTQ takes every output of a weight to matter alike and by itself, so its rows are independent. Given the Gram matrix G
of the gradients at those outputs, the rows are rounded in waves instead, and each wave's target is moved to make up for
the waves before it. The error Δ then costs tr(ΔᵀGΔH).

Tensors are by member, column and row, as in a `Problem`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.methods.gptq.column_rounding import RoundedColumns
from qconvert.methods.gptq.least_squares import correlations_of

WAVES = 12


class OutputMetric(NamedTuple):
    """How the errors of one member's outputs count. Rows of different blocks are taken to be unrelated."""

    blocks: Sequence[Tensor]  # the diagonal blocks of G, which cover all rows in order
    tokens: float
    damping: float  # as a share of each row's own entry


# Takes the target of some rows, and each member's numbers for those rows. Returns them rounded.
RoundRows = Callable[[Tensor, Tensor], RoundedColumns]


class _Block(NamedTuple):
    """One diagonal block of a batch's metrics, with its rows in the order in which they are rounded."""

    rows: Tensor  # their numbers in the weight, by member
    factor: Tensor  # the upper triangular C for which CCᵀ is the block
    errors: Tensor  # of the rows that have been rounded, from their unmoved target

    def wave(self, number: int) -> slice:
        size = self.rows.shape[1]
        return slice(size * number // WAVES, size * (number + 1) // WAVES)

    def move_for(self, wave: slice) -> Tensor:
        """Returns what makes up for the errors of the earlier rows, at least cost, if it is added to the wave's."""
        done = slice(0, wave.start)
        coupling = self.factor[:, done, wave]
        shares = torch.linalg.solve_triangular(self.factor[:, wave, wave], coupling, upper=True, left=False)
        move: Tensor = self.errors[:, :, done] @ shares
        return move


def round_in_waves(
    target: Tensor, metrics: Sequence[OutputMetric], floor: float, round_rows: RoundRows
) -> RoundedColumns:
    """Rounds a batch's rows, those that matter most first. Every row is taken to matter `floor` times the mean too."""
    blocks = _factored_blocks(target, metrics, floor)
    wave_rows = []
    wave_results = []
    for number in range(WAVES):
        waves = [block.wave(number) for block in blocks]
        rows = torch.cat([block.rows[:, wave] for block, wave in zip(blocks, waves, strict=True)], 1)
        if not rows.numel():
            continue
        moves = torch.cat([block.move_for(wave) for block, wave in zip(blocks, waves, strict=True)], 2)
        rounded = round_rows(select_rows(target, rows) + moves, rows)
        errors = rounded.errors.sub_(moves).split([wave.stop - wave.start for wave in waves], 2)
        for block, wave, block_errors in zip(blocks, waves, errors, strict=True):
            block.errors[:, :, wave] = block_errors
        wave_rows.append(rows)
        wave_results.append(rounded)

    places = torch.cat(wave_rows, 1).argsort(1)
    fields = []
    for parts in zip(*wave_results, strict=True):
        fields.append(None if parts[0] is None else select_rows(torch.cat(parts, 2), places))
    return RoundedColumns._make(fields)


def select_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Returns these rows of each member, in this order."""
    return tensor.gather(2, rows[:, None].expand(-1, tensor.shape[1], -1))


def _factored_blocks(target: Tensor, metrics: Sequence[OutputMetric], floor: float) -> list[_Block]:
    members, columns, _ = target.shape
    tokens = target.new_tensor([max(metric.tokens, 1) for metric in metrics])
    damping = target.new_tensor([metric.damping for metric in metrics])
    blocks = []
    first_row = 0
    for grams in zip(*(metric.blocks for metric in metrics), strict=True):
        size = len(grams[0])
        correlations = correlations_of(grams, tokens, group_width=1, floor=floor)
        factor = correlations.upper_factor(damping + size / tokens)
        blocks.append(_Block(correlations.order + first_row, factor, target.new_empty((members, columns, size))))
        first_row += size
    return blocks
