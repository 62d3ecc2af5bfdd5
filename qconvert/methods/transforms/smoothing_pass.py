"""The pass that smooths a model a layer at a time, and may rotate the values in its attention layers.

Each group's terms are kept only if the layer, read again with them, still gives the outputs that it gave without.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from qconvert.inference import divergence
from qconvert.inference.activation_rounding import ActivationRounder
from qconvert.inference.head import backbone_of, head_parameters, logits_of, stopping_after
from qconvert.inference.layer_calls import LayerCall, LayerOutput, require_finite
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.progress import Steps
from qconvert.inference.recording import MatrixKey, routed_rows, watching_inputs
from qconvert.inference.serving import InputRounding
from qconvert.inference.stream import Stream, streaming, text_runs
from qconvert.io.store import Store
from qconvert.io.system import trim_heap
from qconvert.methods.planned_rounding import Rounding
from qconvert.methods.transforms.channel_tracing import LayerWiring, MatrixGroup, trace_wiring
from qconvert.methods.transforms.group_terms import GroupChange, GroupFitter
from qconvert.methods.transforms.layer_weights import Terms, add_terms, family_of, located_layer
from qconvert.plan.steps.transform.step import with_terms
from qconvert.plan.steps.transform.stored_transform import Transform

# So many tokens are run to trace a layer, and to prove that its terms change nothing.
PROBE_TOKENS = 48
# The mean relative change in a layer's outputs that FP32's own rounding may explain.
SAME_OUTPUTS = 1e-4
# Experts are smoothed one by one only if the model has no more inner channels than this, since each is stored.
MOST_EXPERT_FACTORS = 1 << 23
_LOGIT_ROWS = 128

# When the values of attention are rotated: never, where that leaves less error, or wherever it can be done.
ValueRotation = Literal["never", "measured", "always"]


class SmoothedModel(NamedTuple):
    transform: Transform
    kl: float | None  # of the transformed model with plain rounding, on the tokens that it was scored on


@dataclass(frozen=True)
class SmoothingPass:
    """Smooths a model that is built in FP32, none of whose parameters are in memory."""

    model: LayeredModel
    roundings: Mapping[str, Rounding]  # by the name of each stored weight that is to be quantized
    kept_weights: frozenset[str]  # a group that has one of these is left as it is
    value_rotation: ValueRotation

    def run(self, batches: Sequence[Tensor], scored_batch: Tensor | None, steps: Steps) -> SmoothedModel:
        """Fits to the batches. If there is a `scored_batch`, it also measures the result on that."""
        model = self.model
        probe = batches[0][:1, :PROBE_TOKENS]
        scored = [] if scored_batch is None else [scored_batch]
        transform = Transform(tokens=sum(map(Tensor.numel, batches)))
        with ExitStack() as stack:
            stack.enter_context(model.loaded_outside(model.outside_parameters(with_head=False)))
            stack.enter_context(stopping_after(backbone_of(model)))
            stream = stack.enter_context(streaming(model, text_runs(model, [probe, *batches, *scored])))
            rounded_stream = stack.enter_context(streaming(model, text_runs(model, scored)))
            visited = set()
            for number in stream.layers():
                if number in visited or len(stream.waiting) != len(stream.coroutines):
                    return SmoothedModel(Transform(), None)  # no one set of terms can be proven for such a layer
                visited.add(number)
                transform = transform.then(self._smooth_layer(number, stream, rounded_stream, len(batches)))
                trim_heap()
                steps.add()
        steps.finish()
        kl = _kl_between(model, stream.results[-1], rounded_stream.results[0]) if scored else None
        return SmoothedModel(transform, kl)

    def _smooth_layer(self, number: int, stream: Stream, rounded_stream: Stream, fitted_count: int) -> Transform:
        """Finds one layer's terms, and takes both streams past it."""
        model = self.model
        layer = model.layers[number]
        probe, *calls = stream.calls
        with located_layer(model, number) as (store, weights):
            fitter = GroupFitter(weights, self.roundings)
            wiring = trace_wiring(fitter.weights, layer, probe)
            prover = _Prover(model, store, layer, probe, probe.run(layer))
            inputs, outputs = _run_collecting(model, layer, wiring, calls[:fitted_count])
            outputs = [prover.expected, *outputs, *(call.run(layer) for call in calls[fitted_count:])]
            require_finite(model.name_of(layer), "outputs", [output.hidden for output in outputs])

            changes = [fitter.smooth_norm(group, inputs[MatrixKey(group.gain)]) for group in wiring.norms]
            changes += [self._change_of(group, fitter, inputs, prover) for group in wiring.matrices]
            allowed = [change for change in changes if change and self.kept_weights.isdisjoint(change.terms)]
            kept = prover.keep_proven(allowed)
            if rounded_stream.layer is not None:
                rounded_stream.advance(_run_rounded(fitter, layer, rounded_stream.calls))
        stream.advance(outputs)
        return Transform(
            terms=_terms_of(kept),
            smoothed=sum(change.is_smoothed for change in kept),
            rotated_values=sum(change.is_rotated for change in kept),
        )

    def _change_of(
        self, group: MatrixGroup, fitter: GroupFitter, inputs: Mapping[MatrixKey, Tensor], prover: "_Prover"
    ) -> GroupChange | None:
        """Returns the best change of the channels between two matrices."""
        experts = len(fitter.weights.keys_of(group.consumer))
        stored_factors = experts * len(group.feeding_rows) * len(self.model.layers)
        if not fitter.rounding_of(group.consumer) or (experts > 1 and stored_factors > MOST_EXPERT_FACTORS):
            return None
        size = 0 if self.value_rotation == "never" else fitter.rotation_size(group)
        smoothed, error = fitter.smooth_matrix(group, inputs)
        if not size or not prover.is_proven([fitter.rotation_only(group, size)], stays=False):
            return smoothed
        rotated, rotated_error = fitter.smooth_matrix(group, inputs, size)
        return rotated if self.value_rotation == "always" or rotated_error < error else smoothed


