"""Reading shards and their index, and checking them against each other."""

import posixpath
from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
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


def missing(origin: Origin, file: str, problem: str = "this shard is missing") -> BrokenCheckpointError:
    return BrokenCheckpointError(
        Finding(FindingCode.MISSING_FILE, origin.label(file), problem, "Loading fails", "Download it again")
    )


def read_shard(origin: Origin, file: str) -> Shard:
    return parse_header(file, origin.label(file), *_header_of(origin, file))


def read_shards(origin: Origin, files: Sequence[str]) -> list[Shard]:
    """Their tensors are counted before any is parsed, so that too many are refused quickly."""
    headers, count = deque[tuple[int, bytes]](), 0
    with closing(_headers_of(origin, files)) as fetched:
        for size, text in fetched:
            headers.append((size, text))
            if (count := count + text.count(b'"data_offsets"')) > limits.TENSORS:
                raise too_many_tensors(origin.label(""))
    return [parse_header(file, origin.label(file), *headers.popleft()) for file in files]


def _header_of(origin: Origin, file: str) -> tuple[int, bytes]:
    """The file's size, and its header's text."""
    size = origin.size(file)
    if size is None:
        raise missing(origin, file)
    return size, header_text(origin.label(file), size, partial(origin.read, file))


def _headers_of(origin: Origin, files: Sequence[str]) -> Generator[tuple[int, bytes]]:
    if origin.is_local:
        yield from (_header_of(origin, file) for file in files)
        return
    from qconvert.io.connections import Connections

    with Connections(8) as pool:
        asked = deque(pool.submit(_header_of, origin, file) for file in files)
        while asked:
            yield asked.popleft().result()


def whole_series(origin: Origin, file: str, present: Collection[str]) -> list[str]:
    """Every shard that this one's number promises."""
    series = []
    if numbered := SHARD_NUMBER.search(file):
        for number in range(int(numbered[1]) > 0, int(numbered[2]) + 1):
            series.append(SHARD_NUMBER.sub(f"-{number:0{len(numbered[1])}}-of-{numbered[2]}", file))
            if series[-1] not in present:
                raise missing(origin, series[-1])
    return series or [file]


def resolve_entry(origin: Origin, root: str, entry: str, document: str) -> str:
    """The file that an index or a config names."""
    path = posixpath.normpath(entry)
    escapes = path.startswith(("/", "../")) or path == ".." or not entry.isprintable()
    if escapes or (origin.size(root + path) is not None and origin.leads_outside(root + path)):
        label = origin.label(document)
        raise InputError(f"{label}: the entry {entry!r} leads outside the folder. Put the shard itself in it.")
    return root + path


class ShardIndex(NamedTuple):
    """What an index file says, and the flaws in it that do not keep us from reading the shards."""

    weight_map: dict[str, str]  # the file of each tensor
    findings: list[Finding]


def read_index(origin: Origin, root: str, file: str) -> ShardIndex:
    label = origin.label(file)
    document = read_document(origin, file, is_index=True) or {}
    listed = document.get("weight_map")
    if not isinstance(listed, dict) or not listed or {*map(type, listed.values())} != {str}:
        problem = "an index needs a weight_map from tensor names to file names"
        raise broken_file(label, problem, "Name the model's folder if this is no index, or else download it again")
    if len(listed) > limits.TENSORS:
        raise too_many_tensors(label)
    resolved = {entry: resolve_entry(origin, root, entry, file) for entry in set(listed.values())}
    listed.update(zip(listed, map(resolved.__getitem__, listed.values()), strict=True))
    if isinstance(document.get("metadata"), dict):
        return ShardIndex(listed, [])
    problem = 'it has no "metadata" object'
    effect = "transformers and diffusers fail on it"
    return ShardIndex(listed, [Finding(FindingCode.INDEX_METADATA, file, problem, effect, 'Add "metadata": {} to it')])


def cross_checked(
    origin: Origin, shards: Sequence[Shard], listed: Mapping[str, str] | None, index: str | None
) -> tuple[list[Shard], list[Finding]]:
    """The shards, with each tensor in only one, and the warnings."""
    if (count := sum(len(shard.tensors) for shard in shards)) > limits.TENSORS:
        raise too_many_tensors(origin.label(""))
    if listed and len(listed) == count and all({*map(listed.get, each.tensors)} <= {each.file} for each in shards):
        return list(shards), []
    by_file = {shard.file: shard for shard in shards}
    # Only an index that is right about every tensor can settle which of two copies counts.
    trusted = listed if listed and all(name in by_file[file].tensors for name, file in listed.items()) else {}
    current, findings = [], []
    for shard in shards:
        if replaced := [name for name in shard.tensors if trusted.get(name, shard.file) != shard.file]:
            findings += [_overlaid(name, shard.file, trusted[name]) for name in replaced]
            shard = _without(shard, replaced, trusted)
        current.append(shard)
    return current, [*findings, *_disagreements(origin, current, listed, index)]


def _overlaid(name: str, stale: str, chosen: str) -> Finding:
    problem = f"it is in both {stale} and {chosen}, and the index chooses {chosen}"
    effect, mend = "A loader that reads every file may take the other", f"Remove it from {stale}"
    return Finding(FindingCode.DUPLICATE_TENSOR, name, problem, effect, mend, "warning")


def _without(shard: Shard, replaced: Sequence[str], listed: Mapping[str, str]) -> Shard:
    """A replaced weight takes along those of its scales that the index no longer lists."""
    companions = tuple(f"{name}_" for name in replaced)
    tensors = {
        name: tensor
        for name, tensor in shard.tensors.items()
        if (listed[name] == shard.file if name in listed else not name.startswith(companions))
    }
    return replace(shard, tensors=tensors)


def _disagreements(
    origin: Origin, shards: Sequence[Shard], listed: Mapping[str, str] | None, index: str | None
) -> Iterator[Finding]:
    held: dict[str, str] = {}
    for shard in shards:
        for name in shard.tensors:
            if held.setdefault(name, shard.file) != shard.file:
                problem = f"it is in both {held[name]} and {shard.file}"
                effect, mend = "A loader takes either one", "Remove the stale file, or name the file to use"
                raise BrokenCheckpointError(Finding(FindingCode.DUPLICATE_TENSOR, name, problem, effect, mend))
    if listed is None:
        if len(shards) > 1:
            problem = f"{len(shards)} shards have no index, and are read as one model"
            yield Finding(
                FindingCode.NO_INDEX, origin.label(""), problem, "transformers does not find them", "Add the index"
            )
        return
    mend = "Regenerate the index, or download the checkpoint again"
    for name, file in listed.items():
        if held.get(name) != file:
            problem = f"{index} puts it in {file}, which does not hold it"
            raise BrokenCheckpointError(
                Finding(FindingCode.INDEX_MISMATCH, name, problem, "It is missing at load", mend)
            )
    for name, file in held.items():
        if name not in listed:
            problem = f"it is in {file} but not in {index}, and is kept"
            yield Finding(FindingCode.UNINDEXED_TENSOR, name, problem, "A loader may miss it", "Add it to the index")
