"""Finding a checkpoint's parts, shards and config, from headers alone."""

import posixpath
from collections.abc import Callable, Sequence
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
    ShardIndex,
    cross_check,
    missing_file,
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
    """Opens one safetensors file. A config beside it counts only if a loader would pair the two, by the file's name."""
    config_file = None
    config: Json = {}
    if has_loader_name(file):
        config_file, config = _read_config(origin, "", file)
    return Checkpoint(
        origin,
        is_file=True,
        root="",
        shards=[read_shard(origin, file)],
        index_file=None,
        config_file=config_file,
        config=config,
        findings=[],
    )


def open_folder(origin: Origin, index_file: str | None = None) -> Checkpoint:
    """Opens the model in a folder, or the denoisers of a diffusers pipeline. `index_file` is one the user named."""
    roots = denoisers(origin) if index_file is None else []
    if not roots:
        roots = [""]
    first, *others = [_open_model(origin, root, index_file) for root in roots]
    _refuse_dangling_links(origin, first.root)
    checkpoint = replace(first, others=others)
    return replace(checkpoint, duplicates=duplicate_folders(checkpoint))


def with_text_encoders(pipeline: Checkpoint, wanted: Callable[[str, Json], bool]) -> Checkpoint:
    """Returns a pipeline with the text encoders that `wanted` accepts as further parts. The rest are only copied."""
    if not pipeline.root:
        return pipeline
    roots = text_encoders(pipeline.origin, wanted)
    if not roots:
        return pipeline
    encoders = [_open_model(pipeline.origin, root, index_file=None) for root in roots]
    return replace(pipeline, others=[*pipeline.others, *encoders])


def _refuse_dangling_links(origin: Origin, root: str) -> None:
    """Raises for a link to nothing, unless it stands for weights that may be another form of the model."""
    for file in origin.dangling:
        is_part = folder_of(file) == root and file.endswith(SUFFIX) and names_a_part(posixpath.basename(file))
        if is_part or not file.endswith(WEIGHT_SUFFIXES):
            raise broken_file(origin.label(file), "it is a link to a file that is not there")


def _open_model(origin: Origin, root: str, index_file: str | None) -> Checkpoint:
    """Opens the one model whose weights and config lie in the folder `root`."""
    present = [file for file in origin.files if folder_of(file) == root and not file.startswith(f"{root}.")]
    candidates = [file for file in present if file.endswith(SUFFIX)]
    usual_config = read_document(origin, f"{root}config.json") or {}
    named_weights = None if index_file else _weights_named_by_config(origin, root, usual_config)

    index: ShardIndex | None = None
    if named_weights and named_weights.endswith(SUFFIX):
        files = [named_weights]
    else:
        index_file = index_file or named_weights or _find_index(origin, root, present)
        index = read_index(origin, root, index_file) if index_file else None
        files = index.shard_files() if index else _shards_without_index(origin, root, candidates)
    files = _with_rest_of_series(files, candidates)
    shards, findings = cross_check(origin, read_shards(origin, files), index)
    if index:
        findings += index.findings

    config_file: str | None = f"{root}config.json"
    config = usual_config
    if not named_weights:
        config_file, config = _read_config(origin, root, files[0])

    neighbours = sort_neighbours(origin, shards, config, sorted(set(candidates) - set(files)))
    unindexed = [shard.file for shard in neighbours.shards]
    findings += [_unindexed_warning(file) for file in unindexed]
    findings += [_stray_warning(file, config_names_weights=bool(named_weights)) for file in neighbours.strays]
    return Checkpoint(
        origin,
        is_file=False,
        root=root,
        shards=[*shards, *neighbours.shards],
        index_file=index_file,
        config_file=config_file,
        config=config,
        findings=findings,
        unindexed=unindexed,
        attached=neighbours.attached,
    )


def _weights_named_by_config(origin: Origin, root: str, config: Json) -> str | None:
    """Returns the file or index that the config tells transformers to load in place of the usual one, if any."""
    entry = config.get(WEIGHTS_KEY)
    if entry is None:
        return None
    config_file = f"{root}config.json"
    if not isinstance(entry, str) or not entry.endswith((SUFFIX, INDEX_SUFFIX)):
        problem = f"its {WEIGHTS_KEY} is {entry!r:.80}, which is neither a safetensors file nor an index"
        raise broken_file(origin.label(config_file), problem, "Correct the key, or remove it")
    file = resolve_entry(origin, root, entry, config_file)
    if origin.size(file) is None:
        raise missing_file(origin, file, f"{WEIGHTS_KEY} in {config_file} names this file, and it is missing")
    return file


def _find_index(origin: Origin, root: str, present: list[str]) -> str | None:
    """Returns the index that a loader would use among these files, or None if it would use none."""
    indexes = [file for file in present if file.endswith(INDEX_SUFFIX)]
    for stem in STEMS:
        if root + stem + INDEX_SUFFIX in indexes:
            return root + stem + INDEX_SUFFIX
        if root + stem + SUFFIX in present:
            return None
    if len(indexes) > 1:
        raise InputError(f"{origin.label(root)} has several indexes: {', '.join(indexes)}. Name the one to use.")
    return indexes[0] if indexes else None


def _shards_without_index(origin: Origin, root: str, candidates: list[str]) -> list[str]:
    """Chooses the model's files by name: one that loaders look for, or else a numbered series, or else all."""
    if not candidates:
        for file in origin.files:
            if gguf.is_gguf(file):
                raise gguf.input_error(origin.label(file))
        raise InputError(f"{origin.label(root)} holds no .safetensors file. Name a model folder, a file or a Hub id.")
    for stem in STEMS:
        if root + stem + SUFFIX in candidates:
            return [root + stem + SUFFIX]
    for file in candidates:
        if SHARD_NUMBER.search(file):
            return whole_series(origin, file, candidates)
    return sorted(candidates)


def _with_rest_of_series(files: Sequence[str], candidates: Sequence[str]) -> list[str]:
    """Adds the shards of the same numbered series, which are the model's even if the index names no tensor in them."""
    series = {_series_of(file) for file in files}
    siblings = [file for file in candidates if _series_of(file) in series]
    return sorted({*files, *siblings})


def _series_of(file: str) -> str:
    """Returns a shard's name without its own number, which is the same for every shard of a series."""
    return SHARD_NUMBER.sub(r"-of-\2", file)


def _read_config(origin: Origin, root: str, shard: str) -> tuple[str | None, Json]:
    """Returns the name and content of the config that goes with a shard, or None and an empty config."""
    names = ["config.json", "params.json"]
    if shard.startswith("consolidated"):  # Mistral's own format
        names.reverse()
    for name in names:
        config = read_document(origin, root + name)
        if config is not None:
            return root + name, config
    return None, {}


def _unindexed_warning(file: str) -> Finding:
    problem = "no index lists it, but it holds tensors of the model that no other file does, and is kept"
    return Finding(FindingCode.UNINDEXED_FILE, file, problem, "A loader may miss it", "Add it to an index")


def _stray_warning(file: str, config_names_weights: bool) -> Finding:
    if config_names_weights and has_loader_name(posixpath.basename(file)):
        code = FindingCode.UNUSED_FILE  # transformers does not take it for the model
        problem = f"the config's {WEIGHTS_KEY} names other weights, so it is left out"
    else:
        code = FindingCode.STRAY_FILE
        problem = "it is not one of the model's shards, and is left out"
    return Finding(code, file, problem, "Some loaders read every file", "Remove it if it is stale")
