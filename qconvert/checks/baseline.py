"""--baseline: whether a release is worse than an earlier one of the same model, by their two records."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qconvert.checkpoint.side_files import REPORT_FILE
from qconvert.checks import Checked
from qconvert.engines import Verdict
from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io import limits
from qconvert.io.json_documents import Json, parse_json
from qconvert.models.names import BLOCK
from qconvert.report import SCHEMA_VERSION

# Each may grow by this share. KL has the most room, since it depends on the device that runs the models.
TOLERANCES = {"error": 0.05, "kl": 0.1, "cosine": 0.1, "size": 0.01}
FLOOR = 1e-6  # an error or a divergence below this is noise
LEAST_SIGNS_KEPT = 0.65  # unrelated weights agree in half of their signs
LAYERS_TOLERANCE = 0.02  # in the number of parameters that a model's layers hold
_WORDS = {"error": "relative error", "kl": "KL divergence", "cosine": "cosine distance", "size": "size in bytes"}
_MEND = "Use the earlier settings, raise --tolerance, or waive it if it is intended"


class Row(NamedTuple):
    """What is compared of one tensor's row in a record."""

    shape: tuple[int, ...]
    scheme: str
    error: float | None
    signs: bytes  # of a few tensors only, and of none in the first release


@dataclass(frozen=True)
class EarlierRelease:
    name: str
    figures: dict[str, float]
    logits: Json  # its `summary.logits`, if it has any
    precisions: frozenset[str] | None  # such as W8A8; the first release did not say
    tensors: dict[str, Row]
    engines: dict[str, set[str]]  # where each loaded: its GPUs, or "" for all
    tolerance: float | None

    def tolerance_of(self, figure: str) -> float:
        return TOLERANCES[figure] if self.tolerance is None else self.tolerance


