"""Why SGLang fails on a checkpoint. Where several rules apply, the first gives the reason."""

from qconvert.engines.deployment import Deployment, WeightGroup
from qconvert.engines.interface import FP8, QUANTIZED, SERVED
from qconvert.engines.serving import rules, shapes
from qconvert.engines.sglang.known import KNOWN

FUSED_ROUTED_EXPERTS = 256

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
