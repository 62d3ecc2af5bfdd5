"""Why transformers fails on a checkpoint. Where several rules apply, the first gives the reason."""

from qconvert.engines import kv_cache_evidence, shared_rules
from qconvert.engines.conformance import history_of
from qconvert.engines.deployment import Deployment, LayerShape, WeightGroup
from qconvert.engines.interface import CT, EVERY, FP8, NOT_RUN, TORCHAO, Rules
from qconvert.engines.transformers.evidence import RAN, READ, RESULTS, VERSION
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.models.census import Trait
from qconvert.models.model import Model
from qconvert.models.roles import Role
from qconvert.models.stacks import RUN_WITH_TORCHAO, Stacking
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2
from qconvert.schemes.scheme import MXFP4, NVFP4, ROW, TENSOR

RAN_EARLIER = "ran with transformers 5.21"

MODEL_RULES = Rules[Deployment]()
WEIGHT_RULES = Rules[WeightGroup]()


def _merges_experts(model: Model) -> bool:
    """Whether transformers merges experts into stacks, by code that knows few formats. It usually does."""
    if not model.expert_form:
        return bool(model.type) and not model.architecture
    return model.required_stacking not in (Stacking.TRANSPOSED, Stacking.ARIA)


def _is_merged(group: WeightGroup) -> bool:
    return group.is_separate_experts and _merges_experts(group.model)


def _has_packed(deployment: Deployment) -> bool:
    """Whether some layer has integer or FP4 codes."""
    elements = (group.scheme.element for group in deployment.groups)
    return any(element.is_integer or element == E2M1 for element in elements)


# Rules on the whole checkpoint.


@MODEL_RULES.fails(
    [CT], "It loses unquantized experts beside packed layers; quantize the experts too, or use an FP8 scheme.", RAN
)
def _loses_unquantized_experts(deployment: Deployment) -> bool:
    return None in deployment.expert_schemes and _merges_experts(deployment.model) and _has_packed(deployment)


@MODEL_RULES.fails([CT], "It decodes all experts by one scheme; give them the same.", RAN)
def _mixes_expert_schemes(deployment: Deployment) -> bool:
    return len(deployment.expert_schemes - {None}) > 1 and _merges_experts(deployment.model)


@MODEL_RULES.fails(
    [CT], "It loses unquantized layers that it rearranges on load, beside packed ones; use an FP8 scheme.", RAN
)
def _loses_rearranged_layers(deployment: Deployment) -> bool:
    return deployment.model.has(Trait.CONVERTS) and _has_packed(deployment)


@MODEL_RULES.fails([CT], "In this layout it takes Llama 4's experts only one by one; quantize them too.", RAN)
def _has_llama4_stacks(deployment: Deployment) -> bool:
    return deployment.has_stacks and deployment.model.type.startswith("llama4")


@MODEL_RULES.fails([CT], 'It gives NaN logits; set quantization_status to "compressed".', RAN)
def _is_frozen(deployment: Deployment) -> bool:
    return deployment.quantization_config.get("quantization_status") == "frozen"


@MODEL_RULES.may_fail([CT], "generate() calls the encoder before it is decoded; call the whole model once first.", RAN)
def _calls_encoder_early(deployment: Deployment) -> bool:
    return bool(deployment.model.config.get("is_encoder_decoder")) and not deployment.is_decoded_on_load


@MODEL_RULES.fails(EVERY, "It is a single-file diffusion model, which --layout comfyui suits.", READ)
def _is_denoiser(deployment: Deployment) -> bool:
    return deployment.model.is_denoiser


MODEL_RULES.append(shared_rules.needs_model_type(READ))
MODEL_RULES.append(shared_rules.needs_folder(READ))
MODEL_RULES.append(shared_rules.DEPARTS)
MODEL_RULES.append(shared_rules.REARRANGED)


@MODEL_RULES.fails([CT], "It finds no place for the KV cache's scales in this architecture; leave --kv-cache out.", RAN)
def _lacks_place_for_cache_scales(deployment: Deployment) -> bool:
    """It makes none where it decodes on load, nor in a layer that reads another's cache."""
    shares_cache = deployment.model.count("num_kv_shared_layers") is not None
    return kv_cache_evidence.has_our_cache(deployment) and (deployment.is_decoded_on_load or shares_cache)


