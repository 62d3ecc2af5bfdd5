"""From what a user typed to a checkpoint."""

import os
from pathlib import Path

from qconvert.checkpoint import gguf
from qconvert.checkpoint.contents import Checkpoint
from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.checkpoint.opening import open_file, open_folder
from qconvert.checkpoint.pickled import PickledFolder, is_pickled, safetensors_name
from qconvert.errors import InputError
from qconvert.io.origin import Folder

Source = str | os.PathLike[str]


def path_of(path: Source) -> Path:
    """Returns a path that the user gave, with `~` expanded."""
    if not os.fspath(path).strip():  # which Path would take for the current folder
        raise InputError("A path is empty, as when a shell variable is not set. Name a file or a folder.")
    return Path(os.path.expanduser(path))


def on_hub(source: Source) -> tuple[str, str] | None:
    """Returns a Hub repository and a path inside it that may be empty, or None if this is or may be a local path."""
    # A Path has lost any leading "./", so only text can be a Hub id.
    if not isinstance(source, str) or os.path.lexists(path_of(source)):
        return None
    words = source.split("/", 2)
    repository = "/".join(words[:2])
    if not is_hub_id(repository):
        return None
    if len(words) == 2:
        return repository, ""
    organization, _, rest = words
    path = rest.rstrip("/")
    if not path or os.path.lexists(organization):
        return None
    return repository, path


def open_checkpoint(source: Source, revision: str | None = None) -> Checkpoint:
    """Opens a model folder, a safetensors file, an index, a config, a pickle or a Hub id, and reads its headers."""
    path = path_of(source)
    # A Hub id may end in ".gguf" too, but a path inside a repository has more slashes.
    if gguf.is_gguf(path.name) and (path.is_file() or str(source).count("/") > 1) and not path.is_dir():
        raise gguf.input_error(str(source))
    hub_location = on_hub(source)
    if hub_location:
        from qconvert.hub.download import open_repository

        repository, path_inside = hub_location
        return open_repository(repository, path_inside, revision)
    if not os.path.exists(path):
        raise InputError(f"{source} does not exist. Name a model folder, a .safetensors file, an index or a Hub id.")
    if revision is not None:
        raise InputError(f"--revision applies to Hub ids, and {source} is a local path.")
    if path.is_dir():
        return open_folder(_origin_for(path))
    if not path.is_file():
        raise InputError(f"{source} is neither a folder nor a regular file.")
    return _open_from_file(path)


def _open_from_file(path: Path) -> Checkpoint:
    """Opens the checkpoint that a local file stands for."""
    translated_name = safetensors_name(path.name)
    if translated_name:  # a pickle stands for its folder, since only the config tells what is tied
        index_file = translated_name if translated_name.endswith(".json") else None
        return open_folder(PickledFolder(path.parent), index_file)
    if path.name == "config.json":
        return open_folder(_origin_for(path.parent))
    if path.name.endswith(".json"):
        return open_folder(Folder(path.parent), index_file=path.name)
    return open_file(Folder(path.parent), path.name)


def _origin_for(path: Path) -> Folder:
    folder = Folder(path)
    return PickledFolder(path) if is_pickled(folder) else folder
