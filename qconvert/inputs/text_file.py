"""The file of --text: plain text, or a data set's rows as JSON or CSV. Any of them may be compressed."""

import bz2
import csv
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from qconvert.errors import InputError
from qconvert.inputs.dataset_rows import Document, documents_of, has_text_fields, is_turn
from qconvert.inputs.locate import Source, path_of
from qconvert.io import limits
from qconvert.io.json_stream import InvalidJsonError, JsonStream, ValueTooLongError

__all__ = ["Document", "read_text"]

CHARACTERS_A_TOKEN = 32  # more than any tokenizer averages; the rest of a large file is not read
LINES_ABOVE_HEADER = 10  # of a table, as for a title
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_DELIMITERS = (",", "\t", ";", "|")
# What to do with each kind of file that is not read.
_UNREAD = {
    ".parquet": "Export it as JSON Lines, as `Dataset.to_json` does",
    ".arrow": "Export it as JSON Lines, as `Dataset.to_json` does",
    ".xlsx": "Save it as CSV UTF-8",
    ".zst": "Decompress it, or use gzip",
    ".zip": "Unpack it",
    ".tar": "Unpack it",
    ".tgz": "Unpack it",
}

NumberedRow = tuple[int, object]  # a line number, and the row there


def read_text(path: Source, tokens: int) -> list[Document]:
    """Returns enough documents from a file's start for so many tokens. Its extension says which kind it is."""
    label = f"--text {path}"
    file_path = path_of(path)
    kind = file_path.suffix.lower()
    opener = _OPENERS.get(kind, open)
    if kind in _OPENERS:
        kind = file_path.with_suffix("").suffix.lower()
    if kind in _UNREAD:
        raise InputError(f"{label} is a {kind} file, which is not read. {_UNREAD[kind]}.")
    characters = tokens * CHARACTERS_A_TOKEN
    try:
        with opener(file_path, "rt", encoding="utf-8-sig") as file:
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
    """Yields a document for each row of a data set, or one document with the start of a plain text."""
    if kind in _JSON or kind in _TABLES:
        rows = _json_rows(file, label) if kind in _JSON else _table_rows(file, label)
        for line, row in rows:
            yield from documents_of(row, f"line {line} of {label}")
        return
    text = file.read(characters)
    if "\0" in text:
        raise InputError(f"{label} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8 text.")
    if text.strip():
        yield Document(label, text)


def _first_documents(documents: Iterable[Document], characters: int) -> list[Document]:
    """Takes documents until they hold so many characters. The last is cut to fit, unless it is a chat."""
    first = []
    for document in documents:
        if isinstance(document.content, str):
            document = document._replace(content=document.content[:characters])
        first.append(document)
        characters -= document.characters
        if characters <= 0:
            break
    return first


def _table_rows(file: IO[str], label: str) -> Iterator[NumberedRow]:
    """Yields each row with the number of its last line. The header is the first line that names a column of text."""
    lines = iter(lambda: file.readline(limits.CONFIG_BYTES), "")
    usual_limit = csv.field_size_limit(limits.CONFIG_BYTES)
    try:
        for lines_above, line in enumerate(islice(lines, LINES_ABOVE_HEADER + 1)):
            delimiter = _header_delimiter(line)
            if delimiter is None:
                continue
            table = csv.DictReader(chain([line], lines), delimiter=delimiter, skipinitialspace=True)
            for row in table:
                yield lines_above + table.line_num, row
            return
    except csv.Error as error:
        raise InputError(f"{label} is not valid CSV ({error}).") from None
    finally:
        csv.field_size_limit(usual_limit)
    raise InputError(f"{label} has no header with a column such as `text`. Add one, or name the file .txt.")


def _header_delimiter(line: str) -> str | None:
    """Returns the delimiter under which a line names a column of text, or None if the line is no such header."""
    for delimiter in _DELIMITERS:
        columns = next(csv.reader([line], delimiter=delimiter), [])
        if has_text_fields(columns):
            return delimiter
    return None


def _json_rows(file: IO[str], label: str) -> Iterator[NumberedRow]:
    """Yields the rows of JSON Lines or of a JSON array with their line numbers. Only as much is read as is taken."""
    stream = JsonStream(file, limits.CONFIG_BYTES)
    try:
        while stream.peek():
            line = stream.line
            if stream.take("["):
                yield from _array_rows(stream)
            else:
                yield line, stream.value()
    except InvalidJsonError as error:
        place = f"The row at line {stream.line} of {label}"
        raise InputError(f"{place} is not valid JSON ({error}). Correct it.") from None
    except ValueTooLongError:
        place = f"The row at line {stream.line} of {label}"
        raise InputError(f"{place} is past the limit of {limits.CONFIG_BYTES:,} characters.") from None


def _array_rows(stream: JsonStream) -> Iterator[NumberedRow]:
    """Yields the members of an array that has just been opened. Those that are turns make one row, a conversation."""
    first_line = stream.line
    turns = []
    while not stream.take("]"):
        line = stream.line
        member = stream.value()
        if is_turn(member):
            turns.append(member)
        else:
            yield line, member
    if turns:
        yield first_line, turns
