"""Reasons and rules that more than one engine has."""

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import EVERY, NOT_RUN, Rule

NO_CONFIG = "No config.json names its architecture; convert the whole model folder."
UNDECLARED_SCALES = "No config declares its scales; use --layout compressed-tensors."
DIVIDING_SCALES = "It multiplies FP8 by its scales, and these divide; use --layout fp8."


def needs_folder(evidence: str) -> Rule[Deployment]:
    """Returns the rule of an engine that cannot load a single file."""
    reason = "One file has no config of its own; name the whole model folder."
    return Rule(EVERY, lambda deployment: deployment.one_file, False, reason, evidence)


def needs_model_type(evidence: str) -> Rule[Deployment]:
    """Returns the rule of an engine that chooses its code by the config's `model_type`."""
    return Rule(EVERY, lambda deployment: not deployment.model.type, False, NO_CONFIG, evidence)


def runs_no_diffusion(evidence: str) -> Rule[Deployment]:
    """Returns the rule of an engine that is only for language models."""
    reason = "It does not run diffusion models."
    return Rule(EVERY, lambda deployment: deployment.model.is_denoiser, False, reason, evidence)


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
