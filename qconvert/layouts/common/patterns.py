"""The ways in which configs list modules. Plain names go in sets, since a list may hold every module of a model."""

import fnmatch
import re
from collections.abc import Iterable, Iterator

from qconvert.layouts.common.expressions import Pattern

# The ranks of a match with compressed-tensors' targets, from the loosest to the closest.
NO_MATCH = 0
BY_CLASS = 1  # only a class's name, such as Linear, matches
BY_PATTERN = 2
BY_NAME = 3

_PATTERN_PREFIX = "re:"
_PLAIN_NAME = re.compile(r"[\w.]+")
_EMBEDDING_ENDINGS = ("embed_tokens", "embeddings", "embedding", "wte")


class Targets:
    """compressed-tensors' targets and exclusions: exact module names, `re:` patterns and class names."""

    def __init__(self, entries: list[str]) -> None:
        self.names = frozenset(entries)
        self.classes = [entry for entry in entries if "." not in entry and not _is_pattern(entry)]
        self.patterns = [Pattern(entry.removeprefix(_PATTERN_PREFIX)) for entry in entries if _is_pattern(entry)]

    def rank(self, module: str) -> int:
        """Returns how closely the best entry matches the module, from NO_MATCH to BY_NAME."""
        if module in self.names:
            return BY_NAME
        if any(pattern.match(module) for pattern in self.patterns):
            return BY_PATTERN
        class_name = "Embedding" if module.endswith(_EMBEDDING_ENDINGS) else "Linear"
        return BY_CLASS if class_name in self.names else NO_MATCH


class SkipList:
    """transformers' `modules_to_not_convert`: a module's parent or last names, or a regular expression."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names = frozenset(entries)
        self.last_words = frozenset(name.removesuffix(".").rpartition(".")[2] for name in self.names)
        self.patterns = [_skip_pattern(entry) for entry in self.names if not _is_plain(entry)]

    def __contains__(self, module: str) -> bool:
        if module in self.names or any(pattern.match(module) for pattern in self.patterns):
            return True
        if self.last_words.isdisjoint(module.split(".")):  # a quick answer for most modules
            return False
        return not self.names.isdisjoint(_starts_and_ends(module))


class Globs:
    """ModelOpt's and Quark's exclusions: a module's name, a part of it, or a glob."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names = frozenset(entries)
        self.last_words = frozenset(name.rpartition(".")[2] for name in self.names)
        self.patterns = [_glob_pattern(entry) for entry in self.names if not _is_plain(entry)]

    def __contains__(self, module: str) -> bool:
        if module in self.names or any(pattern.match(module) for pattern in self.patterns):
            return True
        if self.last_words.isdisjoint(module.split(".")):  # a quick answer for most modules
            return False
        return not self.names.isdisjoint(_runs_of_words(module))


def _is_plain(entry: str) -> bool:
    return _PLAIN_NAME.fullmatch(entry) is not None


def _is_pattern(entry: str) -> bool:
    return entry.startswith(_PATTERN_PREFIX)


def _skip_pattern(entry: str) -> Pattern:
    """Returns the pattern for an entry of a skip list, whose match must end where a word of the name does."""
    source = entry.removeprefix(_PATTERN_PREFIX)
    if source.startswith("*"):  # a glob's star, which no regular expression can start with
        source = f".{source}"
    return Pattern(rf"(?:{source})(?:(?<=\.)|\.|$)")


def _glob_pattern(entry: str) -> Pattern:
    if _is_pattern(entry):
        return Pattern(entry.removeprefix(_PATTERN_PREFIX))
    return Pattern(fnmatch.translate(entry))


def _starts_and_ends(module: str) -> Iterator[str]:
    """Yields, for each dot in a name, what comes before it, the same with the dot, and what comes after it."""
    for index, character in enumerate(module):
        if character == ".":
            yield module[:index]
            yield module[: index + 1]
            yield module[index + 1 :]


def _runs_of_words(module: str) -> Iterator[str]:
    """Yields every run of whole dotted words in a name."""
    words = module.split(".")
    for start in range(len(words)):
        for stop in range(start + 1, len(words) + 1):
            yield ".".join(words[start:stop])
