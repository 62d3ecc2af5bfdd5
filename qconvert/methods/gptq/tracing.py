"""Learning from runs of a decoder layer in which order it uses its weights, and what each of them is given.

A family is a parameter's name with a star for any expert's number, so that it stands for that weight in all experts.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from qconvert.inference.layer_calls import LayerCall, LayerOutput, StopForward
from qconvert.inference.layer_graph import record_layer
from qconvert.inference.recording import MatrixKey, OnInputs, watching_inputs
from qconvert.methods.gptq.replay import Replay
from qconvert.methods.gptq.residual_writes import Write, Writes, residual_writes
from qconvert.methods.gptq.routing import FollowingRoutes, RecordingRoutes, Routes
from qconvert.models.names import in_any_expert


@dataclass
class Subset:
    """Weights that take one input, such as q, k and v, and so are quantized together. Each expert has one such set."""

    is_routed: bool  # they are experts' weights
    families: set[str] = field(default_factory=set)


@dataclass
class SourceRun:
    """What a layer did with one batch of the source's stream. Inputs and gradients wait in the host's memory."""

    output: LayerOutput
    routes: Routes
    writes: Writes
    inputs: dict[MatrixKey, Tensor]  # a row for each token; matrices that take one input share a tensor
    gradients: dict[MatrixKey, Tensor]  # at their outputs, if the layer's own gradient was given

    def forget(self, subset: Subset) -> None:
        """Frees what was kept for a subset."""
        for by_key in (self.inputs, self.gradients):
            for key in [key for key in by_key if in_any_expert(key.parameter) in subset.families]:
                del by_key[key]


class SharedInputs(NamedTuple):
    """What some matrices are all given in the quantized stream, before any rounding of it."""

    keys: list[MatrixKey]
    by_batch: dict[int, Tensor]  # a row for each token
    has_source_tokens: bool  # the rows are for the same tokens as those of the source's runs


@dataclass
class _SourceTracer:
    """Sorts the weights into subsets, in the order in which a layer first uses them, and copies their inputs."""

    families: set[str]  # those that are to be quantized
    subsets: list[Subset] = field(default_factory=list)
    # These two are for the current batch. A mask says which rows were kept, if not all.
    inputs: dict[MatrixKey, Tensor] = field(default_factory=dict)
    masks: dict[MatrixKey, Tensor | None] = field(default_factory=dict)
    last_inputs: Tensor | None = None  # of the matrix that was met last
    last_key: MatrixKey | None = None

    def on_inputs(self, key: MatrixKey, inputs: Tensor) -> None:
        family = in_any_expert(key.parameter)
        if family not in self.families or key in self.inputs:
            return
        is_routed = key.expert is not None or family != key.parameter
        is_new_input = inputs is not self.last_inputs
        if not any(family in subset.families for subset in self.subsets):
            if is_new_input or self.subsets[-1].is_routed != is_routed:
                self.subsets.append(Subset(is_routed))
            self.subsets[-1].families.add(family)
        if not is_new_input and self.last_key:
            self.inputs[key] = self.inputs[self.last_key]
            self.masks[key] = self.masks[self.last_key]
        elif is_routed:
            self.masks[key] = _routed_mask(inputs)
            # Each token reaches several experts, so theirs are the largest tensors of the pass.
            self.inputs[key] = self.kept(key, token_rows(inputs)).to("cpu", torch.bfloat16, copy=True)
        else:
            self.masks[key] = None
            self.inputs[key] = token_rows(inputs).to("cpu", copy=True)
        self.last_inputs = inputs
        self.last_key = key

    def start_batch(self) -> None:
        self.inputs = {}
        self.masks = {}
        self.last_inputs = None

    def kept(self, key: MatrixKey, rows: Tensor) -> Tensor:
        """Returns those rows, of any tensor that has one for each of a matrix's inputs, whose inputs were kept."""
        return _masked(rows, self.masks.get(key))


def _routed_mask(inputs: Tensor) -> Tensor | None:
    """Returns which of an expert's rows were routed to it, or None if all were. Llama 4 gives it the rest as zeros."""
    mask = token_rows(inputs).any(1)
    return None if mask.all() else mask


