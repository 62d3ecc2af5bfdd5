"""Turning the rows of `--text` into tokens, with the checkpoint's own tokenizer and chat template."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import InputError
from qconvert.inference.pretrained import has_tokenizer, pretrained, without_weights
from qconvert.inference.transformers_guard import using_transformers
from qconvert.inputs.text_file import Document
from qconvert.plan.request import Dataset

# Scales or codes are chosen from no fewer tokens of a text, unless --tokens asks for fewer.
MIN_TOKENS_TO_FIT = 64


class EncodedText(NamedTuple):
    """A text as token ids."""

    opening: list[int]  # what the tokenizer puts before any sequence: its BOS token, or nothing
    body: list[int]  # empty if there is no text, and the model is to sample its own


def encode(checkpoint: Checkpoint, documents: Sequence[Document] | None, trust_remote_code: bool) -> EncodedText:
    """Returns the documents as one run of tokens, with the tokenizer's EOS token between each and the next."""
    pretrained(checkpoint, trust_remote_code)  # refuses what transformers could not find
    if not has_tokenizer(checkpoint):
        if documents is None:
            return EncodedText([], [])
        raise InputError(
            f"{checkpoint.label} has no tokenizer to read --text with. Add its files, or leave --text out."
        )
    with using_transformers(checkpoint, None), without_weights(checkpoint, trust_remote_code) as arguments:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(**arguments)
        opening = _opening(tokenizer)
        body = _joined_tokens(tokenizer, documents or ())

    # A chat template may have written the opening itself.
    if body[: len(opening)] == opening:
        body = body[len(opening) :]
    return EncodedText(opening, body)


def encode_dataset(checkpoint: Checkpoint, dataset: Dataset) -> EncodedText:
    """Encodes as much of a dataset as it asks for. Raises if its text is too short to choose scales or codes from."""
    opening, body = encode(checkpoint, dataset.documents, dataset.trust_remote_code)
    if dataset.documents is not None:
        least = min(MIN_TOKENS_TO_FIT, dataset.tokens - len(opening))
        require_tokens(len(body), least, "to calibrate on")
    return EncodedText(opening, body[: dataset.tokens])


def require_tokens(count: int, least: int, purpose: str) -> None:
    """Raises if `--text`, which has `count` tokens, is too short for a purpose such as "to calibrate on"."""
    if count < least:
        raise InputError(
            f"--text has too few tokens {purpose}: {count}, and it takes at least {least}. "
            "Give a longer text, or leave it out to have the model write its own."
        )


def _opening(tokenizer: Any) -> list[int]:
    """Returns the BOS token if the tokenizer starts a text with it, and else nothing."""
    first = tokenizer("a").input_ids[:1]
    return first if first == [tokenizer.bos_token_id] else []


def _joined_tokens(tokenizer: Any, documents: Sequence[Document]) -> list[int]:
    tokens: list[int] = []
    end = tokenizer.eos_token_id
    for document in documents:
        # A chat template may have ended the last document already, perhaps with a newline after that.
        if tokens and end is not None and end not in tokens[-2:]:
            tokens.append(end)
        tokens += tokenizer(_rendered(document, tokenizer), add_special_tokens=False, verbose=False).input_ids
    return tokens


def _rendered(document: Document, tokenizer: Any) -> str:
    """Returns a document as text. Messages go through the chat template, if the model has one."""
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
