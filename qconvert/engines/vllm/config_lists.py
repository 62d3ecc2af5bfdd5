"""How vLLM matches a config's lists against its layers."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from qconvert.engines.serving.layers import BuiltLayer
from qconvert.engines.serving.lists import (
    MODEL_INSIDE,
    MODEL_OUTSIDE,
    PATTERN,
    Groups,
    Lists,
    PatternLists,
    group_naming,
    group_of_class,
    is_named_in,
    member_names,
)
from qconvert.engines.serving.renames import renamed, renamed_pattern
from qconvert.layouts.common.patterns import Targets
from qconvert.layouts.common.reader_and_writer import Reader
from qconvert.layouts.compressed_tensors import CompressedTensorsReader, Group
from qconvert.layouts.fp8 import Fp8Reader
from qconvert.layouts.modelopt import ModelOptReader
from qconvert.models.names import experts_of, is_routed
from qconvert.schemes.scheme import Scheme


def _is_listed(layer: BuiltLayer, entries: frozenset[str]) -> bool | None:
    """Whether a list of whole names has this layer. None if it has only some of its members, which vLLM refuses."""
    name = layer.prefix or ""
    if name in entries:
        return True
    if "experts" in name and not layer.aliases:
        return any(name in entry for entry in entries)
    answers = {member in entries for member in member_names(name, layer.aliases)}
    return answers.pop() if len(answers) == 1 else None


class _CompressedTensorsEntries(NamedTuple):
    ignore: Targets
    groups: Groups


class CompressedTensorsLists(PatternLists[_CompressedTensorsEntries]):
    """A name in a list takes the layer of that whole name."""

    def _read(self, rule_count: int) -> _CompressedTensorsEntries:
        ignore = Targets(self._renamed(self.reader.ignore.names, rule_count))
        return _CompressedTensorsEntries(ignore, self._groups(rule_count))

    def _renamed(self, entries: Collection[str], rule_count: int) -> list[str]:
        rules = self.architecture.renames[:rule_count]
        patterns = []
        names = []
        for entry in entries:
            if entry.startswith(PATTERN):
                patterns.append(PATTERN + renamed_pattern(rules, entry.removeprefix(PATTERN)))
            elif "." in entry:
                names.append(renamed(rules, entry))
            else:  # it may be a class
                names.append(entry)
        return patterns + names

    def _fits_under(self, name: str, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        ignore = self._entries_for(layer).ignore
        members = [name] if layer.split == "experts" else member_names(name, layer.aliases)
        ignored = [is_named_in(ignore, name) or is_named_in(ignore, member) for member in members]
        if any(ignored):
            return all(ignored) and scheme is None  # it refuses a fused layer that is ignored in part
        group = self._group_of(name, members, layer)
        return group.describes(scheme) if group else scheme is None

    def _group_of(self, name: str, members: list[str], layer: BuiltLayer) -> Group | None:
        """Returns the group that takes a layer: by its name, or else by its members', or else by its class's."""
        groups = self._entries_for(layer).groups
        group = group_naming(groups, [name])
        if group:
            return group
        member_groups = [group_naming(groups, [member]) for member in members]
        return member_groups[0] if all(member_groups) else group_of_class(groups, layer)


class Fp8Lists(Lists[Fp8Reader, frozenset[str]]):
    """One list of the whole names of the layers that stay unquantized."""

    def fits(self, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        is_unquantized = scheme is None
        return _is_listed(layer, self._entries_for(layer)) is is_unquantized

    def _read(self, rule_count: int) -> frozenset[str]:
        return frozenset(self._renamed(self.reader.skipped_in_vllm.names, rule_count))


class _ModelOptEntries(NamedTuple):
    excluded: frozenset[str]
    globs: list[str]  # those of `excluded` that have a wildcard
    schemes: dict[str, Scheme]  # by layer, in a model of mixed schemes


class ModelOptLists(Lists[ModelOptReader, _ModelOptEntries]):
    """A list of excluded names and globs and, in a model of mixed schemes, each layer's scheme."""

    def fits(self, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        name = layer.prefix or ""
        entries = self._entries_for(layer)
        is_listed = _is_listed(layer, entries.excluded)
        if is_listed is None:
            return False
        is_excluded = (
            is_listed
            or any(entry in name for entry in entries.excluded)
            or any(fnmatchcase(name, glob) for glob in entries.globs)
        )
        if is_excluded:
            return scheme is None
        if self.reader.default:
            return self.reader.default[0] == scheme
        return _listed_scheme(name, layer, entries.schemes) == scheme

    def _read(self, rule_count: int) -> _ModelOptEntries:
        entries = []
        for entry in self.reader.excluded.names:
            if re.search(r"[^.]\*$", entry):  # a star straight after a name means that module and all inside it
                module = entry[:-1]
                entries += [module, f"{module}.*"]
            else:
                entries.append(entry)
        excluded = frozenset(self._renamed(entries, rule_count))
        globs = [entry for entry in excluded if re.search(r"[*?[]", entry)]
        return _ModelOptEntries(excluded, globs, self._schemes(rule_count))

    def _schemes(self, rule_count: int) -> dict[str, Scheme]:
        """Returns each listed layer's scheme. A layer's experts as a whole get that of the first one listed."""
        names = self._renamed(self.reader.layers, rule_count)
        schemes = {}
        for name, (scheme, _) in zip(names, self.reader.layers.values(), strict=True):
            schemes[name] = scheme
            experts = experts_of(name) or name.rpartition(".")[0]
            if is_routed(experts):
                schemes.setdefault(experts, scheme)
        return schemes


def _listed_scheme(name: str, layer: BuiltLayer, schemes: dict[str, Scheme]) -> Scheme | None:
    """Returns the scheme that is listed for a layer, under any spelling of its name, or else for one of its members."""
    spellings = [name, name.replace(MODEL_INSIDE, MODEL_OUTSIDE, 1), name.replace(MODEL_OUTSIDE, MODEL_INSIDE, 1)]
    candidates = list(spellings)
    for spelling in spellings:
        candidates += member_names(spelling, layer.aliases)
    return next((schemes[candidate] for candidate in candidates if candidate in schemes), None)


LIST_CLASSES: dict[type[Reader], type[Lists[Any, Any]]] = {
    CompressedTensorsReader: CompressedTensorsLists,
    ModelOptReader: ModelOptLists,
    Fp8Reader: Fp8Lists,
}
