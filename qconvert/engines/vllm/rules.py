"""What vLLM loads. Its kernels, names and architectures come from generated tables, and the rest from rules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from qconvert.checkpoint.contents import WEIGHTS_KEY
from qconvert.engines import kv_cache_evidence
from qconvert.engines.conformance import (
    SPLIT,
    STACKED,
    Form,
    form_of,
    record_of,
    reference_runs,
    signature_of,
    version_of,
)
from qconvert.engines.deployment import EXPERTS, LINEAR, Case, Deployment
from qconvert.engines.interface import (
    COMFYUI,
    CT,
    DEPARTS,
    EVERY,
    FP8,
    NO_CONFIG,
    NOT_RUN,
    ONE_FILE,
    QUANTIZED,
    REARRANGED,
    SERVED,
    Rule,
    Verdict,
    ragged,
    with_role,
)
from qconvert.engines.vllm.built_model import built_model
from qconvert.engines.vllm.layers import REMOVED, status_of, vllm_model
from qconvert.engines.vllm.shapes import ends_inside_block, heads_split, heights, is_cut
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.compressed_tensors import NAMED_FORMATS, CompressedTensorsReader
from qconvert.layouts.registry import DENSE
from qconvert.models.model import NATIVE_MISTRAL
from qconvert.models.roles import Role
from qconvert.schemes.scheme import MXFP4, MXFP8, ROW, SCHEMES, TENSOR

NAME = "vllm"
_verdict = partial(Verdict, NAME)
GPUS = ("SM80", "SM90", "SM100")
RAN, READ = f"ran in the loader of vLLM {version_of(NAME)}", f"read in vLLM {version_of(NAME)}"
OTHER_LAYOUTS = {
    COMFYUI: _verdict(False, "It does not read ComfyUI's markers; use --layout compressed-tensors.", RAN),
    "bare": _verdict(False, "No config declares its scales; use --layout compressed-tensors.", READ),
    "gptqmodel-fp8": _verdict(None, "It multiplies FP8 by its scales, and these divide; use --layout fp8.", READ),
}
RENAMED_SCHEMES = (SCHEMES["fp8-tensor"], MXFP8)  # by Mistral 3 and by MiniMax M3
UNTRIED = "use verify --run vllm"


def _failure(reason: str, fails_at: Sequence[str], places: Sequence[str]) -> Verdict:
    """`reason` has `{where}` where the GPUs are named."""
    gpus = {gpu: gpu not in fails_at for gpu in places}
    if not any(gpus.values()):
        return _verdict(False, reason.replace("{where}", ""), RAN)
    return _verdict(False, reason.replace("{where}", f" on {' and '.join(fails_at)}"), RAN, gpus)


def _is_risky(advised: Form, own: Form) -> bool:
    """Whether the advice would start to round inputs to integers or to 4 bits, which can ruin a model."""
    return own.activations == "none" and advised.activations != "none" and "fp8" not in advised.scheme


def _fix(layout: str, form: Form) -> str:
    """The least change to a form that every GPU loads."""
    runs = reference_runs(NAME, form.part).items()
    # In the fp8 layout, those with other tensors are vendors' forms, which no flag gives.
    working = [key for key, run in runs if not run.fails_at and (key[0] != FP8 or key[1].tensors.endswith("_inv"))]
    for other_layout, other in sorted(working, key=lambda key: (key[0] != layout, key[1].activations == "static")):
        if other.scheme == form.scheme and not _is_risky(other, form):
            return (
                f"use --activations {other.activations}" if other_layout == layout else f"use --layout {other_layout}"
            )
    nearest = {"blocks": "fp8-block128", "packed": "int8-group128" if "int8" in form.scheme else "int4-group128"}
    return f"use {nearest.get(form.kin, 'fp8-token')}"


def _may_be_renamed(case: Case) -> bool:
    """Whether it has a kernel for this form, but other names for its scales, which some models' code translates."""
    return case.deployment.layout == FP8 and "weight_scale_inv" in case.tensors and case.scheme in RENAMED_SCHEMES


def _kernels(deployment: Deployment) -> Iterator[Verdict]:
    """What fails on the plainest architectures fails on all but those that have been seen to load it."""
    record = record_of(NAME, deployment.model.class_name)
    own = (run.signature for run in record.runs if not run.fails_at) if record else ()
    loaded = {form for signature in own if signature.layout == deployment.layout for form in signature.forms}
    places = record.places if record else GPUS
    for case in deployment.cases if deployment.layout in SERVED else ():
        form = form_of(case, EXPERTS if case.part == EXPERTS else LINEAR)
        if form in loaded:
            continue
        what = f"{form.scheme}{' experts' * (form.part == EXPERTS)}"
        form = form._replace(kin=form.kin.removeprefix(STACKED))  # stacks get the kernels that separate experts do
        run = reference_runs(NAME, form.part).get((deployment.layout, form))
        if run is None or (record is None and _may_be_renamed(case)):
            yield _verdict(None, f"It has not been tried with {what} stored in this way; {UNTRIED}.", NOT_RUN)
        elif fails_at := [gpu for gpu in run.fails_at if gpu in places]:
            yield _failure(
                f"It cannot load {what} in this form{{where}}; {_fix(deployment.layout, form)}.", fails_at, places
            )


