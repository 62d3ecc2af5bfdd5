"""The record as CSV: a row for each tensor, for the engine that ran, and for anything else that a finding names.

The record of `compare` has a row for each variant instead.
"""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from qconvert.io.json_documents import Json
from qconvert.report import variants, wording
from qconvert.report.record import STATISTICS

COLUMNS = ("name", "scheme", "shape", "dtype", "parameters", "bytes", *STATISTICS, "passed", "findings")
VARIANT_COLUMNS = (
    "name",
    "passed",
    "layout",
    "schemes",
    "bytes",
    "bits_per_weight",
    "relative_error",
    "max_relative_error",
    "kl",
    "cosine",
    "loads_in",
    "kl_stderr",
    "kl_median",
    "kl_p99",
    "kl_max",
    "ties_lowest_kl",
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def render(record: Json) -> str:
    """Returns the text of the CSV file."""
    if refusal := record.get("error"):
        return _csv_text(COLUMNS, [{"name": "checkpoint", "passed": False, "findings": refusal["message"]}])
    if record["command"] == "compare":
        return _csv_text(VARIANT_COLUMNS, _variant_rows(record["summary"]["variants"]))
    return _csv_text(COLUMNS, _subject_rows(record))


def _subject_rows(record: Json) -> Iterable[Json]:
    """Returns a row for each tensor, and then for each other subject, with its findings."""
    passed = True if wording.why_unread(record) is None else None  # a tensor that was never read has not passed
    rows: dict[str, Json] = {}
    for tensor in record["tensors"]:
        shape = wording.shape(tensor["shape"]).replace("×", "x")
        rows[tensor["name"]] = {"passed": passed, **tensor, "shape": shape}

    def row_of(name: str) -> Json:
        return rows.setdefault(name, {"name": name, "passed": passed})

    if trial := record["summary"].get("engine"):
        row_of(trial["name"])["findings"] = f"{wording.engine_result(trial)}."
    for finding in record["findings"]:
        row = row_of(finding["subject"])
        text = f"{finding['severity']}: {finding['problem']}. {finding['mend']} [{finding['code']}]."
        row["findings"] = f"{row['findings']} {text}" if "findings" in row else text
        if finding["severity"] == "error":
            row["passed"] = False
    return rows.values()


def _variant_rows(entries: Sequence[Json]) -> Iterator[Json]:
    closest_names = {variant["name"] for variant in variants.closest(entries)}
    for variant in entries:
        row: Json = variant | variant.get("logits", {})
        row["schemes"] = " ".join(variant["schemes"])
        row["loads_in"] = variants.engines_of(variant)
        if closest_names:
            row["ties_lowest_kl"] = variant["name"] in closest_names
        yield row


def _csv_text(columns: Sequence[str], rows: Iterable[Json]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for row in rows:
        writer.writerow([_cell(row.get(column)) for column in columns])
    return text.getvalue()


def _cell(value: object) -> object:
    """Puts a quote before text that starts like a formula, which a spreadsheet would otherwise run."""
    if not isinstance(value, str):
        return value
    text = wording.printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
