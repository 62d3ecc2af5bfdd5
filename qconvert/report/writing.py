"""Writing reports, each in the form that its extension names."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from qconvert.checkpoint.contents import is_weights
from qconvert.checkpoint.side_files import REPORT_FILE
from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.io.paths import is_same, lies_in
from qconvert.output.destination import existing_parent

# By extension, the module in `renderers/`. Each is imported only when it is needed.
RENDERERS = {".json": "json_file", ".md": "markdown", ".xml": "junit", ".csv": "csv_file", ".html": "html_page"}
# How each form begins, by which an earlier report is known and may be replaced.
_BEGINNING = re.compile(
    rb'\A\{\s*"schema_version"|\A## qconvert |name="qconvert\.|\Aname,(?:scheme,shape|passed,layout),|<title>qconvert '
)
_BEGINNING_BYTES = 512


def check_reports(paths: Sequence[Path], inputs: Iterable[Path], protected: Iterable[Path] = ()) -> None:
    """Refuses, before any work, a report that could not be written or that would replace an input.

    `inputs` are files and folders that are read. `protected` are further files, such as the output's.
    """
    if not paths:
        return
    inputs = list(inputs)
    configs = [path.parent / "config.json" for path in inputs if is_weights(path.name)]
    protected_files = [*inputs, *protected, *configs]
    input_folders = [path.resolve() for path in inputs if os.path.isdir(path)]
    input_folders += [path.parent.resolve() for path in inputs if _stands_for_its_folder(path)]
    for path in paths:
        _check_report(path, protected_files, input_folders)


def _check_report(path: Path, protected_files: Sequence[Path], input_folders: Sequence[Path]) -> None:
    if path.suffix.lower() not in RENDERERS:
        raise InputError(f"--report {path}: the extension names the form. Use one of {', '.join(RENDERERS)}.")
    if any(is_same(path, file) for file in protected_files):
        raise InputError(f"--report {path} would replace a file that this run reads or writes. Choose another name.")
    if path.is_file() and not _is_report(path) and any(_belongs_to(path, folder) for folder in input_folders):
        raise InputError(f"--report {path} would replace a file in the folder of an input. Choose another name.")
    if not _is_writable(path):
        raise InputError(f"--report {path} cannot be written. Choose another place.")


def _is_writable(path: Path) -> bool:
    """Whether a file can be written at this path, once any missing folders have been made."""
    parent = existing_parent(path)
    if path.is_dir() or not parent.is_dir():
        return False
    return os.access(path if path.exists() else parent, os.W_OK)


def _stands_for_its_folder(path: Path) -> bool:
    """Whether naming this file makes a command read those beside it."""
    return path.name.endswith(("config.json", ".index.json", ".bin")) or path.name.startswith("adapter_model.")


def _belongs_to(file: Path, folder: Path) -> bool:
    """Whether the file lies in the folder, or is linked with a file that does."""
    if lies_in(file.parent.resolve(), folder) or lies_in(file.resolve(), folder):
        return True
    return any(is_same(file, other) for other in folder.glob("*"))


def _is_report(path: Path) -> bool:
    """Whether --report wrote this file. The record that an output stores is part of the model, so it is no report."""
    with path.open("rb") as file:
        start = file.read(_BEGINNING_BYTES)
    return path.name != REPORT_FILE and (not start or _BEGINNING.search(start) is not None)


def write_reports(record: Json, paths: Sequence[Path]) -> None:
    """Renders the record to each path, making any missing folders. `check_reports` must have passed the paths."""
    for path in paths:
        renderer = import_module(f"qconvert.report.renderers.{RENDERERS[path.suffix.lower()]}")
        text = renderer.render(record)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")


def write_refusal(record: Json, paths: Sequence[Path], inputs: Sequence[Path], outputs: Sequence[Path]) -> None:
    """Writes each report of a refused run that can be written safely. The refusal itself is the error to raise."""
    for path in paths:
        with suppress(InputError, OSError):
            check_reports([path], inputs)
            if not any(lies_in(path.resolve(), output.resolve()) for output in outputs):
                write_reports(record, [path])