def _unaligned_experts(deployment: Deployment) -> Iterator[Verdict]:
    """A model that builds its layers otherwise in this format has other kernels for it, which pad."""
    has_own = (built := vllm_model(deployment.model.class_name)) and NAMED_FORMATS[MXFP4] in built.exceptions
    for case in deployment.cases if deployment.layout == CT and not has_own else ():
        whole = replace(case, scheme=replace(case.scheme, block=(128, 128)))
        if case.experts and case.scheme == MXFP4 and (layer := ragged(whole) or whole.first(partial(is_cut, whole))):
            reason = f"Its MXFP4 kernel{{where}} needs the sides of {layer} to divide by 128 on each rank; use nvfp4."
            yield _failure(reason, ["SM100"], GPUS)


def _cache_kernels(deployment: Deployment) -> Iterator[Verdict]:
    if kv_cache_evidence.has_our_cache(deployment) and deployment.model.class_name in kv_cache_evidence.NEED_HOPPER:
        yield _failure("Its attention for this architecture takes no FP8 cache{where}.", ["SM80"], GPUS)


def _misnamed(deployment: Deployment) -> Iterator[Verdict]:
    for weight, role, layer in built_model(deployment).doubts if deployment.cases else ():
        if len(weight.shape) < 2:
            continue
        if layer is None:
            # In the other layouts, one entry of ours covers a whole tower, whatever its layers are called.
            if weight.scheme or role is Role.LINEAR or (role is Role.VISION and deployment.layout == FP8):
                yield _verdict(None, f"{weight.module} is a layer that it has not been tried with; {UNTRIED}.", NOT_RUN)
        elif layer.prefix is None:
            # Some models decode a sparse-attention indexer as they load it.
            loads = None if deployment.layout == FP8 and role is Role.SENSITIVE else False
            yield _verdict(loads, f"It builds {weight.module} unquantized whatever the config says; --skip it.", RAN)
        else:
            fault = "gives that another scheme" if weight.scheme else "does not skip that; list it by its whole name"
            reason = f"It looks {weight.module} up as {layer.prefix!r}, and the config {fault}."
            yield _verdict(False, reason, RAN)


def support(deployment: Deployment) -> Verdict:
    name, own = deployment.model.class_name, signature_of(deployment)
    record = record_of(NAME, name)
    if own.layout in OTHER_LAYOUTS:
        return OTHER_LAYOUTS[own.layout]
    if own.layout == DENSE and (record or status_of(name)):
        return _verdict(True, "It is not quantized, so it loads if the original does.", RAN if record else READ)
    if record is None:
        return _verdict(None, f"It has not been tried on this architecture; {UNTRIED}.", NOT_RUN)
    for run in record.failures_like(own):
        return _failure(
            f"It fails on this architecture in this form{{where}} ({run.problem}).", run.fails_at, record.places
        )
    if not record.supports(own, record.places):
        return _verdict(None, f"It has not been tried on this architecture in this form; {UNTRIED}.", NOT_RUN)
    *others, last = record.places
    return _verdict(True, f"It loads on {', '.join(others)}{' and ' * bool(others)}{last}.", RAN)


def _tensor_parallel(deployment: Deployment) -> Iterator[Verdict]:
    """Two ranks stand for any number, since the rules hold each number to the shapes."""
    if deployment.ranks == 1 or not deployment.cases or not record_of(NAME, deployment.model.class_name):
        return
    record, own = record_of(NAME, deployment.model.class_name + SPLIT), signature_of(deployment)
    failed = [run for run in record.runs if run.fails_at] if record else []
    for run in (run for run in failed if run.signature.layout == own.layout and run.signature.forms <= own.forms):
        assert record
        reason = f"It fails on this architecture in this form{{where}} when it is split ({run.problem})."
        yield _failure(reason, run.fails_at, record.places)
    if record is None or (failed and not record.supports(own, record.places)):
        yield _verdict(None, f"It has not been tried on this architecture in this form over GPUs; {UNTRIED}.", NOT_RUN)


def _unusual_inputs(deployment: Deployment) -> bool:
    """Whether the config rounds activations otherwise than those that were tried, which one word describes."""
    reader = deployment.reader
    groups = reader.groups if isinstance(reader, CompressedTensorsReader) else []
    has_experts = any(case.part == EXPERTS and case.scheme.block == TENSOR for case in deployment.cases)
    return any(group.has_unusual_inputs or (has_experts and group.mixes_tensor_and_token) for group in groups)


def _expects_fp4(case: Case) -> bool:
    is_deepseek = case.model.type.startswith("deepseek_v4")
    return is_deepseek and case.part == EXPERTS and case.is_fp8 and case.model.config.get("expert_dtype") != "fp8"


def _misses_reordering(case: Case) -> str | None:
    """From Mistral's own format, it reorders the rows of queries and keys, but only in tensors of Mistral's names."""
    by_row = (
        case.model.class_name == NATIVE_MISTRAL and case.scheme.block[0] == 1 and "qscale_weight" not in case.tensors
    )
    return case.first(lambda layer: by_row and layer.leaf in ("wq", "wk"))


