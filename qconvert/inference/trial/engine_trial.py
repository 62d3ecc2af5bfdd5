"""`--run`: load a checkpoint in a real engine, run a few tokens, and judge what comes out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from qconvert.checkpoint.contents import Checkpoint
from qconvert.engines import ENGINES, Verdict
from qconvert.errors import Finding, InputError
from qconvert.inference.pretrained import pretrained
from qconvert.inference.trial.jobs import has_draft, load_without_values, require_working_engine, run_checkpoint
from qconvert.inference.trial.process import Attempt
from qconvert.inference.trial.run_findings import differing_outputs, findings_of
from qconvert.inference.trial.trial_flags import Trial
from qconvert.io.json_documents import Json, finite

OUTPUT_ERROR = 0.9  # the default limit of `output_error`; docs/verify.md has the measurements
LOADED_WITHOUT_VALUES = "its loader took every tensor's name and shape; with no GPU, no token was run"


@dataclass(frozen=True)
class Tried:
    """What came of a trial, as parts of the record. It is empty if no engine was asked for."""

    summary: Json = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    run: Json = field(default_factory=dict)
    verdict: Verdict | None = None
    saw_values: bool = True  # if not, a pass cannot overrule what is known of values that the engine misreads

    def then(self, later: "Tried") -> "Tried":
        """Returns what this and a later run have found together."""
        return replace(later, summary=self.summary | later.summary, findings=[*self.findings, *later.findings])

    def settle(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Returns these predictions, with what the engine did in place of what was predicted of it."""
        return [self._settled(verdict) for verdict in verdicts]

    def _settled(self, predicted: Verdict) -> Verdict:
        if self.verdict is None or predicted.engine != self.verdict.engine:
            return predicted
        is_overruled = self.saw_values or not self.verdict.loads or predicted.loads is not False
        return self.verdict if is_overruled else predicted


def run_trial(trial: Trial | None, candidate: Checkpoint, reference: Checkpoint | None) -> Tried:
    """Runs the candidate in the engine and, if there is a reference, compares their outputs on the same tokens."""
    if trial is None:
        return Tried()
    pretrained(candidate, trial.trust_remote_code, trial.title)  # so that it is refused before the source is run
    source_run = _run_source(trial, reference) if reference else None
    sequences = source_run.result.get("sequences") if source_run else None
    run = run_checkpoint(trial, candidate, sequences, settings={})
    if run.unexplained and source_run is None:
        require_working_engine(trial, candidate)

    findings = findings_of(trial, run, source_run)
    if run.done and trial.has_loader and not run.is_of_loader:
        findings += _draft_findings(trial, candidate)
    faults = [finding for finding in findings if finding.severity == "error"]  # those for which it does not load
    limit = OUTPUT_ERROR if trial.max_output_error is None else trial.max_output_error
    error = _error_against_source(run, source_run)
    if error is not None and not error <= limit:
        difference = differing_outputs(trial, error, limit)
        findings.append(difference)
        if not error <= OUTPUT_ERROR:  # if only a stricter limit is missed, it still loads
            faults.append(difference)

    summary = {
        "name": trial.engine,
        "version": run.result["version"],
        "device": run.result["device"],
        "model": run.result.get("model"),
        "passed": all(finding.severity != "error" for finding in findings),
        "finite": run.result.get("finite"),
        "output_error": None if error is None else finite(error),
        "max_output_error": limit if source_run and not run.is_of_loader else None,
    }
    return Tried(
        summary={"engine": summary},
        findings=findings,
        run={"engine_log": run.log} if faults else {},
        verdict=_verdict(trial, run, faults),
        saw_values=not run.is_of_loader,
    )


def _draft_findings(trial: Trial, checkpoint: Checkpoint) -> list[Finding]:
    """Returns what keeps the draft model from loading. A plain run builds none, so the loader is asked."""
    if not has_draft(checkpoint):
        return []
    loading = load_without_values(trial, checkpoint)
    findings = findings_of(trial, loading, source_run=None) if loading.started else []
    return [finding for finding in findings if finding.severity == "error"]


def _run_source(trial: Trial, reference: Checkpoint) -> Attempt:
    """Runs the reference. Raises InputError if it does not run soundly."""
    # The source is run as it is meant, even if the engine would misread its config.
    settings = ENGINES[trial.engine].source_settings(reference.config)
    run = run_checkpoint(trial, reference, sequences=None, settings=settings)
    if run.unexplained:
        require_working_engine(trial, reference)
    findings = findings_of(trial, run, source_run=run)
    if findings:
        raise InputError(
            f"The source cannot be run, so nothing can be compared with it. {reference.label}: {findings[0].problem}. "
            "Leave out --against to run the checkpoint alone."
        )
    return run


def _error_against_source(run: Attempt, source_run: Attempt | None) -> float | None:
    """Returns the `output_error` of a run, or None unless both it and the source gave outputs to compare."""
    if source_run is None or source_run.outputs is None or run.outputs is None or not run.result["finite"]:
        return None
    return output_error(source_run.outputs, run.outputs)


def _verdict(trial: Trial, run: Attempt, faults: Sequence[Finding]) -> Verdict:
    success = LOADED_WITHOUT_VALUES if run.is_of_loader else "it loaded, and its outputs are finite"
    outcome = faults[0].problem if faults else success
    reason = f"{outcome[0].upper()}{outcome[1:]}."
    evidence = f"ran here with {trial.title} {run.result['version']} on {run.result['device']}"
    return Verdict(trial.engine, not faults, reason, evidence)


def output_error(source_rows: NDArray[np.float32], rows: NDArray[np.float32]) -> float:
    """Returns how far a row typically lies from the source's, over how far the source's lie from their own mean.

    So a model that ignores its input scores 1 or more, however much all of a model's outputs have in common.
    """
    if source_rows.shape != rows.shape:
        return math.inf
    exact = source_rows.astype(np.float64)
    error = float(np.median(np.linalg.norm(exact - rows, axis=1)))
    spread = float(np.median(np.linalg.norm(exact - exact.mean(0), axis=1)))
    if spread:
        return error / spread
    return math.inf if error else 0.0
