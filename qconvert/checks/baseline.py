"""--baseline: whether a release is worse than an earlier one, by their two records."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert.checks import Checked
from qconvert.engines import Verdict
from qconvert.errors import Finding, InputError
from qconvert.report import SCHEMA_VERSION
from qconvert.storage import limits
from qconvert.storage.documents import Json, parse_json
from qconvert.storage.sides import REPORT_FILE

# Each may grow by this share. KL has the most room, since it depends on the device that runs the models.
TOLERANCES = {"error": 0.05, "kl": 0.1, "cosine": 0.1, "size": 0.01}
FLOOR = 1e-6  # an error or a divergence below this is noise
_MEND = "Use the earlier settings, raise --tolerance, or waive it if it is intended"


@dataclass(frozen=True)
class EarlierRelease:
    name: str
    figures: dict[str, float]
    tokens: object  # on which its logits were compared
    tensors: dict[str, tuple[float, str]]  # each one's error and scheme
    engines: dict[str, set[str]]  # where each loaded: its GPUs, or "" for all
    tolerance: float | None


def read_baseline(path: Path, tolerance: float | None) -> EarlierRelease:
    """From a JSON report, or from the folder of an output, which holds one."""
    path = path / REPORT_FILE if path.is_dir() else path
    label, mend = f"--baseline {path}", "Give the JSON report of `quantize`, or of `verify --against`"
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
        if record["command"] in ("inspect", "compare") or not record["summary"]["files"]:
            raise InputError(f"{label} holds no measurements of one release. {mend}.")
        rows = (row for row in record["tensors"] if row["relative_error"] is not None)
        return EarlierRelease(
            path.name,
            _figures(record["summary"]),
            record["summary"].get("logits", {}).get("tokens"),
            {str(row["name"]): (float(row["relative_error"]), str(row["scheme"])) for row in rows},
            {str(each["engine"]): _places(each["loads"], each.get("gpus")) for each in record["loads"]},
            tolerance,
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{label} is not a report of one release. {mend}.") from None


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
    now, findings, compared = _figures(summary), list[Finding](), list[str]()
    limit = {name: usual if earlier.tolerance is None else earlier.tolerance for name, usual in TOLERANCES.items()}
    words = {"error": "relative error", "kl": "KL divergence", "cosine": "cosine distance", "size": "size in bytes"}

    def worse(subject: str, name: str, value: float, before: float, cause: str = "") -> Iterator[Finding]:
        if value > max(before * (1 + limit[name]), FLOOR):
            shown = [f"{each:,.0f}" if name == "size" else f"{each:.4g}" for each in (before, value)]
            problem = f"its {words[name]} rose from {shown[0]} to {shown[1]}{cause}"
            problem += f", past the tolerance of {100 * limit[name]:g}%"
            yield Finding("regression", subject, problem, "This release is worse than the baseline", _MEND)

    for name, before in earlier.figures.items():
        is_alike = name in ("error", "size") or summary.get("logits", {}).get("tokens") == earlier.tokens
        if name in now and is_alike:
            compared.append(f"{name} within {100 * limit[name]:g}%")
            findings += worse(name, name, now[name], before)
        else:
            problem = f"the baseline has a {words[name]}, and this run has none{' on the same text' * (name in now)}"
            mend = "Pass --against" if name == "error" else "Pass --logits, with the baseline's --text"
            findings.append(Finding("not-compared", name, problem, "It may be worse", mend, "warning"))
    for row in (row for row in rows if row["name"] in earlier.tensors and row["relative_error"] is not None):
        before, scheme = earlier.tensors[row["name"]]
        cause = f", as it went from {scheme} to {row['scheme']}" * (scheme != row["scheme"])
        findings += worse(row["name"], "error", row["relative_error"], before, cause)
    for verdict in verdicts:
        places = _places(verdict.loads, dict(verdict.gpus or {}))
        if "" not in places and earlier.engines.get(verdict.engine, set()) - places:
            problem = f"it loaded the baseline, and now: {verdict.reason.rstrip('.')}"
            findings.append(Finding("regression", verdict.engine, problem, "Its users may lose it", _MEND))
    return Checked(findings, f"{', '.join(compared)}, and engines, against {earlier.name}")
