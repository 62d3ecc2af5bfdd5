"""Loaders match a config against their own names for modules, which are not always those in the files."""

import re
from collections.abc import Callable, Mapping, Sequence

from qconvert.models.layer_table import wrappers
from qconvert.models.names import BLOCK, experts_of
from qconvert.models.roles import DRAFT, LM_HEAD, TOWER


def part_of(module: str, prefix: str) -> str | None:
    """What one pattern may name as a whole, without the front of its name: a layer's experts, a tower or a draft.

    transformers finds the experts' scheme by a pattern that names them. Inside a tower, nearly every name may change.
    """
    tail = wrappers(prefix).sub("", module, 1)
    if experts := experts_of(tail):
        return experts
    part = TOWER.search(tail) or DRAFT.search(tail)
    return tail[: part.end()] if part else None


def loader_patterns(
    modules: Sequence[str], is_whole: Callable[[str], bool], loaded: Mapping[str, str], prefix: str, renames: bool
) -> list[str]:
    """Further names and patterns for `modules`, none of which fits any other linear module of the model.

    `is_whole` tells whether they are all that a part has, and `loaded` has transformers' names for them. The front of
    a name stays open, since it depends on the class.
    """
    front = wrappers(prefix)
    names, tails = [], []
    parts: dict[str, None] = {}  # in order
    for module in modules:
        tail = front.sub("", module, 1)
        experts = experts_of(tail)
        if part := experts or part_of(module, prefix):
            parts[part] = None
        elif LM_HEAD.search(module) and not BLOCK.search(module) and module != "lm_head":
            names.append("lm_head")
        if not experts and module != "lm_head" and (renames or tail == module):
            tails.append(tail)
        if (renamed := front.sub("", loaded.get(module, module), 1)) != tail and renamed != "lm_head":
            tails.append(renamed)
    whole = tuple(f"{part}." for part in parts if is_whole(part))
    choices = [re.escape(part) for part in whole]
    # The brackets keep transformers from taking a pattern for shared experts as the routed experts' own.
    choices += [re.escape(tail).replace("experts", "expert[s]") + "$" for tail in tails if not tail.startswith(whole)]
    # One pattern, since loaders try each on every module.
    return names + ([f"re:{front.pattern}(?:{'|'.join(choices)})"] if choices else [])