def _misses_zero_points(case: Case) -> str | None:
    """For Llama 4, it reorders the rows of queries and keys, in their codes and their scales alone."""
    is_affected = case.model.type.startswith("llama4") and case.scheme.zero_point
    return case.first(lambda layer: is_affected and layer.role is Role.LINEAR and layer.leaf in ("q_proj", "k_proj"))


def _misreads_conv1d(case: Case) -> object:
    """Of a Conv1D layer's tensors it transposes only the one named `weight`. A single scale lies either way round."""
    lies_right = case.deployment.conv1d_form is Conv1dForm.WEIGHT or (case.scheme.block == TENSOR and not case.packed)
    return not lies_right and with_role(Role.CONV1D)(case)


def _is_outside(deployment: Deployment) -> bool:
    return bool(deployment.model.config.get("is_encoder_decoder")) and not status_of(deployment.model.class_name)


# fmt: off
WEIGHT_RULES: tuple[Rule[Case], ...] = (
        Rule(SERVED, _misreads_conv1d, False,
             "It transposes {layer} but not its scales; quantize the original with --target vllm.", RAN),
        Rule(SERVED, _misses_reordering, False,
             "It reorders the rows of {layer} but not their scales; use fp8-tensor, or --skip '*.wq'.", RAN),
        Rule((CT,), _misses_zero_points, False,
             "It reorders the rows of {layer} but not their zero points; use a symmetric scheme.", RAN),
        Rule((FP8,), _expects_fp4, False, 'It builds FP4 experts unless the config\'s expert_dtype is "fp8".', RAN),
        Rule(SERVED, lambda c: c.is_fp8_block and c.first(lambda layer: ends_inside_block(c, layer)), False,
             "It fuses {layer}, whose rows do not divide by 128; use fp8-token.", RAN),
        Rule(SERVED, lambda c: c.is_fp8_block and c.first(lambda layer: not heights(c.model, layer)), None,
             "It cuts {layer} into parts whose sizes are unknown; use fp8-token.", NOT_RUN),
        Rule(SERVED, lambda c: c.is_fp8_block and c.activations != "none" and ragged(c), False,
             "Its kernels need the inputs of {layer} to divide by 128; use fp8-token.", READ),
        Rule(SERVED, lambda c: c.is_fp8_block and ragged(c), None,
             "Only padding in its Marlin kernel might fit the inputs of {layer}; use fp8-token.", READ),
        Rule((FP8,), lambda c: c.experts and c.is_fp8_block and c.first(lambda layer: is_cut(c, layer)), None,
             "Split {ranks} ways, {layer} needs finer blocks, which few of its kernels take; use fewer ranks.", READ),
        Rule(QUANTIZED,
             lambda c: not (c.experts and "weight_scale_inv" in c.tensors) and c.first(lambda at: is_cut(c, at)), False,
             "{layer} does not split {ranks} ways in whole blocks of {scheme}; use fewer ranks or smaller blocks.",
             RAN),
        Rule((CT,),
             lambda c: c.experts and c.scheme.block == ROW and c.packed and (c.model.count("hidden_size") or 0) % 128,
             False, "Packed experts need a hidden size that divides by 128; use fp8-token.", RAN),
    )
MODEL_RULES: tuple[Rule[Deployment], ...] = (
        Rule(EVERY, lambda s: s.model.is_denoiser, False, "It does not run diffusion models.", READ),
        Rule(EVERY, lambda s: not s.model.config, False, NO_CONFIG, READ),
        Rule(EVERY, lambda s: s.one_file, False, ONE_FILE, READ),
        Rule(EVERY, lambda s: status_of(s.model.class_name) == REMOVED, False,
             "It no longer has this architecture, quantized or not.", RAN),
        Rule(EVERY, _is_outside, False, "It has no code for this encoder-decoder, quantized or not.", RAN),
        Rule(EVERY, lambda s: not heads_split(s.model, s.ranks), False,
             "The attention heads do not split {ranks} ways; use another --tensor-parallel.", RAN),
        Rule(EVERY, lambda s: s.model.config.get(WEIGHTS_KEY), None,
             "It does not read the config's transformers_weights, and may take other files.", READ),
        Rule(("mlx",), lambda _: True, False, "It does not read MLX's layout; use --target vllm.", READ),
        Rule(SERVED, lambda s: s.model.type.startswith("llama4") and s.stacks and s.expert_schemes, False,
             "It cannot load stacked experts beside separate ones; quantize the original with --target vllm.", RAN),
        DEPARTS,
        REARRANGED,
        Rule(SERVED, kv_cache_evidence.is_untried, None, kv_cache_evidence.UNTRIED, NOT_RUN),
        Rule((CT,), _unusual_inputs, None, "It has not been tried with activations that are rounded so.", NOT_RUN),
    )
CHECKS = (_kernels, _misnamed, _unaligned_experts, _cache_kernels, _tensor_parallel)
# fmt: on
