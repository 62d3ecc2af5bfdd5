"""The table of engines. Of the entries that apply to a checkpoint, the first of the worst kind gives the verdict."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from qconvert.models.census import Trait
from qconvert.models.model import Model
from qconvert.models.roles import Role
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, INT8
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Scheme
from qconvert.targets.case import Case, Setting

RAN, READ_TF = "ran with transformers 5.27", "read in transformers 5.27"
RAN_EARLIER, READ_VLLM = "ran with transformers 5.21", "read in vLLM 0.35"
RAN_DIFFUSERS, READ_DIFFUSERS = "ran with diffusers 0.43", "read in diffusers 0.43"
READ_COMFY = "read in convert-to-quant 1.3.4 and an undated copy of ComfyUI"

CT, FP8, MODELOPT, COMFYUI, DENSE = "compressed-tensors", "fp8", "modelopt", "comfyui", "dense"
SERVED = (CT, FP8, MODELOPT)
QUANTIZED = (*SERVED, COMFYUI, "gpt-oss", "gptq", "awq", "quark", "torchao", "bare", "auto-round", "gptqmodel-fp8")
EVERY = (*QUANTIZED, DENSE)
ONE_FILE = "One file has no config of its own; name the whole model folder."

Subject = TypeVar("Subject", Case, Setting)


@dataclass(frozen=True)
class Rule(Generic[Subject]):
    layouts: Collection[str]
    applies: Callable[[Subject], object]  # if it gives a layer's name, that fills {layer} in the reason
    loads: bool | None
    reason: str
    evidence: str


@dataclass(frozen=True)
class Engine:
    weights: Sequence[Rule[Case]]
    models: Sequence[Rule[Setting]]
    layouts: Mapping[str, tuple[bool | None, str, str]]  # when no rule applies


def _with_role(*roles: Role) -> Callable[[Case], object]:
    return lambda case: case.first(lambda layer: layer.role in roles)


def _merges_experts(model: Model) -> bool:
    """Whether transformers merges experts into stacks, by code that knows few formats. It usually does."""
    return model.expert_form != "transposed" if model.expert_form else bool(model.type) and not model.architecture


def _merged(case: Case) -> bool:
    return case.experts and _merges_experts(case.model)


def _needs_stacks(case: Case) -> bool:
    """Whether transformers has no way to read these experts one by one."""
    form = case.model.expert_form
    return case.experts and form != "" and all(layer.leaf != form for layer in case.layers)


def _mergeable(scheme: Scheme) -> bool:
    """Whether that code decodes a compressed-tensors scheme."""
    if scheme.element.is_integer:
        return not scheme.zero_point
    return scheme == MXFP4 or (scheme.element.bits == 8 and scheme.block in (TENSOR, ROW))


def _splits_by_rows(case: Case) -> bool:
    """Whether each stored tensor has a row for each of the weight's, so that cutting them all alike is right."""
    return case.scheme.block[0] == 1 and not (case.packed or case.activations == "static")


def _short_block(case: Case) -> str | None:
    height, width = (size or 1 for size in case.scheme.block)
    return case.first(lambda at: (at.rows > height and at.rows % height) or (at.columns > width and at.columns % width))


def _short_fused(case: Case) -> str | None:
    return case.first(lambda layer: layer.precedes_another and layer.rows % 128)


def _ragged(case: Case) -> str | None:
    return case.first(lambda layer: case.scheme.is_ragged(layer.columns))


def _has_packed(setting: Setting) -> bool:
    return any(scheme.element.is_integer or scheme.element == E2M1 for scheme in setting.schemes)


def _misses_names(setting: Setting) -> bool:
    """Names matter only to a model that is built quantized, and for most layers only if the config lists them."""
    listed = setting.skips or len(setting.schemes) > 1
    renamed = setting.model.has(Trait.RENAMES_KEPT) or (listed and setting.model.has(Trait.RENAMES))
    return renamed and not setting.decoded


