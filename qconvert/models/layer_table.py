"""Tables of an architecture's layers, looked up by the name that a layer has in a checkpoint.

A key is that name without the levels that files differ in, and with `#` for the numbers of repeated layers. In the name
that an engine gives the layer, `{0}` stands for the first number of the checkpoint's name, and so on. Where one name
means different things in different kinds of block, each further meaning has the key with one more `|`.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import TypeVar

from qconvert.models.names import NUMBER, experts_of, is_routed
from qconvert.models.stacks import STACKS

T = TypeVar("T")

# Levels that loaders add, drop or swap at the front of a name.
WRAPPERS = ("model", "language_model", "llm")


@cache
def wrappers(base_prefix: str) -> re.Pattern[str]:
    names = (re.escape(name) for name in dict.fromkeys((*WRAPPERS, base_prefix)) if name)
    return re.compile("(?:(?:{})\\.)*".format("|".join(names)))


@lru_cache(maxsize=8192)  # each layout that is tried asks again
def keys_of(module: str, base_prefix: str) -> tuple[list[str], list[str]]:
    """Its keys, from the most exact, and its numbers. A layer's experts are one entry."""
    parent, _, last = module.rpartition(".")
    name = experts_of(module) or (parent if last in STACKS and is_routed(parent) else module)
    name = wrappers(base_prefix).sub("", name, 1).replace("vision_tower.vision_model", "vision_tower")
    return [name, NUMBER.sub("#", name, 1), NUMBER.sub("#", name)], NUMBER.findall(name)


def look_up(table: Mapping[str, T], module: str, base_prefix: str) -> Iterator[tuple[T, list[str]]]:
    """Each entry that may be this module's, and the numbers that fill its name."""
    keys, numbers = keys_of(module, base_prefix)
    key = next(filter(table.__contains__, keys), keys[0])
    while key in table and "#" not in module:  # such a name would pass for a key
        yield table[key], numbers
        key += "|"


def with_depth(numbers: list[str], depth: int | None) -> list[str]:
    """With one more that a name may hold: Falcon-H1 numbers its Mamba layers on from its last attention layer."""
    return [*numbers, str(int(numbers[0]) + (depth or 0))] if numbers else []


@cache
def rows_of(table: Path) -> dict[str, str]:
    """A generated table's rows by their first field, unparsed: a run needs only one or two."""
    lines = (line.partition("\t") for line in table.read_text().splitlines() if not line.startswith("#"))
    return {name: rest for name, _, rest in lines}
