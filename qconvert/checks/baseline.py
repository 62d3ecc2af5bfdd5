"""--baseline: whether a release is worse than an earlier one of the same model, by their two records."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from qconvert.checks import Checked
from qconvert.checks.earlier_release import (
    EVERY_GPU,
    EarlierRelease,
    TensorRow,
    figures_of,
    loading_gpus,
    tensor_rows,
)
from qconvert.engines import Verdict
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.models.names import BLOCK

NOISE_FLOOR = 1e-6  # an error or a divergence below this is noise
LEAST_SIGNS_KEPT = 0.65  # unrelated weights agree in half of their signs
LAYERS_TOLERANCE = 0.02  # in the number of parameters that a model's layers hold
_TITLES = {"error": "relative error", "kl": "KL divergence", "cosine": "cosine distance", "size": "size in bytes"}
_FIGURES_OF_A_TEXT = ("kl", "cosine")  # these depend on the text that the model was run on
_MEND = "Use the earlier settings, raise --tolerance, or waive it if it is intended"
_BITS_PER_BYTE = 8


def check_baseline(
    earlier: EarlierRelease, summary: Json, rows: Sequence[Json], verdicts: Iterable[Verdict]
) -> Checked:
    """Finds each figure, tensor and engine in which a release is worse than its baseline, or cannot be compared."""
    tensors = tensor_rows(rows)
    if difference := _model_difference(earlier.tensors, tensors):
        problem = f"the baseline is of another model: {difference}"
        mend = "Give the report of an earlier release of this model"
        finding = Finding(FindingCode.NOT_COMPARED, "model", problem, "Its figures say nothing of this release", mend)
        return Checked([finding], f"against {earlier.name}")

    figures = figures_of(summary)
    comparable = [figure for figure in earlier.figures if figure in figures]
    if not _has_same_text(earlier.logits, summary.get("logits", {})):
        comparable = [figure for figure in comparable if figure not in _FIGURES_OF_A_TEXT]
    findings: list[Finding] = []
    for figure in comparable:
        findings += _regression(earlier, figure, figure, earlier.figures[figure], figures[figure])

    change = _change_of_form(earlier, summary, tensors)
    uncompared = [figure for figure in earlier.figures if figure not in comparable]
    if change and "error" not in earlier.figures:
        uncompared.append("error")
    for figure in uncompared:
        findings.append(_not_compared(figure, figure in earlier.figures, figure in figures, change))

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


def _has_same_text(logits_before: Json, logits_now: Json) -> bool:
    """Whether two releases were run on one text. A report of the first release gives only the number of tokens."""
    return all(logits_before[key] == logits_now.get(key) for key in ("tokens", "text_digest") if key in logits_before)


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


def _not_compared(figure: str, is_in_baseline: bool, is_in_run: bool, change: str | None) -> Finding:
    """Returns the finding for a figure that one side lacks.

    It is an error if the release's form has changed, since that is when the figure is likely to have moved.
    """
    if not is_in_baseline:
        problem = f"the baseline has no {_TITLES[figure]}"
        mend = "Give a baseline from `quantize`, or from `verify --against`"
    elif figure == "error":
        problem = f"the baseline has a {_TITLES[figure]}, and this run has none"
        mend = "Pass --against"
    else:
        lack = "none on the same text" if is_in_run else "none"
        problem = f"the baseline has a {_TITLES[figure]}, and this run has {lack}"
        mend = "Pass --logits, with the baseline's --text"
    if change:
        return Finding(FindingCode.NOT_COMPARED, figure, f"{problem}, though {change}", "It may be worse", mend)
    return Finding(FindingCode.NOT_COMPARED, figure, problem, "It may be worse", mend, "warning")


def _regression(
    earlier: EarlierRelease, subject: str, figure: str, before: float, now: float, cause: str = ""
) -> Iterator[Finding]:
    """Yields a finding if a figure has grown by more than its tolerance."""
    tolerance = earlier.tolerance_of(figure)
    if now > max(before * (1 + tolerance), NOISE_FLOOR):
        number_format = ",.0f" if figure == "size" else ".4g"
        rise = f"its {_TITLES[figure]} rose from {before:{number_format}} to {now:{number_format}}{cause}"
        problem = f"{rise}, past the tolerance of {100 * tolerance:g}%"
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
