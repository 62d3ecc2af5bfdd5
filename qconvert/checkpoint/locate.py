"""From what a user typed to a checkpoint."""

import os
from pathlib import Path

from qconvert.checkpoint.checkpoint import Checkpoint, open_file, open_folder
from qconvert.checkpoint.origin import Folder
from qconvert.errors import InputError

Source = str | os.PathLike[str]


def open_checkpoint(source: Source, revision: str | None = None) -> Checkpoint:
    path = Path(source).expanduser()
    if not os.path.exists(path):
        raise InputError(f"{source} does not exist. Name a model folder, a .safetensors file, an index or a Hub id.")
    if revision is not None:
        raise InputError(f"--revision applies to Hub ids, and {source} is a local path.")
    if path.is_dir():
        return open_folder(Folder(path))
    if not path.is_file():
        raise InputError(f"{source} is neither a folder nor a regular file.")
    if path.name.endswith(".json"):
        return open_folder(Folder(path.parent), path.name)
    return open_file(Folder(path.parent), path.name)
