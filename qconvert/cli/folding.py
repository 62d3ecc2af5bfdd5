"""Folding repeated layers into one row, named like `model.layers.{0..29}.mlp.up_proj.weight`."""

import re
from collections.abc import Sequence
from itertools import groupby

from qconvert.storage.documents import Json

_INDEX = re.compile(r"(?<![^. ])([0-9]{1,9})(?![^.])")


def fold(rows: Sequence[Json]) -> list[tuple[str, Json, list[Json]]]:
    """Each group's name, a row that stands for it, and all its rows."""
    groups: dict[tuple[object, ...], list[Json]] = {}
    for row in rows:
        words, reason = tuple(_INDEX.split(row["name"])[::2]), row.get("reason", "")
        reason = _INDEX.sub("*", reason) if reason.startswith("fused with") else reason
        groups.setdefault((words, reason, row["scheme"], row["dtype"], *row["shape"]), []).append(row)
    folded = [
        (_name(group), {**group[0], "reason": key[1]} if len(group) > 1 else group[0], group)
        for key, group in groups.items()
    ]
    return sorted(folded, key=lambda entry: _INDEX.split(entry[1]["name"])[::2])


def _name(group: list[Json]) -> str:
    columns = zip(*(_INDEX.split(row["name"]) for row in group), strict=True)
    return "".join(_ranges(column) if place % 2 else column[0] for place, column in enumerate(columns))


def _ranges(texts: Sequence[str]) -> str:
    numbers = sorted(set(map(int, texts)))
    if len(numbers) == 1:
        return texts[0]
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]
    return "{" + ",".join(shown if len(shown) <= 4 else [*shown[:2], "…", shown[-1]]) + "}"
