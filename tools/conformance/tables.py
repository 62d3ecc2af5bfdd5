"""Writes the tables that ship with the product, from the surveys and from the results."""

import re

from qconvert.engines import ENGINES, conformance
from qconvert.engines.transformers import evidence as in_transformers
from qconvert.engines.vllm import evidence as in_vllm
from qconvert.engines.vllm import layers as vllm_layers
from qconvert.engines.vllm.evidence import GPUS
from qconvert.engines.vllm.layers import REMOVED, SUPPORTED, VllmLayer
from qconvert.engines.vllm.renames import renamed
from qconvert.models import layer_table
from qconvert.models.model import Model
from qconvert.models.names import NUMBER, experts_of
from qconvert.models.stacks import experts_in_stack, is_stack
from tools.conformance.engine_tables import compact, read_histories, write_histories, write_lines
from tools.conformance.results import COLUMNS, FAILS, LOADS, SOURCE
from tools.conformance.roster import REFERENCES
from tools.tables.layer_tables import generalise

RESULTS = {"transformers": in_transformers.RESULTS, "vllm": in_vllm.RESULTS}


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
    rows |= {name: "\t".join(map(compact, fields)) for name, fields in built.items()}
    heading = [f"# Written by `make engines` with vLLM {version}.", "# class\tlayers, by method\trenames"]
    write_lines(vllm_layers.TABLE, heading + [f"{name}\t{row}" for name, row in sorted(rows.items())])


def _brief(problem):
    return problem if len(problem) <= 100 else problem[:99] + "…"


def _places_with(outcome, outcomes, engine, places):
    return [place for place, each in zip(places, outcomes[COLUMNS[engine]], strict=True) if each == outcome]


def _architecture(engine, deployment):
    return deployment.model.class_name if engine == "vllm" else deployment.model.type


def _is_explained(engine, row, deployment):
    """Whether the rules explain a failure, which then says nothing of the architecture: another shape may load."""
    objections = [each for each in ENGINES[engine].objections(deployment) if each.loads is False]
    failing = {place for place, each in zip(GPUS, row.outcomes[2:], strict=True) if each == FAILS}
    explained = {gpu for each in objections for gpu in GPUS if not (each.gpus or {}).get(gpu)}
    return bool(objections) and (engine == "transformers" or failing <= explained)


def write_measured(versions, rows, deployments, keeps_others):
    """`deployments` has each measuring row's output as it reads back, by source and case.

    With `keeps_others`, the architectures that have none of them keep their records.
    """
    short = [".".join(version.split(".")[:2]) for version in versions]
    _write_results("transformers", short[1], short[:2], rows, deployments, keeps_others)
    _write_results("vllm", short[2], GPUS, rows, deployments, keeps_others)


def _write_results(engine, version, places, rows, deployments, keeps_others):
    table = RESULTS[engine]
    signature_of = in_transformers.signature_of if engine == "transformers" else conformance.signature_of
    stored = read_histories(table) if keeps_others else {}
    controls = {row.source: row for row in rows if row.case == SOURCE}
    tried = [row for row in rows if (row.source, row.case) in deployments and row.loads(engine) is not None]
    histories = {}

    def add(name, row):
        signature = signature_of(deployments[row.source, row.case])
        failing = _places_with(FAILS, row.outcomes, engine, places)
        loading = _places_with(LOADS, controls[row.source].outcomes, engine, places)
        history = histories.setdefault(name, conformance.History(loading, []))
        history.runs.append(conformance.Run(signature, failing, _brief(getattr(row, f"{engine}_problem"))))

    # The reference runs go first, since the rules read them.
    parts = {name: part for part, name in REFERENCES.items()}
    for row in tried:
        if row.source in parts and not re.search("skip=|set=|ranks=", row.case):
            add(parts[row.source], row)
    write_histories(table, version, histories)
    for row in tried:
        deployment = deployments[row.source, row.case]
        if row.loads(engine) or not _is_explained(engine, row, deployment):
            suffix = conformance.SPLIT if deployment.ranks > 1 else ""
            add(_architecture(engine, deployment) + suffix, row)
    renewed = {_architecture(engine, deployment) for deployment in deployments.values()}
    kept = {name: history for name, history in stored.items() if name.removesuffix(conformance.SPLIT) not in renewed}
    write_histories(table, version, kept | histories)
