"""What --overwrite keeps of a folder: the files that are no part of the checkpoint in it, and its permissions."""

import hashlib
import json
import math
import os
import posixpath
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX, has_loader_name, is_weights
from qconvert.checkpoint.side_files import QUANTIZATION_FILES, REPORT_FILE
from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.io.system import sync

CONFIGS = ("config.json", "params.json", "model_index.json")  # what a loader opens first
# In the stored report: the output's files, and the SHA-256 of each that holds no weights.
FILES_KEY = "output_files"
DIGESTS_KEY = "output_sha256"
CLOCK_SLACK_NS = 2 * 10**9  # files of one copy or download get times this far apart
# What loaders would pair with the new weights: tokenizers, templates, processors' configs and remote code.
_SIDE_FILE = re.compile(
    r"(tokenizer|tekken|vocab|merges|added_tokens|special_tokens_map|chat_template|modules)\b.*|config_\w+\.json"
    r"|.*(_config\.json|\.model|\.tiktoken|\.jinja)|(modeling|configuration|tokenization|\w*processing)_\w+\.py"
)


def manifest(folder: Path, files: Collection[str]) -> Json:
    """The stored report's entries for an output that has these files so far."""
    documents = sorted(file for file in files if _is_document(file))
    return {
        FILES_KEY: sorted({*files, REPORT_FILE}),
        DIGESTS_KEY: {file: _sha256(folder / file) for file in documents},
    }


def _is_document(file: str) -> bool:
    """Weights, their index and the report are what --overwrite is asked to replace, however they were changed."""
    return not is_weights(file) and file != REPORT_FILE


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def added_files(folder: Path, new: Collection[str], stage: str) -> list[str]:
    """Its files, links and empty folders that stay when an output of the files `new` replaces its checkpoint."""
    present = list(_entries(folder, stage))
    listed, digests = _read_manifest(folder)
    added = (
        _added_by_name(folder, present, set(new)) if listed is None else _unlisted(folder, present, listed, set(new))
    )
    for file in _edited(folder, sorted(set(present) - set(added)), digests):
        raise InputError(
            f"{folder / file} was edited after it was written, so --overwrite will not replace it. Move it away "
            "(into the source, for the edits to travel), or choose another -o."
        )
    return added


def _edited(folder: Path, files: Collection[str], digests: Mapping[str, str] | None) -> Iterator[str]:
    """With no digests, as in another tool's checkpoint or an earlier version's, the files' times tell."""
    regular = [file for file in files if (folder / file).is_file() and not (folder / file).is_symlink()]
    times = {file: (folder / file).stat().st_mtime_ns for file in regular}
    written = max((time for file, time in times.items() if not _is_document(file)), default=math.inf)
    for file in filter(_is_document, regular):
        if digests is None:
            is_edited = times[file] > written + CLOCK_SLACK_NS
        else:
            is_edited = _sha256(folder / file) != digests.get(file)
        if is_edited:
            yield file


def _unlisted(folder: Path, present: list[str], listed: set[str], new: set[str]) -> list[str]:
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


def _read_manifest(folder: Path) -> tuple[set[str] | None, dict[str, str] | None]:
    """The files and digests in the head of the report, whose rows may run to many megabytes."""
    try:
        with (folder / REPORT_FILE).open() as report:
            lines = "".join(takewhile(lambda line: not line.startswith('  "tensors": ['), report)).rstrip()
        head = json.loads(lines[:-1] + "}")
        return set(head[FILES_KEY]), dict(head[DIGESTS_KEY]) if DIGESTS_KEY in head else None
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None, None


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
