"""One run of a checkpoint as it will be served, reduced to the little that it takes to compare it with another."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.inference.encoders import Probe, run_probe
from qconvert.inference.head import backbone_of, stopping_after
from qconvert.inference.layer_calls import LayerOutput
from qconvert.inference.progress import Steps
from qconvert.inference.sequences import in_batches
from qconvert.inference.serving import Serving
from qconvert.inference.stream import streaming, text_runs
from qconvert.io.system import trim_heap
from qconvert.plan.steps.transform.stored_transform import stored_transforms
from qconvert.runtime.tiles.hadamard import rotate_columns

# A layer's outputs are kept for about so many tokens, each folded into so many numbers. Stored runs depend on both.
SKETCH_TOKENS = 512
SKETCH_WIDTH = 64


class ModelRun(NamedTuple):
    """What a model gave, on the CPU."""

    # A row for each token's last hidden state or, for a model that is no decoder, for each of its results.
    outputs: Tensor
    # For a decoder, a sketch of each layer's outputs by the layer's name, in order.
    sketches: dict[str, Tensor]
    has_logits: bool = True  # or else its results are embeddings


def run_decoder(serving: Serving, sequences: Sequence[Tensor], steps: Steps) -> ModelRun:
    """Runs a decoder as far as its last hidden states. Its layers are sketched as they were before any rotation."""
    model = serving.model
    stride = max(sum(map(len, sequences)) // SKETCH_TOKENS, 1)
    transforms = stored_transforms(model.source)
    rotations = [transform.residual_rotation for transform in transforms if transform.residual_rotation]
    sketches = {}

    def keep_sketch(number: int, outputs: Sequence[LayerOutput]) -> None:
        rows = torch.cat([output.hidden.flatten(0, -2)[stride // 2 :: stride] for output in outputs])
        rows = rows.to("cpu", torch.float32)
        for size in reversed(rotations):  # each is its own inverse
            rotate_columns(rows.numpy(), size)
        sketches[model.name_of(model.layers[number])] = _sketch(rows)

    runs = text_runs(model, in_batches(sequences), serving.use_cache)
    with stopping_after(backbone_of(model)):
        last_hidden = _run(serving, runs, steps, keep_sketch)
    return ModelRun(torch.cat([hidden.flatten(0, 1).cpu() for hidden in last_hidden]), sketches)


def run_probes(serving: Serving, probes: Sequence[Probe], steps: Steps) -> ModelRun:
    """Runs a model that is no decoder, from end to end."""
    model = serving.model
    runs = [partial(run_probe, model.model, model.source.checkpoint, probe) for probe in probes]
    results = _run(serving, runs, steps, on_outputs=None)
    if len({result.rows.shape[1] for result in results}) > 1:  # as where a model scores each token of a passage
        width = max(result.rows.shape[1] for result in results)
        results = [result._replace(rows=_padded_logits(result.rows, width)) for result in results]
    return ModelRun(torch.cat([result.rows for result in results]), {}, results[0].are_logits)


def _padded_logits(rows: Tensor, width: int) -> Tensor:
    return functional.pad(rows, (0, width - rows.shape[1]), value=-torch.inf)


def _run(
    serving: Serving,
    runs: Sequence[Callable[[], Any]],
    steps: Steps,
    on_outputs: Callable[[int, Sequence[LayerOutput]], None] | None,
) -> list[Any]:
    """Takes calls of the model through all its layers, and returns their results."""
    model = serving.model
    with ExitStack() as stack:
        stack.enter_context(serving.outside(model.outside_parameters(with_head=False)))
        stream = stack.enter_context(streaming(model, runs))
        for number in stream.layers():
            with serving.layer(number):
                outputs = [call.run(model.layers[number]) for call in stream.calls]
            if on_outputs:
                on_outputs(number, outputs)
            stream.advance(outputs)
            trim_heap()
            steps.add()
    return stream.results


def _sketch(rows: Tensor) -> Tensor:
    """Returns each row's norm, followed by the sums of its columns that lie `SKETCH_WIDTH` apart.

    Rounding errors have random signs, so the distance between two rows' sums estimates that between the rows.
    """
    padded = functional.pad(rows, (0, -rows.shape[1] % SKETCH_WIDTH))
    folded = padded.view(len(rows), -1, SKETCH_WIDTH).sum(1)
    return torch.cat([rows.norm(dim=1, keepdim=True), folded], dim=1)


def sketched_error(source: Tensor, candidate: Tensor) -> float:
    """Returns the mean over tokens of the relative error of a layer's outputs, from the two models' sketches."""
    distances = (candidate[:, 1:] - source[:, 1:]).norm(dim=1)
    norms = source[:, 0].clamp(min=torch.finfo(torch.float32).tiny)
    return float((distances / norms).mean())
