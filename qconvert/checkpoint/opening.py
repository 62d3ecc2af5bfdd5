"""Finding a checkpoint's parts, shards and config, from headers alone."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from qconvert.checkpoint import gguf
from qconvert.checkpoint.components import denoisers, text_encoders
from qconvert.checkpoint.contents import (
    INDEX_SUFFIX,
    SHARD_NUMBER,
    STEMS,
    SUFFIX,
    WEIGHT_SUFFIXES,
    WEIGHTS_KEY,
    Checkpoint,
    folder_of,
    has_loader_name,
    read_document,
)
from qconvert.checkpoint.shard_index import (
    cross_checked,
    missing,
    read_index,
    read_shard,
    read_shards,
    resolve_entry,
    whole_series,
)
from qconvert.checkpoint.unindexed_files import duplicate_folders, names_a_part, sort_neighbours
from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json, broken_file
from qconvert.io.origin import Origin


def open_file(origin: Origin, file: str) -> Checkpoint:
    """One file. A config beside it counts only if the file has a name under which a loader would pair the two."""
    config_file, config = _config(origin, "", file) if has_loader_name(file) else (None, {})
    return Checkpoint(origin, True, "", [read_shard(origin, file)], None, config_file, config, [])


def open_folder(origin: Origin, index_file: str | None = None) -> Checkpoint:
    roots = denoisers(origin) if index_file is None else []
    first, *others = (_open_model(origin, root, index_file) for root in roots or [""])
    for file in origin.dangling:
        is_draft = folder_of(file) == first.root and file.endswith(SUFFIX) and names_a_part(posixpath.basename(file))
        if is_draft or not file.endswith(WEIGHT_SUFFIXES):
            raise broken_file(origin.label(file), "it is a link to a file that is not there")
    whole = replace(first, others=others)
    return replace(whole, duplicates=duplicate_folders(whole))


def with_text_encoders(pipeline: Checkpoint, wanted: Callable[[str, Json], bool]) -> Checkpoint:
    """With these as further parts. They are otherwise carried along as they are."""
    roots = text_encoders(pipeline.origin, wanted) if pipeline.root else []
    more = [_open_model(pipeline.origin, root, None) for root in roots]
    return replace(pipeline, others=[*pipeline.others, *more]) if more else pipeline


def _open_model(origin: Origin, root: str, index_file: str | None) -> Checkpoint:
    present = [file for file in origin.files if folder_of(file) == root and not file.startswith(f"{root}.")]
    candidates = [file for file in present if file.endswith(SUFFIX)]
    standard = read_document(origin, f"{root}config.json")
    named = None if index_file else _named_weights(origin, root, standard or {})
    index_findings: list[Finding] = []
    if named and named.endswith(SUFFIX):
        listed, files = None, [named]
    else:
        index_file = index_file or named or _find_index(origin, root, present)
        listed, index_findings = read_index(origin, root, index_file) if index_file else (None, [])
        files = sorted(set(listed.values())) if listed else _unindexed(origin, root, candidates)
    # A shard of the same numbered series belongs to the model, even if the index names none of its tensors.
    series = set(map(_series, files))
    files = sorted({*files, *(file for file in candidates if _series(file) in series)})
    shards, findings = cross_checked(origin, read_shards(origin, files), listed, index_file)
    config_file, config = (f"{root}config.json", standard) if named and standard else _config(origin, root, files[0])
    found, attached, strays = sort_neighbours(origin, shards, config, sorted(set(candidates) - set(files)))
    unindexed = [shard.file for shard in found]
    findings += index_findings
    findings += _about_neighbours(unindexed, strays, bool(named))
    return Checkpoint(
        origin, False, root, [*shards, *found], index_file, config_file, config, findings, unindexed, attached
    )


def _series(file: str) -> str:
    return SHARD_NUMBER.sub(r"-of-\2", file)


def _named_weights(origin: Origin, root: str, config: Json) -> str | None:
    entry, document = config.get(WEIGHTS_KEY), f"{root}config.json"
    if entry is None:
        return None
    if not isinstance(entry, str) or not entry.endswith((SUFFIX, INDEX_SUFFIX)):
        problem = f"its {WEIGHTS_KEY} is {entry!r:.80}, which is neither a safetensors file nor an index"
        raise broken_file(origin.label(document), problem, "Correct the key, or remove it")
    file = resolve_entry(origin, root, entry, document)
    if origin.size(file) is None:
        raise missing(origin, file, f"{WEIGHTS_KEY} in {document} names this file, and it is missing")
    return file


def _about_neighbours(unindexed: Sequence[str], strays: Sequence[str], is_named: bool) -> Iterator[Finding]:
    for file in unindexed:
        problem = "no index lists it, but it holds tensors of the model that no other file does, and is kept"
        yield Finding(FindingCode.UNINDEXED_FILE, file, problem, "A loader may miss it", "Add it to an index")
    for file in strays:
        code, problem = FindingCode.STRAY_FILE, "it is not one of the model's shards, and is left out"
        if is_named and has_loader_name(posixpath.basename(file)):  # transformers does not take it for the model
            code, problem = (
                FindingCode.UNUSED_FILE,
                f"the config's {WEIGHTS_KEY} names other weights, so it is left out",
            )
        yield Finding(code, file, problem, "Some loaders read every file", "Remove it if it is stale")


def _config(origin: Origin, root: str, shard: str) -> tuple[str | None, Json]:
    names = ("params.json", "config.json") if shard.startswith("consolidated") else ("config.json", "params.json")
    for name in names:
        if (config := read_document(origin, root + name)) is not None:
            return root + name, config
    return None, {}


def _find_index(origin: Origin, root: str, present: list[str]) -> str | None:
    indexes = [file for file in present if file.endswith(INDEX_SUFFIX)]
    for stem in STEMS:
        if root + stem + INDEX_SUFFIX in indexes:
            return root + stem + INDEX_SUFFIX
        if root + stem + SUFFIX in present:
            return None
    if len(indexes) > 1:
        raise InputError(f"{origin.label(root)} has several indexes: {', '.join(indexes)}. Name the one to use.")
    return indexes[0] if indexes else None


def _unindexed(origin: Origin, root: str, candidates: list[str]) -> list[str]:
    if found := next(filter(gguf.is_gguf, () if candidates else origin.files), None):
        raise gguf.unread(origin.label(found))
    if not candidates:
        raise InputError(f"{origin.label(root)} holds no .safetensors file. Name a model folder, a file or a Hub id.")
    for stem in STEMS:
        if root + stem + SUFFIX in candidates:
            return [root + stem + SUFFIX]
    numbered = next(filter(SHARD_NUMBER.search, candidates), None)
    return whole_series(origin, numbered, candidates) if numbered else sorted(candidates)
