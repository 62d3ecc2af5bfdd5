"""Why SGLang fails on a checkpoint. Where several rules apply, the first gives the reason."""

from qconvert.engines.deployment import EXPERTS, Deployment, LayerShape, WeightGroup
from qconvert.engines.interface import CT, FP8, NOT_RUN, QUANTIZED, SERVED
from qconvert.engines.serving import rules, shapes
from qconvert.engines.sglang.known import KNOWN
from qconvert.layouts.compressed_tensors.config_groups import PACKED_FORMAT
from qconvert.schemes.scheme import NVFP4

FUSED_ROUTED_EXPERTS = 256
# Marlin, its kernel for weight-only schemes, works on tiles that have one side of each length.
SHORT_SIDE = 64
LONG_SIDE = 128

MODEL_RULES = rules.model_rules(KNOWN)
WEIGHT_RULES = rules.block_rules(KNOWN)


@MODEL_RULES.fails(["mlx"], "Its CUDA build does not read MLX's layout; use --target sglang.", KNOWN.read)
def _always(deployment: Deployment) -> bool:
    return True


@MODEL_RULES.may_fail(
    SERVED, "It puts the shared expert among the routed ones, whose scheme is another; give them one.", KNOWN.read
)
def _fuses_unlike_experts(deployment: Deployment) -> bool:
    """It does so only at DeepSeek V3's own size, which no small model has."""
    model = deployment.model
    if (model.count("n_routed_experts"), model.count("n_shared_experts")) != (FUSED_ROUTED_EXPERTS, 1):
        return False
    schemes = {weight.module: weight.scheme for weight, _ in deployment.weights}
    for module, shared in schemes.items():
        routed = schemes.get(module.replace(".shared_experts.", ".experts.0."), shared)
        # It sees in these layouts' lists that only one of the two is quantized.
        is_noticed = deployment.layout != FP8 and None in (shared, routed)
        if shared != routed and not is_noticed:
            return True
    return False


@WEIGHT_RULES.fails(
    QUANTIZED,
    "{layer} does not split {ranks} ways in whole blocks of {scheme}; use fewer ranks or smaller blocks.",
    KNOWN.ran,
)
def _cut_blocks(group: WeightGroup) -> str | None:
    return shapes.first_cut(KNOWN.layers, group)


@WEIGHT_RULES.fails(
    [CT], "Its Marlin kernel has no tile for the sides of {layer} in {scheme}; use fp8-token.", KNOWN.ran
)
def _untiled_integers(group: WeightGroup) -> str | None:
    if group.part == EXPERTS or not _is_weight_only_integers(group):
        return None

    def has_no_tile(layer: LayerShape) -> bool:
        inputs = shapes.inputs_on_rank(KNOWN.layers, group, layer)
        outputs = shapes.outputs_on_rank(KNOWN.layers, group, layer)
        padded_outputs = outputs + -outputs % SHORT_SIDE
        has_long_side = inputs % LONG_SIDE == 0 or padded_outputs % LONG_SIDE == 0
        return inputs % SHORT_SIDE != 0 or not has_long_side

    return group.first_layer(has_no_tile)


@WEIGHT_RULES.fails(
    [CT], "Its Marlin kernel has no tile for the sides of {layer} in nvfp4; use --layout modelopt.", KNOWN.ran
)
def _untiled_nvfp4_experts(group: WeightGroup) -> str | None:
    """The hidden size must divide by the long side, and each rank's part of an expert by the short one."""
    if not (group.is_separate_experts and group.scheme == NVFP4 and group.activations == "none"):
        return None

    def has_no_tile(layer: LayerShape) -> bool:
        inner_size = shapes.inputs_on_rank(KNOWN.layers, group, layer)
        return layer.leaf in shapes.INPUT_SPLIT and bool(layer.rows % LONG_SIDE or inner_size % SHORT_SIDE)

    return group.first_layer(has_no_tile)


@WEIGHT_RULES.fails(
    [CT], "It takes experts in {scheme} only if every layer is in packed integers; use nvfp4 for them.", KNOWN.ran
)
def _mixes_packed_experts(group: WeightGroup) -> bool:
    """For experts, it reads the config's overall format in place of their group's."""
    is_all_packed = group.deployment.quantization_config.get("format") == PACKED_FORMAT
    return group.part == EXPERTS and _is_weight_only_integers(group) and not is_all_packed


@WEIGHT_RULES.may_fail(
    [CT], "The rows of {layer} do not fill its words of zero points; use a symmetric scheme.", NOT_RUN
)
def _cut_zero_points(group: WeightGroup) -> str | None:
    return shapes.first_with_cut_zero_points(KNOWN.layers, group)


def _is_weight_only_integers(group: WeightGroup) -> bool:
    return group.is_packed and group.scheme.element.is_integer and group.activations == "none"
