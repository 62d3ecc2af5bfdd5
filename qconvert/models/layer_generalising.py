"""From the layers of one model to a table, as `layer_table.py` describes it, that serves a model of any depth."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from qconvert.models.layer_table import keys_of, with_depth
from qconvert.models.names import NUMBER

Facts = TypeVar("Facts")

_MOST_GENERAL = 2  # of the keys that `keys_of` gives


def generalise(
    layers: Mapping[str, tuple[str, Facts]],
    base_prefix: str,
    rank: Callable[[Facts], int] = lambda facts: 0,
    depth: int | None = None,
    level: int = _MOST_GENERAL,
) -> dict[str, tuple[str, Facts]]:
    """Returns the table. `layers` has, for each module of a checkpoint, the engine's name for it and further facts.

    Modules share the most general key under which one template and the same facts serve them all. Those whose facts
    differ in `rank` can be told apart later, and become a key's further meanings, the highest first.
    """
    groups: dict[str, dict[int, dict[str, tuple[str, Facts]]]] = defaultdict(lambda: defaultdict(dict))
    for module, (name, facts) in layers.items():
        keys, _ = keys_of(module, base_prefix)
        groups[keys[level]][rank(facts)][module] = name, facts
    table: dict[str, tuple[str, Facts]] = {}
    for key, by_rank in groups.items():
        entries = [_entry(by_rank[each], base_prefix, depth) for each in sorted(by_rank, reverse=True)]
        if None not in entries:
            table |= {key + "|" * number: entry for number, entry in enumerate(entries) if entry}
        elif level:
            members = {module: entry for ranked in by_rank.values() for module, entry in ranked.items()}
            table |= generalise(members, base_prefix, rank, depth, level - 1)
    return table


def _entry(members: Mapping[str, tuple[str, Facts]], base_prefix: str, depth: int | None) -> tuple[str, Facts] | None:
    """Returns the one template and the facts of all these modules, or None if they have none in common."""
    instances = []
    for module, (name, _) in members.items():
        _, numbers = keys_of(module, base_prefix)
        instances.append((with_depth(numbers, depth) if depth else numbers, name))
    template = _template(instances)
    first, *others = (facts for _, facts in members.values())
    if template is None or any(facts != first for facts in others):
        return None
    return template, first


def _template(instances: Sequence[tuple[list[str], str]]) -> str | None:
    """Returns the name, with `{i}` for each number that is the checkpoint's i-th in every instance.

    An instance is the numbers in a checkpoint's name, and the engine's name. None means that no template fits all.
    """
    if len({NUMBER.sub("#", name) for _, name in instances}) > 1:
        return None
    pairs = [(ours, NUMBER.findall(name)) for ours, name in instances]
    unused = list(range(len(pairs[0][0])))
    fields = []
    for place, first in enumerate(pairs[0][1]):
        fitting = (index for index in unused if all(ours[index] == theirs[place] for ours, theirs in pairs))
        index = next(fitting, None)
        if index is not None:
            unused.remove(index)
            fields.append(f"{{{index}}}")
        elif all(theirs[place] == first for _, theirs in pairs):
            fields.append(first)
        else:
            return None
    return NUMBER.sub(lambda _: fields.pop(0), instances[0][1])
