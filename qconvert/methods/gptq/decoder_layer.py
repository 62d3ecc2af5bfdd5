"""One decoder layer's weights, quantized in the order in which it uses them.

Two streams pass through the model: the source's, and that of the model as quantized so far. Each weight is fitted to
give the source's outputs from the quantized stream's inputs, so it also makes up for the error that came before it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.inference.layer_calls import LayerCall, LayerOutput, require_finite
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.recording import MatrixKey
from qconvert.methods.gptq.fitting import TokenBatch, fit_matrices, missing_outputs, quick_products
from qconvert.methods.gptq.replay import Replay
from qconvert.methods.gptq.tracing import SharedInputs, Subset, collect_inputs, residual_writers, trace_source
from qconvert.methods.gptq.weight_matrices import Matrix, matrices_by_input
from qconvert.models.names import in_any_expert
from qconvert.runtime.chosen_codes import Chosen
from qconvert.runtime.preparation import Prepared

# However small a token's hidden state is, its error counts at most so many times a usual token's.
MAX_TOKEN_GAIN = 4
# Keeps the gains finite if most hidden states are zero.
_SMALLEST_NORM = 1e-20


class LayerResult(NamedTuple):
    """A layer's codes, and what it gives each batch in the two streams."""

    chosen: Chosen
    source_outputs: list[LayerOutput]
    quantized_outputs: list[LayerOutput]


def compensate_layer(
    model: LayeredModel,
    number: int,
    tensors: Mapping[str, Tensor],
    prepared: Sequence[Prepared],
    source_calls: Sequence[LayerCall],
    quantized_calls: Sequence[LayerCall],
) -> LayerResult:
    """Quantizes a decoder layer that is in memory, given its arguments for each batch in the two streams.

    `tensors` are the layer's, under their stored names, and are overwritten. The last batch is held out.
    """
    layer = model.layers[number]
    prefix = model.name_of(layer)
    matrices = matrices_by_input(model, tensors, prepared)
    families = {in_any_expert(key.parameter) for key in matrices}
    replay = Replay(layer)
    with quick_products():
        with replay.learning(len(quantized_calls)):
            pending, source_outputs = trace_source(layer, prefix, source_calls, families)
        require_finite(prefix, "outputs", [output.hidden for output in source_outputs])
        writers = residual_writers(layer, prefix, source_calls[-1])

    drifts = []
    for source_call, quantized_call in zip(source_calls, quantized_calls, strict=True):
        drifts.append(_token_rows(source_call.hidden) - _token_rows(quantized_call.hidden))
    token_gains = [_token_gains(output.hidden) for output in source_outputs] if writers else []
    fitter = _LayerFitter(matrices, writers, drifts, token_gains, held_out_number=len(quantized_calls) - 1)

    while pending:
        with quick_products():
            inputs = collect_inputs(replay, prefix, pending, quantized_calls)
        subset = pending.pop(0)
        fitter.fit_subset(subset, inputs, is_last=not pending)
        _refill(model, tensors, fitter.matrices_of(subset))

    with quick_products():
        outputs = [replay.run(call, batch_number, cache=False) for batch_number, call in enumerate(quantized_calls)]
    return LayerResult(fitter.chosen, source_outputs, outputs)


