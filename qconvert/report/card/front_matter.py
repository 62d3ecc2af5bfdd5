"""A model card's YAML front matter, edited one entry at a time so that every other line stays as it was typed."""

import json
import re
from collections.abc import Sequence

import yaml

_BLOCK = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)


def split_card(card: str) -> tuple["FrontMatter", str]:
    """Returns the front matter, and the text after it. Raises ValueError if the front matter is not a YAML mapping."""
    block = _BLOCK.match(card)
    if block is None:
        return FrontMatter(""), card
    return FrontMatter(_in_block_style(block[1])), card[block.end() :]


def _in_block_style(text: str) -> str:
    """Returns a YAML mapping with each entry starting a line. If that is so already, the text stays as it is."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if root is None:
        return text
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("its front matter is not a mapping")
    if not (root.flow_style or root.start_mark.column):
        return text
    root.flow_style = False
    return yaml.serialize(root, allow_unicode=True) if root.value else ""


class FrontMatter:
    """The text of a YAML mapping in block style, with methods that read and edit its entries.

    Values are read as the text that was typed, so `no` is a language and `1.10` keeps its zero.
    """

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return f"---\n{self.text}---\n" if self.text.strip() else ""

    def __contains__(self, key: str) -> bool:
        return key in self._entries()

    def strings(self, key: str) -> list[str]:
        """Returns the entry's one scalar, or the scalars that it lists. A missing entry has none."""
        if key not in self:
            return []
        _, node = self._entries()[key]
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [item.value for item in items if isinstance(item, yaml.ScalarNode) and item.value]

    def set(self, key: str, value: str | Sequence[str]) -> None:
        """Sets an entry to a scalar or a list. One with this value already stays as it is; an empty list removes it."""
        values = [value] if isinstance(value, str) else list(value)
        if values == self.strings(key):
            return
        if not values:
            self.remove(key)
        elif isinstance(value, str):
            self._replace(key, f"{key}: {_scalar(value)}\n")
        else:
            self._replace(key, f"{key}:\n" + "".join(f"- {_scalar(item)}\n" for item in values))

    def remove(self, key: str) -> None:
        while key in self:  # it may be there twice
            self._replace(key, "")

    def _replace(self, key: str, lines: str) -> None:
        """Puts these lines in the place of an entry, or at the end if there is no such entry."""
        if key not in self:
            self.text += lines
            return
        start, end = self._extent(key)
        edited = self.text[:start] + lines + self.text[end:]
        try:
            yaml.compose(edited, yaml.SafeLoader)
        except yaml.YAMLError:  # another entry is an alias of something in this one
            others = [(name, node) for name, node in self._pairs() if name.value != key]
            mapping = yaml.MappingNode("tag:yaml.org,2002:map", others)
            edited = yaml.serialize(mapping, allow_unicode=True) + lines
        self.text = edited

    def _extent(self, key: str) -> tuple[int, int]:
        """Returns where an entry's text starts and ends. Comments and blank lines after it belong to the next."""
        key_node, _ = self._entries()[key]
        start = key_node.start_mark.index
        all_starts = [name.start_mark.index for name, _ in self._pairs()]
        end = min((index for index in all_starts if index > start), default=len(self.text))
        lines = self.text[start:end].splitlines(keepends=True)
        while lines[-1].startswith("#") or not lines[-1].strip():
            end -= len(lines.pop())
        return start, end

    def _pairs(self) -> list[tuple[yaml.Node, yaml.Node]]:
        root = yaml.compose(self.text, yaml.SafeLoader)
        return list(root.value) if root else []

    def _entries(self) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        return {name.value: (name, node) for name, node in self._pairs() if isinstance(name, yaml.ScalarNode)}


def _scalar(value: str) -> str:
    """Spells a string in YAML: plain where that would be read back as the same string, and quoted elsewhere."""
    is_plain = re.fullmatch(r"\w[\w./:+-]*\w", value) and yaml.safe_load(value) == value
    return value if is_plain else json.dumps(value, ensure_ascii=False)
