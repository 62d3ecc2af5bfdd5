"""SGLang, as the rest of qconvert asks about it."""

from pathlib import Path

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import MODELOPT
from qconvert.engines.serving.built_model import built_model
from qconvert.engines.serving.config_spelling import with_skips_reworded
from qconvert.engines.serving.engine import ServingEngine
from qconvert.engines.sglang import rules
from qconvert.engines.sglang.config_lists import only_for_its_layer
from qconvert.engines.sglang.known import KNOWN
from qconvert.layouts.common.reader_and_writer import Description


class Sglang(ServingEngine):
    known = KNOWN
    name = KNOWN.name
    title = KNOWN.title
    runner = Path(__file__).with_name("runner.py")
    model_rules = rules.MODEL_RULES
    weight_rules = rules.WEIGHT_RULES

    def reworded(self, description: Description, deployment: Deployment) -> Description:
        """A kept draft layer's latent attention would otherwise have it leave all the model's unquantized."""
        misses_quantized = any(doubt.weight.scheme for doubt in built_model(self.known, deployment).doubts)
        if deployment.layout != MODELOPT or not misses_quantized:
            return description
        return with_skips_reworded(description, only_for_its_layer)
