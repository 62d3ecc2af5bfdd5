"""Why vLLM fails on a checkpoint. Where several rules apply, the first gives the reason."""

from collections.abc import Iterator
from dataclasses import replace

from qconvert.engines.deployment import EXPERTS, Deployment, WeightGroup
from qconvert.engines.interface import CT, EVERY, FP8, QUANTIZED, SERVED, Rules, Verdict
from qconvert.engines.serving import rules, shapes
from qconvert.engines.serving.knowledge import GPUS
from qconvert.engines.serving.layers import REMOVED
from qconvert.engines.vllm.known import KNOWN
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.compressed_tensors import NAMED_FORMATS
from qconvert.models.model_config import NATIVE_MISTRAL
from qconvert.models.roles import Role
from qconvert.schemes.scheme import MXFP4, ROW, TENSOR

RAN = KNOWN.ran
READ = KNOWN.read
KERNEL_TILE = 128  # what some of its kernels for experts need a side to divide by

MODEL_RULES = rules.model_rules(KNOWN)
WEIGHT_RULES = Rules[WeightGroup]()


# Rules on the whole checkpoint.


@MODEL_RULES.fails(EVERY, "It no longer has this architecture, quantized or not.", RAN)
def _is_removed(deployment: Deployment) -> bool:
    return KNOWN.layers.status_of(deployment.model.class_name) == REMOVED


@MODEL_RULES.fails(EVERY, "It has no code for this encoder-decoder, quantized or not.", RAN)
def _is_unknown_encoder_decoder(deployment: Deployment) -> bool:
    model = deployment.model
    return bool(model.config.get("is_encoder_decoder")) and not KNOWN.layers.status_of(model.class_name)


@MODEL_RULES.fails(["mlx"], "It does not read MLX's layout; use --target vllm.", READ)
def _always(deployment: Deployment) -> bool:
    return True


@MODEL_RULES.fails(
    SERVED, "It cannot load stacked experts beside separate ones; quantize the original with --target vllm.", RAN
)
def _mixes_llama4_experts(deployment: Deployment) -> bool:
    return deployment.model.type.startswith("llama4") and deployment.has_stacks and bool(deployment.expert_schemes)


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


WEIGHT_RULES.extend(rules.block_rules(KNOWN))


@WEIGHT_RULES.may_fail(
    [FP8], "Split {ranks} ways, {layer} needs finer blocks, which few of its kernels take; use fewer ranks.", READ
)
def _cut_fp8_experts(group: WeightGroup) -> str | None:
    return shapes.first_cut(KNOWN.layers, group) if group.is_separate_experts and group.is_fp8_block else None


@WEIGHT_RULES.fails(
    QUANTIZED,
    "{layer} does not split {ranks} ways in whole blocks of {scheme}; use fewer ranks or smaller blocks.",
    RAN,
)
def _cut_blocks(group: WeightGroup) -> str | None:
    if group.is_separate_experts and "weight_scale_inv" in group.tensors:  # the rule above covers these
        return None
    return shapes.first_cut(KNOWN.layers, group)


@WEIGHT_RULES.fails([CT], "Packed experts need a hidden size that divides by 128; use fp8-token.", RAN)
def _has_unaligned_packed_experts(group: WeightGroup) -> bool:
    if not (group.is_separate_experts and group.is_packed and group.scheme.block == ROW):
        return False
    hidden_size = group.model.count("hidden_size") or 0
    return hidden_size % KERNEL_TILE != 0


@WEIGHT_RULES.fails([CT], "The rows of {layer} do not fill its words of zero points; use a symmetric scheme.", RAN)
def _cut_zero_points(group: WeightGroup) -> str | None:
    return shapes.first_with_cut_zero_points(KNOWN.layers, group)


@WEIGHT_RULES.fails(
    SERVED, "It cannot split {layer} in {scheme}, since the ranks share one Mamba group; use fp8-token.", RAN
)
def _shares_mamba_group(group: WeightGroup) -> str | None:
    """It then cuts that layer by code of its own, which takes neither packed codes nor a single scale."""
    mamba_groups = group.model.count("mamba_n_groups") or group.model.count("n_groups")
    if group.deployment.ranks == 1 or mamba_groups != 1:
        return None
    if not (group.is_packed or group.scheme.block == TENSOR):
        return None
    return group.first_layer(lambda layer: layer.leaf == "in_proj")


# Objections that a rule cannot state, since they name GPUs.


def unaligned_mxfp4_experts(deployment: Deployment) -> Iterator[Verdict]:
    """Yields an objection for MXFP4 experts whose sides do not suit its kernel for SM100."""
    if deployment.layout != CT:
        return
    # A model that builds its layers otherwise in this format has other kernels for it, which pad.
    architecture = KNOWN.layers.architecture(deployment.model.class_name)
    if architecture and NAMED_FORMATS[MXFP4] in architecture.exceptions:
        return
    for group in deployment.groups:
        if not (group.is_separate_experts and group.scheme == MXFP4):
            continue
        tiled = replace(group, scheme=replace(group.scheme, block=(KERNEL_TILE, KERNEL_TILE)))
        layer = tiled.first_ragged() or shapes.first_cut(KNOWN.layers, tiled)
        if layer:
            reason = f"Its MXFP4 kernel{{where}} needs the sides of {layer} to divide by 128 on each rank; use nvfp4."
            yield KNOWN.ladder.fails_at(reason, ["SM100"], GPUS)
