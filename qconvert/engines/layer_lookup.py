"""How the default engines, together, look a layer up in a config's skip and target lists.

They alone decide what a config means, and so whether a checkpoint is sound. Any other engine has its verdict.
"""

from qconvert.engines.deployment import Deployment
from qconvert.engines.registry import DEFAULT_ENGINES, ENGINES
from qconvert.models.model import Model
from qconvert.weights.weight import Weight

_DECIDING = [ENGINES[name] for name in DEFAULT_ENGINES]


def listed_names(model: Model, module: str) -> list[str]:
    """Returns the names, other than transformers', under which a config may list a module for some engine."""
    names = []
    for engine in _DECIDING:
        names += engine.listed_names(model, module)
    return names


def answers_of_engines(deployment: Deployment, weight: Weight) -> list[bool | None]:
    """Returns whether each engine that has the architecture builds this weight's layer as the weight is stored.

    An answer is None where that is unknown.
    """
    engines = [engine for engine in _DECIDING if engine.knows_layers(deployment)]
    return [engine.builds_as_stored(deployment, weight) for engine in engines]


def engines_agree(deployment: Deployment, weight: Weight) -> bool:
    """Whether the engines match the config's lists so that they build this weight's layer as it is stored."""
    answers = answers_of_engines(deployment, weight)
    if answers and all(answers):
        return True
    return any(engine.vouches_for(deployment, weight) for engine in _DECIDING)
