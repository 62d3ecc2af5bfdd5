"""Which schemes a weight's values have been through, beside the one that it is stored in.

Each shard's stamp records that, so that `verify` can hold a weight to an earlier form of the model by the right limit,
and can still insist that every other dense tensor is an exact copy.
"""

from collections import defaultdict
from collections.abc import Iterable

from qconvert.layouts.weight import View, weights_in
from qconvert.plan.plan import Task
from qconvert.plan.source import Opened


def roundings(opened: Opened, view: View) -> set[str]:
    """The names of all the schemes that these values have been through, their present one included."""
    weights = weights_in(view)
    found = {weight.scheme.name for weight in weights if weight.scheme}
    return found.union(*(opened.history.get(weight.name, ()) for weight in weights)) if opened.history else found


def history_after(source: Opened, tasks: Iterable[Task]) -> dict[str, list[str]]:
    """For the stamp: the weights that have been through each scheme."""
    names = defaultdict(list)
    for task in tasks:
        earlier = roundings(source, task.source)
        if task.action == "round" and task.scheme:
            earlier.add(task.scheme.name)
        elif task.action == "repack":
            earlier.discard(task.target.scheme_name)
        for scheme in earlier:
            names[scheme].append(task.target.name)
    return dict(sorted(names.items()))
