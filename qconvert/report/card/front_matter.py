"""A model card's YAML front matter, edited one entry at a time so that every other line stays as it was typed."""

import json
import re
from collections.abc import Sequence

import yaml

_BLOCK = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)


def split_card(card: str) -> tuple["FrontMatter", str]:
    """The front matter, and the text after it. Raises ValueError if the front matter is not a YAML mapping."""
    found = _BLOCK.match(card)
    if found is None:
        return FrontMatter(""), card
    return FrontMatter(found[1]), card[found.end() :]


class FrontMatter:
    """Values are read as the text that was typed, so `no` is a language and `1.10` keeps its zero."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(str(error)) from None
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise ValueError("its front matter is not a mapping")
        if root is not None and (root.flow_style or root.start_mark.column):  # entries need lines of their own
            root.flow_style = False
            self.text = yaml.serialize(root, allow_unicode=True) if root.value else ""

    def __str__(self) -> str:
        return f"---\n{self.text}---\n" if self.text.strip() else ""

    def __contains__(self, key: str) -> bool:
        return key in self._entries()

    def strings(self, key: str) -> list[str]:
        """The entry's one scalar, or the scalars that it lists."""
        if key not in self:
            return []
        node = self._entries()[key][1]
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [item.value for item in items if isinstance(item, yaml.ScalarNode) and item.value]

    def set(self, key: str, value: str | Sequence[str]) -> None:
        """An entry that has this value already stays as it is, and an empty list removes the entry."""
        values = [value] if isinstance(value, str) else list(value)
        if values == self.strings(key):
            return
        if not values:
            self.remove(key)
        elif isinstance(value, str):
            self._replace(key, f"{key}: {_scalar(value)}\n")
        else:
            self._replace(key, f"{key}:\n" + "".join(f"- {_scalar(each)}\n" for each in values))

    def remove(self, key: str) -> None:
        while key in self:  # it may be there twice
            self._replace(key, "")

    def _replace(self, key: str, lines: str) -> None:
        entries = self._entries()
        if key not in entries:
            self.text += lines
            return
        start = entries[key][0].start_mark.index
        starts = (name.start_mark.index for name, _ in self._pairs())
        end = min((index for index in starts if index > start), default=len(self.text))
        # Comments and blank lines before the next entry belong to that one.
        own = self.text[start:end].splitlines(keepends=True)
        while own[-1].startswith("#") or not own[-1].strip():
            end -= len(own.pop())
        edited = self.text[:start] + lines + self.text[end:]
        try:
            yaml.compose(edited, yaml.SafeLoader)
        except yaml.YAMLError:  # another entry is an alias of something in this one
            others = [(name, node) for name, node in self._pairs() if name.value != key]
            edited = yaml.serialize(yaml.MappingNode("tag:yaml.org,2002:map", others), allow_unicode=True) + lines
        self.text = edited

    def _pairs(self) -> list[tuple[yaml.Node, yaml.Node]]:
        root = yaml.compose(self.text, yaml.SafeLoader)
        return list(root.value) if root else []

    def _entries(self) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        return {name.value: (name, node) for name, node in self._pairs() if isinstance(name, yaml.ScalarNode)}


def _scalar(value: str) -> str:
    """Plain where YAML would read the same string back, and quoted elsewhere."""
    is_plain = re.fullmatch(r"\w[\w./:+-]*\w", value) and yaml.safe_load(value) == value
    return value if is_plain else json.dumps(value, ensure_ascii=False)
