"""How vLLM finds its layers in a config's lists, and the entries that make those lists reach them.

vLLM first renames each entry, by rules that the architecture brings, and then matches it against its own prefixes.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, Generic, TypeVar

from qconvert.engines.vllm.layers import VllmLayer, VllmModel
from qconvert.layouts.common.config_section import names_setting
from qconvert.layouts.common.interfaces import Reader
from qconvert.layouts.common.patterns import Targets
from qconvert.layouts.compressed_tensors import CompressedTensorsReader, Group
from qconvert.layouts.fp8 import Fp8Reader
from qconvert.layouts.modelopt import ModelOptReader
from qconvert.models.names import experts_of, is_routed
from qconvert.schemes.scheme import Scheme

R = TypeVar("R", bound=Reader)
T = TypeVar("T")


def renamed(rules: Sequence[Sequence[str]], name: str) -> str:
    for kind, old, new, *scope in rules:
        if kind == "regex":
            name = re.sub(old, new, name)
        elif kind == "renaming":  # one of transformers' own, which may hold for one submodel only
            if start := re.match(
                rf"(?:model\.)?{re.escape(scope[0].removeprefix('model.'))}\." if scope[0] else "", name
            ):
                name = start[0] + re.sub(old, new, name[start.end() :], count=1)
        elif kind == "suffix":
            name = name.removesuffix(old) + new if name.endswith(old) else name
        elif kind == "substr" or name.startswith(old):
            name = name.replace(old, new, 1)
    return name


def _renamed_pattern(rules: Sequence[Sequence[str]], pattern: str) -> str:
    """Inside a pattern, only plain text is replaced, whether or not its dots are escaped."""
    for kind, old, new, *_ in rules:
        text = re.escape(old).replace(r"\.", r"\\?\.")
        if not old:  # a prefix for every name
            text = rf"(?=[\w\\])(?!{re.escape(new)})".replace(r"\.", r"\\?\.")
        place = {"substr": f"(){text}", "prefix": rf"^(\^?){text}", "suffix": rf"(){text}(?=(?:\$|\\[Zz])?$)"}.get(kind)
        if place and (found := re.search(place, pattern)):
            spelled = re.escape(new) if "\\" in found[0] else new
            pattern = pattern[: found.end(1)] + spelled + pattern[found.end() :]
    return pattern


class Lists(ABC, Generic[R, T]):
    """One layout's lists of layers, as vLLM reads them for one architecture."""

    def __init__(self, reader: R, vllm: VllmModel) -> None:
        self.reader, self.vllm = reader, vllm
        self.method = reader.name  # as `VllmModel.exceptions` names it
        # Submodels add rules as they are built, so layers differ in the lists that they see.
        self._seen = cache(self._read)

    @abstractmethod
    def _read(self, rules: int) -> T:
        """The lists after so many of the rules."""

    @abstractmethod
    def fits(self, layer: VllmLayer, scheme: Scheme | None) -> bool:
        """Whether vLLM builds this layer for weights in this scheme."""

    def names_of(self, layer: VllmLayer) -> list[str]:
        """The names under which vLLM looks the layer up."""
        return [layer.prefix or ""]

    def spelling(self, layer: VllmLayer, name: str, hint: str) -> str:
        """An entry that vLLM renames to `name`, if there is one. `hint` is the layer's name in the checkpoint."""
        words = name.split(".")
        tails = [".".join(words[start:]) for start in range(len(words))]
        guesses = (*tails, *(f"model.{tail}" for tail in tails), f"{hint.rpartition('.')[0]}.{words[-1]}")
        return next((guess for guess in guesses if self._renamed([guess], layer.renames) == [name]), name)

    def _renamed(self, entries: Collection[str], rules: int) -> list[str]:
        return [renamed(self.vllm.renames[:rules], entry) for entry in entries]


def _unfused(name: str, layer: VllmLayer) -> list[str]:
    return [name.replace(name.rpartition(".")[2], alias) for alias in layer.aliases] or [name]


def _listed(layer: VllmLayer, entries: frozenset[str]) -> set[bool]:
    """Both answers if only some of a fused layer's members are listed, which vLLM refuses."""
    name = layer.prefix or ""
    if name in entries:
        return {True}
    if "experts" in name and not layer.aliases:
        return {any(name in entry for entry in entries)}
    return {member in entries for member in _unfused(name, layer)}


