"""Folding repeated layers into one row, named like `model.layers.{0..29}.mlp.up_proj.weight`."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby

from qconvert.storage.documents import Json

# A number in a name or a reason, with the dot or space before it. Looking behind for that would take twice as long.
_INDEX = re.compile(r"[. ]([0-9]{1,9})(?![^.])")


def fold(rows: Sequence[Json]) -> list[tuple[str, Json, list[Json]]]:
    """Each group's name, a row that stands for it, and all its rows."""
    groups: dict[tuple[object, ...], tuple[list[Json], list[str]]] = defaultdict(lambda: ([], []))
    for row in rows:
        pieces, reason = _INDEX.split("." + row["name"]), row.get("reason", "")
        group, numbers = groups[_shown(reason), row["scheme"], row["dtype"], *pieces[::2], *row["shape"]]
        group.append(row)
        numbers += pieces[1::2]
    folded = [
        (_name(group[0]["name"], numbers), {**group[0], "reason": key[0]} if len(group) > 1 else group[0], group)
        for key, (group, numbers) in groups.items()
    ]
    return sorted(folded, key=lambda entry: _with_numbers(entry[1]["name"], lambda: "\0"))


@lru_cache(maxsize=64)
def _shown(reason: str) -> str:
    return _with_numbers(reason, lambda: "*") if reason.startswith("fused with") else reason


def _with_numbers(text: str, spell: Callable[[], str]) -> str:
    """With what `spell` gives in place of each number."""
    return _INDEX.sub(lambda found: found[0][0] + spell(), f".{text}")[1:]


def _name(first: str, numbers: Sequence[str]) -> str:
    """`numbers` has those of each row in turn."""
    count = len(_INDEX.findall(f".{first}"))
    return _with_numbers(first, (_ranges(numbers[place::count]) for place in range(count)).__next__)


def _ranges(texts: Sequence[str]) -> str:
    numbers = sorted(set(map(int, set(texts))))
    if len(numbers) == 1:
        return texts[0]
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]
    return "{" + ",".join(shown if len(shown) <= 4 else [*shown[:2], "…", shown[-1]]) + "}"
