"""The ways in which configs list modules. Plain names go in sets, since a list may hold every module of a model."""

import fnmatch
import re
from collections.abc import Iterable, Iterator

from qconvert.layouts.common.expressions import Pattern

_PLAIN_NAME = re.compile(r"[\w.]+")
BY_CLASS = 1  # the rank of a match that only a class's name, such as Linear, makes


def _runs(module: str) -> Iterator[str]:
    """Every run of whole dotted components."""
    words = module.split(".")
    return (".".join(words[start:stop]) for start in range(len(words)) for stop in range(start + 1, len(words) + 1))


class Targets:
    """compressed-tensors' targets and exclusions: exact module names, `re:` patterns and class names."""

    def __init__(self, entries: list[str]) -> None:
        self.names = frozenset(entries)
        self.classes = [entry for entry in entries if "." not in entry and not entry.startswith("re:")]
        self.patterns = [Pattern(entry[3:]) for entry in entries if entry.startswith("re:")]

    def rank(self, module: str) -> int:
        """0 for no match. A name outranks a pattern, and a pattern a class."""
        if module in self.names:
            return 3
        if any(pattern.match(module) for pattern in self.patterns):
            return 2
        embedding = module.endswith(("embed_tokens", "embeddings", "embedding", "wte"))
        return BY_CLASS if ("Embedding" if embedding else "Linear") in self.names else 0


class SkipList:
    """transformers' `modules_to_not_convert`: a module's parent or last names, or a regular expression."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names = frozenset(entries)
        self.last_words = frozenset(name.removesuffix(".").rpartition(".")[2] for name in self.names)
        sources = (entry.removeprefix("re:") for entry in self.names if not _is_plain(entry))
        sources = (f".{source}" if source.startswith("*") else source for source in sources)
        self.patterns = [Pattern(rf"(?:{source})(?:(?<=\.)|\.|$)") for source in sources]

    def __contains__(self, module: str) -> bool:
        if module in self.names or any(pattern.match(module) for pattern in self.patterns):
            return True
        if self.last_words.isdisjoint(module.split(".")):
            return False
        dots = (index for index, character in enumerate(module) if character == ".")
        return any(not self.names.isdisjoint((module[:dot], module[: dot + 1], module[dot + 1 :])) for dot in dots)


class Globs:
    """ModelOpt's and Quark's exclusions: a module's name, a part of it, or a glob."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names = frozenset(entries)
        self.last_words = frozenset(name.rpartition(".")[2] for name in self.names)
        globs = (entry for entry in self.names if not _is_plain(entry))
        sources = (entry[3:] if entry.startswith("re:") else fnmatch.translate(entry) for entry in globs)
        self.patterns = [Pattern(source) for source in sources]

    def __contains__(self, module: str) -> bool:
        if module in self.names or any(pattern.match(module) for pattern in self.patterns):
            return True
        return not self.last_words.isdisjoint(module.split(".")) and not self.names.isdisjoint(_runs(module))


def _is_plain(entry: str) -> bool:
    return _PLAIN_NAME.fullmatch(entry) is not None
