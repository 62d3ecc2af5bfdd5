"""From tasks to a whole plan: shards, headers, config and index, read back as a loader would read them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from qconvert.audit import audit_weights
from qconvert.checkpoint.documents import Json, dump_json
from qconvert.checkpoint.header import Shard, lay_out
from qconvert.checkpoint.sides import QUANTIZATION_FILES, RECIPE_FILE, REPORT_FILE, side_files
from qconvert.errors import Finding, InputError
from qconvert.layouts import stamp as stamps
from qconvert.layouts.base import Catalog, Description, Hints, Writer
from qconvert.layouts.reading import (
    NESTED_CONFIGS,
    QUANTIZATION_KEYS,
    Reading,
    quantization_of,
    read_catalog,
    without_quantization,
)
from qconvert.layouts.registry import describes_encoding
from qconvert.layouts.stamp import Stamp
from qconvert.layouts.weight import Extra, weights_in
from qconvert.models.model import Model
from qconvert.models.roles import LINEAR_TO_LOADERS
from qconvert.plan.experts import oriented
from qconvert.plan.plan import WAVE_BYTES, Check, Job, Plan, Task, Wave
from qconvert.plan.sharding import Unit, batches, extents_of, file_names, stored_size, units_of
from qconvert.plan.source import Opened
from qconvert.schemes.scaling import ScaleRule
from qconvert.targets import Verdict

HEADER_ALLOWANCE = 4096  # for a shard's metadata, under --max-shard-size


@dataclass(frozen=True)
class Draft:
    """Its weights are described by a writer, or by a template's own config, or are dense."""

    layout: str
    tasks: Sequence[Task]
    stamp: Stamp
    notes: Sequence[str]
    writer: Writer | None = None
    template: Opened | None = None
    config_dtype: str | None = None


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
    laid_out = []
    for file, units in zip(files, dealt, strict=True):
        own = [task for unit in units for task in unit]
        description = whole if len(dealt) == 1 or draft.template else _describe(source, draft, own)
        tensors = [tensor for task in own for tensor in task.target.tensors]
        laid_out.append(lay_out(file, tensors, _metadata(source, draft, description, own)))
    shards = [shard for shard, _ in laid_out]
    config = _config(source, draft, whole)
    written = _read_back(source, draft, tasks, shards, config, whole)
    jobs = [
        Job(shard, head, [_wave(source, wave, written) for wave in batches(units, _source_size, WAVE_BYTES)], rule)
        for (shard, head), units in zip(laid_out, dealt, strict=True)
    ]
    documents = {}
    if not checkpoint.is_file:
        documents = {checkpoint.root + name: dump_json(document) for name, document in whole.documents.items()}
        if config:
            documents[checkpoint.config_file or f"{checkpoint.root}config.json"] = dump_json(config)
        if index_file:
            documents[index_file] = dump_json(_index(shards, checkpoint.root))
    copies, left_out = side_files(checkpoint)
    notes = [*draft.notes, *([f"Not copied: {_some(left_out)}."] if left_out else [])]
    findings = [*checkpoint.findings, *_linked_out(source, copies)]
    findings += audit_weights(written, Model(config, {name: weight.shape for name, weight in written.weights.items()}))
    return Plan(
        checkpoint,
        draft.layout,
        jobs,
        documents,
        [file for file in copies if file not in documents],
        verdicts,
        findings,
        notes,
    )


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
        other = draft.template.checkpoint
        names = [
            name for name in QUANTIZATION_FILES if name.endswith(".json") and name not in (REPORT_FILE, RECIPE_FILE)
        ]
        merged = {key: value for shard in reversed(other.shards) for key, value in shard.metadata.items()}
        return Description(
            (draft.template.reading.reader and draft.template.reading.reader.catalog.quantization) or None,
            {name: document for name in names if (document := other.document(name))},
            {
                key: value
                for key, value in merged.items()
                if describes_encoding(key, draft.template.model.shapes) and key != stamps.KEY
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
    stamp = replace(draft.stamp, quantization_config=quantization)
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
    return config


def _index(shards: Sequence[Shard], root: str) -> Json:
    files = {name: shard.file.removeprefix(root) for shard in shards for name in shard.tensors}
    size = sum(tensor.nbytes for shard in shards for tensor in shard.tensors.values())
    return {"metadata": {"total_size": size}, "weight_map": dict(sorted(files.items()))}


def _read_back(
    source: Opened, draft: Draft, tasks: Sequence[Task], shards: Sequence[Shard], config: Json, whole: Description
) -> Reading:
    """Verification decodes the output as its layout's reader finds it, not as the writer meant it."""
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    if len(tensors) != sum(len(task.target.tensors) for task in tasks):
        names = [tensor.name for task in tasks for tensor in task.target.tensors]
        twice = next(name for name, after in zip(sorted(names), sorted(names)[1:], strict=False) if name == after)
        raise InputError(f"The output needs the name {twice}, which the source uses for something else.")
    constants = {extra.tensor.name: extra.content or b"" for task in tasks for extra in task.target.extras}
    documents: Mapping[str, Json] = {} if source.checkpoint.is_file else whole.documents
    each = [shard.metadata for shard in shards]
    metadata = {key: value for held in reversed(each) for key, value in held.items()}
    hints = draft.template.reading.reader.catalog.hints if draft.template and draft.template.reading.reader else Hints()
    catalog = Catalog(
        tensors, quantization_of(config), config, metadata, documents.get, constants.__getitem__, hints, each
    )
    return read_catalog(catalog).whole()


def _source_size(unit: Unit) -> int:
    return sum({weight.name: weight.nbytes for task in unit for weight in weights_in(task.source)}.values())


def _wave(source: Opened, units: Sequence[Unit], written: Reading) -> Wave:
    tasks = [task for unit in units for task in unit]
    checks = [Check(oriented(written.weights[task.target.name], task.target.transposed), task.source) for task in tasks]
    return Wave(tasks, checks, extents_of(source.checkpoint, (weight for task in tasks for weight in task.needs)))
