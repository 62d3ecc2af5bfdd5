"""Reading the record that `--baseline` names, from this release of qconvert or any earlier one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qconvert.checkpoint.side_files import REPORT_FILE
from qconvert.checks.baseline_logits import ModelRun, model_run_of
from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.json_documents import Json, parse_json
from qconvert.report import SCHEMA_VERSION

# Each figure may grow by this share. KL has the most room, since it depends on the device that runs the models.
DEFAULT_TOLERANCES = {"error": 0.05, "kl": 0.1, "cosine": 0.1, "size": 0.01}
EVERY_GPU = ""
_MEND = "Give the JSON report of `quantize`, or of `verify --against`"
_COMMANDS_WITHOUT_A_RELEASE = ("inspect", "compare", "calibrate")


class TensorRow(NamedTuple):
    """What is compared of one tensor's row in a record."""

    shape: tuple[int, ...]
    scheme: str
    error: float | None
    signs: bytes  # of a few tensors only, and of none in the first release


@dataclass(frozen=True)
class EarlierRelease:
    """What a baseline's record says, and how much worse a new release may be."""

    name: str
    figures: dict[str, float]
    model_run: ModelRun | None
    layout: str | None
    has_kv_cache: bool  # as far as its record says
    transform: str | None  # the name of what was done to its source before rounding
    precisions: frozenset[str] | None  # such as W8A8; the first release did not say
    tensors: dict[str, TensorRow]
    gpus_by_engine: dict[str, set[str]]  # where it loaded
    tolerance: float | None  # the user's, which replaces every default

    def tolerance_of(self, figure: str) -> float:
        """Returns the share by which a figure may grow."""
        return DEFAULT_TOLERANCES[figure] if self.tolerance is None else self.tolerance


def read_baseline(path: Path, tolerance: float | None) -> EarlierRelease:
    """Reads a JSON report, or the one that an output's folder holds. Raises InputError if it is no baseline."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance is {tolerance}. Give a share that is not negative, such as 0.05 or 5%.")
    if path.is_dir():
        path = path / REPORT_FILE
    label = f"--baseline {path}"
    if not path.is_file():
        raise InputError(f"{label} is not a file. {_MEND}.")
    if path.stat().st_size > limits.REPORT_BYTES:
        raise InputError(f"{label} is past the limit of {limits.REPORT_BYTES:,} bytes.")
    record = parse_json(path.read_bytes(), label, None)
    try:
        _refuse_unfit_record(record, label)
        return _release_of(record, path.name, tolerance)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{label} is not a report of one release. {_MEND}.") from None


def _refuse_unfit_record(record: Json, label: str) -> None:
    if record["schema_version"] != SCHEMA_VERSION:
        raise InputError(f"{label} is a report of version {record['schema_version']!r:.20}. Upgrade qconvert.")
    if record["command"] in _COMMANDS_WITHOUT_A_RELEASE or record.get("run", {}).get("dry_run"):
        raise InputError(f"{label} holds no measurements of one release. {_MEND}.")
    if record["passed"] is not True:
        raise InputError(f"{label} is the report of a run that failed. Give that of a release that passed.")


def _release_of(record: Json, name: str, tolerance: float | None) -> EarlierRelease:
    summary = record["summary"]
    gpus_by_engine = {}
    for verdict in record["loads"]:
        gpus_by_engine[str(verdict["engine"])] = loading_gpus(verdict["loads"], verdict.get("gpus"))
    return EarlierRelease(
        name=name,
        figures=figures_of(summary),
        model_run=model_run_of(summary),
        layout=summary.get("layout"),
        has_kv_cache=bool(summary.get("kv_cache")),
        transform=transform_of(summary),
        precisions=frozenset(map(str, summary["precisions"])) if "precisions" in summary else None,
        tensors=tensor_rows(record["tensors"]),
        gpus_by_engine=gpus_by_engine,
        tolerance=tolerance,
    )


def tensor_rows(rows: Iterable[Json]) -> dict[str, TensorRow]:
    """Returns what is compared of a record's rows, by the names of their tensors."""
    tensors = {}
    for row in rows:
        error = None if row["relative_error"] is None else float(row["relative_error"])
        signs = bytes.fromhex(row.get("signs", ""))
        tensors[str(row["name"])] = TensorRow(tuple(map(int, row["shape"])), str(row["scheme"]), error, signs)
    return tensors


def figures_of(summary: Json) -> dict[str, float]:
    """Returns the figures of a summary that were measured. For each, more is worse."""
    logits = summary.get("logits", {})
    figures = {
        "error": summary["relative_error"],
        "kl": logits.get("kl"),
        "cosine": None if logits.get("cosine") is None else 1 - logits["cosine"],
        "size": summary["bytes"],
    }
    return {name: float(value) for name, value in figures.items() if value is not None}


def transform_of(summary: Json) -> str | None:
    """Returns the name of the transform that a summary's weights went through, if any."""
    return str(summary["transform"]["name"]) if summary.get("transform") else None


def loading_gpus(loads: bool | None, loads_by_gpu: Json | None) -> set[str]:
    """Returns the GPUs on which an engine loads a release by its verdict, or just `EVERY_GPU`."""
    if loads:
        return {EVERY_GPU}
    return {gpu for gpu, loads_there in (loads_by_gpu or {}).items() if loads_there}