@dataclass
class _LayerFitter:
    """Quantizes a layer's subsets one after another, and tracks what the residual stream lacks as it does so."""

    matrices: Mapping[MatrixKey, Sequence[Matrix]]
    # The parameters whose outputs are added to the residual stream.
    writers: set[str]
    # By batch: the source's residual stream less the quantized one, and how much each token's error counts.
    drifts: list[Tensor]
    token_gains: list[Tensor]
    held_out_number: int
    chosen: Chosen = field(default_factory=Chosen)

    def matrices_of(self, subset: Subset) -> list[Matrix]:
        """Returns all of a subset's matrices, with those of experts that no token reached."""
        members: list[Matrix] = []
        for key, matrices in self.matrices.items():
            if in_any_expert(key.parameter) in subset.families:
                members += matrices
        return members

    def fit_subset(self, subset: Subset, all_inputs: Sequence[SharedInputs], is_last: bool) -> None:
        """Quantizes the subset's matrices, and notes the largest input that they are given in either stream."""
        if not all_inputs:
            return
        largest_input = 0.0
        for inputs in all_inputs:
            members = self._matrices_taking(inputs)
            if not members:
                continue
            require_finite(members[0].operation.target.module, "inputs", inputs.by_batch.values())
            for rows in (*inputs.by_batch.values(), *subset.source_inputs.values()):
                largest_input = max(largest_input, rows.abs().amax().item())
            self._fit(members, inputs, subset.source_inputs, is_last)

        # Engines keep one input scale for a layer's experts, and an idle one has no inputs of its own.
        for matrix in self.matrices_of(subset):
            self.chosen.input_amax[matrix.operation.target.module] = largest_input

    def _matrices_taking(self, inputs: SharedInputs) -> list[Matrix]:
        """Returns the matrices that are given these inputs, and whose columns match them."""
        width = next(iter(inputs.by_batch.values())).shape[1]
        members = []
        for key in inputs.keys:
            members += [matrix for matrix in self.matrices.get(key, ()) if matrix.values.shape[1] == width]
        return members

    def _fit(
        self, members: Sequence[Matrix], inputs: SharedInputs, source_inputs: Mapping[int, Tensor], is_last: bool
    ) -> None:
        """Quantizes matrices that take one input."""
        has_same_tokens = _shapes(inputs.by_batch) == _shapes(source_inputs)
        is_writer = has_same_tokens and len(members) == 1 and inputs.keys[0].parameter in self.writers
        batches = {}
        for number, rows in inputs.by_batch.items():
            if is_writer:
                batches[number] = TokenBatch(rows, source_inputs[number], self.drifts[number], self.token_gains[number])
            elif has_same_tokens:
                batches[number] = TokenBatch(rows, source_inputs[number])
            else:
                batches[number] = TokenBatch(rows)

        # What a writer fails to add to the residual stream is left for the layer's later writers to make up for.
        source_weight = None
        if is_writer and not is_last:
            source_weight = members[0].values.to(torch.float32, copy=True)

        held_out = batches.get(self.held_out_number)
        fitted = [batch for number, batch in batches.items() if number != self.held_out_number]
        if fitted:
            for alike in _grouped_by_rounding(members):
                fit_matrices(alike, fitted, held_out, self.chosen)

        if source_weight is not None:
            self._add_drift(batches, source_weight, quantized=members[0].values.float())

    def _add_drift(self, batches: Mapping[int, TokenBatch], source_weight: Tensor, quantized: Tensor) -> None:
        """Adds a writer's own error, in each batch, to what the residual stream lacks."""
        with quick_products():
            for number, batch in batches.items():
                self.drifts[number] += missing_outputs(batch._replace(drift=None), source_weight, quantized)


def _refill(model: LayeredModel, tensors: Mapping[str, Tensor], changed: Sequence[Matrix]) -> None:
    """Gives the running model the quantized values. Each parameter that holds a changed matrix is filled whole."""
    parameters = {model.parameter_of[matrix.stored_name] for matrix in changed}
    model.fill({name: tensor for name, tensor in tensors.items() if model.parameter_of[name] in parameters})


def _grouped_by_rounding(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    """Groups the matrices that have the same rounder and the same shared scale, since those can be solved as one."""
    groups = defaultdict(list)
    for matrix in matrices:
        groups[matrix.operation.rounder, matrix.shared].append(matrix)
    return list(groups.values())


def _token_gains(hidden: Tensor) -> Tensor:
    """Returns how much each token's error counts, as a column that is 1 for a usual token.

    The next norm divides a token's error by its size, which for an attention sink is hundreds of times the usual.
    """
    norms: Tensor = _token_rows(hidden).norm(dim=1, keepdim=True)
    usual = norms.median().clamp(min=_SMALLEST_NORM)
    return usual / norms.clamp(min=usual / MAX_TOKEN_GAIN)


def _token_rows(hidden: Tensor) -> Tensor:
    return hidden.flatten(0, -2).float()


def _shapes(by_batch: Mapping[int, Tensor]) -> dict[int, torch.Size]:
    return {number: rows.shape for number, rows in by_batch.items()}
