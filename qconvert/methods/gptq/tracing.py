"""Learning from runs of a decoder layer in which order it uses its weights, and what each of them is given.

A family is a parameter's name with a star for any expert's number, so that it stands for that weight in all experts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from qconvert.inference.layer_calls import LayerCall, LayerOutput, StopForward
from qconvert.inference.recording import MatrixKey, has_matrix, routed_rows, watching_inputs
from qconvert.methods.gptq.replay import Replay
from qconvert.models.names import in_any_expert

# The nodes of an autograd graph that add their arguments, or pass one on with its values unchanged.
_SUM_NODES = ("AddBackward", "ViewBackward", "UnsafeViewBackward", "CloneBackward", "ToCopyBackward")


@dataclass
class Subset:
    """Weights that take one input, such as q, k and v, and so are quantized together. Each expert has one such set."""

    is_routed: bool  # they are experts' weights
    families: set[str] = field(default_factory=set)
    # What they are given in the source's stream, by batch. Not for experts, whose tokens differ between the streams.
    source_inputs: dict[int, Tensor] = field(default_factory=dict)


class SharedInputs(NamedTuple):
    """What some matrices are all given in the quantized stream."""

    keys: list[MatrixKey]
    by_batch: dict[int, Tensor]  # a row for each token


@dataclass
class _SourceTracer:
    """Sorts the weights into subsets, in the order in which a layer first uses them."""

    families: set[str]  # those that are to be quantized
    subsets: list[Subset] = field(default_factory=list)
    batch_number: int = 0
    last_inputs: Tensor | None = None  # of the family that was met last

    def on_inputs(self, key: MatrixKey, inputs: Tensor) -> None:
        family = in_any_expert(key.parameter)
        if family not in self.families:
            return
        subset = self._subset_of(family, key, inputs)
        if not subset.is_routed and self.batch_number not in subset.source_inputs:
            subset.source_inputs[self.batch_number] = inputs.flatten(0, -2).to("cpu", copy=True)

    def _subset_of(self, family: str, key: MatrixKey, inputs: Tensor) -> Subset:
        """Returns a family's subset. A new family joins the last subset if it is given the very same tensor."""
        for subset in self.subsets:
            if family in subset.families:
                return subset
        is_routed = key.expert is not None or family != key.parameter
        if inputs is not self.last_inputs or self.subsets[-1].is_routed != is_routed:
            self.subsets.append(Subset(is_routed))
        self.subsets[-1].families.add(family)
        self.last_inputs = inputs
        return self.subsets[-1]


def trace_source(
    layer: Module, prefix: str, calls: Sequence[LayerCall], families: set[str]
) -> tuple[list[Subset], list[LayerOutput]]:
    """Runs the layer on the source's stream. Returns these families' subsets in order, and each batch's output.

    `prefix` is the layer's name in the model.
    """
    tracer = _SourceTracer(families)
    outputs = []
    with watching_inputs(layer, tracer.on_inputs, prefix):
        for batch_number, call in enumerate(calls):
            tracer.batch_number = batch_number
            outputs.append(call.run(layer))
    return tracer.subsets, outputs


def collect_inputs(
    replay: Replay, prefix: str, pending: Sequence[Subset], calls: Sequence[LayerCall]
) -> list[SharedInputs]:
    """Runs the quantized stream as far as the first of the subsets that are still to do, and returns its inputs.

    The list has one entry or, for experts, one for each matrix that any token reached.
    """
    subset = pending[0]
    pending_families: set[str] = set()
    for later in pending:
        pending_families |= later.families
    inputs_by_key: dict[MatrixKey, dict[int, Tensor]] = defaultdict(dict)
    batch_number = 0

    def on_inputs(key: MatrixKey, inputs: Tensor) -> None:
        family = in_any_expert(key.parameter)
        if family in pending_families:
            replay.stop_caching()
        if family not in subset.families:
            return
        rows = inputs.flatten(0, -2)
        if not subset.is_routed:
            inputs_by_key[key][batch_number] = rows
            raise StopForward  # the rest of the subset takes the same input
        rows = routed_rows(rows)
        if len(rows):
            inputs_by_key[key][batch_number] = rows

    with watching_inputs(replay.layer, on_inputs, prefix):
        for batch_number, call in enumerate(calls):
            with suppress(StopForward):
                replay.run(call, batch_number, cache=True)

    if subset.is_routed:
        return [SharedInputs([key], by_batch) for key, by_batch in inputs_by_key.items()]
    if not inputs_by_key:
        return []
    keys = [MatrixKey(family) for family in sorted(subset.families)]
    return [SharedInputs(keys, next(iter(inputs_by_key.values())))]


def residual_writers(layer: Module, prefix: str, call: LayerCall) -> set[str]:
    """Returns the weights whose outputs are simply added to the residual stream, as the graph of one run shows."""
    weight_by_node: dict[Any, str] = {}

    def note_output(weight_name: str, _module: Module, _args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.numel() == call.hidden.numel():
            weight_by_node[output.grad_fn] = weight_name

    with ExitStack() as stack, torch.enable_grad():
        for name, module in layer.named_modules(prefix=prefix):
            if has_matrix(module):
                stack.enter_context(module.register_forward_hook(partial(note_output, f"{name}.weight")))
        layer_input = call.hidden.detach().requires_grad_().clone()
        layer_output = call._replace(hidden=layer_input).run(layer).hidden

    summands = set(_summands(layer_output.grad_fn, weight_by_node))
    if layer_input.grad_fn not in summands:  # the layer has no plain residual stream
        return set()
    return {name for node, name in weight_by_node.items() if node and node in summands}


def _summands(node: Any, weight_by_node: dict[Any, str]) -> Iterator[Any]:
    """Yields a node of the graph, and every node that is only added into it. It stops at a weight's output."""
    yield node
    if node is not None and node not in weight_by_node and node.name().startswith(_SUM_NODES):
        for earlier, _ in node.next_functions:
            yield from _summands(earlier, weight_by_node)
