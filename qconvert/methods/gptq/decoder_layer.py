"""One decoder layer's weights, quantized in the order in which it uses them.

Two streams pass through the model: the source's, and that of the model as quantized so far, which rounds inputs, keys
and values as an engine will. Each weight is fitted to give the source's outputs from the quantized stream's inputs, so
it also makes up for the error that came before it.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.inference.attention import OnKeysAndValues, stored_attention_names, watching_attention
from qconvert.inference.layer_calls import LayerCall, LayerOutput, require_finite
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.recording import watching_inputs
from qconvert.methods.gptq.fitting import quick_products
from qconvert.methods.gptq.replay import Replay
from qconvert.methods.gptq.residual_stream import residual_batches
from qconvert.methods.gptq.served_rounding import CacheRounding
from qconvert.methods.gptq.subset_fitting import SubsetFitter
from qconvert.methods.gptq.tracing import collect_inputs, trace_source
from qconvert.methods.gptq.weight_matrices import Matrix, matrices_by_input
from qconvert.models.names import in_any_expert
from qconvert.plan.quantize.kv_cache import PlannedCaches
from qconvert.runtime.chosen_codes import Chosen
from qconvert.runtime.preparation import Prepared


class LayerSettings(NamedTuple):
    """What a layer's quantization goes by, besides its own operations."""

    devices: Sequence[torch.device]  # that share the solves
    caches: PlannedCaches | None  # if keys and values are rounded
    # By batch, the gradient of the source's predictions at the layer's output. With it, outputs are weighed by harm.
    gradients: Sequence[Tensor] | None = None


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
    settings: LayerSettings,
) -> LayerResult:
    """Quantizes a decoder layer that is in memory, given its arguments for each batch in the two streams.

    `tensors` are the layer's, under their stored names, and are overwritten. The last batch is held out.
    """
    layer = model.layers[number]
    prefix = model.name_of(layer)
    matrices = matrices_by_input(model, tensors, prepared)
    families = {in_any_expert(key.parameter) for key in matrices}
    replay = Replay(layer)
    chosen = Chosen()
    caches = CacheRounding(settings.caches, stored_attention_names(model)) if settings.caches else None

    def attending(on_keys_and_values: OnKeysAndValues | None) -> AbstractContextManager[None]:
        return watching_attention(layer, prefix, on_keys_and_values) if on_keys_and_values else nullcontext()

    with quick_products(), replay.learning(len(source_calls)), attending(caches.note if caches else None):
        pending, source_runs = trace_source(layer, prefix, source_calls, families, settings.gradients)
    source_outputs = [run.output for run in source_runs]
    require_finite(prefix, "outputs", [output.hidden for output in source_outputs])
    if caches:
        caches.choose_scales(chosen)
        caches.planned.require_measured(caches.planned.among(tensors), chosen.cache_amax)

    residual = residual_batches(source_runs, source_calls, quantized_calls)
    fitter = SubsetFitter(model, matrices, source_runs, residual, settings.devices, chosen)
    with attending(caches.round if caches else None):
        while pending:
            with quick_products():
                inputs = collect_inputs(replay, prefix, pending, quantized_calls, source_runs, fitter.input_rounding())
            subset = pending.pop(0)
            fitter.fit_subset(subset, inputs, is_last=not pending)
            del inputs
            _refill(model, tensors, fitter.matrices_of(subset))

        with quick_products(), watching_inputs(layer, fitter.input_rounding(), prefix):
            outputs = [replay.run(call, batch_number, cache=False) for batch_number, call in enumerate(quantized_calls)]
    return LayerResult(chosen, source_outputs, outputs)


def _refill(model: LayeredModel, tensors: Mapping[str, Tensor], changed: Sequence[Matrix]) -> None:
    """Gives the running model the quantized values. Each parameter that holds a changed matrix is filled whole."""
    parameters = {model.parameter_of[matrix.stored_name] for matrix in changed}
    model.fill({name: tensor for name, tensor in tensors.items() if model.parameter_of[name] in parameters})
