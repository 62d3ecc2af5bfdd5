"""Writes the tables that ship with the product, from the surveys and from the results."""

import json
import re

from qconvert.engines import ENGINES, conformance
from qconvert.engines.transformers import rules as transformers
from qconvert.engines.vllm import layers as vllm_layers
from qconvert.engines.vllm.config_lists import renamed
from qconvert.engines.vllm.layers import REMOVED, SUPPORTED, VllmLayer
from qconvert.engines.vllm.rules import GPUS
from qconvert.models import layer_table
from qconvert.models.model import Model
from qconvert.models.names import NUMBER, experts_of
from qconvert.models.stacks import experts_in_stack, is_stack
from tools.conformance.results import COLUMNS, FAILS, LOADS, SOURCE
from tools.conformance.roster import REFERENCES
from tools.tables.layer_tables import generalise


def _compact(value):
    return json.dumps(value, separators=(",", ":"))


def _write(table, lines):
    table.write_text("\n".join(lines) + "\n")
    for cached in (layer_table.rows_of, vllm_layers.vllm_model, conformance.record_of, conformance.reference_runs):
        cached.cache_clear()
    conformance.signature_numbered.cache_clear()


def _layers(survey, outline, quantized):
    """Each of the checkpoint's matrices that is no embedding, with the prefix and the facts of its layer."""
    # A tower's last block is often unused, which says nothing of the others.
    used = {NUMBER.sub("#", name) for layer in survey["layers"] for name in layer["members"]}
    found = {
        name.removesuffix(".weight"): VllmLayer() for name in survey["unused"] if NUMBER.sub("#", name) not in used
    }
    tables = {name for layer in survey["layers"] if "Embedding" in layer["class"] for name in layer["members"]}
    for layer in sorted(survey["layers"], key=lambda layer: layer["module"] in quantized):
        is_experts, members = layer["split"] == "experts", [name.removesuffix(".weight") for name in layer["members"]]
        shape = outline["tensors"].get(layer["members"][0], ("", [0, 0]))[1]
        if not is_experts and (layer["members"][0] in tables or len(shape) != 2 or experts_of(members[0])):
            continue
        built = VllmLayer("Unquantized")
        if layer["module"] in quantized:
            prefix, *looked_up = quantized[layer["module"]]
            fused = layer["projections"] or [member.rpartition(".")[2] for member in members if len(members) > 1]
            built = VllmLayer(layer["class"], prefix, layer["split"], layer["parts"], fused, *looked_up)
        found |= dict.fromkeys(members, built)
        if is_experts and is_stack(layer["members"][0], shape):
            found[experts_in_stack(layer["members"][0])] = built  # the name that they have apart
    return {module: (layer.prefix or "", layer._replace(prefix=layer.prefix and "")) for module, layer in found.items()}


def _fields(template, layer):
    fields = list(layer._replace(prefix=None if layer.prefix is None else template))
    while len(fields) > 1 and fields[-1] in (VllmLayer()[len(fields) - 1], []):
        fields.pop()
    return fields


def _add_survey(methods, survey, outline):
    """Adds the layers that are new to the table of each method. That of the usual method is named ""."""
    model, usual = Model(outline["config"], {}), {}
    prefix, depth = model.base_prefix, model.count("num_hidden_layers")
    for method, quantized in survey["quantized"].items():
        if quantized is not None:
            table = generalise(_layers(survey, outline, quantized), prefix, lambda layer: len(layer.members), depth)
            table = {key: _fields(*entry) for key, entry in table.items()}
            usual = usual or table
            if own := {key: fields for key, fields in table.items() if not method or fields != usual.get(key)}:
                methods[method] = own | methods.get(method, {})


def write_layers(version, classes, surveys, outlines, kept):
    """Writes the table of vLLM's layers. The classes named in `kept` keep the rows that they have.

    `surveys` has those of the sources that vLLM loads. A class's variants add the layers that its first lacks.
    """
    built = {}
    for name, survey in sorted(surveys.items()):
        methods, rules = built.setdefault(name.partition("+")[0], ({}, survey["renames"]))
        for old, new in survey["renamed"].items():
            if renamed(rules, old) != new:
                raise RuntimeError(f"{name}: vLLM renames {old} to {new}, and the table to {renamed(rules, old)}.")
        _add_survey(methods, survey, outlines[name])
    rows = dict.fromkeys(classes["supported"], SUPPORTED) | dict.fromkeys(classes["removed"], REMOVED)
    rows |= {name: row for name, row in layer_table.rows_of(vllm_layers.TABLE).items() if name in kept}
    rows |= {name: "\t".join(map(_compact, fields)) for name, fields in built.items()}
    heading = [f"# Written by `make engines` with vLLM {version}.", "# class\tlayers, by method\trenames"]
    _write(vllm_layers.TABLE, heading + [f"{name}\t{row}" for name, row in sorted(rows.items())])


