"""From tasks to a whole plan: shards, headers, config and index."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from qconvert.checkpoint.documents import Json, dump_json
from qconvert.checkpoint.header import Shard, write_header
from qconvert.checkpoint.sides import QUANTIZATION_FILES, REPORT_FILE, side_files
from qconvert.errors import Finding, InputError
from qconvert.layouts import stamp as stamps
from qconvert.layouts.base import Description, Hints
from qconvert.layouts.reading import (
    NESTED_CONFIGS,
    QUANTIZATION_KEYS,
    quantization_of,
    without_quantization,
)
from qconvert.layouts.registry import describes_encoding
from qconvert.layouts.weight import Extra, weights_in
from qconvert.models.roles import LINEAR_TO_LOADERS
from qconvert.plan.history import history_after
from qconvert.plan.plan import Draft, Output, Plan, Task
from qconvert.plan.sharding import Unit, batches, file_names, stored_size, units_of
from qconvert.plan.source import Opened
from qconvert.schemes.scaling import ScaleRule
from qconvert.targets import Verdict

SKIP_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
HEADER_ALLOWANCE = 4096  # for a shard's metadata, under --max-shard-size


def assemble(
    source: Opened, draft: Draft, rule: ScaleRule, verdicts: Sequence[Verdict], max_shard_size: int | None
) -> Plan:
    checkpoint = source.checkpoint
    if checkpoint.is_file and max_shard_size:
        raise InputError("--max-shard-size needs a folder as the source: a file gives a file.")
    tasks = _with_loose_tensors(draft)
    dealt = _deal(source, units_of(tasks), max_shard_size)
    files, index_file = file_names(checkpoint, len(dealt), bool(max_shard_size))
    whole = _describe(source, draft, tasks)
    _refuse_clashes(tasks)
    shards = []
    for file, units in zip(files, dealt, strict=True):
        own = [task for unit in units for task in unit]
        description = whole if len(dealt) == 1 or draft.template else _describe(source, draft, own)
        metadata = _metadata(source, draft, description, own)
        head, size = write_header(file, (tensor for task in own for tensor in task.target.tensors), metadata)
        shards.append(Output(file, head, size, metadata, units))
    copies, left_out = side_files(checkpoint)
    reader = draft.template.reading.reader if draft.template else None
    return Plan(
        source=checkpoint,
        layout=draft.layout,
        rule=rule,
        shards=shards,
        index_file=index_file,
        config=_config(source, draft, whole),
        side_configs={} if checkpoint.is_file else whole.documents,
        hints=reader.catalog.hints if reader else Hints(),
        copies=copies,
        verdicts=verdicts,
        findings=[*checkpoint.findings, *_linked_out(source, copies)],
        notes=[*draft.notes, *([f"Not copied: {_some(left_out)}."] if left_out else [])],
    )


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


def _with_loose_tensors(draft: Draft) -> list[Task]:
    """A template's cache scales ride along with the first task."""
    tasks = list(draft.tasks)
    if draft.template and (loose := draft.template.reading.loose):
        place = next(place for place, task in enumerate(tasks) if task.target.scheme)
        extras = tuple(Extra(tensor, "other", draft.template.checkpoint.read(tensor.name)) for tensor in loose)
        target = tasks[place].target
        tasks[place] = tasks[place]._replace(target=target._replace(extras=target.extras + extras))
    return tasks


def _deal(source: Opened, units: list[Unit], max_shard_size: int | None) -> list[list[Unit]]:
    if max_shard_size:
        return list(batches(units, stored_size, max_shard_size - HEADER_ALLOWANCE))
    homes = defaultdict(list)
    for unit in units:
        homes[_home(source, unit[0]).file].append(unit)
    return [homes[file] for file in sorted(homes)]


def _home(source: Opened, task: Task) -> Shard:
    return source.checkpoint.shard_of[weights_in(task.source)[0].data.tensor.name]


def _describe(source: Opened, draft: Draft, tasks: Sequence[Task]) -> Description:
    if draft.template:
        template, reader = draft.template, draft.template.reading.reader
        assert reader
        names = [name for name in QUANTIZATION_FILES if name.endswith(".json") and name != REPORT_FILE]
        return Description(
            reader.catalog.quantization or None,
            {name: document for name in names if (document := template.checkpoint.document(name))},
            {
                key: value
                for key, value in reader.catalog.metadata.items()
                if describes_encoding(key, template.model.shapes) and key != stamps.KEY
            },
        )
    quantized = [task.target for task in tasks if task.target.scheme]
    if draft.writer is None or not quantized:
        return Description()
    model = source.model
    kept = [
        task.target.module
        for task in tasks
        if not task.target.scheme and model.role(task.target.name) in LINEAR_TO_LOADERS
    ]
    return draft.writer.describe(quantized, kept + model.absent_heads)


def _metadata(source: Opened, draft: Draft, description: Description, tasks: Sequence[Task]) -> dict[str, str]:
    homes = {(home := _home(source, task)).file: home for task in tasks}
    names = source.model.shapes
    kept = {
        key: value
        for home in homes.values()
        for key, value in home.metadata.items()
        if not describes_encoding(key, names)
    }
    # A vendor's config can be megabytes, too much to repeat in every shard.
    quantization = {} if draft.template and not source.checkpoint.is_file else description.quantization or {}
    stamp = replace(draft.stamp, quantization_config=quantization, been_through=history_after(source, tasks))
    return {**kept, **description.metadata, "format": "pt", stamps.KEY: stamp.text()}


def _config(source: Opened, draft: Draft, description: Description) -> Json:
    config = without_quantization(source.checkpoint.config)
    config.pop("expert_dtype", None)  # DeepSeek-V4 keeps this outside the section on quantization
    for section in (config, *(config.get(key) for key in NESTED_CONFIGS)):
        if draft.config_dtype and isinstance(section, dict):
            section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, draft.config_dtype)
    if draft.template:
        other = draft.template.checkpoint.config
        config |= {key: other[key] for key in (*QUANTIZATION_KEYS, "expert_dtype") if key in other}
    if description.quantization and not quantization_of(config):
        config["quantization_config"] = description.quantization
    for key in QUANTIZATION_KEYS if draft.also_skipped else ():
        if not isinstance(config.get(key), dict):
            continue
        lists = {name: held for name, held in config[key].items() if name in SKIP_LISTS and isinstance(held, list)}
        config[key] = config[key] | {name: [*held, *draft.also_skipped] for name, held in lists.items()}
    return config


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
