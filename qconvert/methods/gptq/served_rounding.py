"""What an engine will round in a layer besides its weights: the inputs of matrices, and the keys and values.

The quantized stream rounds the same, so each weight is fitted to the error that is really there. Fixed scales are
searched on the way.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from qconvert.inference.activation_rounding import ActivationRounder
from qconvert.inference.layer_calls import require_finite
from qconvert.layouts.served import usual_input_scheme
from qconvert.methods.gptq.static_scales import search_reach
from qconvert.methods.gptq.tracing import token_rows
from qconvert.methods.gptq.weight_matrices import Matrix
from qconvert.plan.quantize.activations import input_scale_for, static_input_scheme
from qconvert.plan.quantize.kv_cache import CACHE_SCHEME, PlannedCaches, cache_scale_for
from qconvert.runtime.chosen_codes import Chosen
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import input_scale_of


def choose_input_rounders(
    matrices: Sequence[Matrix], inputs: Sequence[Tensor], chosen: Chosen
) -> dict[str, ActivationRounder]:
    """Returns how the inputs of a subset's matrices will be rounded, by module, and notes the reach of fixed scales.

    `inputs` are all that the subset is given. Engines keep one scale for a layer's experts, idle ones included.
    """
    rounders = {}
    sharing_a_scale: dict[Scheme, list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        target = matrix.operation.target
        scheme = usual_input_scheme(target)
        if input_scale_of(target):
            sharing_a_scale[static_input_scheme(matrix.operation)].append(matrix)
        elif scheme:
            rounders[target.module] = ActivationRounder(scheme)

    for scheme, members in sharing_a_scale.items():
        margin = members[0].operation.rule.margin
        reach = search_reach(inputs, partial(_input_rounder, scheme, 0), _column_importance(members, inputs[0]))
        for matrix in members:
            target = matrix.operation.target
            chosen.input_amax[target.module] = reach
            if target.activations != "none":
                rounders[target.module] = _input_rounder(scheme, margin, reach)
    return rounders


def _input_rounder(scheme: Scheme, margin: int, reach: float) -> ActivationRounder:
    return ActivationRounder(scheme, input_scale_for(reach, scheme, margin))


def _column_importance(matrices: Sequence[Matrix], inputs: Tensor) -> Tensor:
    """Returns the squared size of the outputs that a unit of error in each column of the inputs gives."""
    squares = inputs.new_zeros(inputs.shape[1], dtype=torch.float32)
    for matrix in matrices:
        if matrix.values.shape[1] == len(squares):
            squares += matrix.values.float().square().sum(0)
    return (squares / squares.max()).nan_to_num(1.0)


@dataclass
class CacheRounding:
    """Searches the scales of a layer's keys and values in the source's stream, and rounds those of the quantized one.

    A layer that reads another's cache sees the same tensors in the source's stream. So it finds the same scales, which
    an engine needs, since it decodes a shared cache by the reading layer's own.
    """

    planned: PlannedCaches
    stored_names: Mapping[str, str]  # of the attention modules, by their names in the running model
    _seen: dict[str, tuple[list[Tensor], list[Tensor]]] = field(default_factory=dict)
    _rounders: dict[str, list[ActivationRounder]] = field(default_factory=dict)

    def note(self, module: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps one batch's keys and values of the source's stream, and returns them unchanged."""
        self.planned.require_planned(self.stored_names.get(module, module))
        for seen, states in zip(self._seen.setdefault(module, ([], [])), (keys, values), strict=True):
            seen.append(token_rows(states.detach()).to("cpu", copy=True))
        return keys, values

    def choose_scales(self, chosen: Chosen) -> None:
        """Searches what has been noted, and adds the reach of each module's keys and of its values to `chosen`."""
        for module, (keys, values) in self._seen.items():
            require_finite(module, "keys and values", [*keys, *values])
            key_reach = search_reach(keys, partial(_cache_rounder, 0))
            value_reach = search_reach(values, partial(_cache_rounder, 0))
            chosen.cache_amax[self.stored_names[module]] = (key_reach, value_reach)
            self._rounders[module] = [_cache_rounder(self.planned.margin, reach) for reach in (key_reach, value_reach)]
        self._seen.clear()

    def round(self, module: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        round_keys, round_values = self._rounders[module]
        return round_keys(keys), round_values(values)


def _cache_rounder(margin: int, reach: float) -> ActivationRounder:
    return ActivationRounder(CACHE_SCHEME, cache_scale_for(reach, margin))
