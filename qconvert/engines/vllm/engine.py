"""vLLM, as the rest of qconvert asks about it."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import SERVED, Engine, Verdict
from qconvert.engines.vllm import config_spelling, draft_layers, evidence, layers, rules
from qconvert.engines.vllm.built_model import built_model
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.common.reader_and_writer import Description
from qconvert.layouts.modelopt import ModelOptReader
from qconvert.models.fusion import usual_leader
from qconvert.models.model import Model
from qconvert.weights.weight import Weight


class Vllm(Engine):
    """The conformance run confirms its demands on Llama 4 and GPT-2."""

    name = evidence.NAME
    title = "vLLM"
    runner = Path(__file__).with_name("runner.py")
    model_rules = rules.MODEL_RULES
    weight_rules = rules.WEIGHT_RULES
    conv1d_forms = dict.fromkeys(SERVED, Conv1dForm.WEIGHT)

    def support(self, deployment: Deployment) -> Verdict:
        return evidence.support(deployment)

    def further_objections(self, deployment: Deployment) -> Iterable[Verdict]:
        yield from evidence.missing_kernels(deployment)
        yield from rules.missed_layers(deployment)
        yield from rules.unaligned_mxfp4_experts(deployment)
        yield from rules.missing_cache_kernels(deployment)
        yield from evidence.tensor_parallel_failures(deployment)

    def fused_members(self, model: Model, module: str) -> Sequence[str] | None:
        layer = layers.vllm_layer(model, module)
        if layer is None:
            return None
        if layer.split == "experts":  # of such a layer's members, only the gate and the up projection are joined
            return [usual_leader(module.rpartition(".")[2])]
        return layer.members

    def listed_names(self, model: Model, module: str) -> list[str]:
        return layers.listed_names(model, module)

    def knows_layers(self, deployment: Deployment) -> bool:
        return built_model(deployment).lists is not None

    def builds_as_stored(self, deployment: Deployment, weight: Weight) -> bool | None:
        return built_model(deployment).builds_as_stored(weight)

    def vouches_for(self, deployment: Deployment, weight: Weight) -> bool:
        """ModelOpt's is the only layout that vLLM loads and transformers does not."""
        if not isinstance(deployment.reader, ModelOptReader):
            return False
        layer = layers.vllm_layer(deployment.model, weight.module)
        return bool(layer and layer.prefix and self.builds_as_stored(deployment, weight))

    def never_quantizes(self, deployment: Deployment, modules: Iterable[str]) -> Collection[str]:
        built = built_model(deployment)
        if built.lists is None:
            return ()
        return set(filter(built.never_quantizes, modules))

    def splits_unquantized_stacks(self, model: Model, layout: str, quantizes_experts: bool) -> bool:
        """Once its Llama 4 has met a stack, it takes every later expert for one."""
        return model.type.startswith("llama4") and layout in SERVED and quantizes_experts

    def draft_names(self, model: Model, module: str) -> list[str]:
        return draft_layers.draft_names(model, module)

    def respelled(self, description: Description, deployment: Deployment) -> Description:
        return config_spelling.respelled(description, deployment)
