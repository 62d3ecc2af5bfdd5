"""The rules by which an engine renames the entries of a config's lists, before it matches them against its layers.

A rule is its kind, the old text and the new. One of transformers' own, of the kind `renaming`, also has a scope.
One of SGLang's has all the pairs of its kind as JSON in place of the old text, as only the longest to fit applies.
"""

import json
import re
from collections.abc import Sequence
from functools import cache

RenameRules = Sequence[Sequence[str]]

_LONGEST = "longest "


def renamed(rules: RenameRules, name: str) -> str:
    """Returns a module's name after each of the rules in turn."""
    for kind, old, new, *scope in rules:
        if kind.startswith(_LONGEST):
            name = _renamed_by_longest(name, kind.removeprefix(_LONGEST), old)
        elif kind == "regex":
            name = re.sub(old, new, name)
        elif kind == "renaming":
            name = _renamed_in_scope(name, old, new, scope[0])
        elif kind == "suffix":
            if name.endswith(old):
                name = name.removesuffix(old) + new
        elif kind == "substr" or name.startswith(old):
            name = name.replace(old, new, 1)
    return name


def _renamed_by_longest(name: str, kind: str, pairs: str) -> str:
    """Applies the longest of these pairs that fits. The result is empty if that drops the name."""
    for old, new in _longest_first(pairs):
        fits = {"substr": old in name, "prefix": name.startswith(old), "suffix": name.endswith(old)}[kind]
        if fits and name:
            return "" if new is None else renamed([(kind, old, new)], name)
    return name


@cache
def _longest_first(pairs: str) -> list[tuple[str, str | None]]:
    return sorted(json.loads(pairs).items(), key=lambda pair: len(pair[0]), reverse=True)


def _renamed_in_scope(name: str, old: str, new: str, scope: str) -> str:
    """Applies one of transformers' renamings. With a scope, it holds only inside that submodel."""
    submodel = re.escape(scope.removeprefix("model."))
    front = re.match(rf"(?:model\.)?{submodel}\." if scope else "", name)
    if front is None:
        return name
    return front[0] + re.sub(old, new, name[front.end() :], count=1)


def renamed_pattern(rules: RenameRules, pattern: str) -> str:
    """Rewrites a config's `re:` entry as vLLM renames modules. Only plain text is replaced, escaped or not."""
    for kind, old, new, *_ in rules:
        finder = _finder(kind, old, new)
        match = re.search(finder, pattern) if finder else None
        if match:
            replacement = re.escape(new) if "\\" in match[0] else new
            before = pattern[: match.end(1)]  # the finder's first group is context, which stays
            pattern = before + replacement + pattern[match.end() :]
    return pattern


def _finder(kind: str, old: str, new: str) -> str | None:
    """Returns what finds a rule's old text inside a pattern. Its first group ends where the new text goes."""
    # With no old text, the rule is a prefix for every name that lacks it.
    text = re.escape(old) if old else rf"(?=[\w\\])(?!{re.escape(new)})"
    text = text.replace(r"\.", r"\\?\.")
    if kind == "substr":
        return f"(){text}"
    if kind == "prefix":
        return rf"^(\^?){text}"
    if kind == "suffix":
        return rf"(){text}(?=(?:\$|\\[Zz])?$)"
    return None
