"""Which schemes a weight's values have been through, beside the one that it is stored in.

Each shard's stamp records that, so that `verify` can hold a weight to an earlier form of the model by the right limit,
and can still insist that every other dense tensor is an exact copy.
"""

from collections import defaultdict
from collections.abc import Iterable

from qconvert.layouts.weight import View, weights_in
from qconvert.plan.operations import Operation, Repack
from qconvert.plan.source import StoredModel


def roundings(opened: StoredModel, view: View) -> set[str]:
    """The names of all the schemes that these values have been through, their present one included."""
    weights = weights_in(view)
    found = {weight.scheme.name for weight in weights if weight.scheme}
    return found.union(*(opened.history.get(weight.name, ()) for weight in weights)) if opened.history else found


def history_after(source: StoredModel, operations: Iterable[Operation]) -> dict[str, list[str]]:
    """For the stamp: the weights that have been through each scheme."""
    names = defaultdict(list)
    for op in operations:
        earlier = roundings(source, op.source)
        earlier.update(op.roundings)
        if isinstance(op, Repack):
            earlier.discard(op.target.scheme_name)
        for scheme in earlier:
            names[scheme].append(op.target.name)
    return dict(sorted(names.items()))
