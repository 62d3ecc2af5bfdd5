"""What --overwrite keeps of a folder: the files that are no part of the checkpoint in it, and its permissions."""

import json
import math
import os
import posixpath
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from qconvert.errors import InputError
from qconvert.storage.checkpoint import INDEX_SUFFIX, SUFFIX, has_loader_name
from qconvert.storage.sides import QUANTIZATION_FILES, REPORT_FILE
from qconvert.storage.system import sync

CONFIGS = ("config.json", "params.json", "model_index.json")  # what a loader opens first
FILES_KEY = "output_files"  # in the stored report
# What loaders would pair with the new weights: tokenizers, templates, processors' configs and remote code.
_SIDE_FILE = re.compile(
    r"(tokenizer|tekken|vocab|merges|added_tokens|special_tokens_map|chat_template|modules)\b.*|config_\w+\.json"
    r"|.*(_config\.json|\.model|\.tiktoken|\.jinja)|(modeling|configuration|tokenization|\w*processing)_\w+\.py"
)


def added_files(folder: Path, new: Collection[str], stage: str) -> list[str]:
    """Its files, links and empty folders that stay when an output of the files `new` replaces its checkpoint."""
    present, listed, new = list(_entries(folder, stage)), _listed(folder), set(new)
    if listed is None:
        return _added_by_name(folder, present, new)
    added = [file for file in present if file not in listed]
    folders = {parent.as_posix() for file in new for parent in Path(file).parents}
    for file in added:
        displaced = not new.isdisjoint(path.as_posix() for path in (Path(file), *Path(file).parents))
        if displaced or ("/" not in file and _is_loaded(file)) or (file in folders and not _is_folder(folder / file)):
            raise _in_the_way(folder / file, "was added to the earlier output, and clashes with the new one")
    return added


def _added_by_name(folder: Path, present: list[str], new: set[str]) -> list[str]:
    """With no list, as in another tool's checkpoint or an earlier version's, what loaders read is the checkpoint's."""
    weights = [file for file in present if file.endswith(SUFFIX) and "/" not in file]
    own = new | {file for file in present if _is_loaded(file)} | {*CONFIGS, *QUANTIZATION_FILES}
    own |= set(weights) if len(weights) == 1 else set()
    for index in (file for file in present if file.endswith(INDEX_SUFFIX)):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            shards = set(json.loads((folder / index).read_bytes())["weight_map"].values())
            own |= {posixpath.normpath(posixpath.join(posixpath.dirname(index), shard)) for shard in shards}
    # Side files were copied before the report was written.
    written = (folder / REPORT_FILE).lstat().st_ctime_ns if REPORT_FILE in present else math.inf
    added = []
    for file in (file for file in present if file not in own):
        name = posixpath.basename(file)
        if not (name in CONFIGS or name in QUANTIZATION_FILES or _SIDE_FILE.fullmatch(name) or file in weights):
            added.append(file)
        elif file in weights or (folder / file).lstat().st_ctime_ns > written:
            raise _in_the_way(folder / file, "may be yours, or a stale part of the earlier output that loaders read")
    return added


def _is_loaded(file: str) -> bool:
    return file.endswith(INDEX_SUFFIX) or (file.endswith(SUFFIX) and has_loader_name(posixpath.basename(file)))


def _in_the_way(path: Path, why: str) -> InputError:
    return InputError(f"{path} {why}, so --overwrite will not delete it. Move it away, or choose another -o.")


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _entries(folder: Path, stage: str) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        if path.name not in (stage, "lost+found"):
            inner = list(_entries(path, stage)) if _is_folder(path) else []
            yield from [f"{path.name}/{name}" for name in inner] or [path.name]


def _listed(folder: Path) -> set[str] | None:
    """From the head of the report, whose rows may run to many megabytes."""
    try:
        with (folder / REPORT_FILE).open() as report:
            head = "".join(takewhile(lambda line: not line.startswith('  "tensors": ['), report)).rstrip()
        return set(json.loads(head[:-1] + "}")[FILES_KEY])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def carry_over(folder: Path, files: Iterable[str], new: Path) -> None:
    """By hard links, so that the earlier folder stays whole until the new one has taken its place."""
    for file in files:
        (new / file).parent.mkdir(parents=True, exist_ok=True)
        if _is_folder(folder / file):
            (new / file).mkdir(exist_ok=True)
            continue
        try:
            os.link(folder / file, new / file, follow_symlinks=False)
        except OSError:  # some filesystems have none, and Linux makes none to another user's file
            shutil.copy2(folder / file, new / file, follow_symlinks=False)
            if not (new / file).is_symlink():
                sync(new / file)
    for parent, _, _ in os.walk(new, topdown=False):
        sync(Path(parent))
        if _is_folder(earlier := folder / Path(parent).relative_to(new)):
            for owner in (-1, earlier.stat().st_uid):  # only root may give a folder away
                with suppress(PermissionError):
                    os.chown(parent, owner, earlier.stat().st_gid)
            with suppress(PermissionError):  # a filesystem without modes
                shutil.copystat(earlier, parent)
                os.utime(parent)
