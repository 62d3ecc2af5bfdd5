"""diffusers, as the rest of qconvert asks about it."""

from pathlib import Path

from qconvert.engines.deployment import Deployment
from qconvert.engines.diffusers import rules
from qconvert.engines.interface import TORCHAO, Engine, Verdict


class Diffusers(Engine):
    """It loads a pipeline's denoisers, and leaves the text encoders to transformers."""

    name = rules.NAME
    title = "diffusers"
    runner = Path(__file__).with_name("runner.py")
    model_rules = rules.MODEL_RULES
    layout = TORCHAO

    def support(self, deployment: Deployment) -> Verdict:
        return rules.support(deployment)
