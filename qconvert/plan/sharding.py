"""Dealing operations into shards and waves."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from qconvert.layouts.weight import Weight, weights_in
from qconvert.plan.operations import Copy, Operation, Quantize
from qconvert.storage.belonging import names_a_part
from qconvert.storage.checkpoint import (
    INDEX_SUFFIX,
    SHARD_NUMBER,
    STEMS,
    SUFFIX,
    Checkpoint,
    folder_of,
    has_loader_name,
)
from qconvert.storage.store import Extent

T = TypeVar("T")


def units_of(operations: Sequence[Operation]) -> list[list[Operation]]:
    """Operations that share a scale or read the same matrix stay together.

    So no shard waits on another, and each source byte is fetched by one wave.
    """
    leaders: dict[str, str] = {}

    def leader(key: str) -> str:
        while (above := leaders.get(key, key)) != key:
            key = above
        return key

    firsts = []
    for op in operations:
        views = (op.source, *(op.importance.feeders if isinstance(op, Quantize) and op.importance else ()))
        keys = [weight.name for view in views for weight in weights_in(view)]
        if isinstance(op, Quantize) and op.scheme.shares_scale:
            keys.append(f"\0{op.scale_set}")
        firsts.append(keys[0])
        for key in keys[1:]:
            leaders[leader(keys[0])] = leader(key)
    units = defaultdict(list)
    for op, key in zip(operations, firsts, strict=True):
        units[leader(key)].append(op)
    return list(units.values())


def batches(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Runs of items within the limit. An item past it stands alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        needed = size(item)
        if batch and total + needed > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += needed
    if batch:
        yield batch


def extents_of(checkpoint: Checkpoint, weights: Iterable[Weight]) -> list[Extent]:
    names = {tensor.name: None for weight in weights for tensor in weight.tensors}
    return [checkpoint.extent(name) for name in names]


def source_size(unit: list[Operation]) -> int:
    return sum({weight.name: weight.nbytes for op in unit for weight in weights_in(op.source)}.values())


def stored_size(unit: list[Operation]) -> int:
    """With a generous allowance for each tensor's entry in the header."""
    return sum(tensor.nbytes + len(tensor.name) + 100 for op in unit for tensor in op.target.tensors)


def keeps_name(source: Checkpoint, file: str, units: Sequence[list[Operation]]) -> bool:
    """Whether a loader may open this shard by itself: a draft layer's, or a submodel's that is unchanged."""
    if (folder := folder_of(file)) == source.root:
        name = posixpath.basename(file)
        if SHARD_NUMBER.search(name) or has_loader_name(name):  # the other shards may need such a name
            return False
        return file in source.unindexed or (name.endswith(SUFFIX) and names_a_part(name))
    is_copy = all(isinstance(op, Copy) for unit in units for op in unit)
    return is_copy and source.origin.size(f"{folder}config.json") is not None


def file_names(source: Checkpoint, count: int, resharded: bool, apart: Collection[str]) -> tuple[list[str], str | None]:
    """The output's index, and its shards but for those kept `apart`. The source's names stay where they still fit."""
    own = sorted(shard.file for shard in source.shards if shard.file not in apart)
    flat = all(file.endswith(SUFFIX) and "/" not in file.removeprefix(source.root) for file in own)
    first = next((file for file in own if file not in source.unindexed), own[0])
    stem = SHARD_NUMBER.sub("", posixpath.basename(first)).removesuffix(SUFFIX)
    stem = source.root + (stem if has_loader_name(stem) else STEMS[0])
    if source.is_file or (flat and count == len(own) and not resharded):
        return own, source.index_file or (stem + INDEX_SUFFIX if count > 1 or apart else None)
    # transformers would take this name in place of an index, and with no index vLLM reads attached files too.
    if count == 1 and not apart and not (source.attached and source.index_file):
        return [stem + SUFFIX], None
    return [f"{stem}-{number + 1:05}-of-{count:05}{SUFFIX}" for number in range(count)], stem + INDEX_SUFFIX