def _outside_vllm(setting: Setting) -> bool:
    return setting.model.architecture is not None and Trait.VLLM not in setting.model.architecture.traits


def _heads_split(setting: Setting) -> bool:
    heads, shared = setting.model.count("num_attention_heads"), setting.model.count("num_key_value_heads")
    ranks = setting.ranks
    return (heads or ranks) % ranks == 0 and max(shared or ranks, ranks) % min(shared or ranks, ranks) == 0


# fmt: off
TRANSFORMERS = Engine(
    weights=(
        Rule((CT,), lambda c: _needs_stacks(c) and not c.model.type.startswith("llama4"), False,
             "It takes this architecture's experts only stacked; --layout dense keeps them so.", RAN),
        Rule((FP8,), _needs_stacks, False,
             "It takes this architecture's experts only stacked; --layout dense keeps them so.", RAN),
        Rule((CT,), lambda c: _merged(c) and c.scheme == NVFP4, False,
             "It drops the global scales of NVFP4 experts; use mxfp4 or int4-group32.", RAN),
        Rule((CT,), lambda c: _merged(c) and c.scheme.element == E4M3 and c.scheme.block[1], False,
             "It cannot merge experts in {scheme}; use --layout fp8.", RAN),
        Rule((CT,), lambda c: _merged(c) and c.activations == "static", False,
             "It finds no place for the experts' input scales; use --activations dynamic.", RAN),
        Rule((CT,), lambda c: _merged(c) and c.scheme.element.is_integer and not c.packed, False,
             "It merges int8 experts only if they are packed; use --activations none.", RAN),
        Rule((CT,), lambda c: _merged(c) and not _mergeable(c.scheme), False,
             "It cannot merge experts in {scheme}; use fp8-token, or a symmetric integer scheme.", RAN),
        Rule((CT, FP8), lambda c: c.model.has(Trait.REFUSES), False,
             "It rearranges this architecture's layers on load, and cannot with scales; use --layout dense.", RAN),
        Rule((CT,), lambda c: c.model.has(Trait.SPLITS) and (c.setting.decoded or not _splits_by_rows(c)), False,
             "It splits this architecture's layers on load, and cannot in {scheme}; use fp8-token.", RAN),
        Rule((FP8,), lambda c: c.model.has(Trait.SPLITS), False,
             "It splits this architecture's layers on load, and cannot in this layout; use fp8-token.", RAN),
        Rule((CT,), _with_role(Role.CONV1D), False,
             "It drops the scales of Conv1D layers such as {layer}; use --layout dense.", RAN_EARLIER),
        Rule((CT,), _with_role(Role.EMBEDDING), False, "It cannot load {layer} quantized; keep it dense.", RAN_EARLIER),
        Rule((CT,), lambda c: c.packed and c.model.has(Trait.INIT) and not c.setting.decoded, False,
             "It reads this architecture's weights before it unpacks them; use one scheme throughout.", RAN),
        Rule((CT,), lambda c: c.scheme.element == E5M2 and not c.setting.decoded, False,
             "It casts E5M2 codes to E4M3 unless it decodes on load; use one scheme throughout.", RAN),
        Rule((CT,), lambda c: c.scheme.scale_format and c.model.format not in (None, BF16) and not c.setting.decoded,
             False, "It decodes {scheme} to BF16 only; load the model as bfloat16.", RAN),
        Rule((CT,), lambda c: c.is_fp8_block and c.activations != "none" and not c.setting.decoded and _ragged(c),
             False, "It cannot round the inputs of {layer} in groups; use --activations none.", RAN),
        Rule((FP8,), lambda c: c.scale_name == "weight_scale" and c.scheme.block == ROW, None,
             "It loads fbgemm checkpoints only on a GPU.", READ_TF),
        Rule((FP8,), lambda c: c.scale_name == "weight_scale" and c.scheme.block != ROW, False,
             "It drops scales named weight_scale; use --layout compressed-tensors.", RAN_EARLIER),
        Rule((CT,), lambda c: c.scheme.element == E5M2, True, "It loads in 5.27, but 5.21 gives garbage.", RAN),
        Rule((CT,), lambda c: c.packed and c.model.has(Trait.INIT), True, "It loads in 5.27, but not in 5.21.", RAN),
        Rule((FP8,), _short_block, False,
             "Without an FP8 GPU it misreads the short last block of {layer}; use fp8-token.", RAN),
    ),
    models=(
        Rule((CT,), lambda s: None in s.expert_schemes and _merges_experts(s.model) and _has_packed(s), False,
             "It loses dense experts beside packed layers; quantize the experts too, or use an FP8 scheme.", RAN),
        Rule((CT,), lambda s: len(s.expert_schemes - {None}) > 1 and _merges_experts(s.model), False,
             "It decodes all experts by one scheme; give them the same.", RAN),
        Rule((CT,), lambda s: s.model.has(Trait.CONVERTS) and _has_packed(s), False,
             "It loses dense layers that it rearranges on load, beside packed ones; use an FP8 scheme.", RAN),
        Rule((CT,), lambda s: s.stacks and s.model.type.startswith("llama4"), False,
             "In this layout it takes Llama 4's experts only one by one; quantize them too.", RAN),
        Rule((CT,), _misses_names, False,
             "It renames layers, which then miss their entries in the config; use one scheme, or --layout dense.", RAN),
        Rule((CT,), lambda s: s.frozen, False,
             'It gives NaN logits; set quantization_status to "compressed".', RAN),
        Rule((CT,), lambda s: s.model.config.get("is_encoder_decoder") and not s.decoded, None,
             "generate() calls the encoder before it is decoded; call the whole model once first.", RAN),
        Rule((MODELOPT,), lambda s: s.model.is_diffusers, None,
             "diffusers needs NVIDIA's modelopt package for it.", READ_DIFFUSERS),
        Rule((CT, FP8, COMFYUI), lambda s: s.model.is_diffusers, False,
             "diffusers does not read this layout; use --layout dense.", RAN_DIFFUSERS),
        Rule((DENSE,), lambda s: s.model.is_diffusers, True, "diffusers loads it.", RAN_DIFFUSERS),
        Rule(EVERY, lambda s: s.model.is_denoiser and not s.model.is_diffusers, False,
             "It is a single-file diffusion model, which --layout comfyui suits.", READ_TF),
        Rule(EVERY, lambda s: not s.model.type and not s.model.is_diffusers, False,
             "No config.json names its architecture; convert the whole model folder.", READ_TF),
        Rule(EVERY, lambda s: s.one_file, False, ONE_FILE, READ_TF),
        Rule((CT, FP8), lambda s: not s.model.architecture, True,
             "It loads if the original does, but this architecture is untested.", READ_TF),
    ),
    layouts={
        DENSE: (True, "It loads like any dense model.", RAN),
        CT: (True, "It loads, with the compressed-tensors package.", RAN),
        FP8: (True, "It loads, and without an FP8 GPU it is dequantized.", RAN),
        MODELOPT: (False, "It drops ModelOpt's scales; use --layout compressed-tensors.", RAN),
        COMFYUI: (False, "It drops ComfyUI's scales; use --layout compressed-tensors.", READ_TF),
        "gpt-oss": (True, "It loads, and without Triton kernels it is dequantized.", READ_TF),
        "gptq": (None, "It needs the gptqmodel package, and a kernel for these bits.", READ_TF),
        "awq": (None, "It needs the gptqmodel package, and a kernel for these bits.", READ_TF),
        "auto-round": (None, "It needs the auto-round package.", READ_TF),
        "gptqmodel-fp8": (None, "It multiplies FP8 by its scales, and these divide; use --layout fp8.", READ_TF),
        "quark": (None, "It needs the amd-quark package.", READ_TF),
        "torchao": (None, "It needs a matching version of torchao.", READ_TF),
        "bare": (False, "No config declares its scales; use --layout compressed-tensors.", READ_TF),
    },
)

