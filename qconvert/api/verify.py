"""verify: audit a checkpoint, and hold it against its source."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from qconvert import pipeline
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.checks.checkpoint import Verification, unreadable
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.options import (
    GateOptions,
    gates_of,
    hints_of,
    reports_of,
    targets_of,
)
from qconvert.plan.source import StoredModel, open_parts
from qconvert.report.files import check_reports
from qconvert.runtime.inference.trial import run_trial, trial_of
from qconvert.storage.documents import Json
from qconvert.storage.locate import Source, path_of


def verify(
    checkpoint: Source,
    against: Source | None = None,
    *,
    against_revision: str | None = None,
    target: str | Sequence[str] = (),
    tensor_parallel: int = 1,
    logits: bool = False,
    text: Source | None = None,
    max_kl: float | None = None,
    trust_remote_code: bool = False,
    run: str | None = None,
    engine_python: Source | None = None,
    run_timeout: float | None = None,
    max_output_error: float | None = None,
    **options: Unpack[GateOptions],
) -> Json:
    """Audit a checkpoint from any tool and, given its source, measure its error. The arguments are the command's flags.

    A broken checkpoint is not an exception: the record's `passed` is False, and its `findings` say why.
    """
    refuse_unknown("verify", options, GateOptions)
    with guarded():
        started, gates, hints = time.monotonic(), gates_of(options, max_kl), hints_of(options)
        targets, reports = targets_of(target, tensor_parallel), reports_of(options)
        if against is None:
            needs = {"--max-error": gates.max_error, "--max-block-error": gates.max_block_error}
            needs |= {"--max-output-error": max_output_error}
            for flag, value in (needs | {"--logits": logits or None, "--against-revision": against_revision}).items():
                if value is not None:
                    raise InputError(f"{flag} needs --against, to have something to compare with.")
        if not logits and (text is not None or max_kl is not None):
            raise InputError("--text and --max-kl need --logits.")
        check_reports(reports, [path_of(source) for source in (checkpoint, against) if source is not None])
        machine = tensor_parallel, options.get("device", "auto"), options.get("threads")
        trial = trial_of(run, engine_python, run_timeout, max_output_error, trust_remote_code, *machine)
        references = [] if against is None else pipeline.read(against, options | {"revision": against_revision})
        reference, ran = references[0] if references else None, dict[str, object]()
        settings = {"target": targets, "tensor_parallel": tensor_parallel, "run": run}
        try:
            candidates = open_parts(checkpoint, options.get("revision"), hints)
            for part in candidates:
                part.checkpoint.digests  # noqa: B018 (malformed ones are a finding too)
        except BrokenCheckpointError as error:
            return pipeline.finish(unreadable(error.finding, reference, settings, gates), ran, started, reports)
        # First, so that a missing extra or text is refused before the weights are read.
        predictions, unrun = (
            _run_both(candidates[0], reference, text, trust_remote_code, options) if logits and reference else ({}, [])
        )
        tried = run_trial(trial, candidates[0].checkpoint, reference.checkpoint if reference else None)
        tried = replace(tried, summary=predictions | tried.summary, findings=[*unrun, *tried.findings])
        record = pipeline.verify(Verification(candidates, references, settings, gates, tried), options, ran)
        return pipeline.finish(record, ran | tried.run, started, reports)


def _run_both(
    candidate: StoredModel, reference: StoredModel, text: Source | None, trust_remote_code: bool, options: GateOptions
) -> tuple[Json, list[Finding]]:
    from qconvert.runtime.inference.logits import compare_logits

    device, threads = options.get("device", "auto"), options.get("threads")
    try:
        return {"logits": compare_logits(candidate, reference, text, device, trust_remote_code, threads)}, []
    except BrokenCheckpointError as error:
        return {}, [error.finding]
