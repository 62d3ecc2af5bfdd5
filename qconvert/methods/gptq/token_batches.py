"""The tokens of GPTQ's pass, in batches. The last batch is held out, to measure the result on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import Module

from qconvert.engines.transformers.runner import memory_for
from qconvert.errors import InputError
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.sequences import WINDOW, SequenceLimits, token_sequences
from qconvert.inference.tokenizing import EncodedText
from qconvert.plan.request import Dataset

SAMPLE_LENGTH = 256
MAX_SAMPLES_AT_ONCE = 256
BATCH_TOKENS = 2048
# The tokens are cut into at least so many sequences, so that even a few leave some to hold out.
MIN_SEQUENCES = 4
# One sequence in so many is held out.
HELD_OUT_RATIO = 16

# On a CPU, a larger model is read again for each token that it samples.
RESIDENT_BYTES = 1 << 30
# If more than this must be read again for each token, sampling would take many hours.
REREAD_BYTES = 32 << 30
# The room for the keys and values of the sequences that are sampled side by side.
CPU_CACHE_BYTES = 1 << 30
GPU_CACHE_BYTES = 8 << 30


@dataclass
class _SamplingProgress:
    """Counts sampled tokens as shares of `work`, which is in the unit of the rest of the pass's progress."""

    work: int
    tokens: int
    advance: Callable[[int], None]
    drawn: int = 0

    def add(self, count: int) -> None:
        work_before = self.work * self.drawn // self.tokens
        self.drawn += count
        self.advance(self.work * self.drawn // self.tokens - work_before)

    def finish(self) -> None:
        self.add(self.tokens - self.drawn)


def batches_for(
    model: LayeredModel, dataset: Dataset, text: EncodedText, sampling_work: int, advance: Callable[[int], None]
) -> list[Tensor]:
    """Returns batches of the text, or else of the model's own samples. Sampling advances by `sampling_work` in all."""
    available = min(len(text.body), dataset.tokens) if text.body else dataset.tokens
    longest = max(available // MIN_SEQUENCES, len(text.opening) + 2)
    if text.body:
        limits = SequenceLimits(window=min(WINDOW, longest))
        return batched(token_sequences(model.model, text, dataset.tokens, dataset.seed, limits))

    resident_layers = _resident_layers(model)
    length = min(SAMPLE_LENGTH, longest)
    limits = SequenceLimits(sample_length=length, samples_at_once=_samples_at_once(model, length))
    progress = _SamplingProgress(sampling_work, dataset.tokens, advance)
    with model.runnable(resident_layers):
        sequences = token_sequences(model.model, text, dataset.tokens, dataset.seed, limits, progress.add)
    progress.finish()
    return batched(sequences)


def batched(sequences: Sequence[Tensor]) -> list[Tensor]:
    """Stacks sequences into batches of about `BATCH_TOKENS`. The first few make up the last, held-out batch."""
    held_out_count = max(len(sequences) // HELD_OUT_RATIO, 1)
    held_out_count = min(held_out_count, _batch_size(len(sequences[0])))
    batches: list[Tensor] = []
    # Only the last sequence may be shorter, and it then has a batch to itself.
    for length, same_length in groupby(sequences[held_out_count:], key=len):
        batches += torch.stack(list(same_length)).split(_batch_size(length))
    batches.append(torch.stack(list(sequences[:held_out_count])))
    return batches


def _batch_size(sequence_length: int) -> int:
    return max(BATCH_TOKENS // sequence_length, 1)


def _resident_layers(model: LayeredModel) -> int:
    """Returns how many layers stay in memory while the model samples. Raises if too much would be read again."""
    checkpoint = model.source.checkpoint
    is_local = checkpoint.origin.is_local
    is_cpu = model.device.type == "cpu"
    free_bytes = memory_for(str(model.device))["cpu" if is_cpu else model.device.index]
    room = RESIDENT_BYTES if is_cpu and is_local else free_bytes // 2

    layer_sizes = [_parameter_bytes(layer) for layer in model.layers]
    if sum(layer_sizes) <= room:
        resident = len(layer_sizes)
    elif is_cpu:
        resident = 0
    else:
        resident = room // max(layer_sizes)

    # A layer from the Hub would be downloaded again for each token.
    reread_limit = REREAD_BYTES if is_local else 0
    if sum(layer_sizes[resident:]) > reread_limit:
        raise InputError(
            f"{checkpoint.label} is too large to sample its own text here, since every token would read it again. "
            "Give --text, with text like that which it will be used on."
        )
    return resident


def _parameter_bytes(module: Module) -> int:
    return sum(parameter.numel() * parameter.itemsize for parameter in module.parameters())


def _samples_at_once(model: LayeredModel, length: int) -> int:
    """Returns how many sequences of this length are sampled side by side.

    It goes by a fixed amount of memory and not by what is free, since the draws depend on how many are made at once.
    """
    config = model.model.config.get_text_config()
    key_width = model.model.get_input_embeddings().weight.shape[1]
    if hasattr(config, "num_key_value_heads"):
        key_heads = config.num_key_value_heads or 1
        query_heads = getattr(config, "num_attention_heads", None) or 1
        key_width *= key_heads / query_heads
    # Roughly, for the keys and the values of one sequence.
    sequence_bytes = 2 * len(model.layers) * length * key_width * model.dtype.itemsize
    room = CPU_CACHE_BYTES if model.device.type == "cpu" else GPU_CACHE_BYTES
    fitting = max(int(room // sequence_bytes), 1)
    return min(fitting, MAX_SAMPLES_AT_ONCE)
