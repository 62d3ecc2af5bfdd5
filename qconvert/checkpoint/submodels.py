"""Submodels: the weights that travel with a checkpoint and are not converted, such as a text encoder or a codec."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from qconvert.checkpoint.contents import SHARD_NUMBER, SUFFIX, Checkpoint, folder_of, is_weights, read_document
from qconvert.checkpoint.shard_index import cross_checked, read_index, read_shards, whole_series
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.io.json_documents import broken_file
from qconvert.io.origin import Origin

_INDEX = re.compile(r"\.safetensors\.index(\.\w+)?\.json$")


@dataclass(frozen=True)
class Submodels:
    """Each goes by the name that it would have as one file, so it is the same however it is sharded."""

    sound: dict[str, Checkpoint]
    broken: dict[str, Finding]
    opaque: list[str]  # weights that are not safetensors, and so have no header to check


def open_submodels(origin: Origin, copies: Sequence[str]) -> Submodels:
    """From the side files of a checkpoint."""
    weights = list(filter(is_weights, copies))
    found = Submodels({}, {}, [file for file in weights if SUFFIX not in file and file in origin.files])
    filled = {folder_of(file) for file in weights if ".index." not in file and file in origin.files}
    for file in weights:
        if file not in origin.files and folder_of(file) not in filled:
            found.broken[file] = broken_file(origin.label(file), "it is a link to a file that is not there").finding
    files = {file: None for file in weights if file.endswith(SUFFIX) and file in origin.files}
    claimed = set[str]()
    for entry in (*filter(_INDEX.search, weights), *files):
        name = SHARD_NUMBER.sub("", _INDEX.sub(rf"\1{SUFFIX}", entry))
        if entry in claimed or name in found.sound or name in found.broken:
            continue
        try:
            index = None if entry in files else entry
            listed, findings = read_index(origin, folder_of(entry), index) if index else (None, [])
            own = sorted(set(listed.values())) if listed else whole_series(origin, entry, files)
            # A download of one variant brings the indexes of the others, and the model's own shards are read already.
            is_absent = folder_of(entry) in filled or all(file in origin.files for file in own)
            if not (is_absent and files.keys().isdisjoint(own)):
                claimed.update(own)
                found.sound[name] = replace(_open(origin, folder_of(entry), own, listed, index), findings=findings)
        except BrokenCheckpointError as error:
            found.broken[name] = error.finding
    return found


def _open(origin: Origin, root: str, files: list[str], listed: dict[str, str] | None, index: str | None) -> Checkpoint:
    shards, _ = cross_checked(origin, read_shards(origin, files), listed, index)
    config = read_document(origin, f"{root}config.json") if root else None
    return Checkpoint(
        origin, False, root, shards, index, None if config is None else f"{root}config.json", config or {}, []
    )


def is_variant(name: str) -> bool:
    """As `model.fp16.safetensors` is."""
    return "." in posixpath.basename(name).removesuffix(SUFFIX)
