"""How vLLM builds each architecture. `make engines` writes the table from models that vLLM has built."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qconvert.engines.vllm.draft_layers import draft_names
from qconvert.models.layer_table import look_up, rows_of, with_depth
from qconvert.models.model import Model

TABLE = Path(__file__).with_name("layers.tsv")
# The rows of classes that were not built.
SUPPORTED = "supported"
REMOVED = "removed"


class VllmLayer(NamedTuple):
    """One layer of a model that vLLM has built."""

    kind: str = ""  # its class; empty if vLLM does not load these weights
    prefix: str | None = None  # the name by which vLLM looks it up in the config; None if it never quantizes it
    split: str = ""  # what tensor parallelism divides: inputs, outputs, heads, experts, or nothing if `whole`
    parts: int = 1  # how many matrices it holds one above another
    members: Sequence[str] = ()  # the last names of the checkpoint's layers that fill it, in order, if it has several
    aliases: Sequence[str] = ()  # the last names that a config may list in place of its own
    renames: int = 0  # how many of the model's rules have been applied to the config when it is built


@dataclass(frozen=True)
class VllmModel:
    """One class's row of the table."""

    layers: Mapping[str, VllmLayer]  # by the keys of `layer_table`
    # The whole table again for each method under which it differs: a format of compressed-tensors, or another layout.
    exceptions: Mapping[str, Mapping[str, VllmLayer]]
    renames: Sequence[Sequence[str]]  # what it does to each name in the config: kind, old and new


def status_of(model_class: str) -> str | None:
    """Returns SUPPORTED or REMOVED, or None for a class that vLLM has never had."""
    row = rows_of(TABLE).get(model_class)
    if not row:
        return None
    return REMOVED if row == REMOVED else SUPPORTED


@cache
def vllm_model(model_class: str) -> VllmModel | None:
    """Returns the layers of a class, or None if the conformance run has not built it."""
    row = rows_of(TABLE).get(model_class, SUPPORTED)
    if row in (SUPPORTED, REMOVED):
        return None
    methods, renames = map(json.loads, row.split("\t"))
    tables = {}
    for method, table in methods.items():
        tables[method] = {key: VllmLayer(*fields) for key, fields in table.items()}
    usual = tables.pop("")
    exceptions = {method: usual | changes for method, changes in tables.items()}
    return VllmModel(usual, exceptions, renames)


def vllm_layer(model: Model, module: str, method: str = "") -> VllmLayer | None:
    """Returns the layer that vLLM loads a module into, or None if that is unknown.

    `method` is a key of `VllmModel.exceptions`. Of several layers, it is the first whose members the model all has.
    """
    layers = model.caches[__name__]
    key = module, method
    if key not in layers:
        layers[key] = _find_layer(model, module, method)
    layer: VllmLayer | None = layers[key]
    return layer


def _find_layer(model: Model, module: str, method: str) -> VllmLayer | None:
    architecture = vllm_model(model.class_name)
    if architecture is None:
        return None
    table = architecture.exceptions.get(method, architecture.layers)
    parent = module.rpartition(".")[0]
    layer = None
    for layer, numbers in look_up(table, module, model.base_prefix):
        if layer.prefix:
            layer = layer._replace(prefix=layer.prefix.format(*with_depth(numbers, model.depth)))
        if all(f"{parent}.{member}.weight" in model.shapes for member in layer.members):
            break
    return layer


def listed_names(model: Model, module: str) -> list[str]:
    """Returns the names under which vLLM looks a module up in a config."""
    layer = vllm_layer(model, module)
    if layer is None or not layer.prefix:
        return draft_names(model, module)
    leaf = module.rpartition(".")[2]
    if leaf in layer.members and len(layer.aliases) == len(layer.members):  # a fused layer, and its place in it
        parent = layer.prefix.rpartition(".")[0]
        alias = layer.aliases[layer.members.index(leaf)]
        return [f"{parent}.{alias}", layer.prefix]
    return [layer.prefix]