def _brief(problem):
    return problem if len(problem) <= 100 else problem[:99] + "…"


def _stored_records(numbers):
    """The table's present records. Fills `numbers` with the number of each signature."""
    records = {}
    for key in layer_table.rows_of(conformance.TABLE):
        if key.isdigit():
            numbers[conformance.signature_numbered(conformance.TABLE, int(key))] = int(key)
    for key in layer_table.rows_of(conformance.TABLE):
        if " " in key:
            record = conformance.record_of(*key.split(" ", 1))
            records[key] = record.places, [(numbers[run.signature], run.fails_at, run.problem) for run in record.runs]
    return records


def write_measured(versions, rows, deployments, keeps_others):
    """`deployments` has each measuring row's output as it reads back, by source and case.

    With `keeps_others`, the architectures that have none of them keep their records.
    """
    short = [".".join(version.split(".")[:2]) for version in versions]
    places, numbers = {"transformers": short[:2], "vllm": GPUS}, {}
    stored = _stored_records(numbers) if keeps_others else {}
    controls = {row.source: row for row in rows if row.case == SOURCE}
    heading = [
        "# Written by `make engines`. Numbered rows are forms of a checkpoint; the others say which forms loaded."
    ]
    heading += [f"transformers\t{short[1]}", f"vllm\t{short[2]}"]

    def lines_of(records):
        lines = []
        for key, (where, runs) in sorted(records.items()):
            loaded = sorted({number for number, failing, _ in runs if not failing})
            lines.append("\t".join((key, *map(_compact, (where, loaded, [run for run in runs if run[1]])))))
        for (layout, forms, skips), number in numbers.items():
            lines.append("\t".join((str(number), layout, "skips" if skips else "-", *sorted(map(" ".join, forms)))))
        return lines

    def add(records, key, engine, row, deployment):
        def at(outcomes, wanted):
            return [
                place for place, each in zip(places[engine], outcomes[COLUMNS[engine]], strict=True) if each == wanted
            ]

        signature = (transformers if engine == "transformers" else conformance).signature_of(deployment)
        run = numbers.setdefault(signature, len(numbers)), at(row.outcomes, FAILS), getattr(row, f"{engine}_problem")
        records.setdefault(f"{engine} {key}", (at(controls[row.source].outcomes, LOADS), []))[1].append(
            (*run[:2], _brief(run[2]))
        )

    tried = [(engine, row, deployments[row.source, row.case]) for row in rows for engine in COLUMNS
             if (row.source, row.case) in deployments and row.loads(engine) is not None]  # fmt: skip
    records, parts = {}, {name: part for part, name in REFERENCES.items()}
    for engine, row, deployment in tried:
        if row.source in parts and not re.search("skip=|set=|ranks=", row.case):
            add(records, parts[row.source], engine, row, deployment)
    _write(conformance.TABLE, heading + lines_of(records))
    # A failure that the rules explain says nothing of the architecture: another shape or choice of layers may load.
    for engine, row, deployment in tried:
        objections = [each for each in ENGINES[engine].objections(deployment) if each.loads is False]
        failing = {place for place, each in zip(GPUS, row.outcomes[2:], strict=True) if each == FAILS}
        explained = {gpu for each in objections for gpu in GPUS if not (each.gpus or {}).get(gpu)}
        if row.loads(engine) or not (objections and (engine == "transformers" or failing <= explained)):
            name = deployment.model.class_name if engine == "vllm" else deployment.model.type
            add(records, name + conformance.SPLIT * (deployment.ranks > 1), engine, row, deployment)
    renewed = {
        f"{engine} {name}{suffix}"
        for deployment in deployments.values()
        for engine, name in (("vllm", deployment.model.class_name), ("transformers", deployment.model.type))
        for suffix in ("", conformance.SPLIT)
    }
    kept = {key: record for key, record in stored.items() if key not in renewed}
    _write(conformance.TABLE, heading + lines_of(kept | records))
