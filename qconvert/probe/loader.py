"""What an engine's loader provides to the probe."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

Rule = Sequence[str]  # a renaming of a config's entries: its kind, the old text and the new

# Both engines' names for the layouts that we write.
QUANTIZATION_METHODS = ("compressed-tensors", "fp8", "modelopt_fp4")


class NotLoadedError(Exception):
    """The engine raised nothing, but does not hold the checkpoint's weights."""


@dataclass(frozen=True)
class Launch:
    """How a server is started."""

    folder: str
    ranks: int = 1  # of tensor parallelism. The probe takes the place of the last, whose slices start furthest in.
    with_draft: bool = False  # whether it also builds the draft model, for speculative decoding
    trust_remote_code: bool = False

    @property
    def config(self) -> dict[str, Any]:
        """The folder's config.json. It is empty for Mistral's own format, which has none."""
        file = Path(self.folder, "config.json")
        return json.loads(file.read_text()) if file.exists() else {}


class Server(ABC):
    """An engine that has read a launch's settings and the checkpoint's config."""

    @abstractmethod
    def build(self) -> Module:
        """Returns the model, with its parameters unfilled."""

    @abstractmethod
    def build_draft(self) -> Module:
        """Returns the draft model. `build` comes first, since it may change the config that both read."""

    @abstractmethod
    def load(self, model: Module, weights: Iterable[tuple[str, Tensor]]) -> list[str]:
        """Gives a model the checkpoint's tensors. Returns the names that the engine skips with a mere warning."""

    @abstractmethod
    def finish(self, model: Module) -> None:
        """Prepares a loaded model's weights for the kernels, as far as that goes without a GPU."""


class Loader(ABC):
    """One engine, once it is imported."""

    name: ClassVar[str]  # of its package
    rename_method: ClassVar[str]  # by which a model has a quantization config rename its entries

    @abstractmethod
    def classes(self) -> dict[str, list[str]]:
        """Returns the model classes that it has, under `supported`, and any other lists of classes that it keeps."""

    @abstractmethod
    def serving(self, launch: Launch) -> AbstractContextManager[Server]:
        """Starts as a server would, up to the point where it builds the model."""

    @abstractmethod
    def config_classes(self) -> list[Any]:
        """Returns the classes of the quantization configs for the layouts that qconvert writes."""

    @abstractmethod
    def is_quantizable(self, layer: Module) -> bool:
        """Whether this is a linear layer, a layer's experts or a head."""

    @abstractmethod
    def unquantized_method(self, layer: Module) -> Any:
        """Returns what a quantization config answers for a layer that it leaves alone."""

    @abstractmethod
    def split_of(self, layer: Module) -> str:
        """Returns what tensor parallelism divides: inputs, outputs, heads, experts, or nothing if `whole`."""

    @abstractmethod
    def projections_of(self, experts: Module) -> list[str]:
        """Returns the last names by which a config lists the gate, up and down projections of these experts."""

    @abstractmethod
    def rules_of(self, mapper: Any) -> list[Rule]:
        """Returns the renamings of one of its weight mappers, in the order in which they apply."""


def draft_block_size(config: dict[str, Any]) -> int | None:
    """Returns how many tokens a model's draft layers predict at once, if they are of DSpark's kind."""
    size: int | None = config.get("text_config", config).get("dspark_block_size")
    return size


def split_by_class(layer: Module, linear: Any) -> str:
    """Returns `Loader.split_of` a layer that is no experts. `linear` is the engine's module of linear layers."""
    if isinstance(layer, linear.ReplicatedLinear) or getattr(layer, "disable_tp", False):
        return "whole"
    if isinstance(layer, linear.QKVParallelLinear):
        return "heads"
    return "inputs" if isinstance(layer, linear.RowParallelLinear) else "outputs"


class FusedTables:
    """Building a model edits its classes' tables of fused layers. A server builds only once, so each build must too."""

    def __init__(self) -> None:
        self._as_imported: dict[type, dict[str, Any]] = {}

    def restore(self, base: type = Module) -> None:
        """Gives every class the table that it had when it was first seen here."""
        kind: type
        for kind in base.__subclasses__():
            table = vars(kind).get("packed_modules_mapping")
            if isinstance(table, dict):
                first = self._as_imported.setdefault(kind, dict(table))
                table.clear()
                table.update(first)
            self.restore(kind)
