"""How much a decoder's predictions depend on each matrix's outputs, from one sweep forwards and one back.

The sweep starts from a random gradient at the logits whose covariance is the Fisher information of the model's own
predictions. So if g is the gradient at a matrix's outputs, a small change δ of those adds on average ½(gᵀδ)² to the KL
divergence, summed over tokens. One layer is in memory at a time, and what passes between layers waits in a folder.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from qconvert.errors import InputError
from qconvert.inference.head import backbone_of, head_parameters, logits_of, stopping_after
from qconvert.inference.layer_calls import LayerCall, LayerOutput, require_finite
from qconvert.inference.layer_graph import MatrixGradients, record_layer
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.stream import Stream, streaming, text_runs
from qconvert.io.system import sync, trim_heap

# Logits are made for so many values at a time.
_LOGIT_VALUES = 1 << 23

# It takes the number of a layer that is in memory, the number of a batch, and each use of a matrix there.
OnGradients = Callable[[int, int, Sequence[MatrixGradients]], None]


def sweep_gradients(
    model: LayeredModel,
    batches: Sequence[Tensor],
    folder: Path,
    seed: int = 0,
    on_gradients: OnGradients | None = None,
    on_layer: Callable[[], None] | None = None,
) -> None:
    """Finds the gradient at each layer's output, for batches of token ids. No part of the model may be in memory.

    `on_gradients` is called from the last layer to the first. `on_layer` is called twice for each, to count progress.
    The folder gets a file for each layer, of the size of its hidden states, which `read_gradients` reads.
    """
    calls_by_layer, gradients = _sweep_forwards(model, batches, folder, seed, on_layer)
    for number in reversed(range(len(model.layers))):
        inputs = _load(_inputs_path(folder, number), model.device)
        _inputs_path(folder, number).unlink()
        require_finite(model.name_of(model.layers[number]), "gradients", gradients)
        _save(_gradients_path(folder, number), [gradient.bfloat16() for gradient in gradients])
        if number or on_gradients:
            calls = [call._replace(hidden=hidden) for call, hidden in zip(calls_by_layer.pop(), inputs, strict=True)]
            with model.loaded_layer(number):
                gradients = _through_layer(model, number, calls, gradients, on_gradients)
        trim_heap()
        if on_layer:
            on_layer()


def has_gradients(folder: Path, numbers: range) -> bool:
    """Whether a sweep has left the gradients of these layers in the folder."""
    return all(_gradients_path(folder, number).exists() for number in numbers)


def read_gradients(folder: Path, number: int, device: torch.device) -> list[Tensor]:
    """Returns the gradient at one layer's output, by batch."""
    return _load(_gradients_path(folder, number), device)


def delete_gradients(folder: Path, number: int) -> None:
    _gradients_path(folder, number).unlink(missing_ok=True)


def _sweep_forwards(
    model: LayeredModel, batches: Sequence[Tensor], folder: Path, seed: int, on_layer: Callable[[], None] | None
) -> tuple[list[list[LayerCall]], list[Tensor]]:
    """Saves each layer's inputs. Returns its other arguments, and the gradient at the last layer's output."""
    calls_by_layer = []
    with model.loaded_outside(model.outside_parameters(with_head=False)):
        backbone = backbone_of(model)
        with stopping_after(backbone), streaming(model, text_runs(model, batches)) as stream:
            for number, layer in enumerate(model.layers):
                require_in_step(model, stream, number)
                calls = stream.calls
                _save(_inputs_path(folder, number), [call.hidden for call in calls])
                calls_by_layer.append([call._replace(hidden=call.hidden.new_empty(0)) for call in calls])
                with model.loaded_layer(number), torch.no_grad():
                    outputs = [call.run(layer) for call in calls]
                require_finite(model.name_of(layer), "outputs", [output.hidden for output in outputs])
                if layer is not model.layers[-1]:
                    stream.advance(outputs)
                if on_layer:
                    on_layer()
            # What follows the last layer, such as the final norm, keeps its graph.
            last_outputs = [output.hidden.detach().requires_grad_() for output in outputs]
            with torch.enable_grad():
                stream.advance(list(map(_with_hidden, outputs, last_outputs)))
            require_in_step(model, stream, None)

    random = torch.Generator(model.device).manual_seed(seed)
    gradients: list[Tensor] = []
    with model.loaded_outside(head_parameters(model, backbone)), torch.enable_grad():
        for last_output, last_hidden in zip(last_outputs, stream.results, strict=True):
            at_last_hidden = _gradient_from_logits(model, backbone, last_hidden.detach(), random)
            gradients += torch.autograd.grad(last_hidden, last_output, at_last_hidden)
    return calls_by_layer, gradients


