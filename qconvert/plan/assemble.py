"""From operations to a whole plan: shards, headers, config and index."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from qconvert.engines import Verdict
from qconvert.errors import Finding, InputError
from qconvert.layouts.base import Description
from qconvert.layouts.mixed import MixedReader
from qconvert.layouts.registry import describes_encoding
from qconvert.layouts.stamp import KEY, Stamp
from qconvert.layouts.weight import weights_in
from qconvert.plan.history import history_after
from qconvert.plan.operations import Operation
from qconvert.plan.plan import Plan, PlannedShard, UnshardedPlan
from qconvert.plan.sharding import batches, file_names, keeps_name, stored_size, units_of
from qconvert.plan.source import StoredModel
from qconvert.schemes.scaling import ScaleRule
from qconvert.storage.checkpoint import SHARD_NUMBER, WEIGHTS_KEY, Checkpoint
from qconvert.storage.documents import Json, dump_json
from qconvert.storage.header import Shard, write_header

HEADER_ALLOWANCE = 4096  # for a shard's metadata under --max-shard-size, until it proves too little


def assemble(
    source: StoredModel, draft: UnshardedPlan, rule: ScaleRule, verdicts: Sequence[Verdict], max_shard_size: int | None
) -> Plan:
    checkpoint = source.checkpoint
    if checkpoint.is_file and max_shard_size:
        raise InputError("--max-shard-size needs a folder as the source: a file gives a file.")
    _refuse_clashes(draft.operations)
    shards, index_file = _shards(source, draft, max_shard_size)
    return Plan(
        source=checkpoint,
        model=source.model,
        layout=draft.layout,
        rule=rule,
        shards=shards,
        index_file=index_file,
        config=_pointing_at(draft.described_config, checkpoint, shards, index_file),
        side_configs={} if checkpoint.is_file else draft.whole.documents,
        hints=draft.hints,
        verdicts=verdicts,
        findings=[*checkpoint.findings, *_departures(source)],
        notes=draft.notes,
    )


def _departures(source: StoredModel) -> Iterator[Finding]:
    """A weight that contradicts its config is decoded by its own tensors, which the user should know."""
    if isinstance(reader := source.reading.reader, MixedReader):
        first, count = next(iter(reader.departures)), len(reader.departures)
        problem = f"it is stored otherwise than the source's config says{f', like {count - 1} more' * (count > 1)}"
        effect, mend = "It is decoded as its own tensors imply", "Run `qconvert verify` on the source"
        yield Finding("mixed-conventions", first, problem, effect, mend, "warning")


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


def _shards(source: StoredModel, draft: UnshardedPlan, limit: int | None) -> tuple[list[PlannedShard], str | None]:
    """And the index's name. A shard's metadata depends on what it holds, so a deal may have to be made again."""
    all_units, allowance = units_of(draft.operations), HEADER_ALLOWANCE
    while True:
        dealt, index_file = _deal(source, all_units, limit - allowance if limit else None)
        shards = []
        for file, units in dealt.items():
            own = [op for unit in units for op in unit]
            metadata = _metadata(source, draft.stamp, draft.whole if len(dealt) == 1 else draft.describe(own), own)
            head, size = write_header(file, (tensor for op in own for tensor in op.target.tensors), metadata)
            shards.append(PlannedShard(file, head, size, metadata, units))
        if not limit or all(shard.size <= limit or len(shard.units) == 1 for shard in shards):
            return shards, index_file
        allowance *= 2


def _deal(
    source: StoredModel, units: list[list[Operation]], room: int | None
) -> tuple[dict[str, list[list[Operation]]], str | None]:
    homes = defaultdict(list)
    for unit in units:
        homes[_home(source, unit[0]).file].append(unit)
    apart = {
        file: own
        for file, own in homes.items()
        if keeps_name(source.checkpoint, file, own) and (room is None or sum(map(stored_size, own)) <= room)
    }
    apart = {} if len(apart) == len(homes) else apart
    if room is None:
        dealt = [homes[file] for file in sorted(homes) if file not in apart]
    else:
        dealt = list(batches((unit for unit in units if _home(source, unit[0]).file not in apart), stored_size, room))
    files, index_file = file_names(source.checkpoint, len(dealt), room is not None, apart)
    return dict(sorted({**dict(zip(files, dealt, strict=True)), **apart}.items())), index_file


def _refuse_clashes(operations: Sequence[Operation]) -> None:
    for name, count in Counter(tensor.name for op in operations for tensor in op.target.tensors).most_common(1):
        if count > 1:
            raise InputError(f"The output needs the name {name}, which the source uses for something else.")


def _home(source: StoredModel, op: Operation) -> Shard:
    return source.checkpoint.shard_of[weights_in(op.source)[0].data.tensor.name]


def _metadata(
    source: StoredModel, stamp: Stamp, description: Description, operations: Sequence[Operation]
) -> dict[str, str]:
    homes = {(home := _home(source, op)).file: home for op in operations}
    names = source.model.shapes
    kept = {
        key: value
        for home in homes.values()
        for key, value in home.metadata.items()
        if not describes_encoding(key, names)
    }
    quantization, history = description.quantization or {}, history_after(source, operations)
    stamp = replace(stamp, quantization_config=quantization, been_through=history)
    return {**kept, **description.metadata, "format": "pt", KEY: stamp.text()}


def documents_of(plan: Plan) -> dict[str, Iterable[bytes]]:
    """The config, the index and the like, by file name, each in pieces."""
    source = plan.source
    documents = {source.root + name: document for name, document in plan.side_configs.items()}
    if plan.config:
        documents[source.config_file or f"{source.root}config.json"] = plan.config
    index = {plan.index_file: map(str.encode, _index_lines(plan))} if plan.index_file else {}
    return {**index, **{file: [dump_json(document)] for file, document in documents.items()}}


def _index_lines(plan: Plan) -> Iterator[str]:
    size, comma = plan.size - sum(len(shard.head) for shard in plan.shards), ""
    yield f'{{\n  "metadata": {{"total_size": {size}}},\n  "weight_map": {{'
    for shard in plan.shards:
        file = json.dumps(shard.file.removeprefix(plan.source.root))
        for name in sorted(tensor.name for unit in shard.units for op in unit for tensor in op.target.tensors):
            yield f"{comma}\n    {json.dumps(name)}: {file}"
            comma = ","
    yield "\n  }\n}\n"
