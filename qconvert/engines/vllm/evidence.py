"""What the conformance run shows that vLLM loads: on this architecture, with its kernels, and split over GPUs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from qconvert.engines.conformance import (
    SPLIT,
    STACKED,
    History,
    StorageForm,
    form_as_linear,
    history_of,
    reference_runs,
    signature_of,
    version_of,
)
from qconvert.engines.deployment import EXPERTS, Deployment, WeightGroup
from qconvert.engines.interface import COMFYUI, FP8, SERVED, Verdict
from qconvert.engines.ladder import UNQUANTIZED, Ladder
from qconvert.engines.shared_rules import DIVIDING_SCALES, UNDECLARED_SCALES
from qconvert.engines.vllm.layers import status_of
from qconvert.layouts.registry import DENSE
from qconvert.schemes.scheme import MXFP8, SCHEMES

NAME = "vllm"
RESULTS = Path(__file__).with_name("results.tsv")
GPUS = ("SM80", "SM90", "SM100")
RAN = f"ran in the loader of vLLM {version_of(RESULTS)}"
READ = f"read in vLLM {version_of(RESULTS)}"
LADDER = Ladder(NAME, RAN, advice="use verify --run vllm")

# The layouts whose verdict does not depend on the architecture.
FIXED_VERDICTS = {
    COMFYUI: LADDER.fails("It does not read ComfyUI's markers; use --layout compressed-tensors."),
    "bare": Verdict(NAME, False, UNDECLARED_SCALES, READ),
    "gptqmodel-fp8": Verdict(NAME, None, DIVIDING_SCALES, READ),
}
RENAMED_SCHEMES = (SCHEMES["fp8-tensor"], MXFP8)  # Mistral 3 renames the scales of one, and MiniMax M3 of the other


def support(deployment: Deployment) -> Verdict:
    """Returns what runs have shown of checkpoints like this one."""
    if deployment.layout in FIXED_VERDICTS:
        return FIXED_VERDICTS[deployment.layout]
    model_class = deployment.model.class_name
    history = history_of(RESULTS, model_class)
    if history is None:
        if deployment.layout == DENSE and status_of(model_class):
            return Verdict(NAME, True, UNQUANTIZED, READ)
        return LADDER.unknown("It has not been tried on this architecture")
    if deployment.layout == DENSE:
        return LADDER.loads(UNQUANTIZED)
    objection = LADDER.objection(history, signature_of(deployment))
    return objection or LADDER.loads(f"It loads on {_in_words(history.places)}.")


def _in_words(gpus: Sequence[str]) -> str:
    *others, last = gpus
    return f"{', '.join(others)} and {last}" if others else last


def missing_kernels(deployment: Deployment) -> Iterator[Verdict]:
    """Yields an objection for each form of weight that the reference runs do not show it to have a kernel for.

    What fails on the plainest architectures fails on all but those that have been seen to load it.
    """
    layout = deployment.layout
    if layout not in SERVED:
        return
    history = history_of(RESULTS, deployment.model.class_name)
    loaded_forms = _loaded_forms(history, layout) if history else set()
    gpus = history.places if history else GPUS
    for group in deployment.groups:
        form = form_as_linear(group)
        if form in loaded_forms:
            continue
        weights = f"{form.scheme} experts" if form.part == EXPERTS else form.scheme
        # Stacks get the kernels that separate experts do.
        form = form._replace(family=form.family.removeprefix(STACKED))
        reference = reference_runs(RESULTS, form.part).get((layout, form))
        if reference is None or (history is None and _may_be_renamed(group)):
            yield LADDER.unknown(f"It has not been tried with {weights} stored in this way")
            continue
        failing = [gpu for gpu in reference.fails_at if gpu in gpus]
        if failing:
            reason = f"It cannot load {weights} in this form{{where}}; {_least_change(layout, form)}."
            yield LADDER.fails_at(reason, failing, gpus)


def _loaded_forms(history: History, layout: str) -> set[StorageForm]:
    """Returns the forms in which an architecture has loaded from this layout, on every GPU."""
    forms: set[StorageForm] = set()
    for run in history.runs:
        if run.signature.layout == layout and not run.fails_at:
            forms |= run.signature.forms
    return forms


def _may_be_renamed(group: WeightGroup) -> bool:
    """Whether it has a kernel for this form, but other names for its scales, which some models' code translates."""
    return group.deployment.layout == FP8 and "weight_scale_inv" in group.tensors and group.scheme in RENAMED_SCHEMES


def _least_change(layout: str, form: StorageForm) -> str:
    """Returns advice that leads from a form to the nearest one that every GPU loads."""

    def distance(candidate: tuple[str, StorageForm]) -> tuple[bool, bool]:
        other_layout, other_form = candidate
        return other_layout != layout, other_form.activations == "static"

    for other_layout, other_form in sorted(_working_forms(form.part), key=distance):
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


def _working_forms(part: str) -> Iterator[tuple[str, StorageForm]]:
    """Yields each layout and form that we can write, and that the reference runs loaded on every GPU."""
    for (layout, form), run in reference_runs(RESULTS, part).items():
        # In the fp8 layout, those with other tensors are vendors' forms, which no flag gives.
        is_ours = layout != FP8 or form.tensors.endswith("_inv")
        if is_ours and not run.fails_at:
            yield layout, form


def _is_risky(advised: StorageForm, present: StorageForm) -> bool:
    """Whether the advice would start to round inputs to integers or to 4 bits, which can ruin a model."""
    return present.activations == "none" and advised.activations != "none" and "fp8" not in advised.scheme


def tensor_parallel_failures(deployment: Deployment) -> Iterator[Verdict]:
    """Yields a failure where this architecture failed in this form over two GPUs, and a doubt if it was not tried.

    Runs on two ranks count for any number of ranks, since the rules on shapes check the rest.
    """
    model_class = deployment.model.class_name
    if deployment.ranks == 1 or not deployment.groups or history_of(RESULTS, model_class) is None:
        return
    untried = LADDER.unknown("It has not been tried on this architecture in this form over GPUs")
    history = history_of(RESULTS, model_class + SPLIT)
    if history is None:
        yield untried
        return
    signature = signature_of(deployment)
    failures = [run for run in history.runs if run.fails_at]
    for run in failures:
        if signature.includes(run.signature):
            reason = f"It fails on this architecture in this form{{where}} when it is split ({run.problem})."
            yield LADDER.fails_at(reason, run.fails_at, history.places)
    if failures and not history.supports(signature, history.places):
        yield untried
