"""From what the checks found to the record: the thresholds on totals, the waivers, and the engines' verdicts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from qconvert.checks import Checked
from qconvert.checks.checklist import NAMES, findings_of
from qconvert.checks.thresholds import Thresholds, judge_kl, judge_totals
from qconvert.checks.waivers import apply_waivers
from qconvert.engines import Verdict
from qconvert.engines.interface import NOT_RUN
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.report.record import make_record, versions

# The other two are left out of an engine's verdict, since a config or a tokenizer that merely differs still loads.
_CHECKS_OF_LOADING = tuple(name for name in NAMES if name not in ("config", "side files"))


def conclude(
    command: str,
    checks: Mapping[str, Checked],
    thresholds: Thresholds,
    *,
    summary: Json,
    rows: list[Json],
    verdicts: Iterable[Verdict],
    settings: Json,
    notes: Iterable[str] = (),
    engine_findings: Iterable[Finding] = (),
    why_stopped: str = "",
    **sections: object,
) -> Json:
    """Returns the record of a run. `why_stopped` says why the checks that are not in `checks` were never reached."""
    findings = [*findings_of(checks), *engine_findings, *judge_totals(summary, thresholds)]
    if command == "verify" or "logits" in summary:  # a conversion runs the model last, if it gets so far
        findings += judge_kl(summary, thresholds)
    findings, waivers = apply_waivers(findings, thresholds.waive, is_final=not why_stopped)
    all_checks = dict.fromkeys(NAMES, Checked(note=why_stopped, ran=False)) | dict(checks)
    return make_record(
        command,
        summary,
        rows,
        findings,
        verdicts,
        notes,
        checks=[{"name": name, "ran": checked.ran, "note": checked.note} for name, checked in all_checks.items()],
        waivers=waivers,
        options=settings | thresholds.settings,
        versions=versions(),
        **sections,
    )


def doubt_verdicts(verdicts: Iterable[Verdict], checks: Mapping[str, Checked]) -> list[Verdict]:
    """Turns each "loads" into "unknown" if the checkpoint has a fault, as engines were only tried on sound ones."""
    errors = [finding for finding in findings_of(checks, _CHECKS_OF_LOADING) if finding.severity == "error"]
    faults = [finding.code for finding in errors if finding.code.facts.affects_loading]
    if not faults:
        return list(verdicts)
    reason = f"Its form suits the engine, but it has the fault {faults[0]}."
    return [Verdict(verdict.engine, None, reason, NOT_RUN) if verdict.loads else verdict for verdict in verdicts]


def unmet_targets(engine_verdicts: Sequence[Verdict], targets: Sequence[str]) -> Iterator[Finding]:
    """Yields a finding for each engine of `--target` that is not known to load the checkpoint."""
    for verdict in engine_verdicts:
        engine = verdict.engine
        if engine in targets and not verdict.loads:
            problem = verdict.reason.rstrip(".")
            effect = f"{engine} may not load it"
            yield Finding(FindingCode.TARGET, engine, problem, effect, f"Quantize with --target {engine}")
