"""From what a user typed to a checkpoint."""

import os
from pathlib import Path

from qconvert.checkpoint import gguf
from qconvert.checkpoint.contents import Checkpoint
from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.checkpoint.opening import open_file, open_folder
from qconvert.checkpoint.pickled import PickledFolder, is_pickled, shown_as
from qconvert.errors import InputError
from qconvert.io.origin import Folder

Source = str | os.PathLike[str]


def path_of(path: Source) -> Path:
    if not os.fspath(path).strip():  # which Path would take for the current folder
        raise InputError("A path is empty, as when a shell variable is not set. Name a file or a folder.")
    return Path(os.path.expanduser(path))


def on_hub(source: Source) -> tuple[str, str] | None:
    """A repository, and a path inside it that may be empty. Whatever is or may be a local path is not there."""
    # A Path has lost any leading "./", so only text can be a Hub id.
    if not isinstance(source, str) or os.path.lexists(path_of(source)):
        return None
    words = source.split("/", 2)
    name, path = "/".join(words[:2]), "".join(words[2:]).rstrip("/")
    return (name, path) if is_hub_id(name) and not (words[2:] and (not path or os.path.lexists(words[0]))) else None


def open_checkpoint(source: Source, revision: str | None = None) -> Checkpoint:
    path = path_of(source)
    if gguf.is_gguf(path.name) and (path.is_file() or str(source).count("/") > 1) and not path.is_dir():
        raise gguf.unread(str(source))
    if place := on_hub(source):
        from qconvert.hub.download import open_repository

        return open_repository(*place, revision)
    if not os.path.exists(path):
        raise InputError(f"{source} does not exist. Name a model folder, a .safetensors file, an index or a Hub id.")
    if revision is not None:
        raise InputError(f"--revision applies to Hub ids, and {source} is a local path.")
    if path.is_dir():
        return open_folder(_folder(path))
    if not path.is_file():
        raise InputError(f"{source} is neither a folder nor a regular file.")
    if shown := shown_as(path.name):  # a pickle stands for its folder, since only the config tells what is tied
        return open_folder(PickledFolder(path.parent), shown if shown.endswith(".json") else None)
    if path.name == "config.json":
        return open_folder(_folder(path.parent))
    if path.name.endswith(".json"):
        return open_folder(Folder(path.parent), path.name)
    return open_file(Folder(path.parent), path.name)


def _folder(path: Path) -> Folder:
    return PickledFolder(path) if is_pickled(folder := Folder(path)) else folder
