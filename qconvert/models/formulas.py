"""Formulas over a config, such as `hidden_size // num_attention_heads`, whose value may be unknown."""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from qconvert.io.json_documents import Json

UNKNOWN: Any = object()
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # overflows at once, where whole numbers would grow without bound
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Is: operator.is_,
    ast.In: lambda member, items: member in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (int, len, min, max, round, math.ceil, math.floor)
}
INDICES = ("i", "j", "k", "l")  # the numbers in a tensor's name, from the outermost


@cache
def _parse(formula: str) -> tuple[ast.expr, bool]:
    """Returns a formula's tree, and whether it uses an index."""
    tree = ast.parse(formula, mode="eval").body
    return tree, any(isinstance(node, ast.Name) and node.id in INDICES for node in ast.walk(tree))


def has_index(formula: str) -> bool:
    """Whether a formula's value depends on the numbers in a tensor's name."""
    _, is_indexed = _parse(formula)
    return is_indexed


@dataclass(frozen=True)
class Settings:
    """A config as transformers reads it. `keys` may have, for each dotted key:

    - `aliases`, its other names;
    - `legacy`, older keys that override it in a way that we do not follow;
    - `default`, for flags and choices, and never for sizes;
    - `formula`, by which the config's class derives it from other keys.
    """

    config: Json
    keys: Json
    _values: dict[object, Any] = field(default_factory=dict, repr=False)

    def value(self, formula: str, indices: Sequence[int] = ()) -> Any:
        """Returns a formula's value for these indices, or UNKNOWN if the config does not settle it."""
        tree, is_indexed = _parse(formula)
        key = (formula, *indices) if is_indexed else formula
        if key not in self._values:
            try:
                self._values[key] = self._evaluate(tree, indices)
            except (LookupError, TypeError, ValueError, ArithmeticError):
                self._values[key] = UNKNOWN
        return self._values[key]

    def size(self, formula: str | None, indices: Sequence[int] = ()) -> int | None:
        """Returns a formula's value if it is a whole number, and otherwise None."""
        if not formula:
            return None
        value = self.value(formula, indices)
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        return int(value) if is_whole else None

    def _evaluate(self, node: ast.expr, indices: Sequence[int]) -> Any:
        """Returns the value of one node of a formula. It raises if that is unknown."""

        def values_of(*nodes: ast.expr) -> list[Any]:
            return [self._evaluate(inner, indices) for inner in nodes]

        match node:
            case ast.Name(name) if name in INDICES:
                return indices[INDICES.index(name)]
            case ast.Name() | ast.Attribute():
                return self._setting(ast.unparse(node))
            case ast.BinOp(left, op, right):
                operands = values_of(left, right)
                if not all(isinstance(operand, int | float) for operand in operands):
                    raise TypeError(operands)
                return _ARITHMETIC[type(op)](*operands)
            case ast.Compare(left, [comparison], [right]):
                return _COMPARISONS[type(comparison)](*values_of(left, right))
            case ast.Subscript(items, index):
                return operator.getitem(*values_of(items, index))
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*values_of(*arguments))
        return ast.literal_eval(node)

    def _setting(self, key: str) -> Any:
        """Returns the value of a dotted key, as it is stated, derived or left to its default. It raises if unknown."""
        *path, last = key.split(".")
        facts = self.keys.get(key, {})
        section = self._section(path)
        stated = [section[name] for name in (last, *facts.get("aliases", ())) if name in section]
        overrides = [section[name] for name in facts.get("legacy", ()) if section.get(name) is not None]
        if overrides and not stated:
            raise KeyError(key)
        if any(other != stated[0] for other in stated[1:] + overrides):
            raise KeyError(key)
        null_means_unset = "formula" in facts or last == "model_type"
        if stated and (stated[0] is not None or not null_means_unset):
            return stated[0]
        if "formula" not in facts:
            return facts["default"]
        value = self.value(facts["formula"]) if facts["formula"] else UNKNOWN
        if value is UNKNOWN:
            raise KeyError(key)
        return value

    def _section(self, path: Sequence[str]) -> Json:
        """Returns the part of the config that lies under these keys."""
        section = self.config
        for step in path:
            if step == "text_config" and step not in section:
                # Older multimodal configs have the language model's keys at the top.
                section = section | {"model_type": None}
                continue
            section = section[step]
        if not isinstance(section, dict):
            raise TypeError(path)
        return section
