"""Folding repeated layers into one row, named like `model.layers.{0..29}.mlp.up_proj.weight`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from qconvert.io.json_documents import Json

# A number that is a whole component of a name, such as a layer's. Splitting by it gives text and numbers in turn.
_INDEX = re.compile(r"(?<![^. ])([0-9]{1,9})(?![^.])")
# Of more runs of numbers than this, only the first two and the last are shown.
_MAX_RUNS = 4


class FoldedRow(NamedTuple):
    """The rows of a record that differ only in the numbers in their names."""

    name: str
    example: Json  # a row that stands for them all
    rows: list[Json]


@dataclass(slots=True)
class _Group:
    """Rows that fold together, with the distinct halves of their names, before and after `.experts.`."""

    rows: list[Json] = field(default_factory=list)
    fronts: set[str] = field(default_factory=set)
    backs: set[str] = field(default_factory=set)


def fold(rows: Sequence[Json]) -> list[FoldedRow]:
    """Folds rows that have one pattern of name, and the same reason, scheme, dtype and shape. They sort by name."""
    # Experts have many names and few halves of names, so each half is parsed once.
    pattern_of = cache(_pattern)
    general_reason = cache(_general_reason)
    groups: dict[tuple[object, ...], _Group] = defaultdict(_Group)
    for row in rows:
        front, middle, back = row["name"].partition(".experts.")
        reason = general_reason(row.get("reason", ""))
        key = (reason, middle, pattern_of(front), pattern_of(back), row["scheme"], row["dtype"], *row["shape"])
        group = groups[key]
        group.rows.append(row)
        group.fronts.add(front)
        group.backs.add(back)

    folded = []
    for (shared_reason, separator, *_), group in groups.items():
        name = f"{_folded_name(group.fronts)}{separator}{_folded_name(group.backs)}"
        example = group.rows[0]
        if len(group.rows) > 1:
            example = {**example, "reason": shared_reason}
        folded.append(FoldedRow(name, example, group.rows))
    return sorted(folded, key=lambda entry: _pattern(entry.example["name"]))


def _pattern(name: str) -> tuple[str, ...]:
    """Returns the text between a name's numbers."""
    return tuple(_INDEX.split(name)[::2])


def _general_reason(reason: str) -> str:
    """Returns a reason with stars for the numbers of any layer that it names, so that it is the same in all layers."""
    return _INDEX.sub("*", reason) if reason.startswith("fused with") else reason


def _folded_name(names: set[str]) -> str:
    """Returns one name for several that differ only in their numbers."""
    split_names = [_INDEX.split(name) for name in sorted(names)]
    pieces = []
    for place, variants in enumerate(zip(*split_names, strict=True)):
        is_number = place % 2 == 1
        pieces.append(_number_ranges(variants) if is_number else variants[0])
    return "".join(pieces)


def _number_ranges(texts: Sequence[str]) -> str:
    """Returns numbers as a shell would list them, as in `{0..3,7}`. A single number stays as it is."""
    numbers = sorted(set(map(int, texts)))
    if len(numbers) == 1:
        return texts[0]

    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])

    ranges = [str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]
    if len(ranges) > _MAX_RUNS:
        ranges = [*ranges[:2], "…", ranges[-1]]
    return "{" + ",".join(ranges) + "}"
