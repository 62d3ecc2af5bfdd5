"""The record as JSON."""

import json
from collections.abc import Iterator

from qconvert.storage.documents import Json


def lines(record: Json) -> Iterator[str]:
    """Indented, but with each tensor on one line: a report may have 100,000 of them."""
    head = json.dumps({key: value for key, value in record.items() if key != "tensors"}, indent=2, allow_nan=False)
    if "tensors" not in record:
        yield head + "\n"
        return
    compact = json.JSONEncoder(allow_nan=False).encode
    yield f'{head[:-2]},\n  "tensors": ['
    for number, row in enumerate(record["tensors"]):
        yield f"{',' * bool(number)}\n    {compact(row)}"
    yield "\n  ]\n}\n"


def render(record: Json) -> str:
    return "".join(lines(record))
