"""From what `probe/survey.py` has seen of a class to its rows of a table of layers."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from qconvert.engines.serving.layers import ANY_NUMBER, DRAFT, BuiltLayer
from qconvert.engines.serving.renames import renamed
from qconvert.io.json_documents import Json
from qconvert.models.layer_generalising import generalise
from qconvert.models.model import Model
from qconvert.models.names import NUMBER, experts_of
from qconvert.models.stacks import experts_in_stack, is_stack
from qconvert.probe.eagle_target import TARGET_DEPTH


class UnreadRulesError(Exception):
    """The engine renames a config's entries otherwise than our reading of its rules does."""


class Surveyed(NamedTuple):
    """A checkpoint, and its surveys: of its `model`, of its `draft` model, or of both."""

    model: Model
    surveys: Json


def rows_of_class(checkpoints: Iterable[Surveyed]) -> dict[str, str]:
    """Returns the rows for checkpoints of one class. A later one adds the layers that the earlier ones lack."""
    built: dict[str, tuple[dict[str, Json], list[Any]]] = {}
    for model, surveys in checkpoints:
        is_eagle_head = "model" not in surveys
        for part, survey in surveys.items():
            name = model.class_name + DRAFT if part == "draft" and not is_eagle_head else model.class_name
            methods, rules = built.setdefault(name, ({}, survey["renames"]))
            _require_same_names(rules, survey)
            _add_survey(methods, survey, model, is_eagle_head)
    return {name: "\t".join(json.dumps(field, separators=(",", ":")) for field in row) for name, row in built.items()}


def _require_same_names(rules: list[Any], survey: Json) -> None:
    for old, new in survey["renamed"].items():
        if renamed(rules, old) != (new or ""):
            raise UnreadRulesError(f"it renames {old} to {new}, and its rules as we read them to {renamed(rules, old)}")


def _add_survey(methods: dict[str, Json], survey: Json, model: Model, is_eagle_head: bool) -> None:
    """Adds the layers that are new to the table of each method. That of the usual method is named ""."""
    usual: Json = {}
    for method, lookups in sorted(survey["quantized"].items()):
        layers = _layers(survey, model, lookups, is_eagle_head)
        general = generalise(layers, model.base_prefix, lambda layer: len(layer.members), model.depth)
        table = {key: _fields(template, layer) for key, (template, layer) in general.items()}
        usual = usual or table
        own = {key: fields for key, fields in table.items() if not method or fields != usual.get(key)}
        if own or not method:
            methods[method] = own | methods.get(method, {})


def _layers(survey: Json, model: Model, lookups: Json, is_eagle_head: bool) -> dict[str, tuple[str, BuiltLayer]]:
    """Returns each of the checkpoint's matrices that is no embedding, with the prefix and the facts of its layer."""
    is_draft = survey["is_draft"] and not is_eagle_head

    def is_own(name: str) -> bool:
        """A model skips its draft's tensors, and a draft model reads a few of its target's."""
        return model.is_in_draft(name.removesuffix(".weight")) == is_draft

    # A tower's last block is often unused, which says nothing of the others.
    used = {NUMBER.sub("#", name) for layer in survey["layers"] for name in layer["members"]}
    unused = [name for name in survey["unused"] if NUMBER.sub("#", name) not in used and is_own(name)]
    found = {name.removesuffix(".weight"): BuiltLayer() for name in unused}
    embeddings = {name for layer in survey["layers"] if "Embedding" in layer["class"] for name in layer["members"]}
    for layer in sorted(survey["layers"], key=lambda layer: layer["module"] in lookups):
        first = layer["members"][0]
        shape = model.shapes.get(first, (0, 0))
        is_experts = layer["split"] == "experts"
        if not is_own(first) or (not is_experts and (first in embeddings or len(shape) != 2 or experts_of(first))):
            continue
        modules = [name.removesuffix(".weight") for name in layer["members"]]
        built = _built_layer(layer, modules, lookups.get(layer["module"]))
        if built.prefix and is_eagle_head:
            built = built._replace(prefix=NUMBER.sub(_hide_target_depth, built.prefix))
        found |= dict.fromkeys(modules, built)
        if is_experts and is_stack(first, shape):
            found[experts_in_stack(first)] = built  # the name that they have apart
    return {module: (layer.prefix or "", layer._replace(prefix=layer.prefix and "")) for module, layer in found.items()}


def _hide_target_depth(number: Any) -> str:
    return ANY_NUMBER if int(number[0]) >= TARGET_DEPTH else str(number[0])


def _built_layer(layer: Json, modules: list[str], lookup: list[Any] | None) -> BuiltLayer:
    if lookup is None:
        return BuiltLayer("Unquantized")
    prefix, aliases, rule_count = lookup
    members = layer["projections"] or [module.rpartition(".")[2] for module in modules if len(modules) > 1]
    return BuiltLayer(layer["class"], prefix, layer["split"], layer["parts"], members, aliases, rule_count)


def _fields(template: str, layer: BuiltLayer) -> list[Any]:
    """Returns a layer as the table stores it, without those of its last fields that have their defaults."""
    fields = list(layer._replace(prefix=None if layer.prefix is None else template))
    while len(fields) > 1 and fields[-1] in (BuiltLayer()[len(fields) - 1], []):
        fields.pop()
    return fields
