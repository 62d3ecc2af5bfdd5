"""Tokens to run a model on: from a text file, or sampled by the model itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import InputError
from qconvert.inference.loading import running
from qconvert.inference.model_device import seeded
from qconvert.inference.pretrained import has_tokenizer, pretrained, without_weights
from qconvert.inputs.text_file import Document

WINDOW = 512  # tokens of text that are run at once
# Each step of sampling reads every weight, from disk if the model is offloaded, so samples are short and many.
SAMPLE_LENGTH, SAMPLES_AT_ONCE = 128, 64
LEAST_TO_FIT = 64  # tokens of a text from which scales or codes are chosen, unless --tokens asks for fewer
LEAST_TO_COMPARE = 16  # tokens of a text on which predictions are compared


def encode(
    checkpoint: Checkpoint, text: Sequence[Document] | None, trust_remote_code: bool
) -> tuple[list[int], list[int]]:
    """What the checkpoint's tokenizer puts before any sequence, and the tokens of the text."""
    pretrained(checkpoint, trust_remote_code)  # refuses what transformers could not find
    if not has_tokenizer(checkpoint):
        if text is None:
            return [], []
        raise InputError(
            f"{checkpoint.label} has no tokenizer to read --text with. Add its files, or leave --text out."
        )
    body: list[int] = []
    with running(checkpoint, None), without_weights(checkpoint, trust_remote_code) as arguments:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(**arguments)
        opening = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
        for document in text or ():
            ends = [tokenizer.eos_token_id] if body and tokenizer.eos_token_id not in (None, *body[-2:]) else []
            body += ends + tokenizer(_rendered(document, tokenizer), add_special_tokens=False, verbose=False).input_ids
    return opening, body[len(opening) :] if body[: len(opening)] == opening else body


def require_tokens(count: int, least: int, purpose: str) -> None:
    """`count` is of the tokens in --text."""
    if count < least:
        raise InputError(
            f"--text has too few tokens {purpose}: {count}, and it takes at least {least}. "
            "Give a longer text, or leave it out to have the model write its own."
        )


def encode_to_fit(
    checkpoint: Checkpoint, text: Sequence[Document] | None, tokens: int, trust_remote_code: bool
) -> tuple[list[int], list[int]]:
    """`encode`, for a text from whose first `tokens` scales or codes will be chosen."""
    opening, body = encode(checkpoint, text, trust_remote_code)
    if text is not None:
        require_tokens(len(body), min(LEAST_TO_FIT, tokens - len(opening)), "to calibrate on")
    return opening, body[:tokens]


def _rendered(document: Document, tokenizer: Any) -> str:
    if isinstance(document.content, str):
        return document.content
    if not tokenizer.chat_template:
        if document.needs_template:
            problem = f"The row at {document.label} has messages, and the model has no chat template"
            raise InputError(f"{problem}. Give `text` instead.")
        return document.plain
    try:
        return str(tokenizer.apply_chat_template(document.content, tokenize=False))
    except Exception as error:  # a template raises whatever it likes
        raise InputError(f"The chat template refuses the row at {document.label}: {error}") from None


def windows(model: Any, opening: list[int], body: list[int], tokens: int, most: int = WINDOW) -> list[Tensor]:
    """The start of a text, as sequences of at most `tokens` in all."""
    length, found = _context(model, most), []
    start = 0
    while (room := min(length, tokens) - len(opening)) > 0 and (piece := body[start : start + room]):
        found.append(torch.tensor(opening + piece))
        start, tokens = start + room, tokens - len(found[-1])
    return found


def sample(
    model: Any,
    opening: list[int],
    tokens: int,
    seed: int,
    advance: Callable[[int], None] | None = None,
    shape: tuple[int, int] = (SAMPLES_AT_ONCE, SAMPLE_LENGTH),
) -> list[Tensor]:
    """Sequences of `tokens` in all, drawn from the model's own distribution after one random token."""
    from transformers import GenerationConfig

    length, drawn = _context(model, min(shape[1], max(tokens, len(opening) + 2))), list[Tensor]()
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

    with seeded(seed, _input_device(model)):
        firsts = torch.randint(common, (-(-tokens // length),))
        for batch in torch.split(firsts, shape[0]):
            ids = torch.tensor([[*opening, first] for first in batch.tolist()], device=_input_device(model))
            drawn += model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[step]).cpu()
    return list(torch.split(torch.cat(drawn)[:tokens], length))


def _input_device(model: Any) -> torch.device:
    """An offloaded model moves its inputs itself."""
    return torch.device("cpu" if model.device.type == "meta" else model.device)


def logits_of(model: Any, sequence: Tensor, use_cache: bool = False) -> Tensor:
    logits: Tensor = model(input_ids=sequence[None].to(_input_device(model)), use_cache=use_cache).logits
    return logits[0]


def _context(model: Any, most: int) -> int:
    return min(most, getattr(model.config.get_text_config(), "max_position_embeddings", None) or most)
