"""vLLM, as the rest of qconvert asks about it."""

from collections.abc import Iterable
from pathlib import Path

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import SERVED, Verdict
from qconvert.engines.serving.engine import ServingEngine
from qconvert.engines.vllm import draft_layers, rules
from qconvert.engines.vllm.known import KNOWN
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.models.model import Model


class Vllm(ServingEngine):
    """The conformance run confirms its demands on Llama 4 and GPT-2."""

    known = KNOWN
    name = KNOWN.name
    title = KNOWN.title
    runner = Path(__file__).with_name("runner.py")
    model_rules = rules.MODEL_RULES
    weight_rules = rules.WEIGHT_RULES
    conv1d_forms = dict.fromkeys(SERVED, Conv1dForm.WEIGHT)

    def further_objections(self, deployment: Deployment) -> Iterable[Verdict]:
        yield from super().further_objections(deployment)
        yield from rules.unaligned_mxfp4_experts(deployment)

    def listed_names(self, model: Model, module: str) -> list[str]:
        return super().listed_names(model, module) or self.draft_names(model, module)

    def splits_unquantized_stacks(self, model: Model, layout: str, quantizes_experts: bool) -> bool:
        """Once its Llama 4 has met a stack, it takes every later expert for one."""
        return model.type.startswith("llama4") and layout in SERVED and quantizes_experts

    def draft_names(self, model: Model, module: str) -> list[str]:
        is_in_table = self.known.layers.layer(model, module) is not None
        return [] if is_in_table else draft_layers.draft_names(model, module)
