"""What transformers loads. Rules say why it fails, and only a run's results say that it loads."""

from collections.abc import Iterator
from functools import partial

from qconvert.engines import kv_cache_evidence
from qconvert.engines.conformance import Signature, form_of, record_of, reference_runs, version_of
from qconvert.engines.deployment import EXPERTS, LINEAR, Case, Deployment
from qconvert.engines.interface import (
    COMFYUI,
    CT,
    DEPARTS,
    EVERY,
    FP8,
    MODELOPT,
    NO_CONFIG,
    NOT_RUN,
    ONE_FILE,
    REARRANGED,
    TORCHAO,
    Rule,
    Verdict,
    ragged,
    with_role,
)
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.layouts.registry import DENSE
from qconvert.models.census import Trait
from qconvert.models.model import Model
from qconvert.models.names import experts_of
from qconvert.models.roles import Role
from qconvert.models.stacks import RUN_WITH_TORCHAO, Stacking
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2
from qconvert.schemes.scheme import MXFP4, NVFP4, ROW, TENSOR, Scheme
from qconvert.weights.weight import Weight

NAME = "transformers"
_verdict = partial(Verdict, NAME)
VERSION = version_of(NAME)
RAN, READ = f"ran with transformers {VERSION}", f"read in transformers {VERSION}"
RAN_EARLIER = "ran with transformers 5.21"
OTHER_LAYOUTS = {
    MODELOPT: _verdict(False, "It drops ModelOpt's scales; use --layout compressed-tensors.", RAN),
    COMFYUI: _verdict(False, "It drops ComfyUI's scales; use --layout compressed-tensors.", RAN),
    "gptq": _verdict(None, "It needs the gptqmodel package, and a kernel for these bits.", READ),
    "awq": _verdict(None, "It needs the gptqmodel package, and a kernel for these bits.", READ),
    "auto-round": _verdict(None, "It needs the auto-round package.", READ),
    "gptqmodel-fp8": _verdict(None, "It multiplies FP8 by its scales, and these divide; use --layout fp8.", READ),
    "quark": _verdict(None, "It needs the amd-quark package.", READ),
    "mlx": _verdict(False, "It does not read MLX's layout; use --target transformers.", RAN),
    "bitsandbytes": _verdict(None, "It needs the bitsandbytes package.", READ),
    "bare": _verdict(False, "No config declares its scales; use --layout compressed-tensors.", READ),
}
LOADS = {
    CT: "It loads, with the compressed-tensors package",
    FP8: "It loads, and without an FP8 GPU it is dequantized",
    "gpt-oss": "It loads, and without Triton kernels it is dequantized",
}


def _merges_experts(model: Model) -> bool:
    """Whether transformers merges experts into stacks, by code that knows few formats. It usually does."""
    if not model.expert_form:
        return bool(model.type) and not model.architecture
    return model.required_stacking not in (Stacking.TRANSPOSED, Stacking.ARIA)


def _merged(case: Case) -> bool:
    return case.experts and _merges_experts(case.model)


def _needs_stacks(case: Case) -> bool:
    """Whether transformers has no way to read these experts one by one."""
    if case.model.type.startswith("llama4") and case.deployment.layout == CT:
        return False
    form = case.model.expert_form
    return case.experts and form != "" and all(layer.leaf != form for layer in case.layers)


def _misreads_conv1d(case: Case) -> object:
    """It needs every tensor of such a layer transposed, which a single scale already is."""
    deployment = case.deployment
    lies_right = deployment.conv1d_form is Conv1dForm.ALL or case.scheme.block == TENSOR
    is_decoded = deployment.decoded or deployment.layout == FP8
    return not (lies_right and is_decoded) and with_role(Role.CONV1D)(case)


def _lacks_product_of_stacks(case: Case) -> bool:
    """JetMoE alone takes its experts out of their stacks one at a time."""
    is_run = case.is_fp8 and case.activations == "none"
    return case.stacked and not is_run and case.model.type != "jetmoe"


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


def _reads_weights_early(model: Model) -> bool:
    """A tower inside the model may have that trait, to no effect. Then a run with mixed schemes has loaded."""
    record = record_of(NAME, model.type)
    loaded = (run.signature for run in record.runs if VERSION not in run.fails_at) if record else ()
    is_shown = any(len({form.scheme for form in each.forms if form.kin == "packed"}) > 1 for each in loaded)
    return model.has(Trait.INIT) and not is_shown


def _has_packed(deployment: Deployment) -> bool:
    return any(case.scheme.element.is_integer or case.scheme.element == E2M1 for case in deployment.cases)


