"""From operations to a whole plan: shards, headers, config and index."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from json.encoder import encode_basestring_ascii

from qconvert.checkpoint.contents import SHARD_NUMBER, WEIGHTS_KEY, Checkpoint
from qconvert.checkpoint.local_paths import public_metadata
from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.header_writer import file_size
from qconvert.io.json_documents import Json, dump_json
from qconvert.layouts.common.reader_and_writer import Description
from qconvert.layouts.mixed import MixedReader
from qconvert.layouts.registry import describes_encoding
from qconvert.layouts.stamp import KEY, Stamp
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.files.sharding import batches, file_names, keeps_name, stored_sizes, unit_starts
from qconvert.plan.operations import Operation, Repack
from qconvert.plan.planned_output import Plan, PlannedShard, UnshardedPlan
from qconvert.plan.source import StoredModel, roundings
from qconvert.weights.weight import View, weights_in

HEADER_ALLOWANCE = 4096  # for a shard's metadata under --max-shard-size, until it proves too little


def assemble(source: StoredModel, plan: UnshardedPlan, max_shard_size: int | None) -> Plan:
    """Gives every operation a shard, and returns the finished plan. `max_shard_size` is in bytes."""
    checkpoint = source.checkpoint
    if checkpoint.is_file and max_shard_size:
        raise InputError("--max-shard-size needs a folder as the source: a file gives a file.")
    cast = bool(source.cast) or source.reading.stamp.cast
    source_stamp = source.reading.stamp
    stamp = replace(plan.stamp, cast=cast, adapters=source_stamp.adapters, transforms=source_stamp.transforms)
    shards, index_file = _shards(source, replace(plan, stamp=stamp), max_shard_size)
    return Plan(
        source=checkpoint,
        model=source.model,
        layout=plan.layout,
        rule=plan.rule,
        shards=shards,
        index_file=index_file,
        config=_pointing_at(plan.described_config, checkpoint, shards, index_file),
        side_configs={} if checkpoint.is_file else plan.whole.documents,
        hints=plan.hints,
        verdicts=plan.verdicts,
        findings=[*checkpoint.findings, *_departures(source)],
        notes=[*source.notes, *plan.notes],
    )


def _departures(source: StoredModel) -> Iterator[Finding]:
    """Yields a warning if some weights contradict the source's config, and so are decoded by their own tensors."""
    reader = source.reading.reader
    if not isinstance(reader, MixedReader):
        return
    first, *others = reader.departures
    problem = "it is stored otherwise than the source's config says"
    if others:
        problem += f", like {len(others)} more"
    effect = "It is decoded as its own tensors imply"
    mend = "Run `qconvert verify` on the source"
    yield Finding(FindingCode.MIXED_CONVENTIONS, first, problem, effect, mend)


def _pointing_at(config: Json, source: Checkpoint, shards: Sequence[PlannedShard], index_file: str | None) -> Json:
    """Returns the config with the output's file in place of the source's, if it names the file of its weights."""
    if config.get(WEIGHTS_KEY) is None:
        return config
    source_files = [shard.file for shard in source.shards if shard.file not in source.unindexed]
    output_files = [shard.file for shard in shards]
    entry = index_file or output_files[0]
    if source.index_file is None and len(source_files) == 1:
        only_file = source_files[0]
        if only_file in output_files and not SHARD_NUMBER.search(only_file):
            entry = only_file
    return config | {WEIGHTS_KEY: entry.removeprefix(source.root)}


def _shards(source: StoredModel, plan: UnshardedPlan, limit: int | None) -> tuple[list[PlannedShard], str | None]:
    """Returns the output's shards and the name of their index.

    A shard's metadata depends on what it holds. So if a shard comes out past the limit, all are assigned again with
    more room left for it.
    """
    operations = plan.operations
    shard_of = source.checkpoint.shard_of
    last_shard = source.checkpoint.shards[-1]  # the home of tensors that an adapter adds
    homes = [shard_of.get(_first_tensor(view).name, last_shard).file for view in operations.sources]
    starts = unit_starts(operations)
    allowance = HEADER_ALLOWANCE
    while True:
        room = limit - allowance if limit else None
        assigned, index_file = _assign(source.checkpoint, operations, starts, homes, room)
        shards = _planned_shards(source, plan, assigned, starts, homes)
        if not limit or all(_is_small_enough(shard, limit) for shard in shards):
            return shards, index_file
        allowance *= 2


def _is_small_enough(shard: PlannedShard, limit: int) -> bool:
    """Whether the shard is within the limit, or holds one unit and so cannot be split."""
    return shard.size <= limit or len(set(shard.unit_keys)) == 1


def _planned_shards(
    source: StoredModel,
    plan: UnshardedPlan,
    assigned: Mapping[str, list[int]],
    starts: Sequence[int],
    homes: Sequence[str],
) -> list[PlannedShard]:
    """Works out each shard's metadata and size. Raises InputError if two tensors would get one name."""
    shards = []
    tensor_names: set[str] = set()
    tensor_count = 0
    for file, places in assigned.items():
        contents = plan.operations.at(places)
        description = plan.whole if len(assigned) == 1 else plan.describe(contents)
        source_files = dict.fromkeys([homes[place] for place in places])
        metadata = _metadata(source, plan.stamp, description, contents, source_files)
        groups = list(contents.tensors())
        for group in groups:
            tensor_names.update(group.names)
            tensor_count += len(group.names)
        if len(tensor_names) < tensor_count:
            raise _name_clash(plan.operations)
        shard = PlannedShard(
            file=file,
            size=file_size(file, groups, metadata),
            data_size=sum(group.nbytes for group in groups),
            metadata=metadata,
            contents=contents,
            unit_keys=array("l", [starts[place] for place in places]),
        )
        shards.append(shard)
    return shards


