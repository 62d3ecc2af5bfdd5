"""From a weight's batches of tokens to the sums that the solver needs, and to its error on held-out tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.methods.gptq.least_squares import Moments
from qconvert.runtime.chosen_codes import OutputError

# A Gram matrix is summed in strips of so many rows, so that little more than its upper half is computed.
STRIP = 256


class Drift(NamedTuple):
    """What one matrix is asked to add to the residual stream, beyond its own outputs in the source."""

    lack: Tensor  # by token: the source's residual stream less the quantized one
    tokens: Tensor  # the token of each of the matrix's rows
    factors: Tensor  # a column: what each row is multiplied by as it is added
    shares: Tensor  # a column: the multiple of its token's lack that each row is asked for

    def add_error(self, missing: Tensor) -> None:
        """Adds to the lack what the quantized matrix's outputs lack of the source's."""
        self.lack.index_put_((self.tokens,), missing * self.factors, accumulate=True)


class TokenBatch(NamedTuple):
    """What a weight sees of one batch. Each tensor has a row for each token, and may lie on any device."""

    inputs: Tensor  # in the quantized stream, rounded as they will be served
    source_inputs: Tensor | None = None  # in the source's stream, if they are known and may differ
    drift: Drift | None = None  # only for a weight whose output is added to the residual stream
    token_gains: Tensor | None = None  # a column: how much each token's error counts


def missing_outputs(batch: TokenBatch, weight: Tensor, quantized: Tensor | None = None) -> Tensor:
    """Returns the wanted outputs, less those that `quantized` gives in the quantized stream.

    The wanted ones are what `weight` gives in the source's stream, plus the drift. None stands for `weight` itself.
    """
    inputs = batch.inputs.to(weight)
    if batch.drift is None:
        missing = inputs.new_zeros(len(inputs), len(weight))
    else:
        missing = batch.drift.lack[batch.drift.tokens].mul_(batch.drift.shares).to(weight)
    if batch.source_inputs is not None:
        missing.addmm_(batch.source_inputs.to(weight) - inputs, weight.T)
    if quantized is not None:
        missing.addmm_(inputs, (weight - quantized).T)
    return missing


def moments_of(weight: Tensor, batches: Sequence[TokenBatch]) -> Moments:
    """Returns the sums over the batches' tokens that the solver needs for this weight, on the weight's device."""
    rows, columns = weight.shape
    hessian = weight.new_zeros(columns, columns)
    # With no drift, the weight can be multiplied in once, at the end. That is cheaper unless it is very wide.
    weight_comes_last = 2 * rows > columns and all(batch.drift is None for batch in batches)
    pull = weight.new_zeros(columns, columns if weight_comes_last else rows)
    all_gains = []

    for batch in batches:
        gains = weight.new_ones(len(batch.inputs), 1) if batch.token_gains is None else batch.token_gains.to(weight)
        all_gains.append(gains)
        inputs = batch.inputs.to(weight) * gains
        add_to_upper_half(hessian, inputs)
        if batch.source_inputs is None:
            continue
        if weight_comes_last:
            pull.addmm_(inputs.T, (batch.source_inputs.to(weight) * gains).sub_(inputs))
        else:
            pull.addmm_(inputs.T, missing_outputs(batch, weight).mul_(gains))

    if weight_comes_last:
        pull = pull @ weight.T
    return Moments(mirrored(hessian), pull, effective_tokens(torch.cat(all_gains).square()))


def held_out_pair(batch: TokenBatch, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a batch as `Moments.held_out` has it."""
    gains = 1.0 if batch.token_gains is None else batch.token_gains.to(weight)
    return batch.inputs.to(weight) * gains, missing_outputs(batch, weight).mul_(gains)


def add_to_upper_half(gram: Tensor, rows: Tensor) -> None:
    """Adds the rows' outer products to a Gram matrix. Its lower half means nothing until it is `mirrored`."""
    for start in range(0, len(gram), STRIP):
        strip = slice(start, start + STRIP)
        gram[strip, start:].addmm_(rows[:, strip].T, rows[:, start:])


def mirrored(gram: Tensor) -> Tensor:
    """Copies a matrix's upper half into its lower half, in place."""
    gram.triu_()
    return gram.add_(gram.triu(1).T)


def effective_tokens(token_weights: Tensor) -> float:
    """Returns how many tokens of equal weight would give a mean as steady as tokens of these weights do."""
    shares = token_weights / token_weights.max()
    return (shares.sum().square() / shares.square().sum()).nan_to_num(1.0).item()


def held_out_error(batch: TokenBatch, weight: Tensor, quantized: Tensor, nearest: Tensor) -> OutputError:
    """Returns the sums of squares of the source's outputs, and of the errors that the two roundings leave in them."""
    inputs = batch.inputs.to(weight)
    source_inputs = inputs if batch.source_inputs is None else batch.source_inputs.to(weight)
    outputs = source_inputs @ weight.T
    wanted = outputs + missing_outputs(batch._replace(source_inputs=None), weight)
    return OutputError(
        _sum_of_squares(outputs, batch.token_gains),
        _sum_of_squares(torch.addmm(wanted, inputs, quantized.T, alpha=-1), batch.token_gains),
        _sum_of_squares(torch.addmm(wanted, inputs, nearest.T, alpha=-1), batch.token_gains),
    )


def _sum_of_squares(rows: Tensor, token_gains: Tensor | None) -> float:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True).double()
    if token_gains is not None:
        norms *= token_gains.to(norms)
    return norms.square().sum().item()
