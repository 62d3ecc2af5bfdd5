"""The side files that loaders read, each parsed as its name says: tokenizers, templates, configs and remote code."""

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from qconvert.checkpoint.allow_list import is_config
from qconvert.checkpoint.contents import Checkpoint
from qconvert.checkpoint.local_paths import public_config
from qconvert.checkpoint.side_files import side_files
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.io import limits
from qconvert.io.json_documents import Json, broken_file, parse_json, parse_object

VOCABULARY = re.compile(r"(?:tokenizer|tekken)\.json|.*vocab.*\.(?:json|txt)|.*\.(?:model(?:\.v\w+)?|tiktoken|spm)")
_OTHERS = re.compile(
    r"(?:\w+_config|config|special_tokens_map|added_tokens|chat_template|modules|model_index|config_\w+)\.json"
    r"|merges\.txt|.*\.jinja"
)
_LARGE = ("tokenizer.json", "tekken.json", "vocab.json", "modules.json")  # or not objects; parsed the quick way
_LFS_POINTER = b"version https://git-lfs"
_RESTORE = "Restore it from the model's source"


class SideDocuments:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.origin = checkpoint, checkpoint.origin
        self.files = set(side_files(checkpoint)[0])
        self._parsed: dict[str, Any] = {}

    @cached_property
    def known(self) -> list[str]:
        """All but code, which counts only where a config names it."""
        names = ((file, posixpath.basename(file)) for file in sorted(self.files))
        return [file for file, name in names if VOCABULARY.fullmatch(name) or _OTHERS.fullmatch(name)]

    def content(self, file: str) -> bytes:
        if (size := self.origin.size(file)) is None:
            raise broken_file(file, "it is a link to a file that is not there", _RESTORE)
        if size > limits.SIDE_FILE_BYTES:
            raise InputError(
                f"{self.origin.label(file)} has {size:,} bytes, past the limit of {limits.SIDE_FILE_BYTES:,}."
            )
        try:
            content = self.origin.read(file, 0, size) if size else b""
        except InputError:
            raise broken_file(file, "it cannot be read", "Correct its permissions") from None
        if content.startswith(_LFS_POINTER):
            raise broken_file(file, "it is a Git LFS pointer, not the file itself", "Run `git lfs pull`")
        return content

    def parsed(self, file: str) -> Any:
        """Raises BrokenCheckpointError. Text has plain newlines, and a SentencePiece model is its list of pieces."""
        if file not in self._parsed:
            self._parsed[file] = _parse(file, self.content(file))
        return self._parsed[file]

    def get(self, file: str) -> Any:
        """None if it is absent or broken."""
        try:
            return self.parsed(file) if file in self.files else None
        except BrokenCheckpointError:
            return None

    def settings(self, file: str) -> Json:
        return document if isinstance(document := self.get(file), dict) else {}


def _parse(file: str, content: bytes) -> Any:
    name = posixpath.basename(file)
    if not content and not name.endswith(".py"):
        raise broken_file(file, "it is empty", _RESTORE)
    if name.endswith(".json"):
        if name in _LARGE:
            return parse_json(content, file, None)
        document = parse_object(content, file)
        return public_config(document) if is_config(name) else document  # a release need not keep its source's paths
    try:
        if name.endswith(".py"):
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(content)
        if name.endswith((".txt", ".jinja")):
            return content.decode("utf-8-sig").replace("\r\n", "\n")
        # Other tokenizers go by the same names. SentencePiece's start with a piece, and that with its text.
        return _pieces(content) if content[:1] == content[2:3] == b"\n" else content
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise broken_file(file, f"it is cut short or damaged ({error})", _RESTORE) from None


def _pieces(model: bytes) -> list[str]:
    fields = list(_fields(model))
    if fields[-1][0] == 1:
        raise ValueError("the settings that follow its pieces are missing")
    return [dict(_fields(value)).get(1, b"").decode() for number, value in fields if number == 1]


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Of a protocol buffer: each one's number and bytes."""
    at = 0

    def number() -> int:
        nonlocal at
        for count, byte in enumerate(message[at : at + 10]):
            if byte < 0x80:
                digits, at = message[at : at + count + 1], at + count + 1
                return sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits)) if count else byte
        raise ValueError("it ends inside a number")

    while at < len(message):
        field, kind = divmod(number(), 8)
        size = {0: 0, 1: 8, 5: 4}.get(kind) if kind != 2 else number()
        if kind == 0:
            number()
        if size is None or at + size > len(message):
            raise ValueError("it ends inside a field")
        yield field, message[at : at + size]
        at += size