@dataclass(frozen=True)
class _Prover:
    """Tries terms on a layer that is in memory, through the very code that will apply them in the conversion."""

    model: LayeredModel
    store: Store
    layer: Module
    probe: LayerCall
    expected: LayerOutput  # from the layer as it was

    def keep_proven(self, changes: Sequence[GroupChange]) -> list[GroupChange]:
        """Returns those changes that leave the layer's outputs as they were, and leaves the layer with them."""
        if self.is_proven(changes, stays=True):
            return list(changes)
        kept: list[GroupChange] = []
        for change in changes:
            if self.is_proven([*kept, change], stays=False):
                kept.append(change)
        self.is_proven(kept, stays=True)
        return kept

    def is_proven(self, changes: Sequence[GroupChange], stays: bool) -> bool:
        """Whether the layer gives the same with these changes. It keeps them only if so, and if they are to stay."""
        terms = _terms_of(changes)
        self._refill(terms)
        is_same = are_same(self.probe.run(self.layer), self.expected)
        if not (is_same and stays):
            self._refill({name: [] for name in terms})
            self.probe.run(self.layer)  # restores what it hands on to later layers
        return is_same

    def _refill(self, terms: Terms) -> None:
        """Reads every parameter that holds one of these weights again, with these terms."""
        model = self.model
        weights = model.weights_for(model.parameter_of[name] for name in terms)
        model.fill(model.read(self.store, [with_terms(weight, terms.get(weight.name, ())) for weight in weights]))


def are_same(actual: Any, expected: Any) -> bool:
    """Whether two results hold the same tensors, wherever they lie in them, but for FP32's rounding."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(wanted, Tensor) and wanted.is_floating_point() and wanted.numel():
            sizes = wanted.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
            if not ((got - wanted).norm(dim=-1) / sizes).mean() <= SAME_OUTPUTS:
                return False
    return True


def _terms_of(changes: Sequence[GroupChange]) -> Terms:
    terms: Terms = {}
    for change in changes:
        add_terms(terms, change.terms)
    return terms


def _run_collecting(
    model: LayeredModel, layer: Module, wiring: LayerWiring, calls: Sequence[LayerCall]
) -> tuple[dict[MatrixKey, Tensor], list[LayerOutput]]:
    """Runs the layer. Returns a row for each token of each group's channels, and the layer's outputs.

    A norm's channels are under the key of its gain, and the others under that of the matrix that takes them.
    """
    consumers = {group.consumer for group in wiring.matrices}
    rows = defaultdict(list)

    def on_inputs(key: MatrixKey, inputs: Tensor) -> None:
        if family_of(key) in consumers:
            rows[key].append(routed_rows(inputs.reshape(-1, inputs.shape[-1])))

    def on_norm(gain: str, _module: Module, _args: object, output: Tensor) -> None:
        rows[MatrixKey(gain)].append(output.reshape(-1, output.shape[-1]).clone())

    with ExitStack() as stack:
        for group in wiring.norms:
            norm = model.model.get_submodule(group.gain.removesuffix(".weight"))
            stack.enter_context(norm.register_forward_hook(partial(on_norm, group.gain)))
        stack.enter_context(watching_inputs(layer, on_inputs, model.name_of(layer)))
        outputs = [call.run(layer) for call in calls]
    return {key: torch.cat(parts) for key, parts in rows.items()}, outputs


def _run_rounded(fitter: GroupFitter, layer: Module, calls: Sequence[LayerCall]) -> list[LayerOutput]:
    """Rounds the layer's weights in place, and runs it with its inputs rounded too."""
    weights = fitter.weights
    rounders = {}
    for family in weights.placements:
        rounding = fitter.rounding_of(family)
        if rounding is None:
            continue
        for key in weights.keys_of(family).values():
            matrix = weights.matrix(key)
            # A method leaves only a share of plain rounding's error.
            matrix.lerp_(rounding.weight_rounder(matrix), rounding.weight_error_share**0.5)
            if rounding.inputs:
                rounders[key] = [ActivationRounder(rounding.inputs)]
    with watching_inputs(layer, InputRounding(rounders), weights.model.name_of(layer)):
        return [call.run(layer) for call in calls]


def _kl_between(model: LayeredModel, exact_hidden: Tensor, rounded_hidden: Tensor) -> float:
    """Returns the mean KL divergence between the predictions that two runs' last hidden states give."""
    backbone = backbone_of(model)
    exact_chunks = exact_hidden.flatten(0, 1).split(_LOGIT_ROWS)
    rounded_chunks = rounded_hidden.flatten(0, 1).split(_LOGIT_ROWS)
    chunks = []
    with model.loaded_outside(head_parameters(model, backbone)):
        pairs = zip(exact_chunks, rounded_chunks, strict=True)
        for exact, rounded in pairs:
            logits = logits_of(model, backbone, exact)
            chunks.append(divergence.token_figures(logits, logits_of(model, backbone, rounded), logits.argmax(-1)))
    return divergence.joined(chunks).kl.mean().item()