def read_baseline(path: Path, tolerance: float | None) -> EarlierRelease:
    """From a JSON report, or from the folder of an output, which holds one."""
    path = path / REPORT_FILE if path.is_dir() else path
    label = f"--baseline {path}"
    mend = "Give the JSON report of `quantize`, or of `verify --against`"
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}. Give a share that is not negative, such as 0.05 or 5%.")
    if not path.is_file():
        raise InputError(f"{label} is not a file. {mend}.")
    if path.stat().st_size > limits.REPORT_BYTES:
        raise InputError(f"{label} is past the limit of {limits.REPORT_BYTES:,} bytes.")
    record = parse_json(path.read_bytes(), label, None)
    try:
        if record["schema_version"] != SCHEMA_VERSION:
            raise InputError(f"{label} is a report of version {record['schema_version']!r:.20}. Upgrade qconvert.")
        if record["command"] in ("inspect", "compare", "calibrate") or record.get("run", {}).get("dry_run"):
            raise InputError(f"{label} holds no measurements of one release. {mend}.")
        if record["passed"] is not True:
            raise InputError(f"{label} is the report of a run that failed. Give that of a release that passed.")
        summary = record["summary"]
        return EarlierRelease(
            path.name,
            _figures(summary),
            dict(summary.get("logits", {})),
            frozenset(summary["precisions"]) if "precisions" in summary else None,
            _rows(record["tensors"]),
            {str(each["engine"]): _places(each["loads"], each.get("gpus")) for each in record["loads"]},
            tolerance,
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{label} is not a report of one release. {mend}.") from None


def _rows(tensors: Iterable[Json]) -> dict[str, Row]:
    rows = {}
    for row in tensors:
        error = None if row["relative_error"] is None else float(row["relative_error"])
        signs = bytes.fromhex(row.get("signs", ""))
        rows[str(row["name"])] = Row(tuple(map(int, row["shape"])), str(row["scheme"]), error, signs)
    return rows


def _figures(summary: Json) -> dict[str, float]:
    """For each, more is worse."""
    logits = summary.get("logits", {})
    distance = None if logits.get("cosine") is None else 1 - logits["cosine"]
    found = {"error": summary["relative_error"], "kl": logits.get("kl"), "cosine": distance, "size": summary["bytes"]}
    return {name: float(value) for name, value in found.items() if value is not None}


def _places(loads: bool | None, gpus: Json | None) -> set[str]:
    return {""} if loads else {gpu for gpu, does in (gpus or {}).items() if does}


def check_baseline(
    earlier: EarlierRelease, summary: Json, rows: Sequence[Json], verdicts: Iterable[Verdict]
) -> Checked:
    tensors = _rows(rows)
    if difference := _model_difference(earlier.tensors, tensors):
        problem = f"the baseline is of another model: {difference}"
        mend = "Give the report of an earlier release of this model"
        finding = Finding(FindingCode.NOT_COMPARED, "model", problem, "Its figures say nothing of this release", mend)
        return Checked([finding], f"against {earlier.name}")
    figures = _figures(summary)
    has_same_text = _has_same_text(earlier.logits, summary.get("logits", {}))
    comparable = [name for name in earlier.figures if name in figures and (name in ("error", "size") or has_same_text)]
    findings: list[Finding] = []
    for name in comparable:
        findings += _worse(earlier, name, name, figures[name], earlier.figures[name])
    change = _change_of_form(earlier, summary, tensors)
    uncompared = [name for name in earlier.figures if name not in comparable]
    if change and "error" not in earlier.figures:
        uncompared.append("error")
    findings += [_not_compared(name, name in earlier.figures, name in figures, change) for name in uncompared]
    findings += _worse_tensors(earlier, tensors)
    findings += _lost_engines(earlier, verdicts)
    compared = ", ".join(f"{name} within {100 * earlier.tolerance_of(name):g}%" for name in comparable)
    return Checked(findings, f"{compared}, and engines, against {earlier.name}")


def _model_difference(before: Mapping[str, Row], now: Mapping[str, Row]) -> str | None:
    """Why these are not releases of one model. A fine-tune counts as its base does, with any new tokens or head."""
    shared = [name for name in now if name in before]
    if not shared:
        return "they have no tensor in common"
    for name in shared:
        # Some layouts store a matrix the other way round.
        if BLOCK.search(name) and sorted(before[name].shape) != sorted(now[name].shape):
            return f"{name} is {list(before[name].shape)} there, and {list(now[name].shape)} here"
    held_before = _parameters_in_layers(before)
    held_now = _parameters_in_layers(now)
    if not math.isclose(held_before, held_now, rel_tol=LAYERS_TOLERANCE):
        return f"its layers hold {held_before:,} parameters, and these hold {held_now:,}"
    signed = [name for name in shared if before[name].shape == now[name].shape]
    pairs = [pair for name in signed for pair in zip(before[name].signs, now[name].signs, strict=False)]
    kept = sum(8 - (first ^ second).bit_count() for first, second in pairs)
    if kept < LEAST_SIGNS_KEPT * 8 * len(pairs):
        return "the shapes are the same, but the weights are unrelated"
    return None


def _parameters_in_layers(tensors: Mapping[str, Row]) -> int:
    return sum(math.prod(row.shape) for name, row in tensors.items() if BLOCK.search(name))


def _has_same_text(before: Json, now: Json) -> bool:
    """A report of the first release gives only the number of tokens."""
    return all(before[key] == now.get(key) for key in ("tokens", "text_digest") if key in before)


def _change_of_form(earlier: EarlierRelease, summary: Json, tensors: Mapping[str, Row]) -> str | None:
    """In words, a way in which this release is quantized otherwise than the baseline."""
    for name, row in tensors.items():
        if name in earlier.tensors and earlier.tensors[name].scheme != row.scheme:
            return f"{name} went from {earlier.tensors[name].scheme} to {row.scheme}"
    before = {row.scheme for row in earlier.tensors.values()}
    if new := {row.scheme for row in tensors.values()} - before:  # a layout may have renamed its tensors
        return f"the baseline has no {min(new)}"
    if earlier.precisions is not None and (new := set(summary["precisions"]) - earlier.precisions):
        return f"the baseline has no {min(new)}"
    return None


def _not_compared(figure: str, is_in_baseline: bool, is_in_run: bool, change: str | None) -> Finding:
    """It fails a release whose form has changed, since that is when the figure is likely to have moved."""
    if not is_in_baseline:
        problem = f"the baseline has no {_WORDS[figure]}"
        mend = "Give a baseline from `quantize`, or from `verify --against`"
    elif figure == "error":
        problem = f"the baseline has a {_WORDS[figure]}, and this run has none"
        mend = "Pass --against"
    else:
        lack = "none on the same text" if is_in_run else "none"
        problem = f"the baseline has a {_WORDS[figure]}, and this run has {lack}"
        mend = "Pass --logits, with the baseline's --text"
    if change:
        return Finding(FindingCode.NOT_COMPARED, figure, f"{problem}, though {change}", "It may be worse", mend)
    return Finding(FindingCode.NOT_COMPARED, figure, problem, "It may be worse", mend, "warning")


def _worse(
    earlier: EarlierRelease, subject: str, figure: str, value: float, before: float, cause: str = ""
) -> Iterator[Finding]:
    tolerance = earlier.tolerance_of(figure)
    if value > max(before * (1 + tolerance), FLOOR):
        form = ",.0f" if figure == "size" else ".4g"
        rise = f"its {_WORDS[figure]} rose from {before:{form}} to {value:{form}}{cause}"
        problem = f"{rise}, past the tolerance of {100 * tolerance:g}%"
        yield Finding(FindingCode.REGRESSION, subject, problem, "This release is worse than the baseline", _MEND)


def _worse_tensors(earlier: EarlierRelease, tensors: Mapping[str, Row]) -> Iterator[Finding]:
    for name, row in tensors.items():
        before = earlier.tensors.get(name)
        if before is None or before.error is None or row.error is None:
            continue
        cause = "" if before.scheme == row.scheme else f", as it went from {before.scheme} to {row.scheme}"
        yield from _worse(earlier, name, "error", row.error, before.error, cause)


def _lost_engines(earlier: EarlierRelease, verdicts: Iterable[Verdict]) -> Iterator[Finding]:
    for verdict in verdicts:
        places = _places(verdict.loads, dict(verdict.gpus or {}))
        if "" not in places and earlier.engines.get(verdict.engine, set()) - places:
            problem = f"it loaded the baseline, and now: {verdict.reason.rstrip('.')}"
            yield Finding(FindingCode.REGRESSION, verdict.engine, problem, "Its users may lose it", _MEND)
