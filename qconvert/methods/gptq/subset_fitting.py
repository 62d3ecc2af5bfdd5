"""Quantizing a layer's subsets in turn: from the inputs that were collected, to what each matrix is fitted to."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qconvert.inference.activation_rounding import ActivationRounder
from qconvert.inference.layer_calls import require_finite
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.recording import MatrixKey
from qconvert.inference.serving import InputRounding
from qconvert.methods.gptq.fitting import Fit, fit_all, quick_products
from qconvert.methods.gptq.output_metric import Gradients
from qconvert.methods.gptq.residual_stream import ResidualBatch
from qconvert.methods.gptq.served_rounding import choose_input_rounders
from qconvert.methods.gptq.token_sums import Drift, TokenBatch, missing_outputs
from qconvert.methods.gptq.tracing import SharedInputs, SourceRun, Subset
from qconvert.methods.gptq.weight_matrices import Matrix, output_channels
from qconvert.models.names import in_any_expert
from qconvert.runtime.chosen_codes import Chosen

# A matrix, with the key of the running model's matrix that it is or lies in.
_Member = tuple[MatrixKey, Matrix]


@dataclass
class _Group:
    """Matrices that are solved as one, with what they see of each batch, by its number."""

    members: Sequence[_Member]
    batches: dict[int, TokenBatch] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)

    def as_fit(self, held_out_number: int) -> Fit:
        fitted = [number for number in self.batches if number != held_out_number]
        gradients = None
        if self.gradients.keys() == self.batches.keys():
            gradients = Gradients([self.gradients[number] for number in fitted], self.gradients.get(held_out_number))
        matrices = [matrix for _, matrix in self.members]
        return Fit(matrices, [self.batches[number] for number in fitted], self.batches.get(held_out_number), gradients)


@dataclass
class SubsetFitter:
    """Quantizes the subsets of one layer, and keeps what the later ones need to know of the earlier."""

    model: LayeredModel
    matrices: Mapping[MatrixKey, Sequence[Matrix]]
    source_runs: Sequence[SourceRun]  # by batch, of which the last is held out
    residuals: Sequence[ResidualBatch | None]
    devices: Sequence[torch.device]
    chosen: Chosen
    _rounders: dict[str, ActivationRounder] = field(default_factory=dict)  # of inputs, by the target's module

    def matrices_of(self, subset: Subset) -> list[Matrix]:
        """Returns all of a subset's matrices, with those of experts that no token reached."""
        members: list[Matrix] = []
        for key, matrices in self.matrices.items():
            if in_any_expert(key.parameter) in subset.families:
                members += matrices
        return members

    def input_rounding(self) -> InputRounding:
        """Returns what rounds the inputs of the matrices that are done."""
        rounders = {}
        for key, matrices in self.matrices.items():
            rounder = self._rounder_of(matrices[0])
            if rounder:
                rounders[key] = [rounder]
        return InputRounding(rounders)

    def fit_subset(self, subset: Subset, all_inputs: Sequence[SharedInputs], is_last: bool) -> None:
        """Quantizes the subset's matrices, and chooses how their inputs are rounded. It empties each `by_batch`."""
        all_inputs = [inputs for inputs in all_inputs if self._members_taking(inputs)]
        if not all_inputs:
            return
        all_rows: list[Tensor] = []
        for inputs in all_inputs:
            _, matrix = self._members_taking(inputs)[0]
            require_finite(matrix.operation.target.module, "inputs", inputs.by_batch.values())
            all_rows += inputs.by_batch.values()
        self._rounders |= choose_input_rounders(self.matrices_of(subset), all_rows, self.chosen)
        del all_rows

        paired_keys = [key for inputs in all_inputs if inputs.has_source_tokens for key in inputs.keys]
        drifts = [residual.drifts(paired_keys) if residual else {} for residual in self.residuals]
        groups = []
        for inputs in all_inputs:
            for members in self._grouped_by_rounding(self._members_taking(inputs)):
                groups.append(self._group(members, inputs, drifts))
            inputs.by_batch.clear()

        # What a writer fails to add to the residual stream is left for the layer's later writers to make up for.
        writers = []
        if not is_last:
            writers = [group for group in groups if any(batch.drift for batch in group.batches.values())]
        source_weights = [group.members[0][1].values.clone() for group in writers]
        fits = [group.as_fit(held_out_number=len(self.source_runs) - 1) for group in groups]
        fit_all([fit for fit in fits if fit.batches], self.devices, self.chosen)
        for group, source_weight in zip(writers, source_weights, strict=True):
            self._note_errors(group, source_weight.float())
        for run in self.source_runs:
            run.forget(subset)

    def _rounder_of(self, matrix: Matrix) -> ActivationRounder | None:
        return self._rounders.get(matrix.operation.target.module)

    def _members_taking(self, inputs: SharedInputs) -> list[_Member]:
        """Returns the matrices that are given these inputs, and whose columns match them."""
        width = next(iter(inputs.by_batch.values())).shape[1]
        members = []
        for key in inputs.keys:
            members += [(key, matrix) for matrix in self.matrices.get(key, ()) if matrix.values.shape[1] == width]
        return members

    def _grouped_by_rounding(self, members: Sequence[_Member]) -> list[list[_Member]]:
        """Groups the matrices whose weights and inputs are rounded alike, since those can be solved as one."""
        groups = defaultdict(list)
        for key, matrix in members:
            groups[matrix.operation.rounder, matrix.shared, self._rounder_of(matrix)].append((key, matrix))
        return list(groups.values())

    def _group(
        self, members: Sequence[_Member], inputs: SharedInputs, drifts: Sequence[Mapping[MatrixKey, Drift]]
    ) -> _Group:
        """Returns these matrices with their batches. `drifts` has what each writer is asked for, by batch."""
        key, matrix = members[0]
        rounder = self._rounder_of(matrix)
        group = _Group(members)
        channels = self._output_channels(members) if inputs.has_source_tokens else None
        for number, rows in inputs.by_batch.items():
            rounded = rounder(rows) if rounder else rows
            if inputs.has_source_tokens:
                group.batches[number] = self._paired_batch(members, number, rounded, drifts[number].get(key))
            else:  # the inputs before their rounding are the nearest to the source's that there are
                group.batches[number] = TokenBatch(rounded, rows if rounder else None)
            gradients = self._gradients(members, channels, number) if channels else None
            if gradients is not None:
                group.gradients[number] = gradients
        return group

    def _paired_batch(self, members: Sequence[_Member], number: int, inputs: Tensor, drift: Drift | None) -> TokenBatch:
        """Returns a batch whose tokens are those of the source's run."""
        key, matrix = members[0]
        residual = self.residuals[number]
        gains = residual.gains_for(key) if residual else None
        if gains is not None and len(gains) != len(inputs):
            gains = None
        if drift and (len(members) > 1 or len(matrix.values) != drift.lack.shape[1]):
            drift = None
        return TokenBatch(inputs, self.source_runs[number].inputs[key], drift, gains)

    def _output_channels(self, members: Sequence[_Member]) -> list[Tensor] | None:
        """Returns where each matrix's rows lie among its key's gradients, or None if that cannot be told."""
        if not any(run.gradients for run in self.source_runs):
            return None
        channels = [output_channels(self.model, key, matrix) for key, matrix in members]
        known = [places for places in channels if places is not None]
        return known if len(known) == len(members) else None

    def _gradients(self, members: Sequence[_Member], channels: Sequence[Tensor], number: int) -> Tensor | None:
        """Returns one batch's gradients at the outputs of these matrices, side by side."""
        by_key = self.source_runs[number].gradients
        if not all(key in by_key for key, _ in members):
            return None
        parts = []
        for (key, _), places in zip(members, channels, strict=True):
            is_whole = torch.equal(places, torch.arange(by_key[key].shape[1]))
            parts.append(by_key[key] if is_whole else by_key[key][:, places])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _note_errors(self, group: _Group, source_weight: Tensor) -> None:
        """Adds a writer's own error, in each batch, to what the residual stream lacks."""
        _, matrix = group.members[0]
        quantized = matrix.values.float()
        with quick_products():
            for batch in group.batches.values():
                if batch.drift:
                    batch.drift.add_error(missing_outputs(batch._replace(drift=None), source_weight, quantized))
