"""Reads and writes the table of results in an engine's folder. `qconvert/engines/conformance.py` describes its rows."""

import json

from qconvert.engines import conformance
from qconvert.layouts.mlx import names
from qconvert.models import layer_table

HEADING = "# Written by `make engines`. Signatures are forms of a checkpoint, and runs say which of them loaded."


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def forget_tables():
    """Has the product read its generated tables afresh."""
    layer_table.rows_of.cache_clear()
    names.mlx_model.cache_clear()
    conformance.history_of.cache_clear()
    conformance.reference_runs.cache_clear()
    conformance.numbered_signature.cache_clear()


def write_lines(table, lines):
    table.write_text("\n".join(lines) + "\n")
    forget_tables()


def read_histories(table):
    """Returns all the histories of a table, by architecture."""
    architectures = [key.removeprefix("runs ") for key in layer_table.rows_of(table) if key.startswith("runs ")]
    return {name: conformance.history_of(table, name) for name in architectures}


def write_histories(table, version, histories, further_rows=()):
    """Writes a table from the history of each architecture. Signatures are numbered as they are first met."""
    lines = [HEADING, f"version\t{version}", *further_rows]
    numbers = {}
    for name, history in sorted(histories.items()):
        loaded = set()
        failed = []
        for run in history.runs:
            number = numbers.setdefault(run.signature, len(numbers))
            if run.fails_at:
                failed.append([number, run.fails_at, run.problem])
            else:
                loaded.add(number)
        lines.append("\t".join([f"runs {name}", compact(history.places), compact(sorted(loaded)), compact(failed)]))
    for signature, number in numbers.items():
        forms = sorted(" ".join(form) for form in signature.forms)
        skips = "skips" if signature.skips else "-"
        lines.append("\t".join([f"signature {number}", signature.layout, skips, *forms]))
    write_lines(table, lines)
