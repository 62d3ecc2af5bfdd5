"""The loop over columns on a CPU. Rows are independent, so they fill the vector lanes, and threads share them out."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numba import njit

from qconvert.methods.gptq.kernels.torch_columns import Columns, GridFacts, Outcome, grid_facts
from qconvert.schemes.scheme import Scheme

# So many rows are rounded side by side. Their errors stay in the first-level cache.
LANES = 64
# A thread is worth waking for so many roundings.
ROUNDINGS_A_THREAD = 1 << 17
_EXPONENT_MASK = 0x7F800000


def round_columns(columns: Columns, scheme: Scheme) -> Outcome:
    """Does what `torch_columns.round_columns` does, on as many of torch's threads as the work can use."""
    members, count, rows = columns.wanted.shape
    grid = torch.empty(members, count, rows)
    candidate = torch.empty(members, rows, dtype=torch.int64)
    arrays = [tensor.contiguous().numpy() for tensor in (*columns, grid, candidate)]
    facts = grid_facts(scheme)

    def round_strips(first: int, stop: int) -> None:
        _round_strips(*arrays, facts, first, stop)

    strips = members * -(-rows // LANES)
    roundings = grid.numel() * columns.steps.shape[2]
    threads = min(torch.get_num_threads(), strips, roundings // ROUNDINGS_A_THREAD)
    if threads <= 1:
        round_strips(0, strips)
        return Outcome(grid, candidate)
    bounds = [strips * thread // threads for thread in range(threads + 1)]
    pool = _thread_pool(torch.get_num_threads(), os.getpid())
    for job in [pool.submit(round_strips, first, stop) for first, stop in pairwise(bounds)]:
        job.result()
    return Outcome(grid, candidate)


@cache
def _thread_pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """Each process has its own, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix="qconvert-gptq")


@njit(inline="always")
def _to_grid(scaled: Any, zero_point: Any, facts: GridFacts) -> Any:
    """Rounds one value, as `grid_rounding.to_grid` does."""
    largest = np.float32(facts.largest)
    if facts.is_affine:
        return np.rint(min(max(scaled + zero_point, np.float32(0)), largest)) - zero_point
    if facts.is_integer:
        return np.rint(min(max(scaled, -zero_point), largest - zero_point))
    clamped = np.float32(min(max(scaled, -largest), largest))
    power = np.int32(clamped.view(np.int32) & _EXPONENT_MASK).view(np.float32)
    offset = max(power, np.float32(facts.least_power)) * np.float32(facts.magic)
    return (clamped + offset) - offset


@njit(inline="always")
def _take_on(values: Any, errors: Any, feedback: Any, column: int, lanes: int) -> None:
    """Adds each earlier column's share of its error to `values`, in order. Four at a time save loads and stores."""
    in_fours = column - column % 4
    for earlier in range(0, in_fours, 4):
        first = feedback[earlier, column]
        second = feedback[earlier + 1, column]
        third = feedback[earlier + 2, column]
        fourth = feedback[earlier + 3, column]
        for lane in range(lanes):
            value = values[lane] + first * errors[earlier, lane]
            value += second * errors[earlier + 1, lane]
            value += third * errors[earlier + 2, lane]
            values[lane] = value + fourth * errors[earlier + 3, lane]
    for earlier in range(in_fours, column):
        share = feedback[earlier, column]
        for lane in range(lanes):
            values[lane] += share * errors[earlier, lane]


@njit(nogil=True, error_model="numpy")
def _round_strips(
    wanted: Any,
    target: Any,
    feedback: Any,
    cost: Any,
    steps: Any,
    zero_points: Any,
    grid: Any,
    best: Any,
    facts: GridFacts,
    first_strip: int,
    stop_strip: int,
) -> None:
    """Fills `grid` and `best` for some strips of `LANES` rows, which are numbered through all the members."""
    _, count, rows = wanted.shape
    strips_a_member = -(-rows // LANES)
    errors = np.empty((count, LANES), np.float32)
    trial_grid = np.empty((count, LANES), np.float32)
    values = np.empty(LANES, np.float32)
    loss = np.empty(LANES, np.float32)
    least_loss = np.empty(LANES, np.float32)

    for strip in range(first_strip, stop_strip):
        member = strip // strips_a_member
        # An unsigned index spares the check for a negative one, which would keep the loops from being vectorised.
        start = np.uint64(strip % strips_a_member * LANES)
        lanes = np.uint64(min(LANES, rows - strip % strips_a_member * LANES))
        member_feedback = feedback[member]
        for candidate in range(steps.shape[2]):
            loss[:] = 0
            for column in range(count):
                for lane in range(lanes):
                    values[lane] = wanted[member, column, start + lane]
                _take_on(values, errors, member_feedback, column, lanes)
                scale_column = min(column, steps.shape[1] - 1)
                column_cost = cost[member, column]
                for lane in range(lanes):
                    step = steps[member, scale_column, candidate, start + lane]
                    zero_point = zero_points[member, scale_column, candidate, start + lane]
                    trial_grid[column, lane] = _to_grid(values[lane] / step, zero_point, facts)
                for lane in range(lanes):
                    rounded = trial_grid[column, lane] * steps[member, scale_column, candidate, start + lane]
                    miss = values[lane] - rounded
                    loss[lane] += miss * miss * column_cost
                    errors[column, lane] = target[member, column, start + lane] - rounded

            for lane in range(lanes):
                if candidate == 0 or loss[lane] < least_loss[lane]:
                    least_loss[lane] = loss[lane]
                    best[member, start + lane] = candidate
                    for column in range(count):
                        grid[member, column, start + lane] = trial_grid[column, lane]


# Where no folder is writable, every run compiles the kernel.
with suppress(RuntimeError):
    _round_strips.enable_caching()
