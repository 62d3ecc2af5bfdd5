"""The forms in which engines load the weights that are no plain matrices: stacks of experts, and Conv1D layers.

The conformance run confirms each choice, on Granite MoE, JetMoE, ZAYA, Llama 4 and GPT-2.
"""

from collections.abc import Collection

from qconvert.engines.interface import CT, FP8, SERVED, TORCHAO
from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.layouts.common.conv1d import CONFIG_KEY, Conv1dForm, decodes_transposed
from qconvert.layouts.mlx import NAME as MLX
from qconvert.models.model import Model
from qconvert.models.stacks import KEPT_STACKED, RUN_WITH_TORCHAO, Stacking, experts_in_stack
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Weight


def name_when_stacked(model: Model, stack: str, layout: str) -> str | None:
    """The name under which this stack is quantized where it lies. None if its experts are written one by one."""
    stacking = model.stacking(stack)
    if stacking not in RUN_WITH_TORCHAO:
        return None
    if model.type in KEPT_STACKED:
        return stack if layout in (CT, FP8, TORCHAO) else None
    if layout != TORCHAO:
        return None
    if stacking is Stacking.PLAIN:
        return stack
    # transformers renames Granite's stacks as it loads them, but not the tensors that torchao makes of them.
    experts = experts_in_stack(stack)
    return dict(zip(stacking.stacks_of(experts), Stacking.PLAIN.stacks_of(experts), strict=True))[stack]


def takes_experts_one_way(model: Model, layout: str, quantizes_experts: bool) -> bool:
    """Whether stacks that stay unquantized must be split too.

    Once vLLM's Llama 4 has met a stack, it takes every later expert for one. transformers builds that model's experts
    one by one for any compressed-tensors config. mlx-lm takes all of Granite's layers to be stored as the first is.
    """
    if layout == MLX:
        return quantizes_experts and model.required_stacking is Stacking.GRANITE
    return model.type.startswith("llama4") and layout in SERVED and (quantizes_experts or layout == CT)


def conv1d_form(layout: str, targets: Collection[str]) -> Conv1dForm | None:
    """How this layout stores Conv1D layers for these engines. None if no loader of the layout runs them."""
    if layout in (CT, FP8) and "transformers" in targets and "vllm" not in targets:
        return Conv1dForm.ALL
    return Conv1dForm.WEIGHT if layout in (*SERVED, MLX) else None


def fitting(form: Conv1dForm, scheme: Scheme, name: str) -> Conv1dForm:
    """Returns the form, if it can hold a Conv1D weight in this scheme."""
    if form is Conv1dForm.ALL and not decodes_transposed(scheme):
        raise InputError(
            f"transformers cannot decode {name}, a Conv1D layer's weight, from {scheme.name}. "
            "Use fp8-token or int8-row, or round it in place with --layout dense."
        )
    return form


def settings_for(weights: Collection[Weight], layout: str, form: Conv1dForm | None) -> Json:
    """What a quantization config must also say, where these quantized weights include Conv1D layers or stacks.

    transformers wraps only linear layers for compressed-tensors. It can decode any other module as it reads it.
    """
    settings: Json = {}
    has_conv1d = any(weight.transposed and len(weight.shape) == 2 for weight in weights)
    if form and has_conv1d:
        settings[CONFIG_KEY] = form.value
    has_stacked_modules = any(len(weight.shape) == 3 and weight.name.endswith(".weight") for weight in weights)
    has_one_scheme = len({weight.scheme for weight in weights}) == 1
    if layout == CT and has_one_scheme and (has_stacked_modules or (has_conv1d and form is Conv1dForm.ALL)):
        settings["dequantize"] = True
    return settings
