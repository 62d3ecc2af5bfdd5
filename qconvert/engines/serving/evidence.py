"""What the conformance run shows that an engine loads: on this architecture, with its kernels, and split over GPUs."""

from collections.abc import Iterator, Sequence

from qconvert.engines.conformance import (
    CACHE,
    SPLIT,
    STACKED,
    History,
    Signature,
    StorageForm,
    form_as_linear,
    reference_runs,
    signature_of,
)
from qconvert.engines.deployment import EXPERTS, Deployment, WeightGroup
from qconvert.engines.interface import COMFYUI, FP8, SERVED, Verdict
from qconvert.engines.kv_cache_evidence import has_our_cache
from qconvert.engines.ladder import UNQUANTIZED
from qconvert.engines.serving.built_model import built_model
from qconvert.engines.serving.knowledge import GPUS, Knowledge
from qconvert.engines.serving.layers import DRAFT
from qconvert.engines.shared_rules import DIVIDING_SCALES, UNDECLARED_SCALES
from qconvert.layouts.registry import DENSE
from qconvert.models.roles import Role
from qconvert.schemes.scheme import MXFP8, SCHEMES

RENAMED_SCHEMES = (SCHEMES["fp8-tensor"], MXFP8)  # Mistral 3 renames the scales of one, and MiniMax M3 of the other


def support(known: Knowledge, deployment: Deployment) -> Verdict:
    """Returns what runs have shown of checkpoints like this one."""
    ladder = known.ladder
    by_layout = _verdict_by_layout(known, deployment.layout)
    if by_layout:
        return by_layout
    model_class = deployment.model.class_name
    history = known.history(model_class)
    if history is None:
        if deployment.layout == DENSE and known.layers.status_of(model_class):
            return Verdict(known.name, True, UNQUANTIZED, known.read)
        return ladder.unknown("It has not been tried on this architecture")
    if deployment.layout == DENSE:
        return ladder.loads(UNQUANTIZED)
    objection = ladder.objection(history, signature_of(deployment))
    if objection:
        return objection
    reason = f"It loads on {_in_words(history.places)}"
    return _with_draft(known, deployment, reason) if deployment.model.has_draft else ladder.loads(f"{reason}.")


def _verdict_by_layout(known: Knowledge, layout: str) -> Verdict | None:
    """Returns the verdict on a layout in which it does not depend on the architecture."""
    if layout == COMFYUI:
        return known.ladder.fails("It does not read ComfyUI's markers; use --layout compressed-tensors.")
    if layout == "bare":
        return Verdict(known.name, False, UNDECLARED_SCALES, known.read)
    if layout == "gptqmodel-fp8":
        return Verdict(known.name, None, DIVIDING_SCALES, known.read)
    return None


def draft_signature_of(deployment: Deployment) -> Signature:
    """Returns what a run with the draft model records of a checkpoint. It `skips` if the draft layers are kept."""
    is_kept = not any(weight.scheme for weight, role in deployment.weights if role is Role.DRAFT)
    return signature_of(deployment)._replace(skips=is_kept)


def _with_draft(known: Knowledge, deployment: Deployment, main_reason: str) -> Verdict:
    """Returns the verdict on a checkpoint whose model loads, once the runs of its draft model are counted."""
    ladder = known.ladder
    history = known.history(deployment.model.class_name + DRAFT)
    signature = draft_signature_of(deployment)
    runs = [run for run in history.runs if run.signature.skips == signature.skips] if history else []
    for run in runs:
        if history and run.fails_at and run.signature == signature:
            reason = f"Its draft model fails in this form{{where}} ({run.problem}), so it cannot speculate."
            return ladder.fails_at(reason, run.fails_at, history.places)
    is_shown = history is not None and History(history.places, runs).supports(signature, history.places)
    if is_shown and built_model(known, deployment).knows_draft_layers:
        return ladder.loads(f"{main_reason}, with its draft model.")
    return ladder.loads(f"{main_reason}. Whether its draft model does is unknown; {ladder.advice}.")


def _in_words(gpus: Sequence[str]) -> str:
    *others, last = gpus
    return f"{', '.join(others)} and {last}" if others else last


