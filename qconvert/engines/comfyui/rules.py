"""What ComfyUI loads. It has not been run, so all of this was read in its source."""

from qconvert.engines.deployment import Deployment, WeightGroup
from qconvert.engines.interface import COMFYUI, Rules, Verdict
from qconvert.layouts.registry import DENSE
from qconvert.schemes.formats import E4M3, E5M2
from qconvert.schemes.scheme import MXFP8, NVFP4, TENSOR, Scheme

NAME = "comfyui"
READ = "read in convert-to-quant 1.3.4 and an undated copy of ComfyUI"
IN_EVERY_BUILD = (Scheme(E4M3, TENSOR), Scheme(E5M2, TENSOR), NVFP4, MXFP8)

MODEL_RULES = Rules[Deployment]()
WEIGHT_RULES = Rules[WeightGroup]()


def support(deployment: Deployment) -> Verdict:
    """Returns the verdict where no rule objects, which depends on the layout alone."""
    if deployment.layout in (COMFYUI, DENSE):
        return Verdict(NAME, True, "It loads if the original does.", READ)
    return Verdict(NAME, False, "It does not read this layout; use --layout comfyui.", READ)


@MODEL_RULES.fails(
    [COMFYUI], "Its kernels take only float32 scales, and {layer} is not one; convert the model again.", READ
)
def _narrow_global_scale(deployment: Deployment) -> str | None:
    for weight, _ in deployment.weights:
        if weight.global_scale and weight.global_scale.tensor.dtype != "F32":
            return weight.global_scale.tensor.name
    return None


@MODEL_RULES.may_fail([DENSE], "It loads only the diffusion models and text encoders that it knows.", READ)
def _is_no_denoiser(deployment: Deployment) -> bool:
    return not deployment.model.is_denoiser


@MODEL_RULES.may_fail(
    [COMFYUI, DENSE], "It maps diffusers' names for some models only; convert a single-file checkpoint.", READ
)
def _has_diffusers_names(deployment: Deployment) -> bool:
    return deployment.model.is_diffusers


@WEIGHT_RULES.fails(
    [COMFYUI], "Its kernels take only float32 scales, which {layer} lacks; use --scale-dtype float32.", READ
)
def _narrow_scales(group: WeightGroup) -> str | None:
    return group.layers[0].name if group.scale_dtype in ("BF16", "F16") else None


@WEIGHT_RULES.may_fail([COMFYUI], "Only some builds have {scheme}; use fp8-tensor, nvfp4 or mxfp8.", READ)
def _has_rare_scheme(group: WeightGroup) -> bool:
    return group.scheme not in IN_EVERY_BUILD