def _lacks_place_for_cache_scales(deployment: Deployment) -> bool:
    """It makes none where it decodes on load, nor in a layer that reads another's cache."""
    shares_cache = deployment.model.count("num_kv_shared_layers") is not None
    return kv_cache_evidence.has_our_cache(deployment) and (deployment.decoded or shares_cache)


def is_described(deployment: Deployment, weight: Weight) -> bool | None:
    """Whether a compressed-tensors config fits this layer under transformers' name for it. None if that is unknown."""
    reader, model = deployment.reader, deployment.model
    if not isinstance(reader, CompressedTensorsReader) or not model.architecture or experts_of(weight.name):
        return None
    name = model.transformers_name(weight.module)
    if name is None:
        return None
    group = reader.group_named(name)
    return group.describes(weight.scheme) if group else weight.scheme is None


def misnamed(deployment: Deployment) -> Iterator[Verdict]:
    """A model that is decoded on load is built unquantized, so its names do not matter."""
    for weight, _ in () if deployment.decoded else deployment.weights:
        if is_described(deployment, weight) is False:
            name = deployment.model.transformers_name(weight.module)
            fix = "in that scheme's targets" if weight.scheme else "under ignore"
            yield _verdict(False, f"It calls {weight.module} {name}, which the config misses; list that {fix}.", RAN)
            return


def signature_of(deployment: Deployment) -> Signature:
    """Heads and towers are linear layers like any other here."""
    forms = (form_of(case, EXPERTS if case.part == EXPERTS else LINEAR) for case in deployment.cases)
    return Signature(deployment.layout, frozenset(forms), deployment.skips)


def _with_torchao(model: Model, own: Signature) -> Verdict:
    record, ran = record_of(TORCHAO, model.type), f"{RAN} and torchao {version_of(TORCHAO)}"
    for run in record.failures_like(own) if record else ():
        return _verdict(False, f"It fails on this architecture in this form ({run.problem}).", ran)
    if record and record.supports(own, record.places):
        return _verdict(True, "It loads, with the torchao package.", ran)
    return _verdict(None, "It has not been tried on this architecture in this form; use verify --run.", NOT_RUN)


def support(deployment: Deployment) -> Verdict:
    model, own = deployment.model, signature_of(deployment)
    if own.layout == DENSE:
        return _verdict(True, "It is not quantized, so it loads if the original does.", RAN)
    if own.layout == TORCHAO:
        return _with_torchao(model, own)
    if own.layout not in LOADS:
        return OTHER_LAYOUTS.get(own.layout, _verdict(None, f"Nothing is known of the {own.layout} layout.", NOT_RUN))
    record = record_of(NAME, model.type)
    for run in record.failures_like(own) if record else ():
        if VERSION in run.fails_at:
            return _verdict(False, f"It fails on this architecture in this form ({run.problem}).", RAN)
    if record is None or not record.supports(own, [VERSION]):
        return _verdict(None, "It has not been tried on this architecture in this form; use verify --run.", NOT_RUN)
    untried = own.forms.difference(*(run.signature.forms for run in record.runs))
    references = [reference_runs(NAME, form.part).get((own.layout, form)) for form in untried]
    if not all(run and VERSION not in run.fails_at for run in references):
        return _verdict(None, "It is not known to load weights that are stored in this way; use verify --run.", NOT_RUN)
    oldest = record.places[0]
    holds = record.supports(own, [oldest]) and not any(run and run.fails_at for run in references)
    holds = holds and not kv_cache_evidence.has_our_cache(deployment)
    return _verdict(True, f"{LOADS[own.layout]}, from version {oldest if holds else VERSION}.", RAN)


