"""What --overwrite keeps of a folder: the files that are no part of the checkpoint in it, and its permissions."""

import json
import math
import os
import posixpath
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX, has_loader_name
from qconvert.checkpoint.side_files import QUANTIZATION_FILES, REPORT_FILE
from qconvert.errors import InputError
from qconvert.io.paths import is_litter
from qconvert.io.system import sync
from qconvert.output.manifest import is_document, read_manifest, sha256_of
from qconvert.output.reserved_names import CONFIGS, STAGE_SUFFIX, VOLUME_FOLDERS

CLOCK_SLACK_NS = 2 * 10**9  # files of one copy or download get times this far apart
_SAME_OWNER = -1  # as `os.chown` spells it
# What loaders would pair with the new weights: tokenizers, templates, processors' configs and remote code.
_SIDE_FILE = re.compile(
    r"(tokenizer|tekken|vocab|merges|added_tokens|special_tokens_map|chat_template|modules)\b.*|config_\w+\.json"
    r"|.*(_config\.json|\.model|\.tiktoken|\.jinja)|(modeling|configuration|tokenization|\w*processing)_\w+\.py"
)


def added_files(folder: Path, new_files: Collection[str]) -> list[str]:
    """Returns the files, links and empty folders that stay when an output of `new_files` replaces a folder's model.

    Raises if that would lose something of the user's: a file that is in the way, or an edit to one that is replaced.
    """
    present = _list_recursively(folder)
    manifest = read_manifest(folder)
    if manifest is None:
        added = _added_by_name(folder, present, set(new_files))
        digests = None
    else:
        added = [file for file in present if file not in manifest.files]
        _refuse_clashes(folder, added, set(new_files))
        digests = manifest.digests
    replaced = sorted(set(present) - set(added))
    _refuse_edits(folder, replaced, digests)
    return added


def _list_recursively(folder: Path) -> list[str]:
    """Returns the relative path of every file, link and empty folder under a folder that is ours or the user's."""
    entries = []
    for path in sorted(folder.iterdir()):
        if path.name in (STAGE_SUFFIX, *VOLUME_FOLDERS) or is_litter(path.name):
            continue
        children = _list_recursively(path) if _is_folder(path) else []
        if children:
            entries += [f"{path.name}/{child}" for child in children]
        else:
            entries.append(path.name)
    return entries


def _refuse_clashes(folder: Path, added: Iterable[str], new_files: set[str]) -> None:
    """Raises if a file that the user added cannot stay beside the new output."""
    new_folders: set[str] = set()
    for file in new_files:
        new_folders.update(_parents(file))
    for file in added:
        is_displaced = file in new_files or not new_files.isdisjoint(_parents(file))
        would_be_loaded = "/" not in file and _is_loaded(file)
        blocks_new_folder = file in new_folders and not _is_folder(folder / file)
        if is_displaced or would_be_loaded or blocks_new_folder:
            raise _in_the_way(folder / file, "was added to the earlier output, and clashes with the new one")


def _parents(file: str) -> list[str]:
    return [parent.as_posix() for parent in Path(file).parents]


def _added_by_name(folder: Path, present: list[str], new_files: set[str]) -> list[str]:
    """Returns the user's files in a folder with no manifest, such as another tool's output or an earlier version's.

    Whatever loaders read is taken to be the checkpoint's. Raises for a file that could be either.
    """
    top_weights = [file for file in present if file.endswith(SUFFIX) and "/" not in file]
    replaceable = {*new_files, *CONFIGS, *QUANTIZATION_FILES}
    replaceable.update(file for file in present if _is_loaded(file))
    if len(top_weights) == 1:
        replaceable.update(top_weights)
    for file in present:
        if file.endswith(INDEX_SUFFIX):
            replaceable |= _indexed_shards(folder, file)

    # Side files were copied before the report was written, so one that changed later may be the user's.
    report_time = (folder / REPORT_FILE).lstat().st_ctime_ns if REPORT_FILE in present else math.inf
    added = []
    for file in present:
        if file in replaceable:
            continue
        if file not in top_weights and not _is_side_file(posixpath.basename(file)):
            added.append(file)
        elif file in top_weights or (folder / file).lstat().st_ctime_ns > report_time:
            raise _in_the_way(folder / file, "may be yours, or a stale part of the earlier output that loaders read")
    return added


