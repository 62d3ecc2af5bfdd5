"""Fitting the weights that take one input: from batches of tokens to codes, and to the error on held-out tokens."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends.reference import as_tile
from qconvert.inference.layer_calls import require_finite
from qconvert.methods.gptq.grid import nearest_values, values_of
from qconvert.methods.gptq.least_squares import Moments
from qconvert.methods.gptq.solver import compensate
from qconvert.methods.gptq.weight_matrices import Matrix
from qconvert.runtime.chosen_codes import Chosen, OutputError
from qconvert.schemes.scaling import ScaleRule

# A Hessian is summed in strips of so many rows, so that little more than its upper half is computed.
STRIP = 512


class TokenBatch(NamedTuple):
    """What a weight sees of one batch. Each tensor has a row for each token."""

    inputs: Tensor  # in the quantized stream
    source_inputs: Tensor | None = None  # in the source's stream, if that has the same tokens
    # These two are only for a weight whose output is added to the residual stream.
    drift: Tensor | None = None  # what the quantized residual stream lacks of the source's
    token_gains: Tensor | None = None  # how much each token's error counts


@contextmanager
def quick_products() -> Generator[None]:
    """Lets FP32 products round their factors to BF16, which is all that most models keep of them anyway."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def fit_matrices(
    matrices: Sequence[Matrix], batches: Sequence[TokenBatch], held_out: TokenBatch | None, chosen: Chosen
) -> None:
    """Quantizes matrices that have one input, one rounder and one shared scale.

    Each one's values are overwritten with the quantized ones. Its codes and its held-out error are added to `chosen`.
    """
    first = matrices[0]
    rounder = first.operation.rounder
    weights = [matrix.values.to(torch.float32, copy=True).contiguous() for matrix in matrices]
    with quick_products():
        moments = _moments(torch.cat(weights), batches)
    require_finite(first.operation.target.module, "inputs' squares", [moments.hessian, moments.pull])

    results = compensate(weights, moments, rounder, first.shared)
    for matrix, weight, rounded in zip(matrices, weights, results, strict=True):
        name = matrix.operation.target.name
        quantized = values_of(rounded, rounder, first.shared)
        matrix.values.copy_(quantized)
        chosen.tiles[name, matrix.index] = as_tile(rounded.grid, rounded.scales, rounded.zeros, rounder.scaling)
        if held_out is not None:
            error = _held_out_error(held_out, weight, quantized, _plainly_rounded(matrix, weight))
            _add_error(chosen, name, error)


def missing_outputs(batch: TokenBatch, weight: Tensor, quantized: Tensor | None = None) -> Tensor:
    """Returns the wanted outputs, less those that `quantized` gives in the quantized stream.

    The wanted ones are what `weight` gives in the source's stream, plus the drift. None stands for `weight` itself.
    """
    inputs = batch.inputs.float()
    missing = inputs.new_zeros(len(inputs), len(weight)) if batch.drift is None else batch.drift.clone()
    if batch.source_inputs is not None:
        missing.addmm_(batch.source_inputs.to(inputs) - inputs, weight.T)
    if quantized is not None:
        missing.addmm_(inputs, (weight - quantized).T)
    return missing


def _moments(weight: Tensor, batches: Sequence[TokenBatch]) -> Moments:
    """Returns the sums over the batches' tokens that the solver needs for this weight."""
    rows, columns = weight.shape
    hessian = weight.new_zeros(columns, columns)
    # For a tall weight with no drift, the same products are cheaper if the weight is multiplied in once, at the end.
    weight_comes_last = rows > columns and batches[0].drift is None
    pull = weight.new_zeros(columns, columns if weight_comes_last else rows)

    for batch in batches:
        gains = 1.0 if batch.token_gains is None else batch.token_gains
        inputs = batch.inputs.float() * gains
        for start in range(0, columns, STRIP):
            strip = slice(start, start + STRIP)
            hessian[strip, start:] += inputs[:, strip].T @ inputs[:, start:]
        if batch.source_inputs is None:
            continue
        if weight_comes_last:
            pull += inputs.T @ (batch.source_inputs.to(inputs) * gains - inputs)
        else:
            pull += inputs.T @ (missing_outputs(batch, weight) * gains)

    # The upper half is mirrored into the lower.
    hessian.triu_()
    hessian += hessian.triu(1).T
    if weight_comes_last:
        pull = pull @ weight.T
    return Moments(hessian, pull, tokens=sum(len(batch.inputs) for batch in batches))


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


def _held_out_error(batch: TokenBatch, weight: Tensor, quantized: Tensor, nearest: Tensor) -> OutputError:
    """Returns the sums of squares of the source's outputs, and of the errors that the two roundings leave in them."""
    source_inputs = batch.inputs if batch.source_inputs is None else batch.source_inputs
    with quick_products():
        outputs = source_inputs.to(weight) @ weight.T
        our_error = missing_outputs(batch, weight, quantized)
        nearest_error = missing_outputs(batch, weight, nearest)
    return OutputError(
        _sum_of_squares(outputs, batch.token_gains),
        _sum_of_squares(our_error, batch.token_gains),
        _sum_of_squares(nearest_error, batch.token_gains),
    )


def _sum_of_squares(rows: Tensor, token_gains: Tensor | None) -> float:
    if token_gains is not None:
        rows = rows * token_gains
    return rows.double().square().sum().item()


def _add_error(chosen: Chosen, name: str, error: OutputError) -> None:
    """Adds one matrix's sums to those of its weight, which has several matrices if it is a stack of experts."""
    if name in chosen.errors:
        sums = [earlier + new for earlier, new in zip(chosen.errors[name], error, strict=True)]
        error = OutputError(*sums)
    chosen.errors[name] = error
