"""Loaders match a config against their own names for modules, which are not always those in the files."""

import re
from collections.abc import Iterable, Sequence

from qconvert.models.fusion import experts_of
from qconvert.models.roles import BLOCK, DRAFT, LM_HEAD, TOWER

# Levels that loaders add, drop or swap at the front of a name.
WRAPPERS = ("model", "language_model", "llm")
# Linear layers that are kept by default, and that transformers renames.
RENAMED = {".block_sparse_moe.gate": ".mlp.router"}


def loader_patterns(modules: Sequence[str], others: Iterable[str], prefix: str, renames: bool) -> list[str]:
    """Further names and patterns for `modules`, none of which fits the model's `others` linear modules."""
    wrappers = "(?:(?:{})\\.)*".format("|".join(re.escape(name) for name in dict.fromkeys((*WRAPPERS, prefix)) if name))
    front = re.compile(wrappers)
    names, tails = [], []
    parts: dict[str, None] = {}  # in order
    for module in modules:
        tail = front.sub("", module, 1)
        if experts := experts_of(tail):
            # transformers finds the experts' scheme by a pattern that names them.
            parts[experts] = None
        elif part := TOWER.search(tail) or DRAFT.search(tail):
            # Inside a tower, nearly every name may change.
            parts[tail[: part.end()]] = None
        elif LM_HEAD.search(module) and not BLOCK.search(module) and module != "lm_head":
            names.append("lm_head")
        if renames:
            names += [module.removesuffix(old) + new for old, new in RENAMED.items() if module.endswith(old)]
        if not experts and module != "lm_head" and (renames or tail == module):
            tails.append(tail)
    for module in others if parts else ():
        tail = front.sub("", module, 1)
        part = None if (experts := experts_of(tail)) else TOWER.search(tail) or DRAFT.search(tail)
        parts.pop(tail[: part.end()] if part else experts or "", None)
    whole = tuple(f"{part}." for part in parts)
    choices = [re.escape(part) for part in whole]
    # The brackets keep transformers from taking a pattern for shared experts as the routed experts' own.
    choices += [re.escape(tail).replace("experts", "expert[s]") + "$" for tail in tails if not tail.startswith(whole)]
    # One pattern, since loaders try each on every module.
    return names + ([f"re:{wrappers}(?:{'|'.join(choices)})"] if choices else [])
