"""All that we know of one serving engine from running it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from qconvert.engines.conformance import History, history_of, version_of
from qconvert.engines.ladder import Ladder
from qconvert.engines.serving.layers import BuiltArchitecture, LayerTable
from qconvert.engines.serving.lists import Lists
from qconvert.layouts.common.reader_and_writer import Reader

GPUS = ("SM80", "SM90", "SM100")  # that the conformance run pretends


@dataclass(frozen=True, eq=False)
class Knowledge:
    """Its two tables, and its way of reading each layout's lists."""

    name: str
    title: str
    folder: Path
    list_classes: Mapping[type[Reader], type[Lists[Any, Any]]]

    @cached_property
    def layers(self) -> LayerTable:
        return LayerTable(self.folder / "layers.tsv")

    @cached_property
    def results(self) -> Path:
        return self.folder / "results.tsv"

    @property
    def version(self) -> str:
        """The first two numbers of the version that gave the tables."""
        return version_of(self.results)

    @property
    def ran(self) -> str:
        """The evidence of a verdict that a run confirms."""
        return f"ran in the loader of {self.title} {self.version}"

    @property
    def read(self) -> str:
        """The evidence of a verdict that no run confirms."""
        return f"read in {self.title} {self.version}"

    @property
    def ladder(self) -> Ladder:
        return Ladder(self.name, self.ran, advice=f"--run {self.name} settles it")

    def history(self, name: str) -> History | None:
        """Returns the runs of an architecture, or None if it has had none."""
        return history_of(self.results, name)

    def lists(self, reader: Reader | None, architecture: BuiltArchitecture | None) -> Lists[Any, Any] | None:
        """Returns a checkpoint's lists. None if we do not know how it reads this layout's, or this architecture's."""
        if architecture is None:
            return None
        for reader_class, list_class in self.list_classes.items():
            if isinstance(reader, reader_class):
                return list_class(reader, architecture)
        return None
