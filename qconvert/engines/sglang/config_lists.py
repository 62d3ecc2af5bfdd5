"""How SGLang matches a config's lists against its layers."""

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
    tails_of,
)
from qconvert.layouts.common.patterns import Targets
from qconvert.layouts.common.reader_and_writer import Reader
from qconvert.layouts.compressed_tensors import CompressedTensorsReader, Group
from qconvert.layouts.fp8 import Fp8Reader
from qconvert.layouts.modelopt import ModelOptReader
from qconvert.schemes.scheme import Scheme

# The members that it assumes where a model lists none.
_USUAL_ALIASES = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# In ModelOpt's list, an entry that ends so excludes that projection in every layer.
_LATENT_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_LANGUAGE_MODEL = "language_model."


def _members(name: str, layer: BuiltLayer) -> list[str]:
    return member_names(name, layer.aliases or _USUAL_ALIASES.get(name.rpartition(".")[2], ()))


def _runs_of_words(name: str) -> set[str]:
    """Returns every part of a name that begins and ends at a dot."""
    words = name.split(".")
    ends = range(1, len(words) + 1)
    return {".".join(words[start:end]) for end in ends for start in range(end)} | {name}


class _CompressedTensorsEntries(NamedTuple):
    ignored_names: frozenset[str]
    ignored_patterns: Targets
    groups: Groups


