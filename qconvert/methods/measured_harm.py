"""What rounding each set of layers would add to a model's KL divergence, from one sweep of gradients, for `--budget`.

With g the gradient at a matrix's outputs, as `inference/sensitivity.py` draws it, an error δ there adds ½(gᵀδ)². The
errors of different weights and inputs have unrelated signs, so their squares are summed.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from qconvert.inference.activation_rounding import ActivationRounder
from qconvert.inference.layer_graph import MatrixGradients
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.progress import Steps
from qconvert.inference.sensitivity import sweep_gradients
from qconvert.methods.planned_rounding import Rounding, roundings_of
from qconvert.plan.quantize.bit_budget import Sets
from qconvert.weights.weight import weights_in

# The most tokens that are run.
TOKENS = 4096
# GPTQ moves a weight's error out of the inputs' strongest directions. So many of those are taken to cost nothing, and
# no more than one for so many tokens or channels.
FREE_DIRECTIONS = 64
_TOKENS_A_DIRECTION = 8


def measure_harms(
    model: LayeredModel, batches: Sequence[Tensor], variants: Sequence[Sets], scratch: Path, steps: Steps
) -> list[dict[str, float]]:
    """Returns, for each variant of the sets, what each set would add to the KL divergence after GPTQ, in nats."""
    members: dict[str, tuple[str, str]] = {}
    for key, operations in variants[0].items():
        for operation in operations:
            name = weights_in(operation.source)[0].name
            members |= dict.fromkeys(model.parameters_of.get(name, ()), (key, name))
    roundings = []
    for sets in variants:
        all_operations = [operation for operations in sets.values() for operation in operations]
        roundings.append(roundings_of(all_operations, moves_weights=True))

    sums = _HarmSums(model, members, roundings, [defaultdict(float) for _ in variants])
    with TemporaryDirectory(dir=scratch) as folder:
        sweep_gradients(model, batches, Path(folder), on_gradients=sums.add, on_layer=steps.add)
    steps.finish()
    tokens = sum(map(Tensor.numel, batches))
    return [{key: harms[key] / (2 * tokens) for key in variants[0]} for harms in sums.harms]


@dataclass(frozen=True)
class _HarmSums:
    """The sums of (gᵀδ)² so far."""

    model: LayeredModel
    members: Mapping[str, tuple[str, str]]  # by parameter: its set, and a stored weight that lies in it
    roundings: Sequence[Mapping[str, Rounding]]  # for each variant, by stored weight
    harms: Sequence[dict[str, float]]  # for each variant, by set

    @torch.no_grad()
    def add(self, _layer: int, _batch: int, uses: Sequence[MatrixGradients]) -> None:
        for use in uses:
            if use.key.parameter not in self.members or not len(use.inputs):
                continue
            set_key, name = self.members[use.key.parameter]
            matrix = self._matrix(use, name)
            inputs = use.inputs.float()
            gradients = use.gradients.float()
            # What a squared error costs, in each weight and in each input.
            weight_costs = gradients.square().T @ _without_strongest_directions(inputs).square()
            input_costs = (gradients @ matrix).square()
            for roundings, harms in zip(self.roundings, self.harms, strict=True):
                rounding = roundings.get(name)
                if rounding is None:
                    continue
                harms[set_key] += float((rounding.weight_rounder(matrix) - matrix).square_().mul_(weight_costs).sum())
                if rounding.inputs:
                    input_errors = ActivationRounder(rounding.inputs)(inputs) - inputs
                    harms[set_key] += float(input_errors.square_().mul_(input_costs).sum())

    def _matrix(self, use: MatrixGradients, stored_name: str) -> Tensor:
        """Returns the matrix of this use, with its output channels as rows."""
        parameter: Tensor = self.model.model.get_parameter(use.key.parameter)
        shape = (use.gradients.shape[1], use.inputs.shape[1])
        matrix = parameter
        if use.key.expert is not None:  # a stack may have its experts end to end, as DBRX's do
            width = parameter.shape[-1]
            matrix = parameter.reshape(-1, math.prod(shape) // width, width)[use.key.expert]
        is_conv1d = self.model.source.model.is_conv1d(stored_name.removesuffix(".weight"))
        return (matrix.T if is_conv1d or matrix.shape != shape else matrix).float()


def _without_strongest_directions(inputs: Tensor) -> Tensor:
    count = min(FREE_DIRECTIONS, min(inputs.shape) // _TOKENS_A_DIRECTION)
    if not count:
        return inputs
    # Two steps of subspace iteration, which start from some of the tokens themselves.
    directions = inputs[:: len(inputs) // count][:count].T
    for _ in range(2):
        directions = torch.linalg.qr(inputs.T @ (inputs @ directions)).Q
    return inputs - inputs @ directions @ directions.T
