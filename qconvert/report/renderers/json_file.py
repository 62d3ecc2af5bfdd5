"""The record as JSON."""

import json
from collections.abc import Iterator

from qconvert.io.json_documents import Json

ROWS_AT_ONCE = 1000  # in each piece of text that is yielded
_ROW_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False)


def lines(record: Json) -> Iterator[str]:
    """Yields the JSON in pieces. It is indented, but each tensor has one line, as a report may have 100,000 of them.

    The rows come last, so that --overwrite can read the rest of a stored report without them.
    """
    head = {key: value for key, value in record.items() if key != "tensors"}
    if "tensors" not in record:
        yield json.dumps(head, indent=2, allow_nan=False) + "\n"
        return
    without_rows = json.dumps(head | {"tensors": []}, indent=2, allow_nan=False)
    yield without_rows.removesuffix("]\n}")
    rows = record["tensors"]
    separator = "\n    "
    for start in range(0, len(rows), ROWS_AT_ONCE):
        row_lines = map(_ROW_ENCODER.encode, rows[start : start + ROWS_AT_ONCE])
        yield separator + ",\n    ".join(row_lines)
        separator = ",\n    "
    yield "\n  ]\n}\n"


def render(record: Json) -> str:
    """Returns the text of the JSON file."""
    return "".join(lines(record))
