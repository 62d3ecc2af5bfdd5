"""The record as JSON."""

import json

from qconvert.checkpoint.documents import Json


def render(record: Json) -> str:
    """Indented, but with each tensor on one line: a report may have 100,000 of them."""
    compact = json.JSONEncoder(allow_nan=False).encode
    head = json.dumps({key: value for key, value in record.items() if key != "tensors"}, indent=2, allow_nan=False)
    if "tensors" not in record:
        return head + "\n"
    rows = ",".join(f"\n    {compact(row)}" for row in record["tensors"])
    return f'{head[:-2]},\n  "tensors": [{rows}\n  ]\n}}\n'