VLLM = Engine(
    weights=(
        Rule(SERVED, lambda c: c.scheme.element == E5M2, False,
             "It holds FP8 weights only as E4M3; use the scheme without e5m2.", READ_VLLM),
        Rule(SERVED, lambda c: c.is_fp8_block and c.scheme.block[0] == 1, False,
             "It has no kernel for {scheme}; use fp8-block128.", READ_VLLM),
        Rule(SERVED, lambda c: c.is_fp8_block and c.scheme.block != (128, 128), None,
             "Its kernels are made for blocks of 128; use fp8-block128.", READ_VLLM),
        Rule(SERVED, _with_role(Role.CONV1D), False,
             "It transposes {layer} but not its scales; use --layout dense.", READ_VLLM),
        Rule(SERVED, lambda c: c.scheme.block == (128, 128) and _short_fused(c), False,
             "It fuses {layer}, whose rows do not divide by 128; use fp8-token.", READ_VLLM),
        Rule(SERVED, lambda c: c.is_fp8_block and c.activations != "none" and _ragged(c), False,
             "It needs the inputs of {layer} to divide by 128; use fp8-token.", READ_VLLM),
        Rule(SERVED, lambda c: c.is_fp8_block and _ragged(c), None,
             "Only padding in its Marlin kernel might fit the inputs of {layer}; use fp8-token.", READ_VLLM),
        Rule((FP8,), lambda c: c.experts and c.is_fp8_block and c.first(c.cuts_block), None,
             "Split {ranks} ways, {layer} needs finer blocks, which few of its kernels take; use fewer ranks.",
             READ_VLLM),
        Rule(QUANTIZED,
             lambda c: not (c.experts and c.scale_name == "weight_scale_inv") and c.first(c.cuts_block), False,
             "{layer} does not split {ranks} ways in whole blocks of {scheme}; use fewer ranks or smaller blocks.",
             READ_VLLM),
        Rule((CT,), lambda c: c.scheme.element.is_integer and not c.packed and c.activations == "none", False,
             "It takes unpacked integers only with activations; use --activations dynamic.", READ_VLLM),
        Rule((CT,), lambda c: c.experts and c.is_fp8 and c.activations == "none", False,
             "It takes FP8 experts only with activations; use --activations dynamic.", READ_VLLM),
        Rule((CT,), lambda c: c.experts and c.activations == "static" and c.scheme.block == ROW, False,
             "It takes experts in {scheme} only with dynamic activations; use --activations dynamic.", READ_VLLM),
        Rule((CT,),
             lambda c: c.experts and c.scheme.block == ROW and c.packed and (c.model.count("hidden_size") or 0) % 128,
             False, "Packed experts need a hidden size that divides by 128; use --activations dynamic.", READ_VLLM),
        Rule((CT,), lambda c: c.scheme.element == INT8 and c.scheme.zero_point, None,
             "Few of its kernels take 8-bit zero points; use int8-row.", READ_VLLM),
        Rule((CT,), lambda c: not (c.packed and c.scheme.element.is_integer) and _with_role(Role.EMBEDDING)(c), False,
             "It takes {layer} only as packed integers; keep it dense.", READ_VLLM),
        Rule((FP8,), lambda c: c.scheme.block == TENSOR and c.scale_name == "weight_scale_inv", False,
             "It knows a per-tensor scale by another name; use --layout compressed-tensors.", READ_VLLM),
        Rule((FP8,), _with_role(Role.HEAD), False, "It keeps {layer} dense in this layout; do the same.", READ_VLLM),
        Rule((MODELOPT,), lambda c: c.scheme.element.is_integer or c.scheme == MXFP4, False,
             "It has no {scheme} in this layout; use --layout compressed-tensors.", READ_VLLM),
        Rule((MODELOPT,), lambda c: c.is_fp8 and c.scheme.block == TENSOR and c.activations != "static", False,
             "It needs input scales here; use --activations static, or --layout compressed-tensors.", READ_VLLM),
        Rule((MODELOPT,), lambda c: c.experts and c.is_fp8 and c.scheme.block != TENSOR, None,
             "It may have no experts in {scheme} here; use --layout compressed-tensors.", READ_VLLM),
        Rule(SERVED, lambda c: c.experts and c.model.expert_form in ("plain", "interleaved", "stacked"), None,
             "It may take this architecture's experts only stacked; --layout dense keeps them so.", READ_VLLM),
        Rule(SERVED, _with_role(Role.VISION, Role.OUTER, Role.SENSITIVE), None,
             "Many of its models build {layer} dense whatever the config says.", READ_VLLM),
    ),
    models=(
        Rule(EVERY, lambda s: s.model.is_denoiser, False, "It does not run diffusion models.", READ_VLLM),
        Rule(EVERY, lambda s: not s.model.config, False,
             "No config.json names its architecture; convert the whole model folder.", READ_VLLM),
        Rule(EVERY, lambda s: s.model.config.get("is_encoder_decoder") and _outside_vllm(s), False,
             "It has no code for this encoder-decoder, dense or quantized.", READ_VLLM),
        Rule(EVERY, lambda s: not _heads_split(s), False,
             "The attention heads do not split {ranks} ways; use another --tensor-parallel.", READ_VLLM),
        Rule(EVERY, lambda s: s.one_file, False, ONE_FILE, READ_VLLM),
        Rule(EVERY, _outside_vllm, None,
             "It has no code of its own for this architecture, but may run transformers' code.", READ_VLLM),
        Rule(SERVED, lambda s: not s.model.architecture, True,
             "It loads if the original does, but this architecture is untested.", READ_VLLM),
    ),
    layouts={
        DENSE: (True, "It loads like any dense model.", READ_VLLM),
        **dict.fromkeys(SERVED, (True, "It has kernels for this scheme.", READ_VLLM)),
        "gpt-oss": (True, "It has kernels for this layout.", READ_VLLM),
        "gptqmodel-fp8": (None, "It multiplies FP8 by its scales, and these divide; use --layout fp8.", READ_VLLM),
        **dict.fromkeys(("gptq", "awq", "quark", "torchao", "auto-round"),
                        (None, "It reads this layout, but not in every scheme.", READ_VLLM)),
        COMFYUI: (False, "It does not read ComfyUI's markers; use --layout compressed-tensors.", READ_VLLM),
        "bare": (False, "No config declares its scales; use --layout compressed-tensors.", READ_VLLM),
    },
)

COMFY = Engine(
    weights=(
        Rule((COMFYUI,), lambda c: c.scheme not in (Scheme(E4M3, TENSOR), Scheme(E5M2, TENSOR), NVFP4, MXFP8), None,
             "Only some builds have {scheme}; use fp8-tensor, nvfp4 or mxfp8.", READ_COMFY),
    ),
    models=(
        Rule((DENSE,), lambda s: not s.model.is_denoiser, None,
             "It loads only the diffusion models and text encoders that it knows.", READ_COMFY),
        Rule((COMFYUI, DENSE), lambda s: s.model.is_diffusers, None,
             "It maps diffusers' names for some models only; convert a single-file checkpoint.", READ_COMFY),
    ),
    layouts={
        **dict.fromkeys(QUANTIZED, (False, "It does not read this layout; use --layout comfyui.", READ_COMFY)),
        **dict.fromkeys((COMFYUI, DENSE), (True, "It loads if the original does.", READ_COMFY)),
    },
)
# fmt: on

TABLE = {"transformers": TRANSFORMERS, "vllm": VLLM, "comfyui": COMFY}
