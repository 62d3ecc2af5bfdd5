"""Why vLLM fails on a checkpoint. Where several rules apply, the first gives the reason."""

from collections.abc import Iterator
from dataclasses import replace

from qconvert.checkpoint.contents import WEIGHTS_KEY
from qconvert.engines import kv_cache_evidence, shared_rules
from qconvert.engines.deployment import EXPERTS, Deployment, WeightGroup
from qconvert.engines.interface import CT, EVERY, FP8, NOT_RUN, QUANTIZED, SERVED, Rules, Verdict
from qconvert.engines.vllm import shapes
from qconvert.engines.vllm.built_model import Doubt, built_model
from qconvert.engines.vllm.evidence import GPUS, LADDER, NAME, RAN, READ
from qconvert.engines.vllm.layers import REMOVED, status_of, vllm_model
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.compressed_tensors import NAMED_FORMATS, CompressedTensorsReader
from qconvert.models.model_config import NATIVE_MISTRAL
from qconvert.models.roles import Role
from qconvert.schemes.scheme import MXFP4, ROW, TENSOR

KERNEL_TILE = 128  # what some of its kernels for experts need a side to divide by

MODEL_RULES = Rules[Deployment]()
WEIGHT_RULES = Rules[WeightGroup]()


# Rules on the whole checkpoint.


MODEL_RULES.append(shared_rules.runs_no_diffusion(READ))


@MODEL_RULES.fails(EVERY, shared_rules.NO_CONFIG, READ)
def _has_no_config(deployment: Deployment) -> bool:
    return not deployment.model.config


MODEL_RULES.append(shared_rules.needs_folder(READ))


@MODEL_RULES.fails(EVERY, "It no longer has this architecture, quantized or not.", RAN)
def _is_removed(deployment: Deployment) -> bool:
    return status_of(deployment.model.class_name) == REMOVED


@MODEL_RULES.fails(EVERY, "It has no code for this encoder-decoder, quantized or not.", RAN)
def _is_unknown_encoder_decoder(deployment: Deployment) -> bool:
    model = deployment.model
    return bool(model.config.get("is_encoder_decoder")) and not status_of(model.class_name)


@MODEL_RULES.fails(EVERY, "The attention heads do not split {ranks} ways; use another --tensor-parallel.", RAN)
def _cuts_heads(deployment: Deployment) -> bool:
    return not shapes.heads_split(deployment.model, deployment.ranks)


@MODEL_RULES.may_fail(EVERY, "It does not read the config's transformers_weights, and may take other files.", READ)
def _names_its_weights_file(deployment: Deployment) -> bool:
    return bool(deployment.model.config.get(WEIGHTS_KEY))


@MODEL_RULES.fails(["mlx"], "It does not read MLX's layout; use --target vllm.", READ)
def _always(deployment: Deployment) -> bool:
    return True


@MODEL_RULES.fails(
    SERVED, "It cannot load stacked experts beside separate ones; quantize the original with --target vllm.", RAN
)
def _mixes_llama4_experts(deployment: Deployment) -> bool:
    return deployment.model.type.startswith("llama4") and deployment.has_stacks and bool(deployment.expert_schemes)


MODEL_RULES.append(shared_rules.DEPARTS)
MODEL_RULES.append(shared_rules.REARRANGED)


@MODEL_RULES.may_fail(SERVED, kv_cache_evidence.UNTRIED, NOT_RUN)
def _has_untried_cache(deployment: Deployment) -> bool:
    return kv_cache_evidence.is_untried(deployment)


@MODEL_RULES.may_fail([CT], "It has not been tried with activations that are rounded so.", NOT_RUN)
def _has_unusual_inputs(deployment: Deployment) -> bool:
    """Whether the config rounds activations otherwise than those that were tried, which one word describes."""
    reader = deployment.reader
    if not isinstance(reader, CompressedTensorsReader):
        return False
    if any(config_group.has_unusual_inputs for config_group in reader.groups):
        return True
    has_tensor_experts = any(group.part == EXPERTS and group.scheme.block == TENSOR for group in deployment.groups)
    return has_tensor_experts and any(config_group.mixes_tensor_and_token for config_group in reader.groups)


# Rules on layers that it transposes, reorders or builds in a way of its own.


@WEIGHT_RULES.fails(SERVED, "It transposes {layer} but not its scales; quantize the original with --target vllm.", RAN)
def _misread_conv1d(group: WeightGroup) -> str | None:
    """Of a Conv1D layer's tensors it transposes only the one named `weight`. A single scale lies either way round."""
    has_one_scale = group.scheme.block == TENSOR and not group.is_packed
    if group.deployment.conv1d_form is Conv1dForm.WEIGHT or has_one_scale:
        return None
    return group.first_with_role(Role.CONV1D)


@WEIGHT_RULES.fails(
    SERVED, "It reorders the rows of {layer} but not their scales; use fp8-tensor, or --skip '*.wq'.", RAN
)
def _unreordered_scales(group: WeightGroup) -> str | None:
    """From Mistral's own format, it reorders the rows of queries and keys, but only in tensors of Mistral's names."""
    if group.model.class_name != NATIVE_MISTRAL or group.scheme.block[0] != 1 or "qscale_weight" in group.tensors:
        return None
    return group.first_layer(lambda layer: layer.leaf in ("wq", "wk"))


@WEIGHT_RULES.fails([CT], "It reorders the rows of {layer} but not their zero points; use a symmetric scheme.", RAN)
def _unreordered_zero_points(group: WeightGroup) -> str | None:
    """For Llama 4, it reorders the rows of queries and keys, in their codes and their scales alone."""
    if not (group.model.type.startswith("llama4") and group.scheme.zero_point):
        return None
    return group.first_layer(lambda layer: layer.role is Role.LINEAR and layer.leaf in ("q_proj", "k_proj"))


