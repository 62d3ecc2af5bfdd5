"""A config's lists of layers as an engine reads them, and the entries that make those lists reach its layers.

An engine first renames each entry, by rules that the architecture brings, and then matches it against its own prefixes.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Generic, TypeVar

from qconvert.engines.serving.layers import ANY_NUMBER, BuiltArchitecture, BuiltLayer
from qconvert.engines.serving.renames import renamed
from qconvert.layouts.common.patterns import BY_CLASS, Targets
from qconvert.layouts.common.reader_and_writer import Reader
from qconvert.layouts.compressed_tensors import CompressedTensorsReader, Group
from qconvert.schemes.scheme import Scheme

LayoutReader = TypeVar("LayoutReader", bound=Reader)
Entries = TypeVar("Entries")
Groups = list[tuple[Targets, Group]]  # each group of a compressed-tensors config, with its renamed targets

PATTERN = "re:"  # before a regular expression in a compressed-tensors list
# The two orders in which multimodal models nest their language model.
MODEL_INSIDE = "language_model.model."
MODEL_OUTSIDE = "model.language_model."


class Lists(ABC, Generic[LayoutReader, Entries]):
    """One layout's lists of layers, as an engine reads them for one architecture."""

    def __init__(self, reader: LayoutReader, architecture: BuiltArchitecture) -> None:
        self.reader = reader
        self.architecture = architecture
        self._by_rule_count: dict[int, Entries] = {}

    @property
    def method(self) -> str:
        """The quantization method, as `BuiltArchitecture.exceptions` names it."""
        return self.reader.name

    @abstractmethod
    def fits(self, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        """Whether the engine builds this layer for weights in this scheme, or for unquantized ones if it is None."""

    def names_of(self, layer: BuiltLayer) -> list[str]:
        """Returns the names under which the engine looks the layer up."""
        return [layer.prefix or ""]

    def spelling(self, layer: BuiltLayer, name: str, module: str) -> str | None:
        """Returns an entry that is renamed to `name`, or else that name. `module` is the layer in the checkpoint.

        None means that the layout has no entry for such a name.
        """
        if ANY_NUMBER in name:
            return None
        tails = tails_of(name)
        guesses = tails + [f"model.{tail}" for tail in tails]
        guesses.append(f"{module.rpartition('.')[0]}.{tails[-1]}")
        for guess in guesses:
            if self._renamed([guess], layer.renames) == [name]:
                return guess
        return name

    def _entries_for(self, layer: BuiltLayer) -> Entries:
        """Returns the lists that a layer sees. Submodels add rules as they are built, so layers differ in that."""
        if layer.renames not in self._by_rule_count:
            self._by_rule_count[layer.renames] = self._read(layer.renames)
        return self._by_rule_count[layer.renames]

    @abstractmethod
    def _read(self, rule_count: int) -> Entries:
        """Returns the lists after so many of the renaming rules."""

    def _renamed(self, entries: Collection[str], rule_count: int) -> list[str]:
        rules = self.architecture.renames[:rule_count]
        return [renamed(rules, entry) for entry in entries]


class PatternLists(Lists[CompressedTensorsReader, Entries]):
    """Those of compressed-tensors: an ignore list, and the targets of each group, in names, patterns or classes."""

    @property
    def method(self) -> str:
        return str(self.reader.config.get("format"))

    def fits(self, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        return all(self._fits_under(name, layer, scheme) for name in self.names_of(layer))

    def names_of(self, layer: BuiltLayer) -> list[str]:
        """Of a layer's experts, the first stands for all."""
        if layer.split == "experts":
            return [f"{layer.prefix}.0.{member}" for member in layer.members]
        return super().names_of(layer)

    def spelling(self, layer: BuiltLayer, name: str, module: str) -> str:
        plain = super().spelling(layer, name, module) if name else None
        if plain and self._renamed([plain], layer.renames) == [name]:
            return plain
        bracketed = "".join(f"[{character}]" for character in name)  # no rule finds its text in this
        return PATTERN + re.sub(rf"\[{ANY_NUMBER}\]", r"\\d+", bracketed) + "$"

    def _groups(self, rule_count: int) -> Groups:
        """Returns the config's groups after so many of the renaming rules."""
        return [(Targets(self._renamed(group.targets.names, rule_count)), group) for group in self.reader.groups]

    @abstractmethod
    def _fits_under(self, name: str, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        """Returns `fits` for one of the layer's names."""


def group_of_class(groups: Groups, layer: BuiltLayer) -> Group | None:
    """Returns the first group whose targets take a layer by its class. Experts count as linear layers."""
    class_name = f"{layer.kind} Linear" if layer.split == "experts" else layer.kind
    for targets, group in groups:
        by_pattern = any(pattern.match(layer.kind) for pattern in targets.patterns)
        if by_pattern or any(entry.lower() in class_name.lower() for entry in targets.classes):
            return group
    return None


def group_naming(groups: Groups, names: Collection[str]) -> Group | None:
    """Returns the first group whose targets have one of these names."""
    for targets, group in groups:
        if any(is_named_in(targets, name) for name in names):
            return group
    return None


def is_named_in(targets: Targets, name: str) -> bool:
    """Whether a list has this name or a pattern for it, and not merely its class."""
    return targets.rank(name) > BY_CLASS


def tails_of(name: str) -> list[str]:
    """Returns a name, and then each ending of it that begins after a dot."""
    words = name.split(".")
    return [".".join(words[start:]) for start in range(len(words))]


def member_names(name: str, aliases: Collection[str]) -> list[str]:
    """Returns the names under which a config may list the members of a fused layer. Any other has only its own."""
    leaf = name.rpartition(".")[2]
    return [name.replace(leaf, alias) for alias in aliases] or [name]
