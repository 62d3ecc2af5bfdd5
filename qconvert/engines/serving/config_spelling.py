"""Adds to a config's lists the names under which an engine looks its layers up, where it would miss them."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from qconvert.engines.deployment import Deployment
from qconvert.engines.serving.built_model import BuiltModel
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import SKIP_LISTS
from qconvert.layouts.common.reader_and_writer import Description
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.weights.weight import Weight


class _MissingEntry(NamedTuple):
    """An entry that a list needs for the engine to find the layer of a weight."""

    name: str
    weight: Weight


def respelled(description: Description, built: BuiltModel) -> Description:
    """Returns a copy of the description with the missing entries added, or the same object if it lacks none.

    `built` is the engine's model of the checkpoint as it reads back with this description.
    """
    deployment = built.deployment
    missing = _missing_entries(built)
    if not missing:
        return description
    return _edited(description, lambda section: _add_entries(section, missing, deployment))


def with_skips_reworded(description: Description, reword: Callable[[str], str]) -> Description:
    """Returns a copy of the description with each entry of its skip lists reworded."""

    def edit(section: Json) -> None:
        for key in section.keys() & SKIP_LISTS:
            section[key] = list(map(reword, section[key]))

    return _edited(description, edit)


def _edited(description: Description, edit: Callable[[Json], None]) -> Description:
    """Returns a copy of the description in which the config's section, and each side file's, has been edited."""
    quantization, documents = copy.deepcopy((description.quantization or {}, dict(description.documents)))
    edit(quantization)
    for document in documents.values():
        edit(document["quantization"])
    return replace(description, quantization=quantization, documents=documents)


def _missing_entries(built: BuiltModel) -> list[_MissingEntry]:
    missing = []
    for weight, _, layer in built.doubts:
        lists = built.lists_for(weight.module)
        if lists is None or layer is None or layer.prefix is None:
            continue
        for name in lists.names_of(layer):
            entry = lists.spelling(layer, name, weight.module)
            if entry is not None:
                missing.append(_MissingEntry(entry, weight))
    return missing


def _add_entries(section: Json, missing: list[_MissingEntry], deployment: Deployment) -> None:
    """Adds unquantized layers to a config section's skip lists, and quantized ones beside those of their scheme."""
    skipped = [name for name, weight in missing if not weight.scheme]
    for key in section.keys() & SKIP_LISTS:
        section[key] = list(dict.fromkeys([*section[key], *skipped]))
    quantized = {name: weight for name, weight in missing if weight.scheme}
    layers = section.get("quantized_layers")
    if layers:
        layers |= {name: layers[weight.module] for name, weight in quantized.items()}
    if isinstance(deployment.reader, CompressedTensorsReader):
        for group, stored in zip(deployment.reader.groups, section["config_groups"].values(), strict=True):
            stored["targets"] += [name for name, weight in quantized.items() if group.describes(weight.scheme)]