@WEIGHT_RULES.fails([FP8], 'It builds FP4 experts unless the config\'s expert_dtype is "fp8".', RAN)
def _expects_fp4(group: WeightGroup) -> bool:
    if not group.model.type.startswith("deepseek_v4"):
        return False
    return group.part == EXPERTS and group.is_fp8 and group.model.config.get("expert_dtype") != "fp8"


# Rules on shapes.


@WEIGHT_RULES.fails(SERVED, "It fuses {layer}, whose rows do not divide by 128; use fp8-token.", RAN)
def _fused_inside_block(group: WeightGroup) -> str | None:
    if not group.is_fp8_block:
        return None
    return group.first_layer(lambda layer: shapes.ends_inside_block(group, layer))


@WEIGHT_RULES.may_fail(SERVED, "It cuts {layer} into parts whose sizes are unknown; use fp8-token.", NOT_RUN)
def _unknown_parts(group: WeightGroup) -> str | None:
    if not group.is_fp8_block:
        return None
    return group.first_layer(lambda layer: shapes.part_heights(group.model, layer) is None)


@WEIGHT_RULES.fails(SERVED, "Its kernels need the inputs of {layer} to divide by 128; use fp8-token.", READ)
def _ragged_rounded_inputs(group: WeightGroup) -> str | None:
    return _ragged_inputs(group) if group.activations != "none" else None


@WEIGHT_RULES.may_fail(
    SERVED, "Only padding in its Marlin kernel might fit the inputs of {layer}; use fp8-token.", READ
)
def _ragged_inputs(group: WeightGroup) -> str | None:
    return group.first_ragged() if group.is_fp8_block else None


@WEIGHT_RULES.may_fail(
    [FP8], "Split {ranks} ways, {layer} needs finer blocks, which few of its kernels take; use fewer ranks.", READ
)
def _cut_fp8_experts(group: WeightGroup) -> str | None:
    return shapes.first_cut(group) if group.is_separate_experts and group.is_fp8_block else None


@WEIGHT_RULES.fails(
    QUANTIZED,
    "{layer} does not split {ranks} ways in whole blocks of {scheme}; use fewer ranks or smaller blocks.",
    RAN,
)
def _cut_blocks(group: WeightGroup) -> str | None:
    if group.is_separate_experts and "weight_scale_inv" in group.tensors:  # the rule above covers these
        return None
    return shapes.first_cut(group)


@WEIGHT_RULES.fails([CT], "Packed experts need a hidden size that divides by 128; use fp8-token.", RAN)
def _has_unaligned_packed_experts(group: WeightGroup) -> bool:
    if not (group.is_separate_experts and group.is_packed and group.scheme.block == ROW):
        return False
    hidden_size = group.model.count("hidden_size") or 0
    return hidden_size % KERNEL_TILE != 0


# Objections that a rule cannot state, since they name GPUs or depend on the layer.


def missed_layers(deployment: Deployment) -> Iterator[Verdict]:
    """Yields an objection for each matrix whose layer vLLM is not known to build as the weight is stored."""
    if not deployment.groups:
        return
    for doubt in built_model(deployment).doubts:
        if len(doubt.weight.shape) < 2:
            continue
        objection = _objection_to_layer(doubt, deployment.layout)
        if objection:
            yield objection


def _objection_to_layer(doubt: Doubt, layout: str) -> Verdict | None:
    weight, role, layer = doubt
    if layer is None:
        # In the other layouts, one entry of ours covers a whole tower, whatever its layers are called.
        if weight.scheme or role is Role.LINEAR or (role is Role.VISION and layout == FP8):
            return LADDER.unknown(f"{weight.module} is a layer that it has not been tried with")
        return None
    if layer.prefix is None:
        # Some models decode a sparse-attention indexer as they load it.
        loads = None if layout == FP8 and role is Role.SENSITIVE else False
        return Verdict(NAME, loads, f"It builds {weight.module} unquantized whatever the config says; --skip it.", RAN)
    fault = "gives that another scheme" if weight.scheme else "does not skip that; list it by its whole name"
    return LADDER.fails(f"It looks {weight.module} up as {layer.prefix!r}, and the config {fault}.")


def unaligned_mxfp4_experts(deployment: Deployment) -> Iterator[Verdict]:
    """Yields an objection for MXFP4 experts whose sides do not suit its kernel for SM100."""
    if deployment.layout != CT:
        return
    # A model that builds its layers otherwise in this format has other kernels for it, which pad.
    architecture = vllm_model(deployment.model.class_name)
    if architecture and NAMED_FORMATS[MXFP4] in architecture.exceptions:
        return
    for group in deployment.groups:
        if not (group.is_separate_experts and group.scheme == MXFP4):
            continue
        tiled = replace(group, scheme=replace(group.scheme, block=(KERNEL_TILE, KERNEL_TILE)))
        layer = tiled.first_ragged() or shapes.first_cut(tiled)
        if layer:
            reason = f"Its MXFP4 kernel{{where}} needs the sides of {layer} to divide by 128 on each rank; use nvfp4."
            yield LADDER.fails_at(reason, ["SM100"], GPUS)


def missing_cache_kernels(deployment: Deployment) -> Iterator[Verdict]:
    """Yields an objection if the architecture's attention takes an FP8 cache only from SM90 on."""
    if kv_cache_evidence.has_our_cache(deployment) and deployment.model.class_name in kv_cache_evidence.NEED_HOPPER:
        yield LADDER.fails_at("Its attention for this architecture takes no FP8 cache{where}.", ["SM80"], GPUS)
