"""--baseline: whether a release is worse than an earlier one of the same model, by their two records."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from qconvert.checks import Checked
from qconvert.checks.baseline_logits import SAME_TEXT, Mismatch, error_of_difference, mismatch, model_run_of
from qconvert.checks.earlier_release import (
    EVERY_GPU,
    EarlierRelease,
    TensorRow,
    figures_of,
    loading_gpus,
    tensor_rows,
    transform_of,
)
from qconvert.engines import Verdict
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.inference.uncertainty import SIGNIFICANT_ERRORS
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import quantization_of
from qconvert.models.names import BLOCK

NOISE_FLOOR = 1e-6  # an error or a divergence below this is noise
LEAST_SIGNS_KEPT = 0.65  # unrelated weights agree in half of their signs
LAYERS_TOLERANCE = 0.02  # in the number of parameters that a model's layers hold
_TITLES = {"error": "relative error", "kl": "KL divergence", "cosine": "cosine distance", "size": "size in bytes"}
_FIGURES_OF_A_TEXT = ("kl", "cosine")  # these depend on the text that the model was run on
_MEND = "Use the earlier settings, raise --tolerance, or waive it if it is intended"
_BITS_PER_BYTE = 8
# A report with no `simulated` comes from a run in transformers, which rounds activations on any device only in these.
_LAYOUTS_THAT_TRANSFORMERS_SERVES = ("compressed-tensors", "torchao")


def check_baseline(
    earlier: EarlierRelease, summary: Json, rows: Sequence[Json], verdicts: Iterable[Verdict], config: Json
) -> Checked:
    """Finds each figure, tensor and engine in which a release is worse than its baseline, or cannot be compared."""
    tensors = tensor_rows(rows)
    if difference := _model_difference(earlier.tensors, tensors):
        problem = f"the baseline is of another model: {difference}"
        mend = "Give the report of an earlier release of this model"
        finding = Finding(FindingCode.NOT_COMPARED, "model", problem, "Its figures say nothing of this release", mend)
        return Checked([finding], f"against {earlier.name}")

    figures = figures_of(summary)
    mismatches = _mismatches(earlier, summary, figures, config)
    comparable = [figure for figure in earlier.figures if figure not in mismatches]
    findings: list[Finding] = []
    for figure in comparable:
        error = _standard_error(earlier, summary, figure)
        findings += _regression(earlier, figure, figure, earlier.figures[figure], figures[figure], error=error)

    change = _change_of_form(earlier, summary, tensors)
    for figure, (lack, mend) in mismatches.items():
        problem = f"the baseline has a {_TITLES[figure]}, and this run has {lack}"
        findings.append(_not_compared(figure, problem, mend, change))
    if change and "error" not in earlier.figures:
        mend = "Give a baseline from `quantize`, or from `verify --against`"
        findings.append(_not_compared("error", f"the baseline has no {_TITLES['error']}", mend, change))

    if "error" not in mismatches:
        findings += _worse_tensors(earlier, tensors)
    findings += _lost_engines(earlier, verdicts)
    compared = ", ".join(f"{figure} within {100 * earlier.tolerance_of(figure):g}%" for figure in comparable)
    return Checked(findings, f"{compared}, and engines, against {earlier.name}")


def _model_difference(before: Mapping[str, TensorRow], now: Mapping[str, TensorRow]) -> str | None:
    """Says why two releases are not of one model. A fine-tune counts as its base does, with any new tokens or head."""
    shared_names = [name for name in now if name in before]
    if not shared_names:
        return "they have no tensor in common"
    for name in shared_names:
        # Some layouts store a matrix the other way round.
        if BLOCK.search(name) and sorted(before[name].shape) != sorted(now[name].shape):
            return f"{name} is {list(before[name].shape)} there, and {list(now[name].shape)} here"
    parameters_before = _parameters_in_layers(before)
    parameters_now = _parameters_in_layers(now)
    if not math.isclose(parameters_before, parameters_now, rel_tol=LAYERS_TOLERANCE):
        return f"its layers hold {parameters_before:,} parameters, and these hold {parameters_now:,}"
    if _are_unrelated([(before[name], now[name]) for name in shared_names]):
        return "the shapes are the same, but the weights are unrelated"
    return None


def _parameters_in_layers(tensors: Mapping[str, TensorRow]) -> int:
    return sum(math.prod(row.shape) for name, row in tensors.items() if BLOCK.search(name))


def _are_unrelated(row_pairs: Iterable[tuple[TensorRow, TensorRow]]) -> bool:
    """Whether the sampled signs of the same tensors in two releases agree little more often than by chance."""
    compared = 0
    flipped = 0
    for before, now in row_pairs:
        if before.shape != now.shape:
            continue
        for byte_before, byte_now in zip(before.signs, now.signs, strict=False):
            compared += _BITS_PER_BYTE
            flipped += (byte_before ^ byte_now).bit_count()
    return compared - flipped < LEAST_SIGNS_KEPT * compared


def _mismatches(
    earlier: EarlierRelease, summary: Json, figures: Mapping[str, float], config: Json
) -> dict[str, Mismatch]:
    """Returns each figure of the baseline that this run has no like of, with the reason."""
    model_run = model_run_of(summary)
    mismatches = {}
    for figure in earlier.figures:
        reason = None
        if figure not in figures:
            reason = Mismatch("none", "Pass --against" if figure == "error" else SAME_TEXT)
        elif figure == "error" and transform_of(summary) != earlier.transform:
            reason = Mismatch("one after another transform", "Compare the two by --logits")
        elif figure in _FIGURES_OF_A_TEXT and earlier.model_run and model_run:
            reason = mismatch(earlier.model_run, model_run, _left_unrounded(earlier, config))
        if reason:
            mismatches[figure] = reason
    return mismatches


def _left_unrounded(earlier: EarlierRelease, config: Json) -> set[str]:
    """Returns what an engine rounds in the baseline's release, and its run of the model may have left unrounded.

    `config` is the new release's, which has transformers dequantize the model just if the baseline's did. The first
    release's reports show neither activations nor a KV cache, so either may be there.
    """
    if earlier.model_run is None or earlier.model_run.simulated is not None:
        return set()
    precisions = earlier.precisions
    omitted = set()
    if precisions is None or earlier.has_kv_cache:
        omitted.add("kv_cache")
    rounds_inputs = precisions is None or any(not precision.endswith("A16") for precision in precisions)
    was_served = earlier.layout in _LAYOUTS_THAT_TRANSFORMERS_SERVES and not quantization_of(config).get("dequantize")
    if rounds_inputs and not was_served:
        omitted.add("activations")
    return omitted


def _standard_error(earlier: EarlierRelease, summary: Json, figure: str) -> float:
    """Returns the standard error of a figure's change. Only KL has one."""
    model_run = model_run_of(summary)
    if figure != "kl" or earlier.model_run is None or model_run is None:
        return 0.0
    return error_of_difference(earlier.model_run, model_run)


