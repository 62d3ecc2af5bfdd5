"""Turning the rows of `--text` into tokens, with the checkpoint's own tokenizer and chat template."""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import InputError
from qconvert.inference.pretrained import has_tokenizer, require_config, without_weights
from qconvert.inference.transformers_guard import using_transformers
from qconvert.inputs.text_file import Document
from qconvert.plan.request import Dataset

# Scales or codes are chosen from no fewer tokens of a text, unless --tokens asks for fewer.
MIN_TOKENS_TO_FIT = 64
# Of a text that is too short both to fit to and to judge on, one part in so many is held out.
_HELD_OUT_DIVISOR = 5
# The date that a chat template is told, so that a file gives the same tokens on any day.
_TODAY = datetime(2026, 12, 31)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


class EncodedText(NamedTuple):
    """A text as token ids."""

    opening: list[int]  # what the tokenizer puts before any sequence: its BOS token, or nothing
    body: list[int]  # empty if there is no text, and the model is to sample its own


class _EncodedRows(NamedTuple):
    """A text's rows as token ids. Each but the last ends with the tokenizer's EOS token."""

    opening: list[int]
    rows: list[list[int]]

    def joined(self) -> EncodedText:
        body = list(chain.from_iterable(self.rows))
        # A chat template may have written the opening itself.
        if body[: len(self.opening)] == self.opening:
            body = body[len(self.opening) :]
        return EncodedText(self.opening, body)


def encode(checkpoint: Checkpoint, documents: Sequence[Document] | None, trust_remote_code: bool) -> EncodedText:
    """Returns the documents as one run of tokens, with the tokenizer's EOS token between each and the next."""
    return _encode_rows(checkpoint, documents, trust_remote_code).joined()


def _encode_rows(checkpoint: Checkpoint, documents: Sequence[Document] | None, trust_remote_code: bool) -> _EncodedRows:
    require_config(checkpoint)
    if not has_tokenizer(checkpoint):
        if documents is None:
            return _EncodedRows([], [])
        raise InputError(
            f"{checkpoint.label} has no tokenizer to read --text with. Add its files, or leave --text out."
        )
    with using_transformers(checkpoint, None), without_weights(checkpoint, trust_remote_code) as arguments:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(**arguments)
        return _EncodedRows(_opening(tokenizer), _row_tokens(tokenizer, documents or ()))


def encode_dataset(checkpoint: Checkpoint, dataset: Dataset) -> EncodedText:
    """Encodes what a dataset has to fit to. Raises if that is too short to choose scales or codes from."""
    _, (opening, body) = _held_out_and_fitted(checkpoint, dataset)
    if dataset.documents is not None:
        least = min(MIN_TOKENS_TO_FIT, dataset.tokens - len(opening))
        require_tokens(len(body), least, "to calibrate on")
    return EncodedText(opening, body[: dataset.tokens])


def encode_held_out(checkpoint: Checkpoint, dataset: Dataset) -> EncodedText:
    """Encodes the first rows of a dataset, which `encode_dataset` leaves out so that a result can be judged on them."""
    held_out, _ = _held_out_and_fitted(checkpoint, dataset)
    return held_out


def _held_out_and_fitted(checkpoint: Checkpoint, dataset: Dataset) -> tuple[EncodedText, EncodedText]:
    """Splits a dataset after whole rows. Only a row that would take half of all, as a plain text is, is cut."""
    opening, rows = _encode_rows(checkpoint, dataset.documents, dataset.trust_remote_code)
    total = sum(map(len, rows))
    spare = max(total - dataset.tokens, total // _HELD_OUT_DIVISOR)
    wanted = min(dataset.held_out_tokens, spare)

    held_out: list[list[int]] = []
    count = 0
    while count < wanted:
        row = rows.pop(0)
        if count + len(row) > max(wanted, total // 2):
            rows.insert(0, row[wanted - count :])
            row = row[: wanted - count]
        held_out.append(row)
        count += len(row)
    fitted = [row for row in rows if row not in held_out]  # a data set may have a row twice
    return _EncodedRows(opening, held_out).joined(), _EncodedRows(opening, fitted).joined()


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


def _row_tokens(tokenizer: Any, documents: Sequence[Document]) -> list[list[int]]:
    rows: list[list[int]] = []
    end = tokenizer.eos_token_id
    for document in documents:
        # A chat template may have ended the last document already, perhaps with a newline after that.
        if rows and end is not None and end not in rows[-1][-2:]:
            rows[-1].append(end)
        rows.append(tokenizer(_rendered(document, tokenizer), add_special_tokens=False, verbose=False).input_ids)
    return rows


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
        template = _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), tokenizer.get_chat_template())
        return str(tokenizer.apply_chat_template(document.content, chat_template=template, tokenize=False))
    except Exception as error:  # a template raises whatever it likes
        raise InputError(f"The chat template refuses the row at {document.label}: {error}") from None
