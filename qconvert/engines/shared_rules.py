"""Reasons and rules that more than one engine has."""

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import EVERY, NOT_RUN, Rule

ONE_FILE = "One file has no config of its own; name the whole model folder."
NO_CONFIG = "No config.json names its architecture; convert the whole model folder."
NO_DIFFUSION = "It does not run diffusion models."
UNDECLARED_SCALES = "No config declares its scales; use --layout compressed-tensors."
DIVIDING_SCALES = "It multiplies FP8 by its scales, and these divide; use --layout fp8."


def _first_departure(deployment: Deployment) -> str | None:
    return min(deployment.departures, default=None)


def _is_rearranged(deployment: Deployment) -> bool:
    return deployment.reading.is_rearranged(deployment.model)


DEPARTS = Rule(
    layouts=EVERY,
    applies=_first_departure,
    loads=None,
    reason="{layer} is stored otherwise than the config says.",
    evidence=NOT_RUN,
)
REARRANGED = Rule(
    layouts=EVERY,
    applies=_is_rearranged,
    loads=False,
    reason="mlx-lm has rearranged its tensors; start from the original model.",
    evidence="ran with mlx-lm",
)
