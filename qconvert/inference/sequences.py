"""The sequences that a language model is run on: windows of a text, or else the model's own samples.

`calibrate`, `--logits`, the transforms and the methods all get theirs from `token_sequences`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from qconvert.inference.built_in_text import text_to_fit_to
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.pretrained import has_tokenizer
from qconvert.inference.sampling import is_small, sample
from qconvert.inference.tokenizing import EncodedText, encode_dataset
from qconvert.plan.request import Dataset

# So many tokens of a text make one sequence.
WINDOW = 512
# About so many tokens pass through a layer at once.
BATCH_TOKENS = 2048
MIN_SEQUENCES = 4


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


def short_fitting_sequences(model: LayeredModel, dataset: Dataset) -> list[Tensor]:
    """Returns at least two sequences for a step that needs few tokens, and so is not worth sampling a large model for.

    With no text, such a model gets the built-in one.
    """
    checkpoint = model.source.checkpoint
    if dataset.documents is None and has_tokenizer(checkpoint) and not is_small(model):
        dataset = replace(dataset, documents=text_to_fit_to(dataset.tokens), held_out_tokens=0)
    text = encode_dataset(checkpoint, dataset)
    return token_sequences(model, text, dataset.tokens, dataset.seed, limits_for_several(text, dataset.tokens))


def limits_for_several(text: EncodedText, tokens: int, usual: SequenceLimits = USUAL_LIMITS) -> SequenceLimits:
    """Returns limits under which even a few tokens make several sequences, so that some can be held out."""
    available = min(len(text.body), tokens) if text.body else tokens
    longest = max(available // MIN_SEQUENCES, len(text.opening) + 2)
    return SequenceLimits(min(usual.window, longest), min(usual.sample_length, longest))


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