@MODEL_RULES.may_fail([CT], kv_cache_evidence.UNTRIED, NOT_RUN)
def _has_untried_cache(deployment: Deployment) -> bool:
    return kv_cache_evidence.is_untried(deployment)


# Rules on experts.


@WEIGHT_RULES.fails(
    [CT, FP8], "It takes this architecture's experts only stacked; use fp8-token with --layout torchao.", RAN
)
def _needs_torchao_stacks(group: WeightGroup) -> bool:
    return _needs_stacks(group) and group.model.required_stacking in RUN_WITH_TORCHAO


@WEIGHT_RULES.fails([CT, FP8], "It takes this architecture's experts only stacked and unquantized; --skip them.", RAN)
def _needs_stacks(group: WeightGroup) -> bool:
    """Whether transformers has no way to read these experts one by one."""
    if group.model.type.startswith("llama4") and group.deployment.layout == CT:
        return False
    form = group.model.expert_form
    return group.is_separate_experts and form != "" and all(layer.leaf != form for layer in group.layers)


@WEIGHT_RULES.fails([CT], "It drops the global scales of NVFP4 experts; use mxfp4 or int4-group32.", RAN)
def _merges_nvfp4(group: WeightGroup) -> bool:
    return _is_merged(group) and group.scheme == NVFP4


@WEIGHT_RULES.fails([CT], "It cannot merge experts in {scheme}; use --layout fp8.", RAN)
def _merges_fp8_blocks(group: WeightGroup) -> bool:
    return _is_merged(group) and group.scheme.element == E4M3 and bool(group.scheme.block[1])


@WEIGHT_RULES.fails([CT], "It finds no place for the experts' input scales; leave --activations out.", RAN)
def _merges_input_scales(group: WeightGroup) -> bool:
    return _is_merged(group) and group.activations == "static"


@WEIGHT_RULES.fails([CT], "It merges int8 experts only if they are packed; use --activations none.", RAN)
def _merges_unpacked_integers(group: WeightGroup) -> bool:
    return _is_merged(group) and group.scheme.element.is_integer and not group.is_packed


@WEIGHT_RULES.fails([CT], "It cannot merge experts in {scheme}; use fp8-token, or a symmetric integer scheme.", RAN)
def _merges_another_scheme(group: WeightGroup) -> bool:
    """Its merging code decodes only symmetric integers, MXFP4, and FP8 with a scale for each tensor or row."""
    if not _is_merged(group):
        return False
    scheme = group.scheme
    if scheme.element.is_integer:
        return scheme.zero_point
    is_plain_fp8 = scheme.element.bits == 8 and scheme.block in (TENSOR, ROW)
    return scheme != MXFP4 and not is_plain_fp8


# Rules on layers that it rearranges, or that are no linear layers.


@WEIGHT_RULES.fails(
    [CT, FP8], "It rearranges this architecture's layers on load, and cannot with scales; use --layout dense.", RAN
)
def _refuses_scales(group: WeightGroup) -> bool:
    return group.model.has(Trait.REFUSES)


@WEIGHT_RULES.fails([CT], "It splits this architecture's layers on load, and cannot in {scheme}; use fp8-token.", RAN)
def _splits_tensors_wrongly(group: WeightGroup) -> bool:
    """It cuts all of a layer's tensors alike, which is right only if each has a row for each of the weight's."""
    if not group.model.has(Trait.SPLITS):
        return False
    has_rows = group.scheme.block[0] == 1 and not group.is_packed and group.activations != "static"
    return group.deployment.is_decoded_on_load or not has_rows


@WEIGHT_RULES.fails(
    [FP8], "It splits this architecture's layers on load, and cannot in this layout; use fp8-token.", RAN
)
def _splits_layers(group: WeightGroup) -> bool:
    return group.model.has(Trait.SPLITS)


@WEIGHT_RULES.fails(
    [CT, FP8],
    "It takes Conv1D layers such as {layer} in another form; use fp8-token with --target transformers alone.",
    RAN,
)
def _misread_conv1d(group: WeightGroup) -> str | None:
    """It needs every tensor of such a layer transposed, which a single scale already is."""
    deployment = group.deployment
    lies_right = deployment.conv1d_form is Conv1dForm.ALL or group.scheme.block == TENSOR
    is_decoded = deployment.is_decoded_on_load or deployment.layout == FP8
    if lies_right and is_decoded:
        return None
    return group.first_with_role(Role.CONV1D)


