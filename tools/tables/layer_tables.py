"""From the layers of one small model to a table that serves a model of any depth."""

from collections import ChainMap, defaultdict

from qconvert.models.layer_table import keys_of, with_depth
from qconvert.models.names import NUMBER


def _template(instances):
    """The name, with `{i}` for each number that is the checkpoint's i-th in every instance. None if no one fits all."""
    found = [(numbers, NUMBER.findall(name)) for numbers, name in instances]
    if len({NUMBER.sub("#", name) for _, name in instances}) > 1:
        return None
    fields, free = [], list(range(len(found[0][0])))
    for place, first in enumerate(found[0][1]):
        source = next((index for index in free if all(ours[index] == theirs[place] for ours, theirs in found)), None)
        if source is not None:
            free.remove(source)
        elif any(theirs[place] != first for _, theirs in found):
            return None
        fields.append(first if source is None else f"{{{source}}}")
    return NUMBER.sub(lambda _: fields.pop(0), instances[0][1])


def generalise(layers, base_prefix, rank=lambda facts: 0, depth=None, level=2):
    """`layers` has, for each module of a checkpoint, the engine's name for it and further facts.

    Modules share the most general key under which one template and the same facts serve them all. Those whose facts
    differ in `rank` can be told apart later, and become a key's further meanings, the highest first.
    """
    groups, table = defaultdict(lambda: defaultdict(dict)), {}
    for module, (name, facts) in layers.items():
        groups[keys_of(module, base_prefix)[0][level]][rank(facts)][module] = name, facts
    for key, ranks in groups.items():
        entries = [_entry(ranks[each], base_prefix, depth) for each in sorted(ranks, reverse=True)]
        if None not in entries:
            table |= {key + "|" * number: entry for number, entry in enumerate(entries)}
        elif level:
            table |= generalise(dict(ChainMap(*ranks.values())), base_prefix, rank, depth, level - 1)
    return table


def _entry(members, base_prefix, depth):
    numbers = (keys_of(module, base_prefix)[1] for module in members)
    numbers = (with_depth(each, depth) if depth else each for each in numbers)
    template = _template([(each, name) for each, (name, _) in zip(numbers, members.values(), strict=True)])
    first, *others = (facts for _, facts in members.values())
    return (template, first) if template is not None and all(facts == first for facts in others) else None
