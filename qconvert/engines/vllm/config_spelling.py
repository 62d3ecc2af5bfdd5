"""Adds to a config's lists the names under which vLLM looks its layers up, where it would miss the checkpoint's."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from qconvert.engines.case import Deployment
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import SKIP_LISTS
from qconvert.layouts.common.interfaces import Description
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.weights.weight import Weight


def spelled_for_vllm(description: Description, deployment: Deployment) -> Description:
    """`deployment` is the checkpoint as it reads back with this description."""
    missed = list(_missed(deployment))
    if not missed:
        return description
    quantization, documents = copy.deepcopy((description.quantization or {}, dict(description.documents)))
    for section in (quantization, *(document["quantization"] for document in documents.values())):
        _add(section, missed, deployment)
    return replace(description, quantization=quantization, documents=documents)


def _missed(deployment: Deployment) -> Iterator[tuple[str, Weight]]:
    lists = deployment.vllm_lists
    for weight, _, layer in deployment.vllm_doubts:
        if lists and layer and layer.prefix is not None:
            yield from ((lists.spelling(layer, name, weight.module), weight) for name in lists.names_of(layer))


def _add(section: Json, missed: list[tuple[str, Weight]], deployment: Deployment) -> None:
    skipped = [name for name, weight in missed if not weight.scheme]
    for key in section.keys() & SKIP_LISTS:
        section[key] = list(dict.fromkeys((*section[key], *skipped)))
    quantized = {name: weight for name, weight in missed if weight.scheme}
    if layers := section.get("quantized_layers"):
        layers |= {name: layers[weight.module] for name, weight in quantized.items()}
    if isinstance(deployment.reader, CompressedTensorsReader):
        for group, stored in zip(deployment.reader.groups, section["config_groups"].values(), strict=True):
            stored["targets"] += [name for name, weight in quantized.items() if group.describes(weight.scheme)]
