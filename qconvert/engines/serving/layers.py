"""How an engine builds each architecture. `make engines` writes its table from models that the engine has built.

A class's row has its layers and its renamings. The draft model inside its checkpoints has a row of its own.
"""

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qconvert.models.layer_table import look_up, rows_of, with_depth
from qconvert.models.model import Model

# The rows of classes that were not built begin so. After SUPPORTED comes the reason.
SUPPORTED = "supported"
REMOVED = "removed"
DRAFT = "+draft"  # after a class's name
# In a prefix, for a number that depends on another checkpoint: an EAGLE head's layers follow its target's.
ANY_NUMBER = "#"

_LEARNED_ROWS: ContextVar[Mapping[tuple[Path, str], str]] = ContextVar("learned_rows")


class BuiltLayer(NamedTuple):
    """One layer of a model that an engine has built."""

    kind: str = ""  # its class; empty if the engine does not load these weights
    prefix: str | None = None  # the name by which it is looked up in the config; None if it is never quantized
    split: str = ""  # what tensor parallelism divides: inputs, outputs, heads, experts, or nothing if `whole`
    parts: int = 1  # how many matrices it holds one above another
    members: Sequence[str] = ()  # the last names of the checkpoint's layers that fill it, in order, if it has several
    aliases: Sequence[str] = ()  # the last names that a config may list in place of its own
    renames: int = 0  # how many of the model's rules have been applied to the config when it is built


@dataclass(frozen=True, eq=False)
class BuiltArchitecture:
    """One row of a table."""

    layers: Mapping[str, BuiltLayer]  # by the keys of `layer_table`
    # The whole table again for each method under which it differs: a format of compressed-tensors, or another layout.
    exceptions: Mapping[str, Mapping[str, BuiltLayer]]
    renames: Sequence[Sequence[str]]  # what it does to each name in the config: kind, old and new


@dataclass(frozen=True)
class LayerTable:
    """One engine's table."""

    path: Path

    def status_of(self, model_class: str) -> str | None:
        """Returns SUPPORTED or REMOVED, or None for a class that the engine has never had."""
        row = self._row(model_class)
        if not row:
            return None
        return REMOVED if row == REMOVED else SUPPORTED

    def architecture(self, name: str) -> BuiltArchitecture | None:
        """Returns the layers of a class or of its draft model, or None if the engine has not been seen to build it."""
        row = self._row(name)
        return _parsed(row) if row.startswith("{") else None

    def architecture_of(self, model: Model, module: str) -> BuiltArchitecture | None:
        """Returns the layers of the model that takes this module, which may be the draft model."""
        return self.architecture(model.class_name + DRAFT if model.is_in_draft(module) else model.class_name)

    def layer(self, model: Model, module: str, method: str = "") -> BuiltLayer | None:
        """Returns the layer that the engine loads a module into, or None if that is unknown.

        `method` is a key of `BuiltArchitecture.exceptions`. Of several layers, it is the first whose members the model
        all has.
        """
        architecture = self.architecture_of(model, module)
        if architecture is None:
            return None
        layers = model.caches[__name__]
        key = architecture, module, method
        if key not in layers:
            layers[key] = _find_layer(architecture, model, module, method)
        layer: BuiltLayer | None = layers[key]
        return layer

    def listed_names(self, model: Model, module: str) -> list[str]:
        """Returns the names under which the engine looks a module up in a config."""
        layer = self.layer(model, module)
        if layer is None or not layer.prefix:
            return []
        leaf = module.rpartition(".")[2]
        if leaf in layer.members and len(layer.aliases) == len(layer.members):  # a fused layer, and its place in it
            parent = layer.prefix.rpartition(".")[0]
            alias = layer.aliases[layer.members.index(leaf)]
            return [f"{parent}.{alias}", layer.prefix]
        return [layer.prefix]

    @contextmanager
    def with_rows(self, rows: Mapping[str, str]) -> Generator[None]:
        """Inside the block, these rows take the place of the table's own. They come from the user's engine."""
        learned = {(self.path, name): row for name, row in rows.items()}
        token = _LEARNED_ROWS.set({**_LEARNED_ROWS.get({}), **learned})
        try:
            yield
        finally:
            _LEARNED_ROWS.reset(token)

    def _row(self, name: str) -> str:
        return _LEARNED_ROWS.get({}).get((self.path, name)) or rows_of(self.path).get(name, "")


@cache
def _parsed(row: str) -> BuiltArchitecture:
    methods, renames = map(json.loads, row.split("\t"))
    tables = {}
    for method, table in methods.items():
        tables[method] = {key: BuiltLayer(*fields) for key, fields in table.items()}
    usual = tables.pop("")
    exceptions = {method: usual | changes for method, changes in tables.items()}
    return BuiltArchitecture(usual, exceptions, renames)


def _find_layer(architecture: BuiltArchitecture, model: Model, module: str, method: str) -> BuiltLayer | None:
    table = architecture.exceptions.get(method, architecture.layers)
    parent = module.rpartition(".")[0]
    layer = None
    for layer, numbers in look_up(table, module, model.base_prefix):
        if layer.prefix:
            layer = layer._replace(prefix=layer.prefix.format(*with_depth(numbers, model.depth)))
        if all(f"{parent}.{member}.weight" in model.shapes for member in layer.members):
            break
    return layer
