"""The record as JSON."""

import json
from collections.abc import Iterator

from qconvert.io.json_documents import Json

ROWS_AT_ONCE = 1000


def lines(record: Json) -> Iterator[str]:
    """Indented, but with each tensor on one line: a report may have 100,000 of them."""
    head = json.dumps({key: value for key, value in record.items() if key != "tensors"}, indent=2, allow_nan=False)
    if "tensors" not in record:
        yield head + "\n"
        return
    rows = record["tensors"]
    yield f'{head[:-2]},\n  "tensors": ['
    for start in range(0, len(rows), ROWS_AT_ONCE):
        # A quote inside a string is escaped, so this text stands only between rows.
        text = json.dumps(rows[start : start + ROWS_AT_ONCE], allow_nan=False, check_circular=False)[1:-1]
        yield "," * bool(start) + "\n    " + text.replace('}, {"name": ', '},\n    {"name": ')
    yield "\n  ]\n}\n"


def render(record: Json) -> str:
    return "".join(lines(record))
