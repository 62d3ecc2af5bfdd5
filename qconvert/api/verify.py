"""verify: audit a checkpoint, and hold it against its source."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Unpack

from qconvert import pipeline
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.predictions import predicting, runnable
from qconvert.api.reporting import reported
from qconvert.checks.baseline import read_baseline
from qconvert.checks.verify_record import Verification, unreadable
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.pretrained import pretrained
from qconvert.inference.trial.engine_trial import Tried, run_trial, trial_of
from qconvert.inputs.locate import Source, path_of
from qconvert.io.json_documents import Json
from qconvert.options import (
    GateOptions,
    adapter_name,
    hints_of,
    reports_of,
    targets_of,
    thresholds_of,
)
from qconvert.plan.source import matching, open_candidate


@reported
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
    adapter: Source | None = None,
    baseline: Source | None = None,
    tolerance: float | None = None,
    **options: Unpack[GateOptions],
) -> Json:
    """Audit a checkpoint from any tool and, given its source, measure its error. The arguments are the command's flags.

    A broken checkpoint is not an exception: the record's `passed` is False, and its `findings` say why.
    """
    refuse_unknown("verify", options, GateOptions)
    with guarded():
        started, thresholds, hints = time.monotonic(), thresholds_of(options, max_kl), hints_of(options)
        targets, reports = targets_of(target, tensor_parallel), reports_of(options)
        if against is None:
            needs: Json = {"--max-error": thresholds.max_error, "--max-block-error": thresholds.max_block_error}
            needs |= {"--max-output-error": max_output_error, "--adapter": adapter}
            for flag, value in (needs | {"--logits": logits or None, "--against-revision": against_revision}).items():
                if value is not None:
                    raise InputError(f"{flag} needs --against, to have something to compare with.")
        if not logits and (text is not None or max_kl is not None):
            raise InputError("--text and --max-kl need --logits.")
        if baseline is None and tolerance is not None:
            raise InputError("--tolerance needs --baseline.")
        earlier = None if baseline is None else read_baseline(path_of(baseline), tolerance)
        machine = tensor_parallel, options.get("device", "auto"), options.get("threads")
        trial = trial_of(run, engine_python, run_timeout, max_output_error, trust_remote_code, *machine)
        references = (
            [] if against is None else pipeline.read(against, options | {"revision": against_revision}, adapter)
        )
        reference, ran = references[0] if references else None, dict[str, object]()
        settings = {
            "target": targets,
            "tensor_parallel": tensor_parallel,
            "run": run,
            "adapter": adapter_name(adapter),
            "baseline": None if baseline is None else path_of(baseline).resolve().name,
            "tolerance": tolerance,
            "text": None if text is None else path_of(text).name,
            "max_output_error": max_output_error,
            "trust_remote_code": trust_remote_code,
        }
        try:
            candidates = open_candidate(checkpoint, options.get("revision"), hints)
        except BrokenCheckpointError as error:
            return pipeline.finish(unreadable(error.finding, reference, settings, thresholds), ran, started, reports)
        candidates, references = matching(candidates, references), matching(references, candidates)
        # First, so that a missing extra or text is refused before the weights are read.
        held, first = Tried(), candidates[0]
        with runnable(reference, options) if reference and (logits or trial) else nullcontext() as source:
            if logits and source:
                pretrained(first.checkpoint, trust_remote_code)  # refused before the source is run
                held = predicting(source, text, trust_remote_code, options, max_kl is not None)(first)
            tried = run_trial(trial, first.checkpoint, source.checkpoint if source else None)
        tried = replace(tried, summary=held.summary | tried.summary, findings=[*held.findings, *tried.findings])
        record = pipeline.verify(
            Verification(candidates, references, settings, thresholds, tried, earlier), options, ran
        )
        return pipeline.finish(record, ran | tried.run, started, reports)
