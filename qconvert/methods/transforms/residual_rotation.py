"""Rotating the residual stream (Ashkboos et al. 2024), which spreads its outlier channels and needs no data.

Each norm's gain moves into the matrices that read the stream, whose columns are then rotated. So are the rows of those
that write to it, and the embedding. A plain norm commutes with the rotation, so the model computes what it did.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from qconvert.checkpoint.components import MODULES_FILE
from qconvert.checkpoint.contents import Checkpoint, is_weights
from qconvert.checkpoint.side_files import side_files
from qconvert.inference.head import backbone_of, head_parameters, logits_of, stopping_after
from qconvert.inference.layer_calls import LayerCall
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.stream import streaming, text_runs
from qconvert.methods.transforms.channel_tracing import gain_offset_of, trace_wiring
from qconvert.methods.transforms.layer_weights import LayerWeights, Terms, add_terms, factor_bytes, located_layer
from qconvert.plan.steps.transform.stored_transform import ROTATION_SIZES, Transform
from qconvert.weights.adapter_terms import Fill, Rescale, Rotate, TransformTerm


class NotRotatableError(Exception):
    """The model's residual stream cannot be rotated. The message says why."""


def residual_rotation(model: LayeredModel, probe: Tensor, may_untie: bool) -> tuple[Transform, Tensor]:
    """Returns the rotation of a model that is built in FP32, and the logits for a batch that it must leave alone.

    A tied head has to be stored apart, since it takes the last norm's gain and the embedding does not.
    """
    _refuse_readers_in_other_files(model.source.checkpoint)
    with model.loaded_outside(model.outside_parameters(with_head=False)):
        transform = _outside_rotation(model, may_untie)
    size = transform.residual_rotation
    terms: Terms = {}
    visited = set()

    def rotate_layer(number: int, weights: LayerWeights, call: LayerCall) -> None:
        visited.add(number)
        add_terms(terms, _layer_terms(weights, model.layers[number], call, size))

    logits = probe_logits(model, probe, rotate_layer)
    if len(visited) < len(model.layers):
        raise NotRotatableError("text does not pass through all its layers")
    return transform.then(Transform(terms)), logits


def probe_logits(
    model: LayeredModel, probe: Tensor, on_layer: Callable[[int, LayerWeights, LayerCall], None] | None = None
) -> Tensor:
    """Runs a model on one short batch, and returns its logits. `on_layer` is called while each layer is in memory."""
    backbone = backbone_of(model)
    with ExitStack() as stack:
        stack.enter_context(model.loaded_outside(model.outside_parameters(with_head=False)))
        stack.enter_context(stopping_after(backbone))
        stream = stack.enter_context(streaming(model, text_runs(model, [probe])))
        for number in stream.layers():
            (call,) = stream.calls
            with located_layer(model, number) as (_, weights):
                if on_layer:
                    on_layer(number, weights, call)
                output = call.run(model.layers[number])
            stream.advance([output])
    with model.loaded_outside(head_parameters(model, backbone)):
        return logits_of(model, backbone, stream.results[0].flatten(0, 1))