def _indexed_shards(folder: Path, index: str) -> set[str]:
    """Returns the files that an index names, or none if it is malformed."""
    index_folder = posixpath.dirname(index)
    try:
        weight_map = json.loads((folder / index).read_bytes())["weight_map"]
        return {posixpath.normpath(posixpath.join(index_folder, shard)) for shard in set(weight_map.values())}
    except (ValueError, LookupError, TypeError, AttributeError):
        return set()


def _refuse_edits(folder: Path, files: Collection[str], digests: Mapping[str, str] | None) -> None:
    """Raises if a document among these files was edited after the output was written.

    With no digests, as in another tool's output or an earlier version's, an edit shows as a time after the weights'.
    """
    regular_files = [file for file in files if (folder / file).is_file() and not (folder / file).is_symlink()]
    times = {file: (folder / file).stat().st_mtime_ns for file in regular_files}
    weight_times = [time for file, time in times.items() if not is_document(file)]
    output_time = max(weight_times, default=math.inf)
    for file in filter(is_document, regular_files):
        if digests is None:
            is_edited = times[file] > output_time + CLOCK_SLACK_NS
        else:
            is_edited = sha256_of(folder / file) != digests.get(file)
        if is_edited:
            raise InputError(
                f"{folder / file} was edited after it was written, so --overwrite will not replace it. Move it away "
                "(into the source, for the edits to travel), or choose another -o."
            )


def _is_loaded(file: str) -> bool:
    """Returns whether a file is an index, or weights under a name that loaders look for."""
    if file.endswith(INDEX_SUFFIX):
        return True
    return file.endswith(SUFFIX) and has_loader_name(posixpath.basename(file))


def _is_side_file(name: str) -> bool:
    return name in CONFIGS or name in QUANTIZATION_FILES or _SIDE_FILE.fullmatch(name) is not None


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _in_the_way(path: Path, why: str) -> InputError:
    return InputError(f"{path} {why}, so --overwrite will not delete it. Move it away, or choose another -o.")


def carry_over(old: Path, files: Iterable[str], new: Path) -> None:
    """Gives the new output these files of the old one, and gives its folders the old ones' owners and modes.

    Files are linked and not moved, so that the old output stays whole until the new one has taken its place.
    """
    for file in files:
        (new / file).parent.mkdir(parents=True, exist_ok=True)
        if _is_folder(old / file):
            (new / file).mkdir(exist_ok=True)
        elif os.path.lexists(new / file):  # the filesystem ignores case, and the new output has this name in another
            raise _in_the_way(old / file, "was added to the earlier output, and clashes with the new one")
        else:
            _link_or_copy(old / file, new / file)
    for parent, _, _ in os.walk(new, topdown=False):
        new_folder = Path(parent)
        sync(new_folder)
        old_folder = old / new_folder.relative_to(new)
        if _is_folder(old_folder):
            _copy_permissions(old_folder, new_folder)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:  # some filesystems have no hard links, and Linux makes none to another user's file
        shutil.copy2(source, destination, follow_symlinks=False)
        if not destination.is_symlink():
            sync(destination)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copies a folder's group, owner and mode, as far as this user may."""
    for owner in (_SAME_OWNER, source.stat().st_uid):  # the group alone first, since only root may give a folder away
        with suppress(PermissionError):
            os.chown(destination, owner, source.stat().st_gid)
    with suppress(PermissionError):  # a filesystem without modes
        shutil.copystat(source, destination)
        os.utime(destination)
