"""Adds to a config's lists the names under which vLLM looks its layers up, where it would miss the checkpoint's."""

import copy
from dataclasses import replace
from typing import NamedTuple

from qconvert.engines.deployment import Deployment
from qconvert.engines.vllm.built_model import built_model
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import SKIP_LISTS
from qconvert.layouts.common.reader_and_writer import Description
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.weights.weight import Weight


class _MissingEntry(NamedTuple):
    """An entry that a list needs for vLLM to find the layer of a weight."""

    name: str
    weight: Weight


def respelled(description: Description, deployment: Deployment) -> Description:
    """Returns a copy of the description with the missing entries added, or the same object if it lacks none.

    `deployment` is the checkpoint as it reads back with this description.
    """
    missing = _missing_entries(deployment)
    if not missing:
        return description
    quantization, documents = copy.deepcopy((description.quantization or {}, dict(description.documents)))
    _add_entries(quantization, missing, deployment)
    for document in documents.values():
        _add_entries(document["quantization"], missing, deployment)
    return replace(description, quantization=quantization, documents=documents)


def _missing_entries(deployment: Deployment) -> list[_MissingEntry]:
    built = built_model(deployment)
    if built.lists is None:
        return []
    missing = []
    for weight, _, layer in built.doubts:
        if layer is None or layer.prefix is None:
            continue
        for name in built.lists.names_of(layer):
            missing.append(_MissingEntry(built.lists.spelling(layer, name, weight.module), weight))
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
