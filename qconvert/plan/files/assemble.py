"""From operations to a whole plan: shards, headers, config and index."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
from qconvert.layouts.common.interfaces import Description
from qconvert.layouts.mixed import MixedReader
from qconvert.layouts.registry import describes_encoding
from qconvert.layouts.stamp import KEY, Stamp
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.files.sharding import batches, file_names, keeps_name, stored_sizes, unit_starts
from qconvert.plan.operations import Operation, Repack
from qconvert.plan.records import Plan, PlannedShard, UnshardedPlan
from qconvert.plan.source import StoredModel, roundings
from qconvert.weights.weight import View, weights_in

HEADER_ALLOWANCE = 4096  # for a shard's metadata under --max-shard-size, until it proves too little


def assemble(source: StoredModel, plan: UnshardedPlan, max_shard_size: int | None) -> Plan:
    checkpoint = source.checkpoint
    if checkpoint.is_file and max_shard_size:
        raise InputError("--max-shard-size needs a folder as the source: a file gives a file.")
    cast = bool(source.cast) or source.reading.stamp.cast
    stamp = replace(plan.stamp, cast=cast, adapters=source.reading.stamp.adapters)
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
    """A weight that contradicts its config is decoded by its own tensors, which the user should know."""
    if isinstance(reader := source.reading.reader, MixedReader):
        first, count = next(iter(reader.departures)), len(reader.departures)
        problem = f"it is stored otherwise than the source's config says{f', like {count - 1} more' * (count > 1)}"
        effect, mend = "It is decoded as its own tensors imply", "Run `qconvert verify` on the source"
        yield Finding(FindingCode.MIXED_CONVENTIONS, first, problem, effect, mend)


def _pointing_at(config: Json, source: Checkpoint, shards: Sequence[PlannedShard], index_file: str | None) -> Json:
    """A config that names its weights names the output's."""
    if config.get(WEIGHTS_KEY) is None:
        return config
    main, files = (
        [shard.file for shard in source.shards if shard.file not in source.unindexed],
        [s.file for s in shards],
    )
    stands = source.index_file is None and len(main) == 1 and main[0] in files and not SHARD_NUMBER.search(main[0])
    entry = main[0] if stands else index_file or files[0]
    return config | {WEIGHTS_KEY: entry.removeprefix(source.root)}


def _shards(source: StoredModel, plan: UnshardedPlan, limit: int | None) -> tuple[list[PlannedShard], str | None]:
    """And the index's name. A shard's metadata depends on what it holds, so units may have to be assigned again."""
    operations, shard_of = plan.operations, source.checkpoint.shard_of
    last = source.checkpoint.shards[-1]  # for tensors that an adapter adds
    homes = [shard_of.get(_first_tensor(view).name, last).file for view in operations.sources]
    starts, allowance = unit_starts(operations), HEADER_ALLOWANCE
    while True:
        assigned, index_file = _assign(
            source.checkpoint, operations, starts, homes, limit - allowance if limit else None
        )
        shards, names, count = [], set[str](), 0
        for file, places in assigned.items():
            own = operations.at(places)
            description = plan.whole if len(assigned) == 1 else plan.describe(own)
            metadata = _metadata(source, plan.stamp, description, own, dict.fromkeys(map(homes.__getitem__, places)))
            tensors = list(own.tensors())
            names.update(*(each.names for each in tensors))
            if len(names) < (count := count + sum(len(each.names) for each in tensors)):
                raise _clash(operations)
            size = file_size(file, tensors, metadata)
            shards.append(
                PlannedShard(
                    file,
                    size,
                    sum(each.nbytes for each in tensors),
                    metadata,
                    own,
                    array("l", map(starts.__getitem__, places)),
                )
            )
        if not limit or all(shard.size <= limit or len(set(shard.unit_keys)) == 1 for shard in shards):
            return shards, index_file
        allowance *= 2


