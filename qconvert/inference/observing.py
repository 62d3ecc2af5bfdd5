"""The run of `calibrate`: what a model's linear layers are given, and what its attention layers cache."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends.select import Device
from qconvert.inference.attention import needs_cache, stored_attention_names, watching_attention
from qconvert.inference.built_in_text import text_to_fit_to
from qconvert.inference.input_statistics import InputSums, ModelStatistics, input_statistics
from qconvert.inference.layer_calls import StopForward
from qconvert.inference.layered_model import LayeredModel, build_layered_model
from qconvert.inference.pretrained import has_tokenizer
from qconvert.inference.progress import StartProgress, Steps
from qconvert.inference.recording import MatrixKey, routed_rows, watching_inputs
from qconvert.inference.sampling import can_sample
from qconvert.inference.sequences import token_sequences
from qconvert.inference.stream import streaming, text_runs
from qconvert.inference.tokenizing import encode_dataset
from qconvert.inference.transformers_guard import using_transformers
from qconvert.inputs.calibration_file import Calibration
from qconvert.plan.request import Dataset
from qconvert.plan.source import StoredModel

# By attention module: the largest magnitude of its keys in each sequence, and the same of its values.
CacheMaxima = dict[str, tuple[list[float], list[float]]]


class Observations(NamedTuple):
    """What one run of a model showed, under the names in its files."""

    linear: ModelStatistics  # the inputs of its linear layers
    cache: CacheMaxima  # a layer that shares another's cache has the maxima of what it attends to
    tokens: int
    is_short: bool  # the text ended before the tokens that were asked for
    is_built_in: bool  # it was given no text, and could not sample its own

    def as_calibration(self) -> Calibration:
        """Returns what `read_calibration` would give from the file of this run."""
        modules = self.linear.modules
        return Calibration(
            label="The run of the transformed model",
            digest="",
            squares={module: seen.squares.float().numpy().tobytes() for module, seen in modules.items()},
            amax={module: seen.maxima.max().item() for module, seen in modules.items()},
            cache={module: (max(keys), max(values)) for module, (keys, values) in self.cache.items()},
        )


@dataclass
class _Observer:
    """The sums and maxima so far, under the running model's names. `sequence` is the number of the one that runs."""

    head: MatrixKey | None
    inputs: dict[MatrixKey, InputSums] = field(default_factory=lambda: defaultdict(InputSums))
    cache: CacheMaxima = field(default_factory=dict)
    sequence: int = 0

    def start_sequence(self, number: int) -> None:
        self.sequence = number

    def on_inputs(self, key: MatrixKey, inputs: Tensor) -> None:
        rows = routed_rows(inputs.reshape(-1, inputs.shape[-1]).float())
        if len(rows):
            sums = self.inputs[key]
            sums.squares = sums.squares + rows.double().square().sum(0).cpu()
            sums.tokens += len(rows)
            sums.maxima[self.sequence] = max(sums.maxima.get(self.sequence, 0.0), rows.abs().max().item())
        if key == self.head:
            raise StopForward  # the logits are not needed

    def on_keys_and_values(self, module: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        key_maxima, value_maxima = self.cache.setdefault(module, ([], []))
        key_maxima.append(keys.abs().amax().item())
        value_maxima.append(values.abs().amax().item())
        return keys, values


def observe(source: StoredModel, dataset: Dataset, machine: Device, start_progress: StartProgress) -> Observations:
    """Runs a decoder on the dataset. Progress is in tokens, and a sampled one counts twice: as drawn and as run."""
    checkpoint = source.checkpoint
    with using_transformers(checkpoint, machine.threads), torch.no_grad():
        model = build_layered_model(source, torch.device(machine.name), dataset.trust_remote_code)
        is_built_in = dataset.documents is None and has_tokenizer(checkpoint) and not can_sample(model)
        if is_built_in:
            dataset = replace(dataset, documents=text_to_fit_to(dataset.tokens))
        text = encode_dataset(checkpoint, dataset)
        sampled_tokens = 0 if text.body else dataset.tokens
        count_sampled = start_progress(2 * sampled_tokens, 0) if sampled_tokens else None
        sequences = token_sequences(model, text, dataset.tokens, dataset.seed, count_sampled=count_sampled)
        tokens = sum(map(len, sequences))
        steps = Steps(start_progress(sampled_tokens + tokens, sampled_tokens), tokens, len(model.layers))
        observer = _run(model, sequences, steps)

    stored_names = stored_attention_names(model)
    cache = {stored_names[module]: maxima for module, maxima in observer.cache.items() if module in stored_names}
    is_short = tokens < dataset.tokens - len(text.opening)
    return Observations(input_statistics(model, observer.inputs), cache, tokens, is_short, is_built_in)


def _run(model: LayeredModel, sequences: Sequence[Tensor], steps: Steps) -> _Observer:
    head = model.model.get_output_embeddings()
    observer = _Observer(None if head is None else MatrixKey(f"{model.name_of(head)}.weight"))
    runs = text_runs(model, [sequence[None] for sequence in sequences], needs_cache(model))
    with ExitStack() as stack:
        stack.enter_context(model.loaded_outside(model.outside_parameters(with_head=True)))
        stack.enter_context(watching_inputs(model.model, observer.on_inputs, skipped=model.layers))
        stream = stack.enter_context(streaming(model, runs, on_resume=observer.start_sequence))
        for number in stream.layers():
            layer = model.layers[number]
            prefix = model.name_of(layer)
            outputs = []
            with (
                model.loaded_layer(number),
                watching_inputs(layer, observer.on_inputs, prefix),
                watching_attention(layer, prefix, observer.on_keys_and_values),
            ):
                for sequence, call in zip(stream.waiting, stream.calls, strict=True):
                    observer.start_sequence(sequence)
                    outputs.append(call.run(layer))
            stream.advance(outputs)
            steps.add()
    steps.finish()
    return observer
