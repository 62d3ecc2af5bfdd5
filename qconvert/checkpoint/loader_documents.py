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
from qconvert.checkpoint.side_files import sort_files
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.io import limits
from qconvert.io.json_documents import Json, broken_file, lfs_pointer_error, parse_json, parse_object

VOCABULARY = re.compile(r"(?:tokenizer|tekken)\.json|.*vocab.*\.(?:json|txt)|.*\.(?:model(?:\.v\w+)?|tiktoken|spm)")
_OTHER_DOCUMENT = re.compile(
    r"(?:\w+_config|config|special_tokens_map|added_tokens|chat_template|modules|model_index|config_\w+)\.json"
    r"|merges\.txt|.*\.jinja"
)
# These are large, or are not objects, so they are parsed with no check of their keys or their depth.
_UNCHECKED_JSON = ("tokenizer.json", "tekken.json", "vocab.json", "modules.json")
_LFS_POINTER = b"version https://git-lfs"
_FIRST_FIELD = b"\n"  # the tag of field 1 in a protocol buffer, where that field has a length
_RESTORE = "Restore it from the model's source"


class SideDocuments:
    """A checkpoint's side files, each of which is read and parsed when it is first asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.origin = checkpoint.origin
        self._parsed: dict[str, Any] = {}

    @cached_property
    def files(self) -> set[str]:
        """Every side file that a conversion would copy."""
        return set(sort_files(self.checkpoint).copies)

    @cached_property
    def known(self) -> list[str]:
        """The side files that loaders find by name. Code is not among them: it counts only where a config names it."""
        return [file for file in sorted(self.files) if _is_loader_document(posixpath.basename(file))]

    def content(self, file: str) -> bytes:
        """Returns a file's bytes, and raises if it is absent, unreadable, too large or a Git LFS pointer."""
        size = self.origin.size(file)
        if size is None:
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
            raise lfs_pointer_error(file)
        return content

    def parsed(self, file: str) -> Any:
        """Returns a file as its name says to parse it, or raises BrokenCheckpointError.

        Text has plain newlines, code is a syntax tree, and a SentencePiece model is its list of pieces.
        """
        if file not in self._parsed:
            self._parsed[file] = _parse(file, self.content(file))
        return self._parsed[file]

    def get(self, file: str) -> Any:
        """Returns a side file parsed, or None if it is absent or broken."""
        if file not in self.files:
            return None
        try:
            return self.parsed(file)
        except BrokenCheckpointError:
            return None

    def settings(self, file: str) -> Json:
        """Returns the JSON object in a side file, or an empty one if the file is absent or broken."""
        document = self.get(file)
        return document if isinstance(document, dict) else {}


def _is_loader_document(name: str) -> bool:
    return bool(VOCABULARY.fullmatch(name) or _OTHER_DOCUMENT.fullmatch(name))


def _parse(file: str, content: bytes) -> Any:
    name = posixpath.basename(file)
    if not content and not name.endswith(".py"):
        raise broken_file(file, "it is empty", _RESTORE)
    if name.endswith(".json"):
        return _parse_json_file(file, content)
    try:
        if name.endswith(".py"):
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(content)
        if name.endswith((".txt", ".jinja")):
            return content.decode("utf-8-sig").replace("\r\n", "\n")
        return _pieces(content) if _is_sentencepiece(content) else content
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise broken_file(file, f"it is cut short or damaged ({error})", _RESTORE) from None


def _parse_json_file(file: str, content: bytes) -> Any:
    name = posixpath.basename(file)
    if name in _UNCHECKED_JSON:
        return parse_json(content, file, build=None)
    document = parse_object(content, file)
    if is_config(name):
        return public_config(document)  # a release need not keep its source's paths
    return document


def _is_sentencepiece(content: bytes) -> bool:
    """Returns whether a file starts as a SentencePiece model does. Other tokenizers go by the same names."""
    # The model's first field is a piece, and after the piece's length comes its own first field, the text.
    return content[:1] == _FIRST_FIELD and content[2:3] == _FIRST_FIELD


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