def _change_of_form(earlier: EarlierRelease, summary: Json, tensors: Mapping[str, TensorRow]) -> str | None:
    """Names a way in which this release is quantized otherwise than the baseline, if there is one."""
    for name, row in tensors.items():
        if name in earlier.tensors and earlier.tensors[name].scheme != row.scheme:
            return f"{name} went from {earlier.tensors[name].scheme} to {row.scheme}"
    # A layout may have renamed its tensors.
    new_forms = {row.scheme for row in tensors.values()} - {row.scheme for row in earlier.tensors.values()}
    if not new_forms and earlier.precisions is not None:
        new_forms = set(summary["precisions"]) - earlier.precisions
    return f"the baseline has no {min(new_forms)}" if new_forms else None


def _not_compared(figure: str, problem: str, mend: str, change: str | None) -> Finding:
    """Returns the finding for a figure that one side lacks.

    It is an error if the release's form has changed, since that is when the figure is likely to have moved.
    """
    if change:
        return Finding(FindingCode.NOT_COMPARED, figure, f"{problem}, though {change}", "It may be worse", mend)
    return Finding(FindingCode.NOT_COMPARED, figure, problem, "It may be worse", mend, "warning")


def _regression(
    earlier: EarlierRelease, subject: str, figure: str, before: float, now: float, cause: str = "", error: float = 0.0
) -> Iterator[Finding]:
    """Yields a finding if a figure has grown by more than its tolerance, and by more than chance explains.

    `error` is the standard error of the growth.
    """
    tolerance = earlier.tolerance_of(figure)
    chance = SIGNIFICANT_ERRORS * error
    if now <= max(before * (1 + tolerance), before + chance, NOISE_FLOOR):
        return
    number_format = ",.0f" if figure == "size" else ".4g"
    rise = f"its {_TITLES[figure]} rose from {before:{number_format}} to {now:{number_format}}{cause}"
    problem = f"{rise}, past the tolerance of {100 * tolerance:g}%"
    if chance:
        problem += f" and the {chance:.2g} that chance explains"
    yield Finding(FindingCode.REGRESSION, subject, problem, "This release is worse than the baseline", _MEND)


def _worse_tensors(earlier: EarlierRelease, tensors: Mapping[str, TensorRow]) -> Iterator[Finding]:
    for name, now in tensors.items():
        before = earlier.tensors.get(name)
        if before is None or before.error is None or now.error is None:
            continue
        cause = "" if before.scheme == now.scheme else f", as it went from {before.scheme} to {now.scheme}"
        yield from _regression(earlier, name, "error", before.error, now.error, cause)


def _lost_engines(earlier: EarlierRelease, verdicts: Iterable[Verdict]) -> Iterator[Finding]:
    """Yields a finding for each engine that loaded the baseline on a GPU where it may not load this release."""
    for verdict in verdicts:
        gpus = loading_gpus(verdict.loads, dict(verdict.gpus or {}))
        lost_gpus = earlier.gpus_by_engine.get(verdict.engine, set()) - gpus
        if lost_gpus and EVERY_GPU not in gpus:
            problem = f"it loaded the baseline, and now: {verdict.reason.rstrip('.')}"
            yield Finding(FindingCode.REGRESSION, verdict.engine, problem, "Its users may lose it", _MEND)
