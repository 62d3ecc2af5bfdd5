"""How vLLM builds each architecture. `make engines` writes the table from models that vLLM has built."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qconvert.models.layer_table import rows_of

TABLE = Path(__file__).with_name("vllm_layers.tsv")
SUPPORTED, REMOVED = "supported", "removed"  # the rows of classes that were not built
NATIVE_MISTRAL = "params.json"  # stands for a class, since Mistral's own format names none


class VllmLayer(NamedTuple):
    kind: str = ""  # its class; empty if vLLM does not load these weights
    prefix: str | None = None  # the name by which vLLM looks it up in the config; None if it never quantizes it
    split: str = ""  # what tensor parallelism divides: inputs, outputs, heads, experts, or nothing if `whole`
    parts: int = 1  # how many matrices it holds one above another
    members: Sequence[str] = ()  # the last names of the checkpoint's layers that fill it, in order, if it has several
    aliases: Sequence[str] = ()  # the last names that a config may list in place of its own
    renames: int = 0  # how many of the model's rules have been applied to the config when it is built


@dataclass(frozen=True)
class VllmModel:
    layers: Mapping[str, VllmLayer]  # by the keys of `layer_table`
    # The whole table again for each method under which it differs: a format of compressed-tensors, or another layout.
    exceptions: Mapping[str, Mapping[str, VllmLayer]]
    renames: Sequence[Sequence[str]]  # what it does to each name in the config: kind, old and new

    def under(self, method: str) -> Mapping[str, VllmLayer]:
        return self.exceptions.get(method, self.layers)


def status_of(model_class: str) -> str | None:
    row = rows_of(TABLE).get(model_class)
    return row and (row if row == REMOVED else SUPPORTED)


@cache
def vllm_model(model_class: str) -> VllmModel | None:
    row = rows_of(TABLE).get(model_class, SUPPORTED)
    if row in (SUPPORTED, REMOVED):
        return None
    methods, renames = map(json.loads, row.split("\t"))
    tables = {method: {key: VllmLayer(*fields) for key, fields in table.items()} for method, table in methods.items()}
    usual = tables.pop("")
    return VllmModel(usual, {method: usual | changes for method, changes in tables.items()}, renames)
