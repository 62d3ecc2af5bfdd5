"""Reading shards and their index, and checking them against each other."""

import posixpath
from collections import deque
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from qconvert.checkpoint.contents import SHARD_NUMBER, read_document, too_many_tensors
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io import limits
from qconvert.io.header import Shard, header_text, parse_header
from qconvert.io.json_documents import broken_file
from qconvert.io.origin import Origin

HEADERS_AT_ONCE = 8  # that are fetched from a remote origin


class ShardIndex(NamedTuple):
    """What an index file says, and the flaws in it that do not keep us from reading the shards."""

    file: str
    weight_map: dict[str, str]  # the file of each tensor
    findings: list[Finding]

    def shard_files(self) -> list[str]:
        return sorted(set(self.weight_map.values()))


class _UnparsedHeader(NamedTuple):
    file_size: int
    text: bytes


def missing_file(origin: Origin, file: str, problem: str = "this shard is missing") -> BrokenCheckpointError:
    """Returns the error for a file that the checkpoint needs and does not have."""
    finding = Finding(FindingCode.MISSING_FILE, origin.label(file), problem, "Loading fails", "Download it again")
    return BrokenCheckpointError(finding)


def read_shard(origin: Origin, file: str) -> Shard:
    """Reads and checks the header of one safetensors file."""
    return _parse(origin, file, _fetch_header(origin, file))


def read_shards(origin: Origin, files: Sequence[str]) -> list[Shard]:
    """Reads several headers. Their tensors are counted before any is parsed, so that too many are refused quickly."""
    headers: deque[_UnparsedHeader] = deque()  # so that each text is freed once it is parsed
    tensor_count = 0
    with closing(_fetch_headers(origin, files)) as fetched:
        for header in fetched:
            headers.append(header)
            tensor_count += header.text.count(b'"data_offsets"')
            if tensor_count > limits.TENSORS:
                raise too_many_tensors(origin.label(""))
    return [_parse(origin, file, headers.popleft()) for file in files]


def _parse(origin: Origin, file: str, header: _UnparsedHeader) -> Shard:
    return parse_header(file, origin.label(file), header.file_size, header.text)


def _fetch_header(origin: Origin, file: str) -> _UnparsedHeader:
    size = origin.size(file)
    if size is None:
        raise missing_file(origin, file)
    return _UnparsedHeader(size, header_text(origin.label(file), size, partial(origin.read, file)))


def _fetch_headers(origin: Origin, files: Sequence[str]) -> Generator[_UnparsedHeader]:
    """Yields the files' headers in order. Remote ones are fetched side by side."""
    if origin.is_local:
        for file in files:
            yield _fetch_header(origin, file)
        return
    from qconvert.io.connections import Connections

    with Connections(HEADERS_AT_ONCE) as connections:
        pending = deque(connections.submit(_fetch_header, origin, file) for file in files)
        while pending:
            yield pending.popleft().result()


def whole_series(origin: Origin, file: str, present: Collection[str]) -> list[str]:
    """Returns every shard that a name such as `model-00001-of-00003` promises, and raises if one is not present.

    A file with no such number is a series by itself.
    """
    numbered = SHARD_NUMBER.search(file)
    if numbered is None:
        return [file]
    digits, total = numbered.groups()
    first = 0 if int(digits) == 0 else 1  # some tools count from zero
    series = []
    for number in range(first, int(total) + 1):
        shard = SHARD_NUMBER.sub(f"-{number:0{len(digits)}}-of-{total}", file)
        if shard not in present:
            raise missing_file(origin, shard)
        series.append(shard)
    return series or [file]


def resolve_entry(origin: Origin, root: str, entry: str, document: str) -> str:
    """Returns the file that an entry in an index or a config names, and refuses one outside the folder `root`."""
    path = posixpath.normpath(entry)
    file = root + path
    escapes = path.startswith(("/", "../")) or path == ".." or not entry.isprintable()
    if escapes or (origin.size(file) is not None and origin.leads_outside(file)):
        label = origin.label(document)
        raise InputError(f"{label}: the entry {entry!r} leads outside the folder. Put the shard itself in it.")
    return file


def read_index(origin: Origin, root: str, file: str) -> ShardIndex:
    """Reads an index whose entries are relative to the folder `root`, and makes them relative to the origin."""
    label = origin.label(file)
    document = read_document(origin, file, is_index=True) or {}
    weight_map = document.get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        problem = "an index needs a weight_map from tensor names to file names"
        raise broken_file(label, problem, "Name the model's folder if this is no index, or else download it again")
    if len(weight_map) > limits.TENSORS:
        raise too_many_tensors(label)
    resolved = {entry: resolve_entry(origin, root, entry, file) for entry in set(weight_map.values())}
    for name, entry in weight_map.items():  # in place, so that a large map is not held twice
        weight_map[name] = resolved[entry]

    findings = []
    if not isinstance(document.get("metadata"), dict):
        problem = 'it has no "metadata" object'
        effect = "transformers and diffusers fail on it"
        findings.append(Finding(FindingCode.INDEX_METADATA, file, problem, effect, 'Add "metadata": {} to it'))
    return ShardIndex(file, weight_map, findings)


