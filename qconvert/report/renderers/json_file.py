"""The record as JSON."""

import json
from collections.abc import Iterator

from qconvert.io.json_documents import Json

ROWS_AT_ONCE = 1000  # that one call of the encoder takes


def lines(record: Json) -> Iterator[str]:
    """Yields the text in pieces. It is indented, but with each tensor on one line, since there may be 100,000."""
    without_tensors = {key: value for key, value in record.items() if key != "tensors"}
    head = json.dumps(without_tensors, indent=2, allow_nan=False)
    if "tensors" not in record:
        yield head + "\n"
        return
    rows = record["tensors"]
    yield head.removesuffix("\n}") + ',\n  "tensors": ['
    for start in range(0, len(rows), ROWS_AT_ONCE):
        separator = "," if start else ""
        yield f"{separator}\n    {_one_row_a_line(rows[start : start + ROWS_AT_ONCE])}"
    yield "\n  ]\n}\n"


def _one_row_a_line(rows: list[Json]) -> str:
    """Encodes rows that each start with a name, without the brackets of their list."""
    text = json.dumps(rows, allow_nan=False, check_circular=False)[1:-1]
    # A quote inside a string is escaped, so this text stands only between rows.
    return text.replace('}, {"name": ', '},\n    {"name": ')


def render(record: Json) -> str:
    """Returns the text of the JSON file."""
    return "".join(lines(record))
