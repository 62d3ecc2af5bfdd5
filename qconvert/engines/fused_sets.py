"""Which layers engines join into one, and must therefore agree in their scheme or their scales.

An engine that has been run on the architecture says so itself. For any other, the names in `models/fusion.py` decide.
"""

from collections.abc import Sequence

from qconvert.engines.registry import ENGINES
from qconvert.models.fusion import SOMETIMES_FUSED, usual_leader
from qconvert.models.model import Model
from qconvert.models.names import experts_of


def scale_set(model: Model, module: str) -> str:
    """Returns a key that is equal for modules which share a global or per-tensor scale, and an input scale."""
    parent, dot, leaf = module.rpartition(".")
    members = None if experts_of(module) else _fused_members(model, module)
    if members is None:
        return parent + dot + usual_leader(leaf)
    return parent + dot + members[0] if members else module


def scheme_set(model: Model, module: str) -> str:
    """Returns a key that is equal for modules which need one scheme: a scale set, or all the experts of a layer."""
    return experts_of(module) or scale_set(model, module)


def is_surely_fused(model: Model, module: str) -> bool:
    """Whether the place of this module in its set is more than a precaution."""
    leaf = module.rpartition(".")[2]
    return leaf not in SOMETIMES_FUSED or _fused_members(model, module) is not None


def _fused_members(model: Model, module: str) -> Sequence[str] | None:
    """Where engines differ, the largest set suits them all."""
    answers = (engine.fused_members(model, module) for engine in ENGINES.values())
    return max((members for members in answers if members is not None), key=len, default=None)
