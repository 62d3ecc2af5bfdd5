"""Writing reports, each in the form that its extension names."""

import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path

from qconvert.checkpoint.checkpoint import Checkpoint
from qconvert.checkpoint.documents import Json
from qconvert.checkpoint.origin import Folder
from qconvert.errors import InputError

RENDERERS = {".json": "json_file", ".md": "markdown", ".xml": "junit", ".csv": "csv_file", ".html": "html_page"}


def check_reports(paths: Sequence[Path], inputs: Iterable[Checkpoint], protected: Iterable[Path] = ()) -> None:
    """Refuse, before any work, a report that could not be written or that would replace a file of a model."""
    if not paths:
        return
    taken = {os.path.realpath(path) for path in protected}
    for checkpoint in inputs:
        if isinstance(origin := checkpoint.origin, Folder):
            files = [checkpoint.config_file] if checkpoint.is_file else origin.files
            taken |= {os.path.realpath(origin.path / file) for file in files if file}
    for path in paths:
        if path.suffix.lower() not in RENDERERS:
            raise InputError(f"--report {path}: the extension names the form. Use one of {', '.join(RENDERERS)}.")
        if os.path.realpath(path) in taken:
            raise InputError(f"--report {path} would replace a file in the model's folder. Choose another name.")
        parent = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not parent.is_dir() or not os.access(path if path.exists() else parent, os.W_OK):
            raise InputError(f"--report {path} cannot be written. Choose another place.")


def write_reports(record: Json, paths: Sequence[Path]) -> None:
    for path in paths:
        text = import_module(f"qconvert.report.{RENDERERS[path.suffix.lower()]}").render(record)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")
