"""Writing reports, each in the form that its extension names."""

import os
import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path

from qconvert.errors import InputError
from qconvert.storage.destination import existing_parent
from qconvert.storage.documents import Json
from qconvert.storage.sides import REPORT_FILE

RENDERERS = {".json": "json_file", ".md": "markdown", ".xml": "junit", ".csv": "csv_file", ".html": "html_page"}
# How each form begins, by which an earlier report is known and may be replaced.
_BEGINNING = re.compile(
    rb'\A\{\s*"schema_version"|\A## qconvert |name="qconvert\.|\Aname,(?:scheme,shape|passed,layout),|<title>qconvert '
)


def check_reports(paths: Sequence[Path], inputs: Iterable[Path], protected: Iterable[Path] = ()) -> None:
    """Refuse, before any work, a report that could not be written or that would replace a file of a model."""
    if not paths:
        return
    folders = [(path.parent if path.suffix == ".json" else path).resolve() for path in inputs]
    taken = {os.path.realpath(path) for path in (*protected, *(path.parent / "config.json" for path in folders))}
    for path in paths:
        if path.suffix.lower() not in RENDERERS:
            raise InputError(f"--report {path}: the extension names the form. Use one of {', '.join(RENDERERS)}.")
        among_inputs = any(path.parent.resolve().is_relative_to(folder) for folder in folders) and path.is_file()
        if os.path.realpath(path) in taken or (among_inputs and not _is_report(path)):
            raise InputError(f"--report {path} would replace a file in the model's folder. Choose another name.")
        parent = existing_parent(path)
        if path.is_dir() or not parent.is_dir() or not os.access(path if path.exists() else parent, os.W_OK):
            raise InputError(f"--report {path} cannot be written. Choose another place.")


def _is_report(path: Path) -> bool:
    """Whether --report wrote it. An output's own record is part of the model."""
    with path.open("rb") as file:
        start = file.read(512)
    return path.name != REPORT_FILE and (not start or _BEGINNING.search(start) is not None)


def write_reports(record: Json, paths: Sequence[Path]) -> None:
    for path in paths:
        text = import_module(f"qconvert.report.{RENDERERS[path.suffix.lower()]}").render(record)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")
