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
    tree = ast.parse(formula, mode="eval").body
    return tree, any(isinstance(node, ast.Name) and node.id in INDICES for node in ast.walk(tree))


def has_index(formula: str) -> bool:
    return _parse(formula)[1]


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
        tree, indexed = _parse(formula)
        key = (formula, *indices) if indexed else formula
        if key not in self._values:
            try:
                self._values[key] = self._evaluate(tree, indices)
            except (LookupError, TypeError, ValueError, ArithmeticError):
                self._values[key] = UNKNOWN
        return self._values[key]

    def size(self, formula: str | None, indices: Sequence[int] = ()) -> int | None:
        value = self.value(formula, indices) if formula else None
        return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else None

    def _evaluate(self, node: ast.expr, indices: Sequence[int]) -> Any:
        def each(*nodes: ast.expr) -> list[Any]:
            return [self._evaluate(inner, indices) for inner in nodes]

        match node:
            case ast.Name(name) if name in INDICES:
                return indices[INDICES.index(name)]
            case ast.Name() | ast.Attribute():
                return self._setting(ast.unparse(node))
            case ast.BinOp(left, op, right):
                operands = each(left, right)
                if not all(isinstance(operand, int | float) for operand in operands):
                    raise TypeError(operands)
                return _ARITHMETIC[type(op)](*operands)
            case ast.Compare(left, [comparison], [right]):
                return _COMPARISONS[type(comparison)](*each(left, right))
            case ast.Subscript(items, index):
                return operator.getitem(*each(items, index))
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*each(*arguments))
        return ast.literal_eval(node)

    def _setting(self, key: str) -> Any:
        *path, last = key.split(".")
        section, known = self.config, self.keys.get(key, {})
        for step in path:
            # Older multimodal configs have the language model's keys at the top.
            section = section[step] if step in section or step != "text_config" else section | {"model_type": None}
        if not isinstance(section, dict):
            raise TypeError(key)
        stated = [section[name] for name in (last, *known.get("aliases", ())) if name in section]
        others = [section[name] for name in known.get("legacy", ()) if section.get(name) is not None]
        if (others and not stated) or any(other != stated[0] for other in (*stated[1:], *others)):
            raise KeyError(key)
        if stated and (stated[0] is not None or not ("formula" in known or last == "model_type")):
            return stated[0]
        if "formula" not in known:
            return known["default"]
        if not known["formula"] or (value := self.value(known["formula"])) is UNKNOWN:
            raise KeyError(key)
        return value
