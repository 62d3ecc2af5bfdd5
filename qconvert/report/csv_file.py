"""The record as CSV: a row for each tensor, for the engine that ran, and for anything else that a finding names."""

import csv
import io

from qconvert.report import text
from qconvert.report.record import STATISTICS
from qconvert.storage.documents import Json

COLUMNS = ("name", "scheme", "shape", "dtype", "parameters", "bytes", *STATISTICS, "passed", "findings")


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    if not isinstance(value, str):
        return value
    shown = text.printable(value)
    return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown


def render(record: Json) -> str:
    rows = {row["name"]: row | {"shape": text.shape(row["shape"]).replace("×", "x")} for row in record["tensors"]}
    if engine := record["summary"].get("engine"):
        rows.setdefault(engine["name"], {"name": engine["name"]})["findings"] = f"{text.engine_result(engine)}."
    for finding in record["findings"]:
        row = rows.setdefault(finding["subject"], {"name": finding["subject"]})
        said = f"{finding['severity']}: {finding['problem']}. {finding['mend']} [{finding['code']}]."
        row["findings"] = f"{row.get('findings', '')} {said}".lstrip()
        row["passed"] = row.get("passed", True) and finding["severity"] != "error"
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(COLUMNS)
    writer.writerows(
        [_cell(row.get(key, True if key == "passed" else None)) for key in COLUMNS] for row in rows.values()
    )
    return out.getvalue()