@WEIGHT_RULES.fails(
    [TORCHAO], "It multiplies by quantized stacks of experts only in FP8, with inputs as they are; use fp8-token.", RAN
)
def _lacks_product_of_stacks(group: WeightGroup) -> bool:
    """JetMoE alone takes its experts out of their stacks one at a time."""
    has_product = group.is_fp8 and group.activations == "none"
    return group.is_stacked_experts and not has_product and group.model.type != "jetmoe"


@WEIGHT_RULES.fails([CT], "It cannot load {layer} quantized; leave it unquantized.", RAN_EARLIER)
def _quantized_embedding(group: WeightGroup) -> str | None:
    return group.first_with_role(Role.EMBEDDING)


# Rules on when it decodes compressed-tensors: on load, or at the model's first call.


@WEIGHT_RULES.fails(
    [CT], "It reads this architecture's weights before it unpacks them; use one scheme throughout.", RAN
)
def _reads_packed_weights_early(group: WeightGroup) -> bool:
    if not group.is_packed or group.deployment.is_decoded_on_load:
        return False
    return group.model.has(Trait.INIT) and not _has_loaded_mixed_schemes(group.model)


def _has_loaded_mixed_schemes(model: Model) -> bool:
    """Whether a run with several packed schemes has loaded. Then only a tower has the trait INIT, to no effect."""
    history = history_of(RESULTS, model.type)
    if history is None:
        return False
    for run in history.runs:
        packed_schemes = {form.scheme for form in run.signature.forms if form.family == "packed"}
        if len(packed_schemes) > 1 and VERSION not in run.fails_at:
            return True
    return False


@WEIGHT_RULES.fails([CT], "It finds no place for input scales where it decodes on load; use --activations none.", RAN)
def _decodes_static_nvfp4(group: WeightGroup) -> bool:
    return group.scheme == NVFP4 and group.activations == "static" and group.deployment.is_decoded_on_load


@WEIGHT_RULES.fails([CT], "It casts E5M2 codes to E4M3 unless it decodes on load; use one scheme throughout.", RAN)
def _casts_e5m2(group: WeightGroup) -> bool:
    return group.scheme.element == E5M2 and not group.deployment.is_decoded_on_load


@WEIGHT_RULES.fails([CT], "It decodes {scheme} to BF16 only; load the model as bfloat16.", RAN)
def _decodes_to_another_dtype(group: WeightGroup) -> bool:
    if not group.scheme.scale_format or group.deployment.is_decoded_on_load:
        return False
    return group.model.format not in (None, BF16)


@WEIGHT_RULES.fails([CT], "It cannot round the inputs of {layer} in groups; use --activations none.", RAN)
def _ragged_inputs(group: WeightGroup) -> str | None:
    if group.is_fp8_block and group.activations != "none" and not group.deployment.is_decoded_on_load:
        return group.first_ragged()
    return None


# Rules on the fp8 layout.


@WEIGHT_RULES.may_fail([FP8], "It loads fbgemm checkpoints only on a GPU.", READ)
def _is_fbgemm(group: WeightGroup) -> bool:
    return "weight_scale" in group.tensors and group.scheme.block == ROW


@WEIGHT_RULES.fails([FP8], "It drops scales named weight_scale; use --layout compressed-tensors.", RAN_EARLIER)
def _has_misnamed_scales(group: WeightGroup) -> bool:
    return "weight_scale" in group.tensors and group.scheme.block != ROW


@WEIGHT_RULES.fails([FP8], "Without an FP8 GPU it misreads the short last block of {layer}; use fp8-token.", RAN)
def _short_last_block(group: WeightGroup) -> str | None:
    height = group.scheme.block[0] or 1
    width = group.scheme.block[1] or 1

    def ends_short(layer: LayerShape) -> bool:
        has_short_rows = layer.rows > height and layer.rows % height != 0
        has_short_columns = layer.columns > width and layer.columns % width != 0
        return has_short_rows or has_short_columns

    return group.first_layer(ends_short)
