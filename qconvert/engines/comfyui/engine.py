"""ComfyUI, as the rest of qconvert asks about it."""

from qconvert.engines.comfyui import rules
from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import Engine, Verdict


class ComfyUi(Engine):
    """It has no runner, and asks nothing of a plan."""

    name = rules.NAME
    title = "ComfyUI"
    model_rules = rules.MODEL_RULES
    weight_rules = rules.WEIGHT_RULES

    def support(self, deployment: Deployment) -> Verdict:
        return rules.support(deployment)
