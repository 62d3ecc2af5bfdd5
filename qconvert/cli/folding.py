"""Folding repeated layers into one row, named like `model.layers.{0..29}.mlp.up_proj.weight`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import groupby

from qconvert.io.json_documents import Json

_INDEX = re.compile(r"(?<![^. ])([0-9]{1,9})(?![^.])")


def fold(rows: Sequence[Json]) -> list[tuple[str, Json, list[Json]]]:
    """Each group's name, a row that stands for it, and all its rows."""
    groups: dict[tuple[object, ...], tuple[list[Json], set[str], set[str]]] = defaultdict(lambda: ([], set(), set()))
    words, shown = cache(_words), cache(_shown)
    for row in rows:
        # Experts have many names and few halves of names, so each half is parsed once.
        front, middle, back = row["name"].partition(".experts.")
        group, fronts, backs = groups[
            shown(row.get("reason", "")), words(front), middle, words(back), row["scheme"], row["dtype"], *row["shape"]
        ]
        group.append(row)
        fronts.add(front)
        backs.add(back)
    folded = [
        (
            f"{_name(fronts)}{key[2]}{_name(backs)}",
            {**group[0], "reason": key[0]} if len(group) > 1 else group[0],
            group,
        )
        for key, (group, fronts, backs) in groups.items()
    ]
    return sorted(folded, key=lambda entry: _words(entry[1]["name"]))


def _words(name: str) -> tuple[str, ...]:
    return tuple(_INDEX.split(name)[::2])


def _shown(reason: str) -> str:
    return _INDEX.sub("*", reason) if reason.startswith("fused with") else reason


def _name(names: set[str]) -> str:
    columns = zip(*map(_INDEX.split, sorted(names)), strict=True)
    return "".join(_ranges(column) if place % 2 else column[0] for place, column in enumerate(columns))


def _ranges(texts: Sequence[str]) -> str:
    numbers = sorted(set(map(int, texts)))
    if len(numbers) == 1:
        return texts[0]
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]
    return "{" + ",".join(shown if len(shown) <= 4 else [*shown[:2], "…", shown[-1]]) + "}"
