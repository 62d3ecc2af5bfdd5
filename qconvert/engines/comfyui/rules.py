"""What ComfyUI loads. It has not been run, so all of this was read in its source."""

from qconvert.engines.deployment import Case, Deployment
from qconvert.engines.interface import COMFYUI, Rule, Verdict
from qconvert.layouts.registry import DENSE
from qconvert.schemes.formats import E4M3, E5M2
from qconvert.schemes.scheme import MXFP8, NVFP4, TENSOR, Scheme

NAME = "comfyui"
READ = "read in convert-to-quant 1.3.4 and an undated copy of ComfyUI"
IN_EVERY_BUILD = (Scheme(E4M3, TENSOR), Scheme(E5M2, TENSOR), NVFP4, MXFP8)


def support(deployment: Deployment) -> Verdict:
    if deployment.layout in (COMFYUI, DENSE):
        return Verdict(NAME, True, "It loads if the original does.", READ)
    return Verdict(NAME, False, "It does not read this layout; use --layout comfyui.", READ)


def _narrow_global_scale(deployment: Deployment) -> str | None:
    parts = (weight.global_scale for weight, _ in deployment.weights)
    return next((part.tensor.name for part in parts if part and part.tensor.dtype != "F32"), None)


# fmt: off
WEIGHT_RULES: tuple[Rule[Case], ...] = (
        Rule((COMFYUI,), lambda c: c.scale_dtype in ("BF16", "F16") and c.layers[0].name, False,
             "Its kernels take only float32 scales, which {layer} lacks; use --scale-dtype float32.", READ),
        Rule((COMFYUI,), lambda c: c.scheme not in IN_EVERY_BUILD, None,
             "Only some builds have {scheme}; use fp8-tensor, nvfp4 or mxfp8.", READ),
    )
MODEL_RULES: tuple[Rule[Deployment], ...] = (
        Rule((COMFYUI,), _narrow_global_scale, False,
             "Its kernels take only float32 scales, and {layer} is not one; convert the model again.", READ),
        Rule((DENSE,), lambda s: not s.model.is_denoiser, None,
             "It loads only the diffusion models and text encoders that it knows.", READ),
        Rule((COMFYUI, DENSE), lambda s: s.model.is_diffusers, None,
             "It maps diffusers' names for some models only; convert a single-file checkpoint.", READ),
    )
# fmt: on
