"""The sequences that a language model is run on: windows of a text, or else the model's own samples.

`calibrate`, `--logits`, the transforms and the methods all get theirs from `token_sequences`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.sampling import sample
from qconvert.inference.tokenizing import EncodedText

# So many tokens of a text make one sequence.
WINDOW = 512
# About so many tokens pass through a layer at once.
BATCH_TOKENS = 2048


@dataclass(frozen=True)
class SequenceLimits:
    """The most tokens in one sequence. Each step of sampling reads every weight, so samples are short and many."""

    window: int = WINDOW
    sample_length: int = 128


USUAL_LIMITS = SequenceLimits()


def token_sequences(
    model: LayeredModel,
    text: EncodedText,
    tokens: int,
    seed: int,
    limits: SequenceLimits = USUAL_LIMITS,
    count_sampled: Callable[[int], None] | None = None,
) -> list[Tensor]:
    """Returns sequences of at most `tokens` in all: the start of the text or, if that is empty, samples.

    All but the last have the same length. `count_sampled` is told of the tokens as they are drawn.
    """
    context = context_of(model)
    if text.body:
        return _windows(text, tokens, min(limits.window, context or limits.window))
    shortest = len(text.opening) + 2  # a random token, and one that is drawn
    length = min(limits.sample_length, max(tokens, shortest), context or limits.sample_length)
    return sample(model, text.opening, tokens, length, seed, count_sampled)


def _windows(text: EncodedText, tokens: int, length: int) -> list[Tensor]:
    """Cuts the start of a text into sequences of `length`, each of which begins with the text's opening."""
    sequences = []
    start = 0
    tokens_left = tokens
    while start < len(text.body):
        room = min(length, tokens_left) - len(text.opening)
        if room <= 0:
            break
        sequence = text.opening + text.body[start : start + room]
        sequences.append(torch.tensor(sequence))
        start += room
        tokens_left -= len(sequence)
    return sequences


def context_of(model: LayeredModel) -> int | None:
    """Returns the most tokens that the model takes in one sequence, or None if its config sets no limit."""
    context = getattr(model.model.config.get_text_config(), "max_position_embeddings", None)
    return context if context and context > 0 else None


def in_batches(sequences: Sequence[Tensor]) -> list[Tensor]:
    """Stacks sequences, in order, into batches of about `BATCH_TOKENS`. Those of one batch have one length."""
    batches: list[Tensor] = []
    for length, same_length in groupby(sequences, key=len):
        batches += torch.stack(list(same_length)).split(batch_size(length))
    return batches


def batch_size(sequence_length: int) -> int:
    return max(BATCH_TOKENS // sequence_length, 1)