class CompressedTensorsLists(PatternLists[_CompressedTensorsEntries]):
    """A name in the ignore list takes every layer whose name ends in it."""

    def _read(self, rule_count: int) -> _CompressedTensorsEntries:
        groups = self._groups(rule_count)
        ignored = self._renamed(self.reader.ignore.names, rule_count)
        patterns = [entry for entry in ignored if entry.startswith(PATTERN)]
        return _CompressedTensorsEntries(frozenset(ignored) - set(patterns), Targets(patterns), groups)

    def _fits_under(self, name: str, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        is_ignored = self._is_ignored(name, layer)
        if is_ignored is not False:
            return bool(is_ignored) and scheme is None
        if layer.kind.endswith("LMHead"):  # it is quantized only where a target names it
            group = group_naming(self._entries_for(layer).groups, tails_of(name))
            return group.describes(scheme) if group else scheme is None
        group = self._group_of(name, layer)
        return group is not None and group.describes(scheme)  # it refuses a layer that no group takes

    def _is_ignored(self, name: str, layer: BuiltLayer) -> bool | None:
        """None if only some of its members are, which SGLang refuses."""
        entries = self._entries_for(layer)

        def is_named(each: str) -> bool:
            return not entries.ignored_names.isdisjoint(tails_of(each))

        def is_listed(each: str) -> bool:
            return is_named(each) or is_named_in(entries.ignored_patterns, each)

        if is_named(name) or (is_listed(name) and not layer.aliases):
            return True
        members = [name] if layer.split == "experts" else _members(name, layer)
        answers = {is_listed(member) or (member != name and is_listed(f"{member}.linear")) for member in members}
        return None if len(answers) > 1 else is_listed(name) or answers.pop()

    def _group_of(self, name: str, layer: BuiltLayer) -> Group | None:
        """Returns the group that takes a layer: by its name, or else by its class's, or else by its members'."""
        groups = self._entries_for(layer).groups
        group = group_naming(groups, [name]) or group_of_class(groups, layer)
        if group:
            return group
        member_groups = [group_naming(groups, [member]) for member in member_names(name, layer.aliases)]
        return member_groups[0] if all(group is member_groups[0] for group in member_groups) else None


def _is_skipped(layer: BuiltLayer, entries: frozenset[str]) -> bool | None:
    """Whether a list has this layer, or a module that it lies in. None if it has only some of its members."""
    name = layer.prefix or ""
    if not entries.isdisjoint(_runs_of_words(name)):
        return True
    members = _members(name, layer)
    if members == [name]:
        return "experts" in name and any(name in entry for entry in entries)
    answers = {not entries.isdisjoint(_runs_of_words(member)) for member in members}
    return answers.pop() if len(answers) == 1 else None


class Fp8Lists(Lists[Fp8Reader, frozenset[str]]):
    """One list of the modules that stay unquantized. An entry may be any run of whole words of a layer's name."""

    def fits(self, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        is_unquantized = scheme is None
        return _is_skipped(layer, self._entries_for(layer)) is is_unquantized

    def _read(self, rule_count: int) -> frozenset[str]:
        bare = [entry.removeprefix("model.") for entry in self.reader.skipped_in_vllm.names]
        spellings = [*bare, *(f"model.{entry}" for entry in bare)]
        return frozenset(entry.rstrip(".") for entry in self._renamed(spellings, rule_count))


class _ModelOptEntries(NamedTuple):
    excluded: frozenset[str]
    globs: list[str]  # those of `excluded` that have a wildcard
    latent_projections: set[str]  # that are excluded everywhere
    schemes: dict[str, Scheme]  # by layer, in a model of mixed schemes


class ModelOptLists(Lists[ModelOptReader, _ModelOptEntries]):
    """A list of excluded names and globs and, in a model of mixed schemes, each layer's scheme."""

    def fits(self, layer: BuiltLayer, scheme: Scheme | None) -> bool:
        entries = self._entries_for(layer)
        is_skipped = False if layer.split == "experts" else _is_skipped(layer, entries.excluded)
        if is_skipped is None:
            return False
        if is_skipped or _is_excluded(layer.prefix or "", entries):
            return scheme is None
        if self.reader.default:
            return self.reader.default[0] == scheme
        return _listed_scheme(layer, entries.schemes) == scheme

    def spelling(self, layer: BuiltLayer, name: str, module: str) -> str | None:
        entry = super().spelling(layer, name, module)
        return entry and only_for_its_layer(entry)

    def _read(self, rule_count: int) -> _ModelOptEntries:
        excluded = set(self._renamed(self.reader.excluded.names, rule_count))
        if rule_count:
            excluded |= {entry.removeprefix(_LANGUAGE_MODEL) for entry in excluded}
        names = self._renamed(self.reader.layers, rule_count)
        return _ModelOptEntries(
            excluded=frozenset(excluded),
            globs=[entry for entry in excluded if "*" in entry],
            latent_projections={entry.rpartition(".")[2] for entry in excluded}.intersection(_LATENT_PROJECTIONS),
            schemes={name: scheme for name, (scheme, _) in zip(names, self.reader.layers.values(), strict=True)},
        )


def only_for_its_layer(entry: str) -> str:
    """Returns an entry of ModelOpt's list in a form that excludes no other layer's projection of the same name."""
    return f"{entry}*" if entry.rpartition(".")[2] in _LATENT_PROJECTIONS else entry


def _is_excluded(name: str, entries: _ModelOptEntries) -> bool:
    words = name.split(".")
    candidates = {name, name.removeprefix(_LANGUAGE_MODEL), *words}
    return (
        not entries.excluded.isdisjoint(candidates)
        or any(fnmatchcase(candidate, glob) for glob in entries.globs for candidate in candidates)
        or any(projection in words[-1] for projection in entries.latent_projections)
    )


def _listed_scheme(layer: BuiltLayer, schemes: dict[str, Scheme]) -> Scheme | None:
    """Returns the scheme that is listed for a layer, or else for its members, or else for a module inside it."""
    spellings = _spellings(layer.prefix or "")
    members = [member for spelling in spellings for member in member_names(spelling, layer.aliases)]
    for name in [*spellings, *members]:
        if name in schemes:
            return schemes[name]
    insides = tuple(f"{spelling}." for spelling in spellings)
    return next((scheme for name, scheme in schemes.items() if name.startswith(insides)), None)


def _spellings(name: str) -> list[str]:
    """Returns a layer's name with its language model nested in each way that SGLang tries."""
    if name.endswith(".lm_head"):
        return [name, "lm_head"]
    if name.startswith(MODEL_INSIDE):
        return [name, name.replace(MODEL_INSIDE, MODEL_OUTSIDE, 1)]
    if name.startswith(MODEL_OUTSIDE):
        return [name, name.replace(MODEL_OUTSIDE, MODEL_INSIDE, 1), name.replace(MODEL_OUTSIDE, "model.", 1)]
    return [name, name.replace("model.", MODEL_OUTSIDE, 1)] if name.startswith("model.") else [name]


LIST_CLASSES: dict[type[Reader], type[Lists[Any, Any]]] = {
    CompressedTensorsReader: CompressedTensorsLists,
    ModelOptReader: ModelOptLists,
    Fp8Reader: Fp8Lists,
}
