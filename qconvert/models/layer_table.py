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
    """Returns a pattern for the front of a name that loaders may change, which can be empty."""
    names = (re.escape(name) for name in dict.fromkeys((*WRAPPERS, base_prefix)) if name)
    return re.compile("(?:(?:{})\\.)*".format("|".join(names)))


@lru_cache(maxsize=8192)  # each layout that is tried asks again
def keys_of(module: str, base_prefix: str) -> tuple[list[str], list[str]]:
    """Returns the keys that a module may have, from the most exact, and the numbers in its name.

    All the experts of a layer have one entry.
    """
    parent, _, last = module.rpartition(".")
    is_stack = last in STACKS and is_routed(parent)
    name = experts_of(module) or (parent if is_stack else module)
    name = wrappers(base_prefix).sub("", name, 1)
    name = name.replace("vision_tower.vision_model", "vision_tower")
    keys = [name, NUMBER.sub("#", name, 1), NUMBER.sub("#", name)]
    return keys, NUMBER.findall(name)


def look_up(table: Mapping[str, T], module: str, base_prefix: str) -> Iterator[tuple[T, list[str]]]:
    """Yields each entry that may be this module's, with the numbers that fill its name."""
    if "#" in module:  # such a name would pass for a key
        return
    keys, numbers = keys_of(module, base_prefix)
    key = next((key for key in keys if key in table), keys[0])
    while key in table:
        yield table[key], numbers
        key += "|"


def with_depth(numbers: list[str], depth: int | None) -> list[str]:
    """Returns a name's numbers, and one more that an engine's name for it may hold: the first plus the model's depth.

    Falcon-H1 numbers its Mamba layers on from its last attention layer.
    """
    if not numbers:
        return []
    return [*numbers, str(int(numbers[0]) + (depth or 0))]


@cache
def rows_of(table: Path) -> dict[str, str]:
    """Returns a generated table's rows by their first field. They stay unparsed, since a run needs only one or two."""
    rows = {}
    for line in table.read_text().splitlines():
        if not line.startswith("#"):
            name, _, rest = line.partition("\t")
            rows[name] = rest
    return rows
