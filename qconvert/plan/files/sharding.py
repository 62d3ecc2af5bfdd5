"""Grouping operations into units, and naming the shards that they go to."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress, count
from typing import TypeVar

from qconvert.checkpoint.contents import (
    INDEX_SUFFIX,
    SHARD_NUMBER,
    STEMS,
    SUFFIX,
    Checkpoint,
    folder_of,
    has_loader_name,
)
from qconvert.checkpoint.unindexed_files import names_a_part
from qconvert.io.header import Tensor
from qconvert.io.store import Extent
from qconvert.plan.expert_kinds import Operations, held_in, scale_set_of
from qconvert.plan.operations import Copy, Operation, Quantize
from qconvert.weights.weight import Slice, Stack, Weight, weights_in

T = TypeVar("T")


def unit_starts(operations: Operations) -> Sequence[int]:
    """For each operation, the place of the first in its unit: those that share a scale or read the same matrix.

    A unit stays together, so no shard waits on another, and each source byte is fetched by one batch.
    """
    if not any(_has_ties(op) or isinstance(op.source, Slice) for op in operations.kinds):
        return range(len(operations))
    leaders: dict[str, str] = {}

    def leader(key: str) -> str:
        while (above := leaders.get(key, key)) != key:
            key = above
        return key

    keys = [source.name if isinstance(source, Tensor) else weights_in(source)[0].name for source in operations.sources]
    for place in compress(count(), operations.each(_has_ties)):
        op, others = operations.like[place], [held.name for held in held_in(operations.sources[place])[1:]]
        if isinstance(op, Quantize) and op.importance:
            others += [weight.name for view in op.importance.feeders for weight in weights_in(view)]
        if isinstance(op, Quantize) and op.scheme.shares_scale:
            others.append(f"\0{scale_set_of(operations.names[place], op)}")
        for key in others:
            leaders[leader(keys[place])] = leader(key)
    return list(map(dict[str, int]().setdefault, map(leader, keys) if leaders else keys, count()))


def _has_ties(op: Operation) -> bool:
    return isinstance(op.source, Stack) or (isinstance(op, Quantize) and bool(op.importance or op.scheme.shares_scale))


def units_of(operations: Sequence[Operation]) -> list[list[Operation]]:
    units = defaultdict(list)
    for op, start in zip(operations, unit_starts(Operations.of(operations)), strict=True):
        units[start].append(op)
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


def stored_sizes(operations: Operations) -> list[int]:
    """With a generous allowance for each tensor's entry and digest in the header."""

    def parts(op: Operation) -> tuple[int, int]:
        tensors = op.target.tensors
        return sum(each.nbytes + len(each.name) - len(op.target.name) + 120 for each in tensors), len(tensors)

    pairs = zip(operations.names, operations.each(parts), strict=True)
    return [size + tensors * len(name) for name, (size, tensors) in pairs]


def keeps_name(source: Checkpoint, file: str, operations: Iterable[Operation]) -> bool:
    """Whether a loader may open this shard by itself: a draft layer's, or a submodel's that is unchanged."""
    if (folder := folder_of(file)) == source.root:
        name = posixpath.basename(file)
        if SHARD_NUMBER.search(name) or has_loader_name(name):  # the other shards may need such a name
            return False
        return file in source.unindexed or (name.endswith(SUFFIX) and names_a_part(name))
    is_copy = all(isinstance(op, Copy) for op in operations)
    return is_copy and source.origin.size(f"{folder}config.json") is not None


def file_names(
    source: Checkpoint, shards: int, resharded: bool, apart: Collection[str]
) -> tuple[list[str], str | None]:
    """The output's index, and its shards but for those kept `apart`. The source's names stay where they still fit."""
    own = sorted(shard.file for shard in source.shards if shard.file not in apart)
    flat = all(file.endswith(SUFFIX) and "/" not in file.removeprefix(source.root) for file in own)
    first = next((file for file in own if file not in source.unindexed), own[0])
    stem = SHARD_NUMBER.sub("", posixpath.basename(first)).removesuffix(SUFFIX)
    stem = source.root + (stem if has_loader_name(stem) else STEMS[0])
    if source.is_file or (flat and shards == len(own) and not resharded):
        return own, source.index_file or (stem + INDEX_SUFFIX if shards > 1 or apart else None)
    # transformers would take this name in place of an index, and with no index vLLM reads attached files too.
    if shards == 1 and not apart and not (source.attached and source.index_file):
        return [stem + SUFFIX], None
    return [f"{stem}-{number + 1:05}-of-{shards:05}{SUFFIX}" for number in range(shards)], stem + INDEX_SUFFIX
