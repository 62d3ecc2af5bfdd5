"""The tokens of GPTQ's pass, in batches. The last batch is held out, to measure the result on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.progress import Steps
from qconvert.inference.sequences import WINDOW, SequenceLimits, batch_size, in_batches, token_sequences
from qconvert.inference.tokenizing import EncodedText
from qconvert.plan.request import Dataset

SAMPLE_LENGTH = 256
# The tokens are cut into at least so many sequences, so that even a few leave some to hold out.
MIN_SEQUENCES = 4
# One sequence in so many is held out.
HELD_OUT_RATIO = 16


def batches_for(
    model: LayeredModel, dataset: Dataset, text: EncodedText, sampling_work: int, advance: Callable[[int], None]
) -> list[Tensor]:
    """Returns batches of the text, or else of the model's own samples. Sampling advances by `sampling_work` in all."""
    available = min(len(text.body), dataset.tokens) if text.body else dataset.tokens
    longest = max(available // MIN_SEQUENCES, len(text.opening) + 2)
    limits = SequenceLimits(window=min(WINDOW, longest), sample_length=min(SAMPLE_LENGTH, longest))
    progress = Steps(advance, sampling_work, dataset.tokens)
    sequences = token_sequences(model, text, dataset.tokens, dataset.seed, limits, progress.add)
    progress.finish()
    return batched(sequences)


def batched(sequences: Sequence[Tensor]) -> list[Tensor]:
    """Stacks sequences into batches. The first few make up the last, held-out batch."""
    held_out_count = max(len(sequences) // HELD_OUT_RATIO, 1)
    held_out_count = min(held_out_count, batch_size(len(sequences[0])))
    return [*in_batches(sequences[held_out_count:]), torch.stack(list(sequences[:held_out_count]))]