def _masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    return rows if mask is None else rows[mask]


def trace_source(
    layer: Module, prefix: str, calls: Sequence[LayerCall], families: set[str], gradients: Sequence[Tensor] | None
) -> tuple[list[Subset], list[SourceRun]]:
    """Runs the layer on the source's stream. Returns these families' subsets in order, and each batch's run.

    `prefix` is the layer's name in the model. `gradients` are those at the layer's output, by batch.
    """
    tracer = _SourceTracer(families)
    runs = []
    for batch_number, call in enumerate(calls):
        tracer.start_batch()
        with RecordingRoutes() as recording:
            graph = record_layer(layer, prefix, call, tracer.on_inputs)
        at_matrices: dict[MatrixKey, Tensor] = {}
        if gradients is not None:
            for key, _, rows in graph.backward(gradients[batch_number]).matrices:
                if key in tracer.inputs and key not in at_matrices:
                    at_matrices[key] = tracer.kept(key, rows).to("cpu", torch.bfloat16)
        writes = residual_writes(graph)
        for key, (tokens, factors) in writes.by_matrix.items():
            writes.by_matrix[key] = Write(tracer.kept(key, tokens), tracer.kept(key, factors))
        runs.append(SourceRun(graph.output, recording.routes, writes, tracer.inputs, at_matrices))
        del graph
    return tracer.subsets, runs


def collect_inputs(
    replay: Replay,
    prefix: str,
    pending: Sequence[Subset],
    calls: Sequence[LayerCall],
    source_runs: Sequence[SourceRun],
    round_inputs: OnInputs,
) -> list[SharedInputs]:
    """Runs the quantized stream as far as the first of the subsets that are still to do, and returns its inputs.

    The list has one entry or, for experts, one for each matrix that any token reached. `round_inputs` is called for
    the matrices that are done.
    """
    subset = pending[0]
    pending_families: set[str] = set()
    for later in pending:
        pending_families |= later.families
    inputs_by_key: dict[MatrixKey, dict[int, Tensor]] = defaultdict(dict)
    batch_number = 0

    def on_inputs(key: MatrixKey, inputs: Tensor) -> Tensor | None:
        family = in_any_expert(key.parameter)
        if family not in pending_families:
            return round_inputs(key, inputs)
        replay.stop_caching()
        if family not in subset.families:
            return None
        if not subset.is_routed:
            inputs_by_key[key][batch_number] = token_rows(inputs)
            raise StopForward  # the rest of the subset takes the same input
        rows = _masked(token_rows(inputs), _routed_mask(inputs))
        if len(rows):
            inputs_by_key[key].setdefault(batch_number, rows)
        return None

    has_source_routes = True
    for batch_number, (call, source_run) in enumerate(zip(calls, source_runs, strict=True)):
        # While any expert is to come, a router's choice is never cached, since it may be the source's.
        routing = FollowingRoutes(source_run.routes if subset.is_routed else {}, replay.stop_caching)
        with ExitStack() as stack:
            if any(later.is_routed for later in pending):
                stack.enter_context(routing)
            stack.enter_context(watching_inputs(replay.layer, on_inputs, prefix))
            stack.enter_context(suppress(StopForward))
            replay.run(call, batch_number, cache=True)
        has_source_routes &= routing.has_followed

    collected = []
    for key, by_batch in inputs_by_key.items():
        has_source_tokens = _has_same_shapes(key, by_batch, source_runs)
        if subset.is_routed:
            collected.append(SharedInputs([key], by_batch, has_source_tokens and has_source_routes))
        else:
            return [SharedInputs([MatrixKey(name) for name in sorted(subset.families)], by_batch, has_source_tokens)]
    return collected


def _has_same_shapes(key: MatrixKey, by_batch: Mapping[int, Tensor], source_runs: Sequence[SourceRun]) -> bool:
    for number, rows in by_batch.items():
        source_rows = source_runs[number].inputs.get(key)
        if source_rows is None or source_rows.shape != rows.shape:
            return False
    return True


def token_rows(tensor: Tensor) -> Tensor:
    """Returns a tensor with a row for each token, whatever axes its tokens lay along."""
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]