def _assign(
    source: Checkpoint, operations: Operations, starts: Sequence[int], homes: Sequence[str], room: int | None
) -> tuple[dict[str, list[int]], str | None]:
    """Returns the positions of each output shard's operations, by file, and the name of the index.

    With no `room`, which is the bytes that a shard may hold, the output follows the source's shards. A unit then goes
    to its home, which is the file that its first operation reads.
    """
    order = sorted(range(len(operations)), key=starts.__getitem__)
    by_home = defaultdict(list)
    for place in order:
        by_home[homes[starts[place]]].append(place)
    sizes = [] if room is None else stored_sizes(operations)

    def size(places: list[int]) -> int:
        return sum(sizes[place] for place in places)

    apart = {}  # shards that a loader may open by themselves, and that so keep their names
    for file, places in by_home.items():
        kinds = (operations.like[place] for place in places)
        if keeps_name(source, file, kinds) and (room is None or size(places) <= room):
            apart[file] = places
    if len(apart) == len(by_home):
        apart = {}

    if room is None:
        others = [by_home[file] for file in sorted(by_home) if file not in apart]
    else:
        units = (list(unit) for start, unit in groupby(order, starts.__getitem__) if homes[start] not in apart)
        others = [list(chain.from_iterable(batch)) for batch in batches(units, size, room)]
    files, index_file = file_names(source, len(others), resharded=room is not None, apart=apart)
    assigned = dict(zip(files, others, strict=True)) | apart
    return dict(sorted(assigned.items())), index_file


def _name_clash(operations: Operations) -> InputError:
    """Returns the error for an output in which two tensors would have one name."""
    uses: Counter[str] = Counter()
    for operation in operations:
        uses.update(tensor.name for tensor in operation.target.tensors)
    name, _ = uses.most_common(1)[0]
    return InputError(f"The output needs the name {name}, which the source uses for something else.")


def _first_tensor(source: View | Tensor) -> Tensor:
    if isinstance(source, Tensor):
        return source
    return weights_in(source)[0].data.tensor


def _metadata(
    source: StoredModel, stamp: Stamp, description: Description, operations: Operations, source_files: Iterable[str]
) -> dict[str, str]:
    """Returns a shard's header metadata: what still holds of its source files', the layout's, and our stamp."""
    by_file = {shard.file: shard.metadata for shard in source.checkpoint.shards}
    metadata = {}
    for file in source_files:
        for key, value in by_file[file].items():
            if not describes_encoding(key, value, source.model.shapes):
                metadata[key] = public_metadata(value)
    metadata |= description.metadata
    metadata["format"] = source.file_format
    history = _history(source, operations)
    stamp = replace(stamp, quantization_config=description.quantization or {}, been_through=history)
    tensor_counts = operations.each(lambda operation: len(operation.target.tensors))
    metadata[KEY] = stamp.text(sum(tensor_counts))
    return metadata


def _history(source: StoredModel, operations: Operations) -> dict[str, list[str]]:
    """Returns the weights whose values have been through each scheme, other than the one that they are stored in.

    By this `verify` holds a weight to an earlier form of the model by the right limit, and can still insist that every
    other dense tensor is an exact copy.
    """

    def earlier_schemes(operation: Operation) -> set[str]:
        schemes = roundings(source, operation.source).union(operation.roundings)
        if isinstance(operation, Repack):
            return schemes - {operation.target.scheme_name}
        return schemes

    if not any(earlier_schemes(kind) for kind in operations.kinds):
        return {}
    names_by_scheme = defaultdict(list)
    for name, schemes in zip(operations.names, operations.each(earlier_schemes), strict=True):
        for scheme in schemes:
            names_by_scheme[scheme].append(name)
    return dict(sorted(names_by_scheme.items()))


def documents_of(plan: Plan) -> dict[str, Iterable[bytes]]:
    """Returns the output's index and configs, by file name. Each comes as pieces to be written in turn."""
    source = plan.source
    documents: dict[str, Iterable[bytes]] = {}
    if plan.index_file:
        documents[plan.index_file] = map(str.encode, _index_pieces(plan))
    for name, config in plan.side_configs.items():
        documents[source.root + name] = [dump_json(config)]
    if plan.config:
        config_file = source.config_file or f"{source.root}config.json"
        documents[config_file] = [dump_json(plan.config)]
    return documents


def _index_pieces(plan: Plan) -> Iterator[str]:
    """Yields the index's JSON a shard at a time, since the whole may name a million tensors."""
    total_size = sum(shard.data_size for shard in plan.shards)
    yield f'{{\n  "metadata": {{"total_size": {total_size}}},\n  "weight_map": {{'
    separator = ""
    for shard in plan.shards:
        file = json.dumps(shard.file.removeprefix(plan.source.root))
        names = sorted(chain.from_iterable(group.names for group in shard.contents.tensors()))
        entries = [f"\n    {encode_basestring_ascii(name)}: {file}" for name in names]
        yield separator + ",".join(entries)
        separator = ","
    yield "\n  }\n}\n"
