"""The side files that loaders read, each parsed as its name says: tokenizers, templates, configs and remote code."""

import ast
import posixpath
import re
import warnings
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


def _pieces(content: bytes) -> list[str]:
    """Returns the pieces of a SentencePiece model, in the order of their ids. Raises ValueError if it is damaged."""
    # The library's processor would not do: it loads a file that is cut short between two pieces.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        raise ValueError("it is not a whole SentencePiece model") from None
    if not (model.HasField("trainer_spec") or model.HasField("normalizer_spec")):
        raise ValueError("the settings that follow its pieces are missing")
    pieces = [entry.piece for entry in model.pieces]
    if not all(isinstance(piece, str) for piece in pieces):  # protobuf gives bytes for what it cannot decode
        raise ValueError("a piece is not UTF-8")
    return pieces