def cross_check(origin: Origin, shards: Sequence[Shard], index: ShardIndex | None) -> tuple[list[Shard], list[Finding]]:
    """Checks shards against each other and their index, and returns them with each tensor in only one, and warnings."""
    tensor_count = sum(len(shard.tensors) for shard in shards)
    if tensor_count > limits.TENSORS:
        raise too_many_tensors(origin.label(""))
    if index is None:
        _file_of_each_tensor(shards)  # raises if a tensor is in two
        return list(shards), _no_index_warnings(origin, shards)
    if len(index.weight_map) == tensor_count and all(_is_listed_whole(shard, index) for shard in shards):
        return list(shards), []
    current_shards, duplicates = _without_stale_copies(shards, index.weight_map)
    return current_shards, duplicates + _compare_with_index(current_shards, index)


def _is_listed_whole(shard: Shard, index: ShardIndex) -> bool:
    """Returns whether the index puts every tensor of this shard in it."""
    return set(map(index.weight_map.get, shard.tensors)) <= {shard.file}


def _no_index_warnings(origin: Origin, shards: Sequence[Shard]) -> list[Finding]:
    if len(shards) <= 1:
        return []
    problem = f"{len(shards)} shards have no index, and are read as one model"
    return [
        Finding(FindingCode.NO_INDEX, origin.label(""), problem, "transformers does not find them", "Add the index")
    ]


def _without_stale_copies(shards: Sequence[Shard], weight_map: Mapping[str, str]) -> tuple[list[Shard], list[Finding]]:
    """Takes out of each shard the tensors that the index finds in another, with a warning for each.

    Only an index that is right about every tensor can settle which of two copies counts.
    """
    shards_by_file = {shard.file: shard for shard in shards}
    if not all(name in shards_by_file[file].tensors for name, file in weight_map.items()):
        return list(shards), []
    current_shards = []
    warnings = []
    for shard in shards:
        stale = [name for name in shard.tensors if weight_map.get(name, shard.file) != shard.file]
        warnings += [_stale_copy_warning(name, shard.file, weight_map[name]) for name in stale]
        current_shards.append(_without(shard, stale, weight_map) if stale else shard)
    return current_shards, warnings


def _stale_copy_warning(name: str, stale_file: str, chosen_file: str) -> Finding:
    return Finding(
        FindingCode.DUPLICATE_TENSOR,
        subject=name,
        problem=f"it is in both {stale_file} and {chosen_file}, and the index chooses {chosen_file}",
        effect="A loader that reads every file may take the other",
        mend=f"Remove it from {stale_file}",
        severity="warning",
    )


def _without(shard: Shard, stale: Sequence[str], weight_map: Mapping[str, str]) -> Shard:
    """Returns a shard without its stale tensors, and without those of their scales that the index no longer lists."""
    scale_prefixes = tuple(f"{name}_" for name in stale)

    def is_current(name: str) -> bool:
        if name in weight_map:
            return weight_map[name] == shard.file
        return not name.startswith(scale_prefixes)

    return replace(shard, tensors={name: tensor for name, tensor in shard.tensors.items() if is_current(name)})


def _file_of_each_tensor(shards: Sequence[Shard]) -> dict[str, str]:
    """Returns the file that holds each tensor, and raises if one is in two."""
    files: dict[str, str] = {}
    for shard in shards:
        for name in shard.tensors:
            first_file = files.setdefault(name, shard.file)
            if first_file != shard.file:
                problem = f"it is in both {first_file} and {shard.file}"
                effect = "A loader takes either one"
                mend = "Remove the stale file, or name the file to use"
                raise BrokenCheckpointError(Finding(FindingCode.DUPLICATE_TENSOR, name, problem, effect, mend))
    return files


def _compare_with_index(shards: Sequence[Shard], index: ShardIndex) -> list[Finding]:
    """Raises for a tensor that is not where the index puts it, and returns a warning for each that it does not list."""
    files = _file_of_each_tensor(shards)
    for name, file in index.weight_map.items():
        if files.get(name) != file:
            problem = f"{index.file} puts it in {file}, which does not hold it"
            effect = "It is missing at load"
            mend = "Regenerate the index, or download the checkpoint again"
            raise BrokenCheckpointError(Finding(FindingCode.INDEX_MISMATCH, name, problem, effect, mend))
    warnings = []
    for name, file in files.items():
        if name not in index.weight_map:
            problem = f"it is in {file} but not in {index.file}, and is kept"
            effect = "A loader may miss it"
            warnings.append(Finding(FindingCode.UNINDEXED_TENSOR, name, problem, effect, "Add it to the index"))
    return warnings
