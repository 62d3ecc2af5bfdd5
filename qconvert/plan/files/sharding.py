"""Grouping operations into units, and naming the shards that they go to."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
from qconvert.io.store import Extent
from qconvert.plan.expert_kinds import Operations, feeders_of, held_in, scale_set_of
from qconvert.plan.operations import Copy, Operation, Quantize
from qconvert.weights.weight import Slice, Stack, Weight, weights_in

T = TypeVar("T")
HEADER_ENTRY_BYTES = 120  # for a tensor's dtype, shape, offsets and digest


def unit_starts(operations: Operations) -> Sequence[int]:
    """Returns, for each operation, the position of the first operation in its unit.

    A unit is a set of operations that share a scale or read the same matrix. It stays in one shard and one batch, so
    no shard waits on another, and each source byte is fetched once.
    """
    if not any(_depends_on_others(kind) or isinstance(kind.source, Slice) for kind in operations.kinds):
        return range(len(operations))
    keys = [held_in(source)[0].name for source in operations.sources]
    units = _DisjointSets()
    for place, depends in enumerate(operations.each(_depends_on_others)):
        if depends:
            for key in _tied_keys(operations, place):
                units.join(keys[place], key)
    first_places: dict[str, int] = {}
    starts = []
    for place, key in enumerate(keys):
        starts.append(first_places.setdefault(units.leader(key), place))
    return starts


class _DisjointSets:
    """Union-find over strings. A key that was never joined is a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def leader(self, key: str) -> str:
        """Returns the key that stands for this key's set."""
        parent = self._parents.get(key, key)
        while parent != key:
            key = parent
            parent = self._parents.get(key, key)
        return key

    def join(self, key: str, other: str) -> None:
        self._parents[self.leader(key)] = self.leader(other)


def _depends_on_others(operation: Operation) -> bool:
    """Whether the operation reads several weights, or shares a scale with other operations."""
    if isinstance(operation.source, Stack):
        return True
    return isinstance(operation, Quantize) and bool(operation.importance or operation.scheme.shares_scale)


def _tied_keys(operations: Operations, place: int) -> list[str]:
    """Returns the names of the other weights that the operation at `place` reads, and a key for its shared scale."""
    kind = operations.like[place]
    keys = [weight.name for weight in held_in(operations.sources[place])[1:]]
    if not isinstance(kind, Quantize):
        return keys
    for feeder in feeders_of(operations.names[place], operations.sources[place], kind):
        keys += [weight.name for weight in weights_in(feeder)]
    if kind.scheme.shares_scale:
        scale_set = scale_set_of(operations.names[place], kind)
        keys.append(f"\0{scale_set}")  # the prefix keeps it apart from weights' names
    return keys


def units_of(operations: Sequence[Operation]) -> list[list[Operation]]:
    """Groups operations into their units, in the order of each unit's first operation."""
    units = defaultdict(list)
    starts = unit_starts(Operations.of(operations))
    for operation, start in zip(operations, starts, strict=True):
        units[start].append(operation)
    return list(units.values())


def batches(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yields runs of items whose sizes add up to no more than the limit. An item past the limit stands alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        needed = size(item)
        if batch and total + needed > limit:
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += needed
    if batch:
        yield batch


def extents_of(checkpoint: Checkpoint, weights: Iterable[Weight]) -> list[Extent]:
    """Returns where these weights' tensors lie in the checkpoint's files, each tensor once."""
    names: dict[str, None] = {}
    for weight in weights:
        for tensor in weight.tensors:
            names[tensor.name] = None
    return [checkpoint.extent(name) for name in names]


def source_size(unit: list[Operation]) -> int:
    """Returns the bytes of the source that a unit converts. A weight that several operations read counts once."""
    sizes = {}
    for operation in unit:
        for weight in weights_in(operation.source):
            sizes[weight.name] = weight.nbytes
    return sum(sizes.values())


def stored_sizes(operations: Operations) -> list[int]:
    """Returns the bytes that each operation adds to its shard, with a generous allowance for the header."""

    def size_without_name(kind: Operation) -> tuple[int, int]:
        """Returns the bytes that do not depend on the weight's name, and how often the header repeats that name."""
        target = kind.target
        size = 0
        for tensor in target.tensors:
            suffix_length = len(tensor.name) - len(target.name)
            size += tensor.nbytes + suffix_length + HEADER_ENTRY_BYTES
        return size, len(target.tensors)

    named_sizes = zip(operations.names, operations.each(size_without_name), strict=True)
    return [size + repeats * len(name) for name, (size, repeats) in named_sizes]


def keeps_name(source: Checkpoint, file: str, operations: Iterable[Operation]) -> bool:
    """Whether a loader may open this shard by itself: a draft layer's, or a submodel's that is unchanged."""
    folder = folder_of(file)
    if folder == source.root:
        name = posixpath.basename(file)
        if SHARD_NUMBER.search(name) or has_loader_name(name):  # the other shards may need such a name
            return False
        return file in source.unindexed or (name.endswith(SUFFIX) and names_a_part(name))
    is_copy = all(isinstance(operation, Copy) for operation in operations)
    return is_copy and source.origin.size(f"{folder}config.json") is not None


def file_names(
    source: Checkpoint, shards: int, resharded: bool, apart: Collection[str]
) -> tuple[list[str], str | None]:
    """Returns names for so many output shards, and for their index if they need one.

    `apart` lists further shards, which keep their names. The source's other names stay too where they still fit.
    """
    source_files = sorted(shard.file for shard in source.shards if shard.file not in apart)
    stem = _stem(source, source_files)
    index_file = stem + INDEX_SUFFIX
    needs_index = shards > 1 or bool(apart)
    are_flat = all(file.endswith(SUFFIX) and "/" not in file.removeprefix(source.root) for file in source_files)
    if source.is_file or (are_flat and shards == len(source_files) and not resharded):
        if source.index_file:
            return source_files, source.index_file
        return source_files, index_file if needs_index else None
    # transformers would take the plain name in place of an index, and with no index some engines read attached files.
    if shards == 1 and not apart and not (source.attached and source.index_file):
        return [stem + SUFFIX], None
    numbered = [f"{stem}-{number:05}-of-{shards:05}{SUFFIX}" for number in range(1, shards + 1)]
    return numbered, index_file


def _stem(source: Checkpoint, files: Sequence[str]) -> str:
    """Returns the start of the output's shard names, such as `model`: the source's own, if loaders look for it."""
    indexed = [file for file in files if file not in source.unindexed]
    first = indexed[0] if indexed else files[0]
    stem = SHARD_NUMBER.sub("", posixpath.basename(first)).removesuffix(SUFFIX)
    if not has_loader_name(stem):
        stem = STEMS[0]
    return source.root + stem
