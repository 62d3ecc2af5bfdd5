"""The file of --text: plain text, or a data set's rows as JSON or CSV. Any of them may be compressed."""

import bz2
import csv
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, Any

from qconvert.errors import InputError
from qconvert.inputs.dataset_rows import Document, documents_of, has_text_fields, is_turn
from qconvert.inputs.locate import Source, path_of
from qconvert.io import limits

__all__ = ["Document", "read_text"]

CHARACTERS_A_TOKEN = 32  # more than any tokenizer averages; the rest of a large file is not read
READ_STEP = 1 << 16
LINES_ABOVE_HEADER = 10  # of a table, as for a title
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_UNREAD = {
    ".parquet": "Export it as JSON Lines, as `Dataset.to_json` does",
    ".arrow": "Export it as JSON Lines, as `Dataset.to_json` does",
    ".xlsx": "Save it as CSV UTF-8",
    ".zst": "Decompress it, or use gzip",
    ".zip": "Unpack it",
    ".tar": "Unpack it",
    ".tgz": "Unpack it",
}
_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep each one's byte order mark


def read_text(path: Source, tokens: int) -> list[Document]:
    """Enough of the file's start for so many tokens. Its extension says which kind it is."""
    label = f"--text {path}"
    file_path = path_of(path)
    opener = _OPENERS.get(file_path.suffix.lower())
    kind = (file_path.with_suffix("") if opener else file_path).suffix.lower()
    if kind in _UNREAD:
        raise InputError(f"{label} is a {kind} file, which is not read. {_UNREAD[kind]}.")
    characters = tokens * CHARACTERS_A_TOKEN
    try:
        with (opener or open)(file_path, "rt", encoding="utf-8-sig") as file:
            documents = _first_documents(_documents(file, kind, label, characters), characters)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{label} cannot be read: {cause}. Name a text file.") from None
    except UnicodeError:
        raise InputError(f"{label} is not UTF-8. Save it as UTF-8 text.") from None
    if not documents:
        raise InputError(f"{label} is empty. Give some text, or leave it out to have the model write its own.")
    return documents


def _documents(file: IO[str], kind: str, label: str, characters: int) -> Iterator[Document]:
    if kind in _JSON or kind in _TABLES:
        rows = _JsonRows(file, label) if kind in _JSON else _table_rows(file, label)
        for line, row in rows:
            yield from documents_of(row, f"line {line} of {label}")
        return
    text = file.read(characters)
    if "\0" in text:
        raise InputError(f"{label} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8 text.")
    if text.strip():
        yield Document(label, text)


def _first_documents(documents: Iterable[Document], characters: int) -> list[Document]:
    first = []
    for document in documents:
        if isinstance(document.content, str):
            document = document._replace(content=document.content[:characters])
        first.append(document)
        characters -= document.characters
        if characters <= 0:
            break
    return first


def _table_rows(file: IO[str], label: str) -> Iterator[tuple[int, object]]:
    """Each row with the number of its last line. The header is the first line that names a column of text."""
    lines = iter(lambda: file.readline(limits.CONFIG_BYTES), "")
    usual_limit = csv.field_size_limit(limits.CONFIG_BYTES)
    try:
        for above, header in zip(range(LINES_ABOVE_HEADER + 1), lines, strict=False):
            for delimiter in ",\t;|":
                if has_text_fields(next(csv.reader([header], delimiter=delimiter), [])):
                    table = csv.DictReader(chain([header], lines), delimiter=delimiter, skipinitialspace=True)
                    yield from ((above + table.line_num, row) for row in table)
                    return
    except csv.Error as error:
        raise InputError(f"{label} is not valid CSV ({error}).") from None
    finally:
        csv.field_size_limit(usual_limit)
    raise InputError(f"{label} has no header with a column such as `text`. Add one, or name the file .txt.")


class _JsonRows:
    """The rows of JSON Lines or of a JSON array, each with its line number. Only as much is read as is taken."""

    def __init__(self, file: IO[str], label: str) -> None:
        self.file = file
        self.label = label
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.decoder = json.JSONDecoder(strict=False)

    def __iter__(self) -> Iterator[tuple[int, object]]:
        while character := self._next_character():
            if character == "[":
                yield from self._array()
            else:
                yield self.line, self._value()

    def _array(self) -> Iterator[tuple[int, object]]:
        """Its members are rows, unless they are the turns of one conversation."""
        first_line = self.line
        turns = []
        self._advance(self.position + 1)
        while self._next_character() != "]":
            line = self.line
            member = self._value()
            if is_turn(member):
                turns.append(member)
            else:
                yield line, member
        self._advance(self.position + 1)
        if turns:
            yield first_line, turns

    def _next_character(self) -> str:
        """The first after any spaces and commas, or nothing at the end of the file."""
        while True:
            separators = _SEPARATORS.match(self.buffer, self.position)
            assert separators
            self._advance(separators.end())
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _value(self) -> object:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                # Only an error on the buffer's last line can come from a row that has not been read to its end.
                is_cut = error.msg.startswith("Unterminated") or self.buffer.find("\n", error.pos) < 0
                if not (is_cut and self._read_more()):
                    raise self._invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error)) from None
            else:
                self._advance(end)
                return value

    def _invalid(self, cause: str) -> InputError:
        return InputError(f"The row at line {self.line} of {self.label} is not valid JSON ({cause}). Correct it.")

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Doubles what is held of the present row. Returns False at the end of the file."""
        held = self.buffer[self.position :]
        if len(held) >= limits.CONFIG_BYTES:
            place = f"The row at line {self.line} of {self.label}"
            raise InputError(f"{place} is past the limit of {limits.CONFIG_BYTES:,} characters.")
        more = self.file.read(min(max(len(held), READ_STEP), limits.CONFIG_BYTES - len(held)))
        self.buffer = held + more
        self.position = 0
        return bool(more)
