"""The model-level check: how far a checkpoint's predictions, or its embeddings, lie from its source's.

Both run in their own dtype, a layer at a time, with all that their configs tell an engine to round.
"""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from qconvert import defaults
from qconvert.backends.select import Device
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference import divergence, reference_file
from qconvert.inference.encoders import gives_logits
from qconvert.inference.head import backbone_of, head_parameters, logits_of
from qconvert.inference.judging_text import JudgingText, TextChoice, judging_text
from qconvert.inference.layered_model import LayeredModel, build_layered_model, served_format
from qconvert.inference.logits_request import LogitsRequest
from qconvert.inference.model_run import ModelRun, run_decoder, run_probes, sketched_error
from qconvert.inference.progress import StartProgress, Steps
from qconvert.inference.reference_file import Reference
from qconvert.inference.sequences import token_sequences
from qconvert.inference.serving import Serving, as_served
from qconvert.inference.stream import require_streamable
from qconvert.inference.transformers_guard import misloaded, using_transformers
from qconvert.inference.wide_products import WideProducts
from qconvert.io.json_documents import Json, finite
from qconvert.io.origin import unchanging
from qconvert.plan.source import StoredModel

# Not a seed that `calibrate` is likely to be given, so that the check is not on the text that it fitted.
SEED = 1_000_003
# So many logits of each model are in memory at a time.
LOGITS_AT_ONCE = 1 << 24
_SIMULATED = ("weights", "activations", "kv_cache")


