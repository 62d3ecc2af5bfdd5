"""The record as CSV: a row for each tensor, for the engine that ran, and for anything else that a finding names.

That of `compare` has a row for each variant.
"""

import csv
import io
from collections.abc import Iterable, Sequence

from qconvert.io.json_documents import Json
from qconvert.report import variants, wording
from qconvert.report.record import STATISTICS

COLUMNS = ("name", "scheme", "shape", "dtype", "parameters", "bytes", *STATISTICS, "passed", "findings")
VARIANT_COLUMNS = (
    *("name", "passed", "layout", "schemes", "bytes", "bits_per_weight"),
    *("relative_error", "max_relative_error", "kl", "cosine", "loads_in"),
)


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    if not isinstance(value, str):
        return value
    shown = wording.printable(value)
    return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown


def render(record: Json) -> str:
    if refusal := record.get("error"):
        row = {"name": "checkpoint", "passed": False, "findings": refusal["message"]}
        return _text(COLUMNS, [row])
    if record["command"] == "compare":
        return _text(VARIANT_COLUMNS, map(_variant, record["summary"]["variants"]))
    rows = {row["name"]: row | {"shape": wording.shape(row["shape"]).replace("×", "x")} for row in record["tensors"]}
    if engine := record["summary"].get("engine"):
        rows.setdefault(engine["name"], {"name": engine["name"]})["findings"] = f"{wording.engine_result(engine)}."
    for finding in record["findings"]:
        row = rows.setdefault(finding["subject"], {"name": finding["subject"]})
        said = f"{finding['severity']}: {finding['problem']}. {finding['mend']} [{finding['code']}]."
        row["findings"] = f"{row.get('findings', '')} {said}".lstrip()
        if finding["severity"] == "error":
            row["passed"] = False
    passed = True if wording.why_unread(record) is None else None  # a tensor that was never read has not passed
    return _text(COLUMNS, ({"passed": passed} | row for row in rows.values()))


def _variant(variant: Json) -> Json:
    words = {"schemes": " ".join(variant["schemes"]), "loads_in": variants.engines_of(variant)}
    return {**variant, **variant.get("logits", {}), **words}


def _text(columns: Sequence[str], rows: Iterable[Json]) -> str:
    out = io.StringIO()
    csv.writer(out).writerows([columns, *([_cell(row.get(key)) for key in columns] for row in rows)])
    return out.getvalue()