def _assign(
    source: Checkpoint, operations: Operations, starts: Sequence[int], homes: Sequence[str], room: int | None
) -> tuple[dict[str, list[int]], str | None]:
    """The places of each shard's operations, and the index's name. A unit's home is the file that its first reads."""
    order = sorted(range(len(operations)), key=starts.__getitem__)
    by_home, sizes = defaultdict(list), [] if room is None else stored_sizes(operations)
    for place in order:
        by_home[homes[starts[place]]].append(place)

    def size(places: list[int]) -> int:
        return sum(map(sizes.__getitem__, places))

    apart = {
        file: own
        for file, own in by_home.items()
        if keeps_name(source, file, map(operations.like.__getitem__, own)) and (room is None or size(own) <= room)
    }
    apart = {} if len(apart) == len(by_home) else apart
    if room is None:
        others = [by_home[file] for file in sorted(by_home) if file not in apart]
    else:
        units = (list(unit) for start, unit in groupby(order, starts.__getitem__) if homes[start] not in apart)
        others = [list(chain.from_iterable(batch)) for batch in batches(units, size, room)]
    files, index_file = file_names(source, len(others), room is not None, apart)
    return dict(sorted({**dict(zip(files, others, strict=True)), **apart}.items())), index_file


def _clash(operations: Operations) -> InputError:
    ((name, _),) = Counter(tensor.name for op in operations for tensor in op.target.tensors).most_common(1)
    return InputError(f"The output needs the name {name}, which the source uses for something else.")


def _first_tensor(source: View | Tensor) -> Tensor:
    return source if isinstance(source, Tensor) else weights_in(source)[0].data.tensor


def _metadata(
    source: StoredModel, stamp: Stamp, description: Description, operations: Operations, homes: Iterable[str]
) -> dict[str, str]:
    held, names = {shard.file: shard.metadata for shard in source.checkpoint.shards}, source.model.shapes
    kept = {
        key: public_metadata(value)
        for home in homes
        for key, value in held[home].items()
        if not describes_encoding(key, value, names)
    }
    stamp = replace(
        stamp, quantization_config=description.quantization or {}, been_through=_history(source, operations)
    )
    tensors = sum(operations.each(lambda op: len(op.target.tensors)))
    return {**kept, **description.metadata, "format": source.file_format, KEY: stamp.text(tensors)}


def _history(source: StoredModel, operations: Operations) -> dict[str, list[str]]:
    """The weights whose values have been through each scheme, other than the one that they are stored in.

    By this `verify` holds a weight to an earlier form of the model by the right limit, and can still insist that every
    other dense tensor is an exact copy.
    """

    def earlier(op: Operation) -> set[str]:
        schemes = roundings(source, op.source).union(op.roundings)
        return schemes - {op.target.scheme_name} if isinstance(op, Repack) else schemes

    names = defaultdict(list)
    pairs = zip(operations.names, operations.each(earlier), strict=True)
    for name, schemes in pairs if any(map(earlier, operations.kinds)) else ():
        for scheme in schemes:
            names[scheme].append(name)
    return dict(sorted(names.items()))


def documents_of(plan: Plan) -> dict[str, Iterable[bytes]]:
    """The config, the index and the like, by file name, each in pieces."""
    source = plan.source
    documents = {source.root + name: document for name, document in plan.side_configs.items()}
    if plan.config:
        documents[source.config_file or f"{source.root}config.json"] = plan.config
    index = {plan.index_file: map(str.encode, _index_lines(plan))} if plan.index_file else {}
    return {**index, **{file: [dump_json(document)] for file, document in documents.items()}}


def _index_lines(plan: Plan) -> Iterator[str]:
    size, comma = sum(shard.data_size for shard in plan.shards), ""
    yield f'{{\n  "metadata": {{"total_size": {size}}},\n  "weight_map": {{'
    for shard in plan.shards:
        file = json.dumps(shard.file.removeprefix(plan.source.root))
        names = sorted(name for each in shard.contents.tensors() for name in each.names)
        yield comma + ",".join([f"\n    {name}: {file}" for name in map(encode_basestring_ascii, names)])
        comma = ","
    yield "\n  }\n}\n"
