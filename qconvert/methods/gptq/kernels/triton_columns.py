"""GPTQ's loop over columns on a GPU. Each program holds all the columns of a few rows in its registers."""

from functools import cache

import torch
import triton
import triton.language as tl

from qconvert.methods.gptq.kernels import torch_columns
from qconvert.methods.gptq.kernels.torch_columns import Columns, Outcome, grid_facts
from qconvert.schemes.scheme import NVFP4, Scheme

# A program holds about so many values.
TILE_VALUES = 2048
EXPONENT_MASK = tl.constexpr(0x7F800000)


def round_columns(columns: Columns, scheme: Scheme) -> Outcome:
    """Does what `torch_columns.round_columns` does, in one launch."""
    members, count, rows = columns.wanted.shape
    _, scale_columns, candidates, _ = columns.steps.shape
    grid = columns.wanted.new_empty((members, count, rows))
    best = grid.new_empty((members, rows), dtype=torch.int64)
    width = triton.next_power_of_2(count)
    lanes = max(TILE_VALUES // width, 1)
    tensors = [tensor.contiguous() for tensor in columns]
    with torch.cuda.device_of(grid):
        _round_rows[triton.cdiv(rows, lanes), members](
            *tensors,
            grid,
            best,
            rows,
            count,
            scale_columns,
            candidates,
            width,
            lanes,
            *grid_facts(scheme),
            enable_fp_fusion=False,
        )
    return Outcome(grid, best)


@cache
def works_on(device: torch.device) -> bool:
    """Whether Triton can compile for this GPU, and gives torch's bits there for a small problem."""
    random = torch.Generator().manual_seed(0)
    target = torch.randn(2, 16, 200, generator=random)
    feedback = torch.randn(2, 16, 16, generator=random) / 8
    steps = torch.rand(2, 1, 3, 200, generator=random) + 0.25
    tensors = (target, target, feedback, torch.ones(2, 16), steps, torch.zeros_like(steps))
    columns = Columns(*(tensor.to(device) for tensor in tensors))
    try:
        outcome = round_columns(columns, NVFP4)
    except Exception:  # Triton needs a C compiler and a recent card, and has no one error for lacking them
        return False
    return all(map(torch.equal, outcome, torch_columns.round_columns(columns, NVFP4)))


@triton.jit
def _to_grid(
    scaled: tl.tensor,
    zero_points: tl.tensor,
    is_affine: tl.constexpr,
    is_integer: tl.constexpr,
    largest: tl.constexpr,
    least_power: tl.constexpr,
    magic: tl.constexpr,
) -> tl.tensor:
    """Rounds as `grid_rounding.to_grid` does."""
    if is_affine:
        clamped = tl.minimum(tl.maximum(scaled + zero_points, 0.0), largest)
        points = ((clamped + magic) - magic) - zero_points
    elif is_integer:
        clamped = tl.minimum(tl.maximum(scaled, -zero_points), largest - zero_points)
        points = (clamped + magic) - magic
    else:
        clamped = tl.minimum(tl.maximum(scaled, -largest), largest)
        power = (clamped.to(tl.int32, bitcast=True) & EXPONENT_MASK).to(tl.float32, bitcast=True)
        offset = tl.maximum(power, least_power) * magic
        points = (clamped + offset) - offset
    return points


@triton.jit
def _round_rows(
    wanted: tl.tensor,
    target: tl.tensor,
    feedback: tl.tensor,
    cost: tl.tensor,
    steps: tl.tensor,
    zero_points: tl.tensor,
    grid: tl.tensor,
    best: tl.tensor,
    rows: tl.tensor,
    count: tl.constexpr,
    scale_columns: tl.constexpr,
    candidates: tl.constexpr,
    width: tl.constexpr,
    lanes: tl.constexpr,
    is_affine: tl.constexpr,
    is_integer: tl.constexpr,
    largest: tl.constexpr,
    least_power: tl.constexpr,
    magic: tl.constexpr,
) -> None:
    """Fills `grid` and `best` for `lanes` rows of one member. `width` is `count`, raised to a power of two."""
    member = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * lanes + tl.arange(0, lanes)
    place = tl.arange(0, width)
    is_row = row < rows
    is_value = (place < count)[:, None] & is_row[None, :]
    tile = (member * count + place[:, None]) * rows + row[None, :]

    best_grid = tl.zeros((width, lanes), tl.float32)
    best_candidate = tl.zeros((lanes,), tl.int64)
    least_loss = tl.zeros((lanes,), tl.float32)
    for candidate in range(candidates):
        # Once a column is rounded, its grid values take the place of what was wanted of it.
        values = tl.load(wanted + tile, is_value, other=0.0)
        loss = tl.zeros((lanes,), tl.float32)
        for column in range(count):
            is_current = (place == column)[:, None]
            value = tl.sum(tl.where(is_current, values, 0.0), axis=0)
            scale = ((member * scale_columns + column % scale_columns) * candidates + candidate) * rows + row
            step = tl.load(steps + scale, is_row, other=1.0)
            zero_point = tl.load(zero_points + scale, is_row, other=0.0)
            points = _to_grid(tl.div_rn(value, step), zero_point, is_affine, is_integer, largest, least_power, magic)
            rounded = points * step

            column_number = member * count + column
            miss = value - rounded
            loss += miss * miss * tl.load(cost + column_number)
            error = tl.load(target + column_number * rows + row, is_row, other=0.0) - rounded
            is_later = (place > column) & (place < count)
            shares = tl.load(feedback + column_number * count + place, is_later, other=0.0)
            values = tl.where(is_current, points[None, :], values + shares[:, None] * error[None, :])

        is_better = (loss < least_loss) | (candidate == 0)
        least_loss = tl.where(is_better, loss, least_loss)
        best_candidate = tl.where(is_better, candidate, best_candidate)
        best_grid = tl.where(is_better[None, :], values, best_grid)

    tl.store(grid + tile, best_grid, is_value)
    tl.store(best + member * rows + row, best_candidate, is_row)
