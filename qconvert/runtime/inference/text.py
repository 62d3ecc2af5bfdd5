"""Tokens to run a model on: from a text file, or sampled by the model itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qconvert.errors import InputError
from qconvert.runtime.inference.loading import failures
from qconvert.runtime.inference.pretrained import has_tokenizer, pretrained
from qconvert.storage.checkpoint import Checkpoint
from qconvert.storage.locate import Source, path_of

WINDOW = 512  # tokens of text that are run at once
# Each step of sampling reads every weight, from disk if the model is offloaded, so samples are short and many.
SAMPLE_LENGTH, SAMPLES_AT_ONCE = 128, 64
CHARACTERS_A_TOKEN = 32  # more than any tokenizer averages; the rest of a large file is not read


def read_text(path: Source, tokens: int) -> str:
    try:
        with path_of(path).open(encoding="utf-8-sig") as file:
            text = file.read(tokens * CHARACTERS_A_TOKEN)
    except OSError as error:
        raise InputError(f"--text {path} cannot be read: {error.strerror}. Name a text file.") from None
    except UnicodeError:
        raise InputError(f"--text {path} is not UTF-8. Save it as UTF-8 text.") from None
    if not text.strip():
        raise InputError(f"--text {path} is empty. Give some text, or leave it out to have the model write its own.")
    return text


def encode(checkpoint: Checkpoint, text: str | None, trust_remote_code: bool) -> tuple[list[int], list[int]]:
    """What the checkpoint's tokenizer puts before any sequence, and the tokens of the text."""
    from transformers import AutoTokenizer

    arguments = pretrained(checkpoint, trust_remote_code)
    if not has_tokenizer(checkpoint):
        if text is None:
            return [], []
        raise InputError(
            f"{checkpoint.label} has no tokenizer to read --text with. Add its files, or leave --text out."
        )
    with failures(checkpoint):
        tokenizer = AutoTokenizer.from_pretrained(**arguments)
        opening = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
        body = tokenizer(text, add_special_tokens=False, verbose=False).input_ids if text else []
    if text and len(body) < 2:
        raise InputError(f"--text has fewer than 2 tokens for the tokenizer of {checkpoint.label}. Give a longer text.")
    return opening, body


def windows(model: Any, opening: list[int], body: list[int], tokens: int) -> list[Tensor]:
    """The start of a text, as sequences of at most `tokens` in all."""
    length, found = _context(model, WINDOW), []
    start = 0
    while (room := min(length, tokens) - len(opening)) > 0 and (piece := body[start : start + room]):
        found.append(torch.tensor(opening + piece))
        start, tokens = start + room, tokens - len(found[-1])
    return found


def sample(
    model: Any, opening: list[int], tokens: int, seed: int, advance: Callable[[int], None] | None = None
) -> list[Tensor]:
    """Sequences of `tokens` in all, drawn from the model's own distribution after one random token."""
    from transformers import GenerationConfig

    length, drawn = _context(model, min(SAMPLE_LENGTH, max(tokens, len(opening) + 2))), list[Tensor]()
    # The checkpoint's own settings would narrow the distribution, and stop at the end of a document.
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length)
    # Late tokens of a vocabulary are special, unused or rare.
    common = max(model.config.get_text_config().vocab_size // 4, 1)

    left = tokens

    def step(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal left
        count = min(len(ids), left)
        left -= count
        if advance:
            advance(count)
        return scores

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        firsts = torch.randint(common, (-(-tokens // length),))
        for batch in torch.split(firsts, SAMPLES_AT_ONCE):
            ids = torch.tensor([[*opening, first] for first in batch.tolist()], device=_input_device(model))
            drawn += model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[step]).cpu()
    return list(torch.split(torch.cat(drawn)[:tokens], length))


def _input_device(model: Any) -> torch.device:
    """An offloaded model moves its inputs itself."""
    return torch.device("cpu" if model.device.type == "meta" else model.device)


def logits_of(model: Any, sequence: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=sequence[None].to(_input_device(model)), use_cache=False).logits
    return logits[0]


def _context(model: Any, most: int) -> int:
    return min(most, getattr(model.config.get_text_config(), "max_position_embeddings", None) or most)
