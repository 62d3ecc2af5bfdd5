"""From tasks to a whole plan: shards, headers, config and index."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from qconvert.checkpoint.documents import dump_json
from qconvert.checkpoint.header import Shard, write_header
from qconvert.checkpoint.sides import side_files
from qconvert.errors import Finding, InputError
from qconvert.layouts.base import Description
from qconvert.layouts.registry import describes_encoding
from qconvert.layouts.stamp import KEY, Stamp
from qconvert.layouts.weight import weights_in
from qconvert.plan.history import history_after
from qconvert.plan.plan import Draft, Output, Plan, Task
from qconvert.plan.sharding import Unit, batches, file_names, stored_size, units_of
from qconvert.plan.source import Opened
from qconvert.schemes.scaling import ScaleRule
from qconvert.targets import Verdict

HEADER_ALLOWANCE = 4096  # for a shard's metadata under --max-shard-size, until it proves too little


def assemble(
    source: Opened, draft: Draft, rule: ScaleRule, verdicts: Sequence[Verdict], max_shard_size: int | None
) -> Plan:
    checkpoint = source.checkpoint
    if checkpoint.is_file and max_shard_size:
        raise InputError("--max-shard-size needs a folder as the source: a file gives a file.")
    whole = draft.describe(draft.tasks)
    _refuse_clashes(draft.tasks)
    shards, index_file = _shards(source, draft, whole, max_shard_size)
    copies, left_out = side_files(checkpoint)
    return Plan(
        source=checkpoint,
        layout=draft.layout,
        rule=rule,
        shards=shards,
        index_file=index_file,
        config=draft.config | ({"quantization_config": whole.quantization} if whole.quantization else {}),
        side_configs={} if checkpoint.is_file else whole.documents,
        hints=draft.hints,
        copies=copies,
        verdicts=verdicts,
        findings=[*checkpoint.findings, *_linked_out(source, copies)],
        notes=[*draft.notes, *([f"Not copied: {_some(left_out)}."] if left_out else [])],
    )


def _shards(source: Opened, draft: Draft, whole: Description, limit: int | None) -> tuple[list[Output], str | None]:
    """And the index's name. A shard's metadata depends on what it holds, so a deal may have to be made again."""
    all_units, allowance = units_of(draft.tasks), HEADER_ALLOWANCE
    while True:
        dealt = list(batches(all_units, stored_size, limit - allowance)) if limit else _as_in(source, all_units)
        files, index_file = file_names(source.checkpoint, len(dealt), bool(limit))
        shards = []
        for file, units in zip(files, dealt, strict=True):
            own = [task for unit in units for task in unit]
            metadata = _metadata(source, draft.stamp, whole if len(dealt) == 1 else draft.describe(own), own)
            head, size = write_header(file, (tensor for task in own for tensor in task.target.tensors), metadata)
            shards.append(Output(file, head, size, metadata, units))
        if not limit or all(shard.size <= limit or len(shard.units) == 1 for shard in shards):
            return shards, index_file
        allowance *= 2


def _refuse_clashes(tasks: Sequence[Task]) -> None:
    for name, count in Counter(tensor.name for task in tasks for tensor in task.target.tensors).most_common(1):
        if count > 1:
            raise InputError(f"The output needs the name {name}, which the source uses for something else.")


def _some(files: list[str]) -> str:
    return ", ".join(files[:5]) + (f" and {len(files) - 5} more" if len(files) > 5 else "")


def _linked_out(source: Opened, copies: list[str]) -> Iterable[Finding]:
    for file in filter(source.checkpoint.origin.leads_outside, copies):
        problem = "it is a link to a file outside the folder, whose content is copied"
        yield Finding("linked-file", file, problem, "It ships with the model", "Check that it should", "warning")


def _as_in(source: Opened, units: list[Unit]) -> list[list[Unit]]:
    homes = defaultdict(list)
    for unit in units:
        homes[_home(source, unit[0]).file].append(unit)
    return [homes[file] for file in sorted(homes)]


def _home(source: Opened, task: Task) -> Shard:
    return source.checkpoint.shard_of[weights_in(task.source)[0].data.tensor.name]


def _metadata(source: Opened, stamp: Stamp, description: Description, tasks: Sequence[Task]) -> dict[str, str]:
    homes = {(home := _home(source, task)).file: home for task in tasks}
    names = source.model.shapes
    kept = {
        key: value
        for home in homes.values()
        for key, value in home.metadata.items()
        if not describes_encoding(key, names)
    }
    quantization, history = description.quantization or {}, history_after(source, tasks)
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
        for name in sorted(tensor.name for unit in shard.units for task in unit for tensor in task.target.tensors):
            yield f"{comma}\n    {json.dumps(name)}: {file}"
            comma = ","
    yield "\n  }\n}\n"