@dataclass(frozen=True)
class Comparer:
    """A source and a text, on which any number of checkpoints can be compared with it. `comparer_for` makes one."""

    source: Serving
    text: JudgingText
    request: LogitsRequest
    machine: Device
    start_progress: StartProgress
    stored: Reference | None  # from the file of `--reference`, if that exists

    def prepare(self, candidate: StoredModel) -> Serving:
        """Builds a checkpoint's model without reading a weight.

        Raises InputError if it cannot be measured, and BrokenCheckpointError if it would not load whole.
        """
        with _running(candidate, self.machine):
            serving = _build(candidate, self.machine, self.request, self.source.model.source)
        _require_same_weights(serving, self.source)
        return serving

    @cached_property
    def reference(self) -> Reference:
        """The source's run. It is made at first use, unless a stored one stands for it."""
        path = self.request.reference
        source = self.source.model.source
        with _running_source(source, self.machine):
            digest = reference_file.source_digest(source, self.machine.threads) if path else ""
            if path and self.stored:
                if self.stored.source_digest != digest:
                    raise reference_file.mismatch(path, f"from another source than {source.checkpoint.label}")
                return self.stored
            sequences = self._sequences()
            reference = Reference(digest, self.text.identity, sequences, self._run(self.source, sequences))
        if path:
            reference_file.write_reference(path, reference)
        return reference

    def compare(self, candidate: Serving) -> Json:
        """Runs a prepared checkpoint, and returns the record's `summary.logits`.

        Raises BrokenCheckpointError if it lacks a weight, or does not run.
        """
        reference = self.reference
        with _running(candidate.model.source, self.machine):
            run = self._run(candidate, reference.sequences)
            if candidate.model.is_decoder:
                figures = self._decoder_figures(candidate, run)
            else:
                figures = _probe_figures(reference.run, run)
        simulated = [name for name in _SIMULATED if name in candidate.simulated]
        return divergence.NO_FIGURES | figures | self.text.described | {"simulated": simulated}

    def _steps(self, serving: Serving, count: int) -> Steps:
        """Starts the progress of one pass over a checkpoint, which is in its bytes."""
        size = serving.model.source.checkpoint.size
        return Steps(self.start_progress(size, 0), size, count)

    def _sequences(self) -> list[Tensor]:
        model = self.source.model
        if not model.is_decoder:
            return []
        text = self.text
        tokens = text.choice.tokens
        count_sampled = None if text.encoded.body else self._steps(self.source, tokens).add
        sequences = token_sequences(model, text.encoded, tokens, SEED, text.limits, count_sampled)
        return [sequence for sequence in sequences if len(sequence) > 1]

    def _run(self, serving: Serving, sequences: list[Tensor]) -> ModelRun:
        steps = self._steps(serving, len(serving.model.layers))
        if serving.model.is_decoder:
            run = run_decoder(serving, sequences, steps)
        else:
            run = run_probes(serving, self.text.probes, steps)
        steps.finish()
        return run

    def _decoder_figures(self, candidate: Serving, run: ModelRun) -> Json:
        reference = self.reference
        figures = self._token_figures(candidate, run)
        layers = []
        for name, sketch in reference.run.sketches.items():
            is_comparable = name in run.sketches and run.sketches[name].shape == sketch.shape
            error = finite(sketched_error(sketch, run.sketches[name])) if is_comparable else None
            layers.append({"name": name, "error": error})
        counts = {"tokens": len(figures.kl), "sequence_length": len(reference.sequences[0])}
        return divergence.kl_figures(figures) | divergence.perplexities(figures) | counts | {"layers": layers}

    def _token_figures(self, candidate: Serving, run: ModelRun) -> divergence.TokenFigures:
        """Compares the two models' logits at each position that has a next token, a few rows at a time."""
        sequences = self.reference.sequences
        has_next = torch.cat([torch.arange(len(sequence)) < len(sequence) - 1 for sequence in sequences])
        positions = has_next.nonzero()[:, 0]
        ids = torch.cat(sequences)
        vocabulary = self.source.model.model.config.get_text_config().vocab_size
        chunks = []
        with _head_of(self.source) as source_head, _head_of(candidate) as candidate_head:
            for chunk in positions.split(max(LOGITS_AT_ONCE // vocabulary, 1)):
                source_logits = source_head(self.reference.run.outputs[chunk])
                chunks.append(
                    divergence.token_figures(source_logits, candidate_head(run.outputs[chunk]), ids[chunk + 1])
                )
        return divergence.joined(chunks)


def comparer_for(source: StoredModel, request: LogitsRequest, machine: Device, progress: StartProgress) -> Comparer:
    """Builds the source's model and reads the text, without reading a weight. Raises for what cannot be measured."""
    path = request.reference
    stored = reference_file.read_reference(path) if path and path.exists() else None
    choice = _text_choice(request, stored)
    with _running_source(source, machine):
        serving = _build(source, machine, request, None)
        text = judging_text(serving.model, choice, request.trust_remote_code)
    if request.needs_kl and not serving.model.is_decoder and not gives_logits(serving.model.model):
        raise InputError(f"--max-kl needs logits, and {source.checkpoint.label} gives embeddings. Drop the flag.")
    if path and stored:
        _require_same_text(path, stored.text, text.identity)
    return Comparer(serving, text, request, machine, progress, stored)


def _text_choice(request: LogitsRequest, stored: Reference | None) -> TextChoice:
    """What the flags leave open is as in the stored run, or else has its default."""
    length = request.sequence_length
    tokens = request.tokens
    if stored:
        length = length or stored.text["sequence_length"]
        tokens = tokens or stored.text["tokens"]
    tokens = tokens or max(defaults.LOGITS_TOKENS, length or 0)
    if length and tokens < length:
        raise InputError(f"--tokens is {tokens:,}, which is less than one sequence of --sequence-length {length:,}.")
    return TextChoice(request.text, tokens, length, request.fitted)


def _require_same_text(path: Path, stored: Json, asked: Json) -> None:
    if stored["tokens"] != asked["tokens"]:
        raise reference_file.mismatch(path, f"with --tokens {stored['tokens']}")
    if stored["sequence_length"] != asked["sequence_length"]:
        raise reference_file.mismatch(path, "with another --sequence-length")
    if stored != asked:
        raise reference_file.mismatch(path, "from another text, or with another tokenizer")


@contextmanager
def _running(checkpoint: StoredModel, machine: Device) -> Generator[None]:
    files = checkpoint.checkpoint
    with unchanging(files.origin), using_transformers(files, machine.threads), torch.no_grad(), WideProducts():
        yield


@contextmanager
def _running_source(source: StoredModel, machine: Device) -> Generator[None]:
    try:
        with _running(source, machine):
            yield
    except BrokenCheckpointError as error:  # it is no finding about the candidate
        raise InputError(f"The source cannot be run. {error}") from error


def _build(checkpoint: StoredModel, machine: Device, request: LogitsRequest, source: StoredModel | None) -> Serving:
    device = torch.device(machine.name)
    format = served_format(checkpoint)
    trust = request.trust_remote_code
    model = build_layered_model(checkpoint, device, trust, format=format, any_kind=True, source=source)
    if checkpoint.is_rearranged and source is None:
        raise InputError(f"mlx-lm has rearranged {checkpoint.checkpoint.label}, so only the original can be a source.")
    if model.is_decoder:
        backbone_of(model)
        _require_head(model)
        require_streamable(model)
    return as_served(model)


def _require_head(model: LayeredModel) -> None:
    """Raises if the files lack the output head, which would otherwise show only after both models had run."""
    head = model.model.get_output_embeddings()
    parameters = [] if head is None else list(head.state_dict(prefix=f"{model.name_of(head)}."))
    if parameters and not model.weights_for(parameters):
        raise misloaded(model.source.checkpoint, parameters, "missing")


def _require_same_weights(candidate: Serving, source: Serving) -> None:
    """Raises if the candidate has weights that its model has no place for, and that the source does not have either."""
    model = candidate.model
    stored = model.source
    source_weights = source.model.source.reading.weights
    unused_modules = {_module_of(name) for name in source_weights if name not in source.model.parameters_of}
    unplaced = []
    for name, dense_names in model.dense.by_stored_name.items():
        if name not in model.parameters_of and unused_modules.isdisjoint(map(_module_of, [name, *dense_names])):
            unplaced.append(name)
    if stored.is_rearranged:
        _refuse_altered_tensors(candidate, source)
    if unplaced:
        raise misloaded(stored.checkpoint, unplaced, "unexpected")
    if model.is_decoder != source.model.is_decoder:
        raise InputError(f"{stored.checkpoint.label} is another kind of model than its source, and cannot be compared.")


def _refuse_altered_tensors(candidate: Serving, source: Serving) -> None:
    """Raises if the library that saved the candidate has split, turned or shifted a tensor that text passes through."""
    stored = candidate.model.source
    original = source.model.source
    counterparts = stored.reading.counterparts(stored.model, original.reading, original.model)
    kept = {weight.name for weight in counterparts.values()}
    for number in range(len(source.model.layers)):
        for weight in source.model.weights_of(number):
            if weight.name not in kept:
                raise InputError(
                    f"{stored.checkpoint.label} cannot be measured, since mlx-lm has altered {weight.name} in a way "
                    "that only it can run. Use --run mlx."
                )


@contextmanager
def _head_of(serving: Serving) -> Generator[Callable[[Tensor], Tensor]]:
    """Holds a decoder's head in memory, and yields the function from last hidden states to logits."""
    backbone = backbone_of(serving.model)
    with serving.outside(head_parameters(serving.model, backbone)):
        yield partial(logits_of, serving.model, backbone)


def _probe_figures(source: ModelRun, candidate: ModelRun) -> Json:
    """Returns the figures of a model that is no language model. It has no perplexity, and `tokens` counts results."""
    count = {"tokens": len(source.outputs)}
    if not source.has_logits:
        return divergence.cosine_figures(source.outputs, candidate.outputs) | count
    chunk_rows = max(LOGITS_AT_ONCE // source.outputs.shape[1], 1)
    chunks = []
    for expected, actual in zip(source.outputs.split(chunk_rows), candidate.outputs.split(chunk_rows), strict=True):
        chunks.append(divergence.token_figures(expected, actual, next_tokens=expected.argmax(-1)))
    return divergence.kl_figures(divergence.joined(chunks)) | count


def _module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]