class CompressedTensorsLists(Lists[CompressedTensorsReader, tuple[Targets, list[tuple[Targets, Group]]]]):
    def __init__(self, reader: CompressedTensorsReader, vllm: VllmModel) -> None:
        super().__init__(reader, vllm)
        self.method = str(reader.config.get("format"))

    def _read(self, rules: int) -> tuple[Targets, list[tuple[Targets, Group]]]:
        groups = [(Targets(self._renamed(group.targets.names, rules)), group) for group in self.reader.groups]
        return Targets(self._renamed(self.reader.ignore.names, rules)), groups

    def _renamed(self, entries: Collection[str], rules: int) -> list[str]:
        applied = self.vllm.renames[:rules]
        patterns = [f"re:{_renamed_pattern(applied, entry[3:])}" for entry in entries if entry.startswith("re:")]
        names = (entry for entry in entries if not entry.startswith("re:"))
        return patterns + [renamed(applied, name) if "." in name else name for name in names]

    def names_of(self, layer: VllmLayer) -> list[str]:
        """The first expert stands for all."""
        if layer.split == "experts":
            return [f"{layer.prefix}.0.{member}" for member in layer.members]
        return super().names_of(layer)

    def spelling(self, layer: VllmLayer, name: str, hint: str) -> str:
        if name and self._renamed([plain := super().spelling(layer, name, hint)], layer.renames) == [name]:
            return plain
        return "re:" + "".join(f"[{character}]" for character in name) + "$"  # no rule finds its text in this

    def fits(self, layer: VllmLayer, scheme: Scheme | None) -> bool:
        for name in self.names_of(layer):
            ignore, _ = self._seen(layer.renames)
            members = [name] if layer.split == "experts" else _unfused(name, layer)
            ignored = {ignore.rank(name) > 1 or ignore.rank(member) > 1 for member in members}
            group = None if True in ignored else next(self._matching(name, members, layer), None)
            if len(ignored) > 1 or not (group.describes(scheme) if group else scheme is None):
                return False
        return True

    def _matching(self, name: str, members: list[str], layer: VllmLayer) -> Iterator[Group]:
        """By its own name, then by its members', then by a part of its class's name."""
        _, groups = self._seen(layer.renames)
        yield from (group for targets, group in groups if targets.rank(name) > 1)
        if all(any(targets.rank(member) > 1 for targets, _ in groups) for member in members):
            yield from (group for targets, group in groups if targets.rank(members[0]) > 1)
        kind = f"{layer.kind} Linear" if layer.split == "experts" else layer.kind
        for targets, group in groups:
            by_pattern = any(pattern.match(layer.kind) for pattern in targets.patterns)
            if by_pattern or any(entry.lower() in kind.lower() for entry in targets.classes):
                yield group


class Fp8Lists(Lists[Fp8Reader, frozenset[str]]):
    def _read(self, rules: int) -> frozenset[str]:
        config = self.reader.catalog.quantization
        entries = names_setting(config, "ignored_layers") or names_setting(config, "modules_to_not_convert")
        return frozenset(self._renamed(entries, rules))

    def fits(self, layer: VllmLayer, scheme: Scheme | None) -> bool:
        return _listed(layer, self._seen(layer.renames)) == {scheme is None}


class ModelOptLists(Lists[ModelOptReader, tuple[frozenset[str], list[str], dict[str, Scheme]]]):
    def _read(self, rules: int) -> tuple[frozenset[str], list[str], dict[str, Scheme]]:
        """What is excluded, the globs among that, and each layer's scheme in a mixed model."""
        entries, schemes = [], {}
        for entry in self.reader.excluded.names:  # a star straight after a name means that module and all inside it
            entries += [entry[:-1], f"{entry[:-1]}.*"] if re.search(r"[^.]\*$", entry) else [entry]
        for name, (scheme, _) in zip(
            self._renamed(self.reader.layers, rules), self.reader.layers.values(), strict=True
        ):
            schemes[name] = scheme
            if experts := experts_of(name) or (is_routed(parent := name.rpartition(".")[0]) and parent):
                schemes.setdefault(experts, scheme)
        excluded = frozenset(self._renamed(entries, rules))
        return excluded, [entry for entry in excluded if re.search(r"[*?[]", entry)], schemes

    def fits(self, layer: VllmLayer, scheme: Scheme | None) -> bool:
        name, (excluded, globs, schemes) = layer.prefix or "", self._seen(layer.renames)
        if len(listed := _listed(layer, excluded)) > 1:
            return False
        if True in listed or any(entry in name for entry in excluded) or any(fnmatchcase(name, each) for each in globs):
            return scheme is None
        if self.reader.default:
            return self.reader.default[0] == scheme
        one, other = "language_model.model.", "model.language_model."
        spellings = [name, name.replace(one, other, 1), name.replace(other, one, 1)]
        members = (member for each in spellings for member in _unfused(each, layer))
        return next((schemes[each] for each in (*spellings, *members) if each in schemes), None) == scheme


def lists_of(reader: Reader | None, vllm: VllmModel | None) -> Lists[Any, Any] | None:
    """None if we do not know how vLLM reads this layout's lists, or this architecture's."""
    if vllm and isinstance(reader, CompressedTensorsReader):
        return CompressedTensorsLists(reader, vllm)
    if vllm and isinstance(reader, ModelOptReader):
        return ModelOptLists(reader, vllm)
    return Fp8Lists(reader, vllm) if vllm and isinstance(reader, Fp8Reader) else None
