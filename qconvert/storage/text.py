"""The file of --text: plain text, or JSON Lines in which each line has `text` or chat `messages`."""

import json
from collections.abc import Iterator
from typing import IO, NamedTuple

from qconvert.errors import InputError
from qconvert.storage import limits
from qconvert.storage.documents import Json
from qconvert.storage.locate import Source, path_of

CHARACTERS_A_TOKEN = 32  # more than any tokenizer averages; the rest of a large file is not read
JSON_LINES = (".jsonl", ".ndjson", ".json")


class Document(NamedTuple):
    label: str
    content: str | list[Json]


def read_text(path: Source, tokens: int) -> list[Document]:
    """Enough of its start for so many tokens. Its extension says which kind it is."""
    label, most = f"--text {path}", tokens * CHARACTERS_A_TOKEN
    try:
        with path_of(path).open(encoding="utf-8-sig") as file:
            is_lines = path_of(path).suffix.lower() in JSON_LINES
            found = list(_lines(file, label, most)) if is_lines else [Document(label, file.read(most))]
    except OSError as error:
        raise InputError(f"{label} cannot be read: {error.strerror}. Name a text file.") from None
    except UnicodeError:
        raise InputError(f"{label} is not UTF-8. Save it as UTF-8 text.") from None
    if not (found := [each for each in found if each.content and str(each.content).strip()]):
        raise InputError(f"{label} is empty. Give some text, or leave it out to have the model write its own.")
    return found


def _lines(file: IO[str], label: str, most: int) -> Iterator[Document]:
    for number, line in enumerate(iter(lambda: file.readline(limits.CONFIG_BYTES), ""), 1):
        place = f"line {number} of {label}"
        if len(line) == limits.CONFIG_BYTES:
            raise InputError(f"The {place} is past the limit of {limits.CONFIG_BYTES:,} characters.")
        if line.strip():
            yield Document(place, content := _content(line, place, most))
            if (most := most - len(str(content))) <= 0:
                return


def _content(line: str, place: str, most: int) -> str | list[Json]:
    try:
        entry = json.loads(line)
        json.dumps(entry, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except (ValueError, RecursionError) as error:
        raise InputError(f"The {place} is not valid JSON ({error}). Give one object on each line.") from None
    text, messages = (entry.get(key) if isinstance(entry, dict) else None for key in ("text", "messages"))
    if isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages):
        return messages
    if not isinstance(text, str):
        raise InputError(f"The {place} has neither `text` nor a list of `messages`, each with a role.")
    return text[:most]
