"""Fitting weights to their tokens. Those of one shape are solved as a batch, and batches are shared among devices."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends.reference import as_tile
from qconvert.inference.layer_calls import require_finite
from qconvert.methods.gptq.grid import Rounded, nearest_values, values_of
from qconvert.methods.gptq.output_metric import Gradients, metric_of
from qconvert.methods.gptq.solver import Task, compensate_batch
from qconvert.methods.gptq.token_sums import TokenBatch, held_out_error, held_out_pair, moments_of
from qconvert.methods.gptq.weight_matrices import Matrix
from qconvert.runtime.chosen_codes import Chosen, OutputError
from qconvert.schemes.scaling import ScaleRule

# The working memory of one batch of solves. A single weight takes what it needs.
CPU_BATCH_BYTES = 256 << 20
GPU_BATCH_BYTES = 8 << 30
# A solve holds about so many FP32 copies of its Hessian, and of its weight.
_HESSIAN_COPIES = 4
_WEIGHT_COPIES = 8


class Fit(NamedTuple):
    """Matrices that have one input, one rounder and one shared scale, with their tokens."""

    matrices: Sequence[Matrix]
    batches: Sequence[TokenBatch]
    held_out: TokenBatch | None
    gradients: Gradients | None = None  # at their outputs, if those are to be weighed


@contextmanager
def quick_products() -> Generator[None]:
    """Lets FP32 products round their factors to BF16, which is all that most models keep of them anyway."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def fit_all(fits: Sequence[Fit], devices: Sequence[torch.device], chosen: Chosen) -> None:
    """Quantizes the matrices of fits that do not depend on each other, on all the devices at once.

    Each matrix's values are overwritten with the quantized ones. Its codes and held-out error are added to `chosen`.
    """
    waiting = _batched(fits, devices)
    while waiting:
        batches = [_Batch(members, device) for members, device in zip(waiting, devices, strict=False)]
        del waiting[: len(batches)]
        # The precision of products is one setting for all threads, so the devices take each step together.
        with quick_products():
            _on_each(batches, _Batch.add_up_tokens)
        _on_each(batches, _Batch.solve)
        with quick_products():
            _on_each(batches, _Batch.finish)
        for batch in batches:
            chosen.tiles |= batch.chosen.tiles
            for name, error in batch.chosen.errors.items():
                _add_error(chosen, name, error)


def _batched(fits: Sequence[Fit], devices: Sequence[torch.device]) -> list[list[Fit]]:
    """Cuts the fits into batches of one shape and bounded memory, and if it can into one for each device."""
    alike = defaultdict(list)
    for fit in fits:
        shapes = tuple(matrix.values.shape for matrix in fit.matrices)
        alike[fit.matrices[0].operation.rounder, shapes, fit.gradients is None].append(fit)
    room = CPU_BATCH_BYTES if devices[0].type == "cpu" else GPU_BATCH_BYTES
    batches = []
    for members in alike.values():
        fair_share = -(-len(members) // len(devices))
        size = max(min(room // _working_bytes(members[0]), fair_share), 1)
        batches += [members[start : start + size] for start in range(0, len(members), size)]
    return batches


def _working_bytes(fit: Fit) -> int:
    columns = fit.matrices[0].values.shape[1]
    values = sum(matrix.values.numel() for matrix in fit.matrices)
    return torch.float32.itemsize * (_HESSIAN_COPIES * columns**2 + _WEIGHT_COPIES * values)


@dataclass
class _Batch:
    """Fits of one shape, on their way through one device."""

    fits: Sequence[Fit]
    device: torch.device
    tasks: list[Task] = field(default_factory=list)
    results: list[list[Rounded]] = field(default_factory=list)
    chosen: Chosen = field(default_factory=Chosen)

    def add_up_tokens(self) -> None:
        for fit in self.fits:
            first = fit.matrices[0]
            weights = [matrix.values.to(self.device, torch.float32, copy=True).contiguous() for matrix in fit.matrices]
            stacked = torch.cat(weights)
            batches = fit.batches
            metric = None
            if fit.gradients is not None:
                batches, metric = metric_of(stacked, batches, fit.gradients)
            moments = moments_of(stacked, batches)
            if fit.held_out is not None:
                moments.held_out = held_out_pair(fit.held_out, stacked)
            require_finite(first.operation.target.module, "inputs' squares", [moments.hessian, moments.pull])
            self.tasks.append(Task(weights, moments, first.shared, metric))

    def solve(self) -> None:
        self.results = compensate_batch(self.tasks, self.fits[0].matrices[0].operation.rounder)

    def finish(self) -> None:
        for fit, task, results in zip(self.fits, self.tasks, self.results, strict=True):
            for matrix, weight, rounded in zip(fit.matrices, task.weights, results, strict=True):
                name = matrix.operation.target.name
                rounder = matrix.operation.rounder
                quantized = values_of(rounded, rounder, task.shared)
                matrix.values.copy_(quantized)
                self.chosen.tiles[name, matrix.index] = as_tile(*rounded, rounder.scaling)
                if fit.held_out is not None:
                    error = held_out_error(fit.held_out, weight, quantized, _plainly_rounded(matrix, weight))
                    _add_error(self.chosen, name, error)


def _on_each(batches: Sequence[_Batch], step: Callable[[_Batch], None]) -> None:
    """Takes one step for all the batches side by side, each in a thread of its own."""
    if len(batches) == 1:
        step(batches[0])
        return
    with ThreadPoolExecutor(len(batches)) as threads:
        list(threads.map(step, batches))


def _plainly_rounded(matrix: Matrix, weight: Tensor) -> Tensor:
    """Returns the values that rounding to nearest would give the weight, with no search for its scales."""
    operation = matrix.operation
    rule_name = "max" if operation.rule.name == "search" else operation.rule.name
    plain_rounder = replace(operation, rule=ScaleRule(rule_name, operation.rule.margin)).rounder
    shared = matrix.shared
    if shared and operation.scheme.global_scale:
        # The search's global scale leaves headroom, which plain rounding would not.
        rounder = operation.rounder
        exponent = 1 if rounder.scaling.global_divides else -1
        shared *= rounder.headroom**exponent
    return nearest_values(weight, plain_rounder, shared)


def _add_error(chosen: Chosen, name: str, error: OutputError) -> None:
    """Adds one matrix's sums to those of its weight, which has several matrices if it is a stack of experts."""
    if name in chosen.errors:
        sums = [earlier + new for earlier, new in zip(chosen.errors[name], error, strict=True)]
        error = OutputError(*sums)
    chosen.errors[name] = error
