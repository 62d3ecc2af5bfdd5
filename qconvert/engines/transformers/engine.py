"""transformers, as the rest of qconvert asks about it."""

from collections.abc import Collection, Iterable
from pathlib import Path

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import CT, FP8, TORCHAO, Engine, Verdict
from qconvert.engines.transformers import config_lists, evidence, rules
from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.layouts.common.conv1d import Conv1dForm, decodes_transposed, has_conv1d
from qconvert.models.model import Model
from qconvert.models.stacks import KEPT_STACKED, RUN_WITH_TORCHAO, Stacking, experts_in_stack
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Weight


class Transformers(Engine):
    """The conformance run confirms its demands on Granite MoE, JetMoE, ZAYA, Llama 4 and GPT-2."""

    name = evidence.NAME
    title = "transformers"
    runner = Path(__file__).with_name("runner.py")
    model_rules = rules.MODEL_RULES
    weight_rules = rules.WEIGHT_RULES
    conv1d_forms = dict.fromkeys((CT, FP8), Conv1dForm.ALL)

    def support(self, deployment: Deployment) -> Verdict:
        return evidence.support(deployment)

    def further_objections(self, deployment: Deployment) -> Iterable[Verdict]:
        return config_lists.missed_layers(deployment)

    def stand_in(self, deployment: Deployment) -> str | None:
        """For a model of diffusers', `--target transformers` means that library."""
        return "diffusers" if deployment.model.is_diffusers else None

    def knows_layers(self, deployment: Deployment) -> bool:
        return deployment.model.architecture is not None

    def builds_as_stored(self, deployment: Deployment, weight: Weight) -> bool | None:
        return config_lists.builds_as_stored(deployment, weight)

    def quantized_stack_name(self, model: Model, stack: str, layout: str) -> str | None:
        stacking = model.stacking(stack)
        if stacking not in RUN_WITH_TORCHAO:
            return None
        if model.type in KEPT_STACKED:
            return stack if layout in (CT, FP8, TORCHAO) else None
        if layout != TORCHAO:
            return None
        if stacking is Stacking.PLAIN:
            return stack
        # It renames Granite's stacks as it loads them, but not the tensors that torchao makes of them.
        experts = experts_in_stack(stack)
        loaded_names = dict(zip(stacking.stacks_of(experts), Stacking.PLAIN.stacks_of(experts), strict=True))
        return loaded_names[stack]

    def splits_unquantized_stacks(self, model: Model, layout: str, quantizes_experts: bool) -> bool:
        """It builds Llama 4's experts one by one for any compressed-tensors config."""
        return model.type.startswith("llama4") and layout == CT

    def check_conv1d(self, form: Conv1dForm, scheme: Scheme, name: str) -> None:
        if form is Conv1dForm.ALL and not decodes_transposed(scheme):
            raise InputError(
                f"transformers cannot decode {name}, a Conv1D layer's weight, from {scheme.name}. "
                "Use fp8-token or int8-row, or round it in place with --layout dense."
            )

    def config_settings(self, weights: Collection[Weight], layout: str, conv1d: Conv1dForm | None) -> Json:
        """It wraps only linear layers for compressed-tensors, but can decode any other module as it reads it."""
        has_stacked_modules = any(len(weight.shape) == 3 and weight.name.endswith(".weight") for weight in weights)
        has_other_modules = has_stacked_modules or (conv1d is Conv1dForm.ALL and has_conv1d(weights))
        has_one_scheme = len({weight.scheme for weight in weights}) == 1
        if layout == CT and has_one_scheme and has_other_modules:
            return {"dequantize": True}
        return {}
