"""Comparing paths and listing folders, in ways that hold on a Mac's filesystems too."""

import os
from pathlib import Path

_FINDER_SETTINGS = ".DS_Store"
_ATTRIBUTES_PREFIX = "._"


def lies_in(path: Path, folder: Path) -> bool:
    """Returns whether a path is the folder, or lies below it. Neither has to exist.

    What does exist is compared by identity, since one folder may have several names: under a bind mount, or where the
    filesystem ignores case, as a Mac's does.
    """
    if path.is_relative_to(folder):
        return True
    if not os.path.exists(folder):
        return any(
            place.name == folder.name and is_same(place.parent, folder.parent) for place in (path, *path.parents)
        )
    return any(is_same(place, folder) for place in (path, *path.parents))


def is_same(first: Path, second: Path) -> bool:
    """Returns whether two paths name one file, even through a symbolic or hard link, or before it has been written."""
    if os.path.exists(first) and os.path.exists(second):
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def is_litter(name: str) -> bool:
    """Returns whether macOS makes a file of this name unasked.

    Finder leaves its settings in a folder that it has shown. On exFAT, on a share or in an archive, a file's attributes
    lie beside it as `._NAME`, which the system moves and deletes with the file.
    """
    return name == _FINDER_SETTINGS or name.startswith(_ATTRIBUTES_PREFIX)


def names_in(folder: Path) -> list[str]:
    """Returns the sorted names in a folder, without litter."""
    return sorted(name for name in os.listdir(folder) if not is_litter(name))
