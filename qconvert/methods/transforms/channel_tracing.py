"""What feeds what in a layer, found from its gradients and from no list of names.

Scaling one channel of a tensor changes a loss by the sum over tokens of that channel's values times their gradients.
If a norm's or a matrix's output channel can be divided by any factor, and some matrices' input channels multiplied by
it, with no change in the layer's output, then those sums are equal for every loss. So a few random losses give each
channel a signature, and channels with equal signatures are wired together: through a gate's product, through
attention, or in a fused matrix, whichever way the architecture has them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from qconvert.inference.layer_calls import LayerCall, require_finite
from qconvert.inference.layer_graph import MatrixGradients, record_layer
from qconvert.inference.recording import MatrixKey
from qconvert.io.json_documents import Json
from qconvert.methods.transforms.layer_weights import LayerWeights, expert_of, family_of

LOSSES = 4
# Two signatures are equal if they differ by less than this share of their size.
TOLERANCE = 2e-3
# A matrix feeds another if so many of the channels match. The rest were silent on the few tokens, and are left alone.
LEAST_MATCHED_SHARE = 0.9
# A signature is looked for among so many on each side of it, in the order of their first numbers.
_NEIGHBOURS = 8
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "relu6")


@dataclass(frozen=True)
class NormGroup:
    """A norm, and all the matrices that take its outputs."""

    gain: str  # the parameter's name
    offset: float  # what the model adds to the stored gain
    consumers: Sequence[str]  # families


@dataclass(frozen=True)
class MatrixGroup:
    """A matrix whose inputs each depend in proportion on one output channel of another. Each expert has its own."""

    producer: str  # a family
    consumer: str
    # For each of the consumer's input channels, the producer's output channel, or −1 if none was found.
    # With grouped-query attention several share one.
    feeding_rows: Tensor


class LayerWiring(NamedTuple):
    """The groups of a layer whose channels can be rescaled."""

    norms: list[NormGroup]
    matrices: list[MatrixGroup]


@dataclass
class _Signatures:
    """The signatures of a layer's channels. Each is a list with one vector for each loss."""

    inputs: dict[MatrixKey, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    outputs: dict[MatrixKey, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    norms: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    # From the one forward run: what each family was given first, and each norm's arguments and outputs.
    first_inputs: dict[str, Tensor] = field(default_factory=dict)
    norm_runs: dict[str, tuple[Sequence[Any], Tensor]] = field(default_factory=dict)

    def on_inputs(self, key: MatrixKey, inputs: Tensor) -> None:
        self.first_inputs.setdefault(family_of(key), _token_rows(inputs).clone())

    def on_norm(self, gain: str, _module: Module, args: Sequence[Any], output: Any) -> None:
        if not isinstance(output, Tensor) or not output.requires_grad:
            return
        values = _token_rows(output).clone()
        # The hook below keeps this object alive, so anything of the graph in it would keep the layer for good.
        self.norm_runs[gain] = ([arg.detach() if isinstance(arg, Tensor) else arg for arg in args], values)
        output.register_hook(lambda gradient: self.norms[gain].append((_token_rows(gradient) * values).sum(0)))

    def add(self, weights: LayerWeights, use: MatrixGradients) -> None:
        matrix = weights.matrix(use.key)
        bias_name = weights.bias_of(use.key.parameter)
        bias = weights.model.model.get_parameter_or_buffer(bias_name) if bias_name else 0
        self.inputs[use.key].append((use.gradients @ matrix * use.inputs).sum(0))
        self.outputs[use.key].append(((use.inputs @ matrix.T + bias) * use.gradients).sum(0))


class _MarkingClamps(TorchFunctionMode):
    """Doubles the gradient that passes back through a clamp, so that the channels on its two sides never match.

    A clamp passes small values as they are, so on a few tokens it looks like a wire. On other text it would cut a
    rescaled or rotated channel elsewhere than it cuts the source's.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_clamp = getattr(func, "__name__", "").removesuffix("_") in _CLAMPS
        if is_clamp and result.requires_grad:
            result.register_hook(lambda gradient: None if gradient is None else 2 * gradient)
        return result


def trace_wiring(weights: LayerWeights, layer: Module, call: LayerCall) -> LayerWiring:
    """Returns the wiring of a layer that is in memory in FP32, given its arguments for a few tokens."""
    signatures = _signatures(weights, layer, call)
    inputs = _complete(signatures.inputs)
    norms = []
    for gain, signature in _complete(signatures.norms).items():
        consumers = _consumers_of(gain, signature, inputs, signatures, weights)
        offset = _gain_offset(weights, gain, signatures.norm_runs[gain][0]) if consumers else None
        if offset is not None:
            norms.append(NormGroup(gain, offset, consumers))

    fed_by_norms = {family for group in norms for family in group.consumers}
    outputs = _complete(signatures.outputs)
    matrices = []
    for family in dict.fromkeys(map(family_of, inputs)):
        group = None if family in fed_by_norms else _producer_of(family, inputs, outputs, weights)
        if group:
            matrices.append(group)
    return LayerWiring(norms, matrices)


def _signatures(weights: LayerWeights, layer: Module, call: LayerCall) -> _Signatures:
    """Runs the layer on random hidden states, since real ones have outliers that would drown the other channels."""
    random = torch.Generator().manual_seed(0)
    hidden = torch.randn(call.hidden.shape, generator=random).to(call.hidden)
    prefix = weights.model.name_of(layer)
    signatures = _Signatures()
    with ExitStack() as stack:
        for name, module in layer.named_modules(prefix=prefix):
            if f"{name}.weight" in weights.vectors:
                stack.enter_context(module.register_forward_hook(partial(signatures.on_norm, f"{name}.weight")))
        stack.enter_context(_MarkingClamps())
        graph = record_layer(layer, prefix, call._replace(hidden=hidden), signatures.on_inputs)
    require_finite(prefix, "outputs", [graph.output.hidden])
    for _ in range(LOSSES):
        loss_gradient = torch.randn(graph.output.hidden.shape, generator=random)
        for use in graph.backward(loss_gradient).matrices:
            if family_of(use.key) in weights.placements:
                signatures.add(weights, use)
    return signatures


def _complete(by_name: Mapping[Any, list[Tensor]]) -> dict[Any, Tensor]:
    """Returns signatures with a row for each loss. What ran twice, or has no say in the output, is left out."""
    stacked = {name: torch.stack(vectors) for name, vectors in by_name.items() if len(vectors) == LOSSES}
    return {name: signature.double().cpu() for name, signature in stacked.items() if signature.any()}


def _consumers_of(
    gain: str, signature: Tensor, inputs: Mapping[MatrixKey, Tensor], signatures: _Signatures, weights: LayerWeights
) -> list[str]:
    """Returns the families whose signatures add up to a norm's, or none if no set does or another may take it too."""
    width = signature.shape[1]
    by_family: dict[str, Tensor] = {}
    for key, key_signature in inputs.items():
        if key_signature.shape[1] == width:
            by_family[family_of(key)] = by_family.get(family_of(key), 0) + key_signature
    bias = weights.bias_of(gain)
    if not by_family or (bias and bias not in weights.vectors):
        return []
    columns = torch.stack([family_signature.flatten() for family_signature in by_family.values()], dim=1)
    shares = torch.linalg.lstsq(columns, signature.flatten()[:, None]).solution[:, 0].round()
    is_explained = (columns @ shares - signature.flatten()).norm() < TOLERANCE * signature.norm()
    if not is_explained or not set(shares.tolist()) <= {0, 1}:
        return []
    consumers = [family for family, share in zip(by_family, shares, strict=True) if share]

    # No gradient reaches a matrix that only selects, as a sparse attention's indexer does, or that text never runs.
    outputs = signatures.norm_runs[gain][1]
    for family in weights.placements:
        if family in by_family or weights.shape_of(family)[1] != width:
            continue
        given = signatures.first_inputs.get(family)
        if given is None or given.shape != outputs.shape or not torch.allclose(given, outputs):
            return []
        consumers.append(family)
    return consumers


def _gain_offset(weights: LayerWeights, gain: str, args: Sequence[Any]) -> float | None:
    """Returns what a norm adds to its stored gain, 0 or 1. None means that its outputs follow neither."""
    module = weights.model.model.get_submodule(gain.removesuffix(".weight"))
    return gain_offset_of(module, args)


def gain_offset_of(norm: Module, args: Sequence[Any]) -> float | None:
    """Returns what a norm adds to its stored gain, from runs on these arguments with gains that should give zero."""
    for offset in (0.0, 1.0):
        parameters = {name: torch.zeros_like(parameter) for name, parameter in norm.named_parameters()}
        parameters["weight"] -= offset
        if args and not functional_call(norm, parameters, tuple(args)).any():
            return offset
    return None


def _producer_of(
    family: str, inputs: Mapping[MatrixKey, Tensor], outputs: Mapping[MatrixKey, Tensor], weights: LayerWeights
) -> MatrixGroup | None:
    """Returns the group of a family with the matrix that feeds it, if one does. One expert stands for all."""
    key = next(key for key in inputs if family_of(key) == family)
    columns = inputs[key].shape[1]
    for producer, producer_signature in outputs.items():
        if producer == key or expert_of(producer) != expert_of(key):
            continue
        bias = weights.bias_of(producer.parameter)
        if bias and bias not in weights.vectors:
            continue
        for channel_of_column in _column_sharings(columns, weights):
            channels = inputs[key].new_zeros(LOSSES, int(channel_of_column.max()) + 1)
            rows = _matching_rows(channels.index_add_(1, channel_of_column, inputs[key]), producer_signature)
            if (rows >= 0).float().mean() >= LEAST_MATCHED_SHARE:
                return MatrixGroup(family_of(producer), family, rows[channel_of_column])
    return None


def _column_sharings(columns: int, weights: LayerWeights) -> list[Tensor]:
    """Returns the ways in which input channels may share a source: not at all, or as the heads of a group do."""
    numbers = torch.arange(columns)
    config = weights.model.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int) or not heads or columns % heads:
        return [numbers]
    head_size = columns // heads
    repeats = [repeat for repeat in range(1, heads + 1) if heads % repeat == 0]
    return [numbers // (head_size * repeat) * head_size + numbers % head_size for repeat in repeats]


def _matching_rows(channels: Tensor, rows: Tensor) -> Tensor:
    """Returns, for each channel, the row that has its signature, or −1. No row is given twice."""
    first_numbers, order = rows[0].sort()
    places = torch.searchsorted(first_numbers, channels[0].contiguous())
    window = places[:, None] + torch.arange(-_NEIGHBOURS, _NEIGHBOURS)
    nearby = order[window.clamp(0, len(order) - 1)]
    distances, best = (rows[:, nearby] - channels[:, :, None]).norm(dim=0).min(1)
    matches = nearby.gather(1, best[:, None])[:, 0]
    is_equal = distances < TOLERANCE * channels.norm(dim=0)
    uses = matches[is_equal].bincount(minlength=len(order))
    return matches.where(is_equal & (uses[matches] == 1), -1)


def _token_rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1])