# fmt: off
WEIGHT_RULES: tuple[Rule[Case], ...] = (
        Rule((CT, FP8), lambda c: _needs_stacks(c) and c.model.required_stacking in RUN_WITH_TORCHAO, False,
             "It takes this architecture's experts only stacked; use fp8-token with --layout torchao.", RAN),
        Rule((CT, FP8), _needs_stacks, False,
             "It takes this architecture's experts only stacked and unquantized; --skip them.", RAN),
        Rule((CT,), lambda c: _merged(c) and c.scheme == NVFP4, False,
             "It drops the global scales of NVFP4 experts; use mxfp4 or int4-group32.", RAN),
        Rule((CT,), lambda c: _merged(c) and c.scheme.element == E4M3 and c.scheme.block[1], False,
             "It cannot merge experts in {scheme}; use --layout fp8.", RAN),
        Rule((CT,), lambda c: _merged(c) and c.activations == "static", False,
             "It finds no place for the experts' input scales; leave --activations out.", RAN),
        Rule((CT,), lambda c: _merged(c) and c.scheme.element.is_integer and not c.packed, False,
             "It merges int8 experts only if they are packed; use --activations none.", RAN),
        Rule((CT,), lambda c: _merged(c) and not _mergeable(c.scheme), False,
             "It cannot merge experts in {scheme}; use fp8-token, or a symmetric integer scheme.", RAN),
        Rule((CT, FP8), lambda c: c.model.has(Trait.REFUSES), False,
             "It rearranges this architecture's layers on load, and cannot with scales; use --layout dense.", RAN),
        Rule((CT,), lambda c: c.model.has(Trait.SPLITS) and (c.deployment.decoded or not _splits_by_rows(c)), False,
             "It splits this architecture's layers on load, and cannot in {scheme}; use fp8-token.", RAN),
        Rule((FP8,), lambda c: c.model.has(Trait.SPLITS), False,
             "It splits this architecture's layers on load, and cannot in this layout; use fp8-token.", RAN),
        Rule((CT, FP8), _misreads_conv1d, False,
             "It takes Conv1D layers such as {layer} in another form; use fp8-token with --target transformers alone.",
             RAN),
        Rule((TORCHAO,), _lacks_product_of_stacks, False,
             "It multiplies by quantized stacks of experts only in FP8, with inputs as they are; use fp8-token.", RAN),
        Rule((CT,), with_role(Role.EMBEDDING), False,
             "It cannot load {layer} quantized; leave it unquantized.", RAN_EARLIER),
        Rule((CT,), lambda c: c.packed and not c.deployment.decoded and _reads_weights_early(c.model), False,
             "It reads this architecture's weights before it unpacks them; use one scheme throughout.", RAN),
        Rule((CT,), lambda c: c.scheme == NVFP4 and c.activations == "static" and c.deployment.decoded, False,
             "It finds no place for input scales where it decodes on load; use --activations none.", RAN),
        Rule((CT,), lambda c: c.scheme.element == E5M2 and not c.deployment.decoded, False,
             "It casts E5M2 codes to E4M3 unless it decodes on load; use one scheme throughout.", RAN),
        Rule((CT,), lambda c: c.scheme.scale_format and c.model.format not in (None, BF16) and not c.deployment.decoded,
             False, "It decodes {scheme} to BF16 only; load the model as bfloat16.", RAN),
        Rule((CT,), lambda c: c.is_fp8_block and c.activations != "none" and not c.deployment.decoded and ragged(c),
             False, "It cannot round the inputs of {layer} in groups; use --activations none.", RAN),
        Rule((FP8,), lambda c: "weight_scale" in c.tensors and c.scheme.block == ROW, None,
             "It loads fbgemm checkpoints only on a GPU.", READ),
        Rule((FP8,), lambda c: "weight_scale" in c.tensors and c.scheme.block != ROW, False,
             "It drops scales named weight_scale; use --layout compressed-tensors.", RAN_EARLIER),
        Rule((FP8,), _short_block, False,
             "Without an FP8 GPU it misreads the short last block of {layer}; use fp8-token.", RAN),
    )
MODEL_RULES: tuple[Rule[Deployment], ...] = (
        Rule((CT,), lambda s: None in s.expert_schemes and _merges_experts(s.model) and _has_packed(s), False,
             "It loses unquantized experts beside packed layers; quantize the experts too, or use an FP8 scheme.", RAN),
        Rule((CT,), lambda s: len(s.expert_schemes - {None}) > 1 and _merges_experts(s.model), False,
             "It decodes all experts by one scheme; give them the same.", RAN),
        Rule((CT,), lambda s: s.model.has(Trait.CONVERTS) and _has_packed(s), False,
             "It loses unquantized layers that it rearranges on load, beside packed ones; use an FP8 scheme.", RAN),
        Rule((CT,), lambda s: s.stacks and s.model.type.startswith("llama4"), False,
             "In this layout it takes Llama 4's experts only one by one; quantize them too.", RAN),
        Rule((CT,), lambda s: s.config.get("quantization_status") == "frozen", False,
             'It gives NaN logits; set quantization_status to "compressed".', RAN),
        Rule((CT,), lambda s: s.model.config.get("is_encoder_decoder") and not s.decoded, None,
             "generate() calls the encoder before it is decoded; call the whole model once first.", RAN),
        Rule(EVERY, lambda s: s.model.is_denoiser, False,
             "It is a single-file diffusion model, which --layout comfyui suits.", READ),
        Rule(EVERY, lambda s: not s.model.type, False, NO_CONFIG, READ),
        Rule(EVERY, lambda s: s.one_file, False, ONE_FILE, READ),
        DEPARTS,
        REARRANGED,
        Rule((CT,), _lacks_place_for_cache_scales, False,
             "It finds no place for the KV cache's scales in this architecture; leave --kv-cache out.", RAN),
        Rule((CT,), kv_cache_evidence.is_untried, None, kv_cache_evidence.UNTRIED, NOT_RUN),
    )
# fmt: on
