"""What the conformance run shows that transformers loads. Only its results can say yes."""

from pathlib import Path

from qconvert.engines import kv_cache_evidence
from qconvert.engines.conformance import (
    History,
    Run,
    Signature,
    form_as_linear,
    history_of,
    reference_runs,
    version_of,
)
from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import COMFYUI, CT, FP8, MODELOPT, NOT_RUN, TORCHAO, Verdict
from qconvert.engines.ladder import UNQUANTIZED, Ladder
from qconvert.engines.shared_rules import DIVIDING_SCALES, UNDECLARED_SCALES
from qconvert.layouts.registry import DENSE

NAME = "transformers"
RESULTS = Path(__file__).with_name("results.tsv")
TORCHAO_RESULTS = Path(__file__).with_name("torchao_results.tsv")
VERSION = version_of(RESULTS)
RAN = f"ran with transformers {VERSION}"
READ = f"read in transformers {VERSION}"
LADDER = Ladder(NAME, RAN, advice="use verify --run")

# The layouts whose verdict does not depend on the architecture.
FIXED_VERDICTS = {
    MODELOPT: LADDER.fails("It drops ModelOpt's scales; use --layout compressed-tensors."),
    COMFYUI: LADDER.fails("It drops ComfyUI's scales; use --layout compressed-tensors."),
    "gptq": Verdict(NAME, None, "It needs the gptqmodel package, and a kernel for these bits.", READ),
    "awq": Verdict(NAME, None, "It needs the gptqmodel package, and a kernel for these bits.", READ),
    "auto-round": Verdict(NAME, None, "It needs the auto-round package.", READ),
    "gptqmodel-fp8": Verdict(NAME, None, DIVIDING_SCALES, READ),
    "quark": Verdict(NAME, None, "It needs the amd-quark package.", READ),
    "mlx": LADDER.fails("It does not read MLX's layout; use --target transformers."),
    "bitsandbytes": Verdict(NAME, None, "It needs the bitsandbytes package.", READ),
    "bare": Verdict(NAME, False, UNDECLARED_SCALES, READ),
}
# The layouts of its table of results, each with how it loads them.
HOW_IT_LOADS = {
    CT: "It loads, with the compressed-tensors package",
    FP8: "It loads, and without an FP8 GPU it is dequantized",
    "gpt-oss": "It loads, and without Triton kernels it is dequantized",
}


def signature_of(deployment: Deployment) -> Signature:
    """Returns what a run in transformers records. To it, heads and towers are linear layers like any other."""
    return Signature(deployment.layout, frozenset(map(form_as_linear, deployment.groups)), deployment.skips_layers)


def support(deployment: Deployment) -> Verdict:
    """Returns what runs have shown of checkpoints like this one."""
    layout = deployment.layout
    if layout == DENSE:
        return LADDER.loads(UNQUANTIZED)
    if layout == TORCHAO:
        return _with_torchao(deployment)
    if layout in HOW_IT_LOADS:
        return _from_results(deployment)
    if layout in FIXED_VERDICTS:
        return FIXED_VERDICTS[layout]
    return Verdict(NAME, None, f"Nothing is known of the {layout} layout.", NOT_RUN)


def _with_torchao(deployment: Deployment) -> Verdict:
    ladder = Ladder(NAME, f"{RAN} and torchao {version_of(TORCHAO_RESULTS)}", LADDER.advice)
    history = history_of(TORCHAO_RESULTS, deployment.model.type)
    return ladder.objection(history, signature_of(deployment)) or ladder.loads("It loads, with the torchao package.")


def _from_results(deployment: Deployment) -> Verdict:
    """Returns the verdict of the newest version that was run. A yes names the oldest version from which it holds."""
    history = history_of(RESULTS, deployment.model.type)
    if history is None:
        return LADDER.untried()
    signature = signature_of(deployment)
    objection = LADDER.objection(history, signature, places=[VERSION])
    if objection:
        return objection
    references = _references(history, signature)
    if references is None or any(VERSION in run.fails_at for run in references):
        return LADDER.unknown("It is not known to load weights that are stored in this way")
    oldest = history.places[0]
    holds_in_oldest = (
        history.supports(signature, [oldest])
        and not any(run.fails_at for run in references)
        and not kv_cache_evidence.has_our_cache(deployment)
    )
    version = oldest if holds_in_oldest else VERSION
    return LADDER.loads(f"{HOW_IT_LOADS[signature.layout]}, from version {version}.")


def _references(history: History, signature: Signature) -> list[Run] | None:
    """Returns the reference run of each form that this architecture has not been tried in. None if one has none."""
    untried = set(signature.forms)
    for run in history.runs:
        untried -= run.signature.forms
    references = []
    for form in untried:
        reference = reference_runs(RESULTS, form.part).get((signature.layout, form))
        if reference is None:
            return None
        references.append(reference)
    return references
