"""From what a user typed to a checkpoint."""

import os
import re
from pathlib import Path

from qconvert.errors import InputError
from qconvert.storage.checkpoint import Checkpoint
from qconvert.storage.opening import open_file, open_folder
from qconvert.storage.origin import Folder

Source = str | os.PathLike[str]
_NAME = r"\w(?:[\w.-]{0,94}\w)?"


def path_of(path: Source) -> Path:
    if not os.fspath(path).strip():  # which Path would take for the current folder
        raise InputError("A path is empty, as when a shell variable is not set. Name a file or a folder.")
    return Path(os.path.expanduser(path))


def is_hub_id(text: str) -> bool:
    """By the Hub's rules for org/name, less what is plainly a file's name."""
    well_formed = re.fullmatch(f"{_NAME}/{_NAME}", text, re.ASCII) and not re.search(r"--|\.\.", text)
    return bool(well_formed) and not text.endswith((".git", ".json", ".safetensors"))


def open_checkpoint(source: Source, revision: str | None = None) -> Checkpoint:
    path = path_of(source)
    # A Path has lost any leading "./", so only text can be a Hub id.
    if isinstance(source, str) and is_hub_id(source) and not os.path.lexists(path):
        from qconvert.storage.hub import open_repository

        return open_repository(source, revision)
    if not os.path.exists(path):
        raise InputError(f"{source} does not exist. Name a model folder, a .safetensors file, an index or a Hub id.")
    if revision is not None:
        raise InputError(f"--revision applies to Hub ids, and {source} is a local path.")
    if path.is_dir():
        return open_folder(Folder(path))
    if not path.is_file():
        raise InputError(f"{source} is neither a folder nor a regular file.")
    if path.name.endswith(".json"):
        return open_folder(Folder(path.parent), None if path.name == "config.json" else path.name)
    return open_file(Folder(path.parent), path.name)
