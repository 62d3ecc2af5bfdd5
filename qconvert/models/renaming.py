"""Loaders match a config against their own names for modules, which are not always those in the files."""

import re
from collections.abc import Callable, Mapping, Sequence

from qconvert.models.layer_table import wrappers
from qconvert.models.names import BLOCK, experts_of
from qconvert.models.roles import DRAFT, LM_HEAD, TOWER

_HEAD = "lm_head"


def part_of(module: str, base_prefix: str) -> str | None:
    """Returns the part of the model that one pattern may name as a whole: a layer's experts, a tower or a draft.

    The front of its name is left off. transformers finds the experts' scheme by a pattern that names them, and inside
    a tower nearly every name may change.
    """
    tail = wrappers(base_prefix).sub("", module, 1)
    experts = experts_of(tail)
    if experts:
        return experts
    part = TOWER.search(tail) or DRAFT.search(tail)
    return tail[: part.end()] if part else None


def loader_patterns(
    modules: Sequence[str],
    is_whole: Callable[[str], bool],
    loaded_names: Mapping[str, str],
    base_prefix: str,
    may_be_renamed: bool,
) -> list[str]:
    """Returns further names and patterns for `modules`, none of which fits any other linear module of the model.

    `is_whole` tells whether they are all that a part has, and `loaded_names` has transformers' names for them. The
    front of a name stays open, since it depends on the class.
    """
    front = wrappers(base_prefix)
    names = []
    tails = []  # names without their fronts
    parts: dict[str, None] = {}  # in order
    for module in modules:
        tail = front.sub("", module, 1)
        experts = experts_of(tail)
        part = experts or part_of(module, base_prefix)
        if part:
            parts[part] = None
        elif LM_HEAD.search(module) and not BLOCK.search(module) and module != _HEAD:
            names.append(_HEAD)
        if not experts and module != _HEAD and (may_be_renamed or tail == module):
            tails.append(tail)
        loaded_tail = front.sub("", loaded_names.get(module, module), 1)
        if loaded_tail not in (tail, _HEAD):
            tails.append(loaded_tail)
    whole_parts = tuple(f"{part}." for part in parts if is_whole(part))
    choices = [re.escape(part) for part in whole_parts]
    choices += [_exact_pattern(tail) for tail in tails if not tail.startswith(whole_parts)]
    if choices:  # one pattern for all, since loaders try each on every module
        names.append(f"re:{front.pattern}(?:{'|'.join(choices)})")
    return names


def _exact_pattern(tail: str) -> str:
    # The brackets keep transformers from taking a pattern for shared experts as the routed experts' own.
    return re.escape(tail).replace("experts", "expert[s]") + "$"
