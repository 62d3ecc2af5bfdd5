"""Submodels: the weights that travel with a checkpoint and are not converted, such as a text encoder or a codec."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.checkpoint.contents import SHARD_NUMBER, SUFFIX, Checkpoint, folder_of, is_weights, read_document
from qconvert.checkpoint.shard_index import ShardIndex, cross_check, read_index, read_shards, whole_series
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.io.json_documents import broken_file
from qconvert.io.origin import Origin

_INDEX = re.compile(r"\.safetensors\.index(\.\w+)?\.json$")  # the group is a variant, such as `.fp16`


@dataclass(frozen=True)
class Submodels:
    """A checkpoint's submodels, each under the name that it would have as one file, however it is sharded."""

    sound: dict[str, Checkpoint]
    broken: dict[str, Finding]
    opaque: list[str]  # weights that are not safetensors, and so have no header to check


def open_submodels(origin: Origin, copies: Sequence[str]) -> Submodels:
    """Opens the submodels among the side files `copies`. One that cannot be read is listed as broken."""
    weights = [file for file in copies if is_weights(file)]
    present = [file for file in weights if file in origin.files]
    folders_with_weights = {folder_of(file) for file in present if ".index." not in file}
    sound: dict[str, Checkpoint] = {}
    broken: dict[str, Finding] = {}
    for file in weights:
        if file not in origin.files and folder_of(file) not in folders_with_weights:
            broken[file] = broken_file(origin.label(file), "it is a link to a file that is not there").finding

    indexes = [file for file in weights if _INDEX.search(file)]
    shard_files = [file for file in present if file.endswith(SUFFIX)]
    copied_shards = set(shard_files)
    claimed: set[str] = set()
    for file in indexes + shard_files:
        name = _single_file_name(file)
        if file in claimed or name in sound or name in broken:
            continue
        root = folder_of(file)
        try:
            index = None if file in copied_shards else read_index(origin, root, file)
            files = index.shard_files() if index else whole_series(origin, file, copied_shards)
            # A download of one variant brings the indexes of the others, and the model's own shards are read already.
            is_accounted_for = root in folders_with_weights or all(shard in origin.files for shard in files)
            if is_accounted_for and copied_shards.isdisjoint(files):
                continue
            claimed.update(files)
            sound[name] = _open_submodel(origin, root, files, index)
        except BrokenCheckpointError as error:
            broken[name] = error.finding
    return Submodels(sound, broken, opaque=[file for file in present if SUFFIX not in file])


def _single_file_name(file: str) -> str:
    """Returns the name that the model of a shard or an index would have if it were not sharded."""
    as_shard = _INDEX.sub(rf"\1{SUFFIX}", file)
    return SHARD_NUMBER.sub("", as_shard)


def _open_submodel(origin: Origin, root: str, files: list[str], index: ShardIndex | None) -> Checkpoint:
    shards, _ = cross_check(origin, read_shards(origin, files), index)
    config_file = f"{root}config.json"
    config = read_document(origin, config_file) if root else None  # the config at the top is the main model's
    return Checkpoint(
        origin,
        is_file=False,
        root=root,
        shards=shards,
        index_file=index.file if index else None,
        config_file=None if config is None else config_file,
        config=config or {},
        findings=index.findings if index else [],
    )


def is_variant(name: str) -> bool:
    """Returns whether a file's name has a variant in it, as `model.fp16.safetensors` has."""
    return "." in posixpath.basename(name).removesuffix(SUFFIX)