def require_in_step(model: LayeredModel, stream: Stream, number: int | None) -> None:
    """Raises unless every batch waits at this layer or, for None, has passed the last."""
    if stream.layer != number or len(stream.waiting) != len(stream.coroutines):
        label = model.source.checkpoint.label
        raise InputError(f"{label} does not run each of its layers once and in order. Use --method rtn.")


def _with_hidden(output: LayerOutput, hidden: Tensor) -> LayerOutput:
    if isinstance(output.returned, Tensor):
        return output._replace(returned=hidden.clone())
    return output._replace(returned=(hidden.clone(), *output.returned[1:]))


def _gradient_from_logits(
    model: LayeredModel, backbone: torch.nn.Module, last_hidden: Tensor, random: torch.Generator
) -> Tensor:
    """Returns the gradient at one batch's last hidden states."""
    vocabulary = len(model.model.get_output_embeddings().weight)
    gradients: list[Tensor] = []
    for rows in last_hidden.flatten(0, -2).split(max(_LOGIT_VALUES // vocabulary, 1)):
        hidden = rows.clone().requires_grad_()
        logits = logits_of(model, backbone, hidden)
        gradients += torch.autograd.grad(logits, hidden, fisher_sample(logits.detach(), random))
    return torch.cat(gradients).view_as(last_hidden)


def fisher_sample(logits: Tensor, random: torch.Generator) -> Tensor:
    """Returns a random row for each row of logits, with the covariance diag(p) − ppᵀ of its probabilities p.

    The gradient of a sampled label's loss has that too, but its size varies far more, so it needs more tokens.
    """
    probabilities = logits.softmax(-1)
    signs = torch.empty_like(logits, dtype=torch.int8).random_(2, generator=random).mul_(2).sub_(1)
    sample = probabilities.sqrt().mul_(signs)
    return sample.addcmul_(probabilities, sample.sum(-1, keepdim=True), value=-1)


def _through_layer(
    model: LayeredModel,
    number: int,
    calls: Sequence[LayerCall],
    gradients: Sequence[Tensor],
    on_gradients: OnGradients | None,
) -> list[Tensor]:
    """Returns the gradients at a layer's input, given those at its output."""
    layer = model.layers[number]
    name = model.name_of(layer)
    at_inputs = []
    for batch_number, (call, gradient) in enumerate(zip(calls, gradients, strict=True)):
        try:
            at_input, matrices = record_layer(layer, name, call).backward(gradient)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(f"torch cannot take gradients through {name}: {error}") from error
        if at_input is None:
            raise InputError(f"torch cannot take gradients through {name}, whose code detaches its input.")
        at_inputs.append(at_input)
        if on_gradients:
            with torch.no_grad():
                on_gradients(number, batch_number, matrices)
    return at_inputs


def _inputs_path(folder: Path, number: int) -> Path:
    return folder / f"layer-{number}.inputs"


def _gradients_path(folder: Path, number: int) -> Path:
    return folder / f"layer-{number}.gradients"


def _save(path: Path, tensors: Sequence[Tensor]) -> None:
    """Writes a file that appears whole or not at all."""
    draft = path.with_suffix(".draft")
    torch.save(list(tensors), draft)
    sync(draft)
    draft.replace(path)


def _load(path: Path, device: torch.device) -> list[Tensor]:
    tensors: list[Tensor] = torch.load(path, device, weights_only=True)
    return tensors