def _outside_rotation(model: LayeredModel, may_untie: bool) -> Transform:
    """Returns the terms of the embeddings, the last norm and the head. What lies before the head must be in memory."""
    head = model.model.get_output_embeddings()
    width = model.model.get_input_embeddings().weight.shape[1]
    size = next((size for size in ROTATION_SIZES if width % size == 0), None)
    if size is None or head is None:
        raise NotRotatableError(f"its width, {width}, is no multiple of {min(ROTATION_SIZES)}")

    stored_names = {parameter: name for name, parameter in model.parameter_of.items()}
    head_parameter = f"{model.name_of(head)}.weight"
    head_name = stored_names.get(head_parameter, head_parameter)
    terms: Terms = {}
    gains = []
    for weight in model.weights_of(None):
        parameter = model.parameter_of[weight.name]
        module = model.model.get_submodule(parameter.rpartition(".")[0])
        if isinstance(module, Embedding) and module.embedding_dim == width:
            terms[weight.name] = [Rotate(-1, size)]
        elif parameter.endswith(".weight") and weight.shape == (width,):
            gains.append(parameter)
    if len(gains) != 1:
        raise NotRotatableError("it does not have just one norm outside its layers")
    norm = model.model.get_submodule(gains[0].removesuffix(".weight"))
    offset = gain_offset_of(norm, [torch.ones(1, 1, width, device=model.device).cumsum(-1)])
    if offset is None:
        raise NotRotatableError("its last norm is of an unknown kind")
    bias = stored_names.get(gains[0].removesuffix("weight") + "bias")
    norm_terms, reader_terms = _moved_gain(norm.weight + offset, offset, stored_names[gains[0]], bias, size)
    terms |= norm_terms | {head_name: reader_terms(-1)}

    _refuse_other_readers(model, terms, width)
    untied = {}
    if head_parameter not in stored_names:
        embedding = stored_names[f"{model.name_of(model.model.get_input_embeddings())}.weight"]
        if not may_untie or model.source.reading.weights[embedding].scheme:
            raise NotRotatableError("its head is tied to its embedding")
        untied[head_name] = embedding
    elif model.source.model.is_tied:
        raise NotRotatableError("its head is stored, and yet tied to its embedding")
    return Transform(terms, untied, residual_rotation=size)


def _refuse_other_readers(model: LayeredModel, terms: Terms, width: int) -> None:
    """Raises if a weight that text does not pass through may read or write the stream, as a draft layer's does."""
    in_layers = {weight.name for number in range(len(model.layers)) for weight in model.weights_of(number)}
    for name, weight in model.source.reading.weights.items():
        if width in weight.shape and len(weight.shape) > 1 and name not in terms and name not in in_layers:
            raise NotRotatableError(f"{name} may use the residual stream too")


def _refuse_readers_in_other_files(checkpoint: Checkpoint) -> None:
    """Raises if a file that travels with the model may take its hidden states, which a rotation changes.

    Such are a sentence model's list of modules, and the weights of a value head or a projector.
    """
    copies, _ = side_files(checkpoint)
    for file in copies:
        if file == MODULES_FILE or is_weights(file):
            raise NotRotatableError(f"what is in {file} may use its hidden states")


def _moved_gain(
    gain: Tensor, offset: float, stored_gain: str, stored_bias: str | None, size: int
) -> tuple[Terms, Callable[[int], list[TransformTerm]]]:
    """Returns the terms that make a norm plain, and a function from a reader's input axis to that reader's terms."""
    gain_bytes = factor_bytes(gain)
    terms: Terms = {stored_gain: [Fill(1 - offset)]}
    if stored_bias:
        if not gain.all():
            raise NotRotatableError(f"{stored_gain} has a gain of zero beside a bias")
        terms[stored_bias] = [Rescale(-1, gain_bytes, divides=True), Rotate(-1, size)]
    return terms, lambda axis: [Rescale(axis, gain_bytes), Rotate(axis, size)]


def _layer_terms(weights: LayerWeights, layer: Module, call: LayerCall, size: int) -> Terms:
    """Returns one layer's terms. What a norm of the stream's width feeds reads it, and what else fits it writes it."""
    width = call.hidden.shape[-1]
    wiring = trace_wiring(weights, layer, call)
    terms: Terms = {}
    fed_by_norms: set[str] = set()
    for group in wiring.norms:
        fed_by_norms.update(group.consumers)
        gain = weights.model.model.get_parameter(group.gain) + group.offset
        if len(gain) != width:
            continue
        bias = weights.bias_of(group.gain)
        stored_bias = weights.vectors[bias] if bias else None
        norm_terms, reader_terms = _moved_gain(gain, group.offset, weights.vectors[group.gain], stored_bias, size)
        terms |= norm_terms
        for family in group.consumers:
            terms |= {placement.name: reader_terms(placement.input_axis) for placement in weights.placements[family]}

    for family, placements in weights.placements.items():
        if family in fed_by_norms or weights.shape_of(family)[0] != width:
            continue
        for placement in placements:
            terms[placement.name] = [Rotate(placement.output_axis, size)]
            if bias := weights.vectors.get(weights.bias_of(placement.key.parameter) or ""):
                terms[bias] = [Rotate(-1, size)]
    return terms
