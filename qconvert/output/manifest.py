"""The manifest: an output's own record of its files, by which --overwrite tells them from those that a user added."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from qconvert.checkpoint.contents import is_weights
from qconvert.checkpoint.side_files import REPORT_FILE
from qconvert.io import limits
from qconvert.io.json_documents import Json
from qconvert.io.json_stream import JsonStream

# The manifest's keys in the stored report.
FILES_KEY = "output_files"
DIGESTS_KEY = "output_sha256"


class Manifest(NamedTuple):
    files: set[str]
    digests: dict[str, str] | None  # the SHA-256 of each document, where the report has them


def manifest(folder: Path, files: Collection[str]) -> Json:
    """Returns the stored report's entries for an output in `folder` that has these files, and will have the report."""
    documents = sorted(file for file in files if is_document(file))
    return {
        FILES_KEY: sorted({*files, REPORT_FILE}),
        DIGESTS_KEY: {file: sha256_of(folder / file) for file in documents},
    }


def read_manifest(folder: Path) -> Manifest | None:
    """Returns the manifest in a folder's report, or None if there is no report or it has no readable manifest.

    The report is read only up to its rows, which come last and may run to many megabytes.
    """
    try:
        with (folder / REPORT_FILE).open(encoding="utf-8-sig") as report:
            head = JsonStream(report, limits.REPORT_BYTES).members_before("tensors")
        digests = dict(head[DIGESTS_KEY]) if DIGESTS_KEY in head else None
        return Manifest(set(head[FILES_KEY]), digests)
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def is_document(file: str) -> bool:
    """Returns whether a file is one whose edits are protected, such as a config, a template or a card.

    Weights, their index and the report are what --overwrite is asked to replace, however they were changed.
    """
    return not is_weights(file) and file != REPORT_FILE


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
