"""The gate: the checks that every verb runs, and the verdict on what they find.

A conversion puts its output through them as it is planned, before any work. `verify` does so with what is stored.
"""

from collections.abc import Iterable, Mapping

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checks import Checked
from qconvert.checks.completeness import check_completeness
from qconvert.checks.config import audit_weights
from qconvert.checks.files.config_changes import check_config
from qconvert.checks.files.side_file_contents import check_side_files
from qconvert.checks.thresholds import Thresholds, judge_kl, judge_totals
from qconvert.checks.waivers import waive
from qconvert.engines import Verdict
from qconvert.engines.interface import NOT_RUN
from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.layouts.reading import Reading
from qconvert.models.model import Model
from qconvert.report.joined_parts import named_findings
from qconvert.report.record import make_record, versions

Checks = dict[str, Checked]
# Every check, in the order of the record.
NAMES = ("files", "layout", "completeness", "config", "side files", "digests", "values", "error", "logits", "engine")
NO_SOURCE = Checked(note="needs --against", ran=False)


def check_model(
    reading: Reading | None, model: Model, source: Checkpoint | None, whole: bool, in_mlx_form: bool
) -> Checks:
    """One model's headers and config. `whole` is False for a lone file. A dry run has no `reading` of its output."""
    checks = {"layout": Checked([*audit_weights(reading, model, whole)])} if reading else {}
    if reading and reading.faults:
        checks["completeness"] = Checked(note="some weights cannot be read", ran=False)
    elif in_mlx_form:
        checks["completeness"] = Checked(note="mlx-lm has rearranged its tensors", ran=False)
    else:
        checks["completeness"] = check_completeness(model, whole)
    if source is None:
        return checks | {"config": NO_SOURCE}
    dropped = {"vision_config"} - model.config.keys() if in_mlx_form else set()  # with the tower itself
    theirs = {key: value for key, value in source.config.items() if key not in dropped}
    return checks | {"config": check_config(model.config, theirs, source.config_file or "")}


def check_folder(checkpoint: Checkpoint, source: Checkpoint | None) -> Checks:
    return {"side files": check_side_files(checkpoint, source)}


def joined(parts: Iterable[tuple[str, Mapping[str, Checked]]]) -> Checks:
    """From each part's prefix and checks. A check counts as run only if it ran for every part."""
    checks: Checks = {}
    for prefix, own in parts:
        for name, checked in own.items():
            before = checks.get(name, checked._replace(findings=()))
            findings = [*before.findings, *named_findings(prefix, checked.findings)]
            checks[name] = (checked if before.ran > checked.ran else before)._replace(findings=findings)
    return checks


def findings_of(checks: Mapping[str, Checked]) -> list[Finding]:
    return list(
        dict.fromkeys(finding for name in (*NAMES, "baseline") if name in checks for finding in checks[name].findings)
    )


def conclude(
    command: str,
    checks: Mapping[str, Checked],
    thresholds: Thresholds,
    summary: Json,
    rows: list[Json],
    verdicts: Iterable[Verdict],
    settings: Json,
    notes: Iterable[str] = (),
    more: Iterable[Finding] = (),
    unreached: str = "",
    **sections: object,
) -> Json:
    """The record. `more` are findings of no check. `unreached` says why the checks that are left out have not run."""
    found = [*findings_of(checks), *more, *judge_totals(summary, thresholds)]
    if command == "verify" or "logits" in summary:  # a conversion runs the model last, if it gets so far
        found += judge_kl(summary, thresholds)
    findings, waivers = waive(found, thresholds.waive, is_final=not unreached)
    listed = {name: Checked(note=unreached, ran=False) for name in NAMES} | dict(checks)
    return make_record(
        command,
        summary,
        rows,
        findings,
        verdicts,
        notes,
        checks=[{"name": name, "ran": each.ran, "note": each.note} for name, each in listed.items()],
        waivers=waivers,
        options=settings | thresholds.settings,
        versions=versions(),
        **sections,
    )


def doubted(verdicts: Iterable[Verdict], checks: Mapping[str, Checked]) -> list[Verdict]:
    """Engines were only ever tried on sound checkpoints."""
    found = findings_of({name: each for name, each in checks.items() if name not in ("config", "side files")})
    fault = next((each.code for each in found if each.severity == "error" and each.code.facts.affects_loading), None)
    reason = f"Its form suits the engine, but it has the fault {fault}."
    return [Verdict(each.engine, None, reason, NOT_RUN) if each.loads and fault else each for each in verdicts]
