"""The sequences that a language model is run on: windows of a text, or else the model's own samples.

`calibrate`, `--logits` and the methods all get theirs from `token_sequences`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qconvert.inference.loading import input_device
from qconvert.inference.model_device import seeded
from qconvert.inference.tokenizing import EncodedText

# So many tokens of a text are run at once.
WINDOW = 512
# A sample starts with a token from the first quarter of the vocabulary, since late ones are special, unused or rare.
_COMMON_TOKENS_DIVISOR = 4


@dataclass(frozen=True)
class SequenceLimits:
    """The most tokens in one sequence, and the most sequences that are sampled side by side.

    Each step of sampling reads every weight, from disk if the model is offloaded, so samples are short and many.
    """

    window: int = WINDOW
    sample_length: int = 128
    samples_at_once: int = 64


USUAL_LIMITS = SequenceLimits()


def token_sequences(
    model: Any,
    text: EncodedText,
    tokens: int,
    seed: int,
    limits: SequenceLimits = USUAL_LIMITS,
    count_sampled: Callable[[int], None] | None = None,
) -> list[Tensor]:
    """Returns sequences of at most `tokens` in all: the start of the text or, if that is empty, samples.

    All but the last have the same length. `count_sampled` is told of the tokens as they are drawn.
    """
    if text.body:
        return _windows(text, tokens, _within_context(model, limits.window))
    return _samples(model, text.opening, tokens, seed, limits, count_sampled)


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


def _samples(
    model: Any,
    opening: list[int],
    tokens: int,
    seed: int,
    limits: SequenceLimits,
    count_sampled: Callable[[int], None] | None,
) -> list[Tensor]:
    """Draws sequences of `tokens` in all from the model's own distribution, each after one random token."""
    from transformers import GenerationConfig

    shortest = len(opening) + 2  # the random token, and one that is drawn
    length = _within_context(model, min(limits.sample_length, max(tokens, shortest)))
    sequence_count = -(-tokens // length)
    common_tokens = max(model.config.get_text_config().vocab_size // _COMMON_TOKENS_DIVISOR, 1)
    # The checkpoint's own settings would narrow the distribution, and stop at the end of a document.
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length)

    count_step = _step_counter(tokens, count_sampled)
    device = input_device(model)
    drawn: list[Tensor] = []
    with seeded(seed, device):
        first_tokens = torch.randint(common_tokens, (sequence_count,))
        for batch in torch.split(first_tokens, limits.samples_at_once):
            prompts = torch.tensor([[*opening, first] for first in batch.tolist()], device=device)
            samples = model.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[count_step])
            drawn.extend(samples.cpu())
    return list(torch.split(torch.cat(drawn)[:tokens], length))


def _step_counter(tokens: int, count_sampled: Callable[[int], None] | None) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a logits processor that changes nothing, and counts each step's tokens up to `tokens` in all."""
    tokens_left = tokens

    def count_step(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal tokens_left
        count = min(len(ids), tokens_left)
        tokens_left -= count
        if count_sampled:
            count_sampled(count)
        return scores

    return count_step


def _within_context(model: Any, length: int) -> int:
    """Returns `length`, or the model's context if that is shorter."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(length, context) if context else length


def logits_of(model: Any, sequence: Tensor, use_cache: bool = False) -> Tensor:
    """Runs the model on one sequence, and returns a row of logits for each position."""
    batch = sequence[None].to(input_device(model))
    logits: Tensor = model(input_ids=batch, use_cache=use_cache).logits
    return logits[0]