def missing_kernels(known: Knowledge, deployment: Deployment) -> Iterator[Verdict]:
    """Yields an objection for each form of weight that the reference runs do not show it to have a kernel for.

    What fails on the plainest architectures fails on all but those that have been seen to load it.
    """
    layout = deployment.layout
    if layout not in SERVED:
        return
    history = known.history(deployment.model.class_name)
    signature = signature_of(deployment)
    loaded_forms = _loaded_forms(history, signature) if history else set()
    gpus = history.places if history else GPUS
    for group in deployment.groups:
        form = form_as_linear(group)
        if form in loaded_forms:
            continue
        weights = f"{form.scheme} experts" if form.part == EXPERTS else form.scheme
        # Stacks get the kernels that separate experts do.
        form = form._replace(family=form.family.removeprefix(STACKED))
        reference = reference_runs(known.results, form.part).get((layout, form))
        if reference is None or (history is None and _may_be_renamed(group)):
            yield known.ladder.unknown(f"It has not been tried with {weights} stored in this way")
            continue
        failing = [gpu for gpu in reference.fails_at if gpu in gpus]
        if failing:
            reason = f"It cannot load {weights} in this form{{where}}; {_least_change(known, layout, form)}."
            yield known.ladder.fails_at(reason, failing, gpus)
            # The runs of such a form are not recorded by architecture, so they show nothing more of the other GPUs.
            if deployment.model.has_draft or signature.mixes_schemes:
                yield known.ladder.untried()


def _loaded_forms(history: History, signature: Signature) -> set[StorageForm]:
    """Returns the forms in which an architecture has loaded, on every GPU, from checkpoints of this kind.

    An engine may have separate code for a mixed checkpoint, so such a run says nothing of one in a single scheme.
    """
    forms: set[StorageForm] = set()
    for run in history.runs:
        is_comparable = signature.mixes_schemes or not run.signature.mixes_schemes
        if is_comparable and run.signature.layout == signature.layout and not run.fails_at:
            forms |= run.signature.forms
    return forms


def _may_be_renamed(group: WeightGroup) -> bool:
    """Whether it has a kernel for this form, but other names for its scales, which some models' code translates."""
    return group.deployment.layout == FP8 and "weight_scale_inv" in group.tensors and group.scheme in RENAMED_SCHEMES


def _least_change(known: Knowledge, layout: str, form: StorageForm) -> str:
    """Returns advice that leads from a form to the nearest one that every GPU loads."""

    def distance(candidate: tuple[str, StorageForm]) -> tuple[bool, bool]:
        other_layout, other_form = candidate
        return other_layout != layout, other_form.activations == "static"

    for other_layout, other_form in sorted(_working_forms(known, form.part), key=distance):
        if other_form.scheme != form.scheme or _is_risky(other_form, form):
            continue
        if other_layout == layout:
            return f"use --activations {other_form.activations}"
        return f"use --layout {other_layout}"
    if form.family == "blocks":
        return "use fp8-block128"
    if form.family == "packed":
        return "use int8-group128" if "int8" in form.scheme else "use int4-group128"
    return "use fp8-token"


def _working_forms(known: Knowledge, part: str) -> Iterator[tuple[str, StorageForm]]:
    """Yields each layout and form that we can write, and that the reference runs loaded on every GPU."""
    for (layout, form), run in reference_runs(known.results, part).items():
        # In the fp8 layout, those with other tensors are vendors' forms, which no flag gives.
        is_ours = layout != FP8 or form.tensors.endswith("_inv")
        if is_ours and not run.fails_at:
            yield layout, form


def _is_risky(advised: StorageForm, present: StorageForm) -> bool:
    """Whether the advice would start to round inputs to integers or to 4 bits, which can ruin a model."""
    return present.activations == "none" and advised.activations != "none" and "fp8" not in advised.scheme


def tensor_parallel_failures(known: Knowledge, deployment: Deployment) -> Iterator[Verdict]:
    """Yields a failure where this architecture failed in this form over two GPUs, and a doubt if it was not tried.

    Runs on two ranks count for any number of ranks, since the rules on shapes check the rest.
    """
    model_class = deployment.model.class_name
    if deployment.ranks == 1 or not deployment.groups or known.history(model_class) is None:
        return
    untried = known.ladder.unknown("It has not been tried on this architecture in this form over GPUs")
    history = known.history(model_class + SPLIT)
    if history is None:
        yield untried
        return
    signature = signature_of(deployment)
    failures = [run for run in history.runs if run.fails_at]
    for run in failures:
        if signature.includes(run.signature):
            reason = f"It fails on this architecture in this form{{where}} when it is split ({run.problem})."
            yield known.ladder.fails_at(reason, run.fails_at, history.places)
    if failures and not history.supports(signature, history.places):
        yield untried


def cache_failures(known: Knowledge, deployment: Deployment) -> Iterator[Verdict]:
    """Yields a failure where our scales for the KV cache failed in this architecture, and a doubt if none was tried."""
    if deployment.layout not in SERVED or not has_our_cache(deployment):
        return
    history = known.history(deployment.model.class_name + CACHE)
    runs = [run for run in history.runs if run.signature.layout == deployment.layout] if history else []
    if history is None or not runs:
        yield known.ladder.unknown("It has not been tried on this architecture with scales for the KV cache")
        return
    for run in runs:
        if run.fails_at:
            reason = f"It fails on this architecture with an FP8 cache{{where}} ({run.problem})."
            yield known.ladder.fails_at(reason, run.fails_at, history.places)
