"""verify: audit a checkpoint, and hold it against its source."""

import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from qconvert import defaults, pipeline
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.predictions import predictions_of
from qconvert.api.reporting import reported
from qconvert.api.text_flags import logits_request, refuse_without_logits
from qconvert.checkpoint.contents import Checkpoint
from qconvert.checks.earlier_release import read_baseline
from qconvert.checks.verify_record import Verification, unreadable
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.logits_request import LogitsRequest
from qconvert.inference.trial.engine_trial import Tried, run_trial
from qconvert.inference.trial.trial_flags import Trial, trial_of
from qconvert.inputs.locate import Source, path_of
from qconvert.io.json_documents import Json
from qconvert.options import (
    GateOptions,
    ReadOptions,
    WriteOptions,
    adapter_name,
    device_of,
    hints_of,
    reports_of,
    targets_of,
    thresholds_of,
)
from qconvert.pipeline.publishing import finish
from qconvert.pipeline.verifying import verify_checkpoint
from qconvert.plan.conversion import dense_conversion
from qconvert.plan.source import StoredModel, matching, open_candidate
from qconvert.plan.steps import StepOptions
from qconvert.plan.steps.transform.step import transformed_like


@reported
def verify(
    checkpoint: Source,
    against: Source | None = None,
    *,
    against_revision: str | None = None,
    target: str | Sequence[str] = (),
    tensor_parallel: int = defaults.TENSOR_PARALLEL,
    logits: bool = False,
    text: Source | None = None,
    tokens: int | None = None,
    sequence_length: int | None = None,
    reference: Source | None = None,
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
        started = time.monotonic()
        thresholds = thresholds_of(options, max_kl)
        hints = hints_of(options)
        targets = targets_of(target, tensor_parallel)
        reports = reports_of(options)
        if against is None:
            _refuse_without_source(
                {
                    "--max-error": thresholds.max_error,
                    "--max-block-error": thresholds.max_block_error,
                    "--max-output-error": max_output_error,
                    "--adapter": adapter,
                    "--logits": logits or None,
                    "--against-revision": against_revision,
                }
            )
        if not logits:
            refuse_without_logits(
                text=text, max_kl=max_kl, tokens=tokens, sequence_length=sequence_length, reference=reference
            )
        if baseline is None and tolerance is not None:
            raise InputError("--tolerance needs --baseline.")

        earlier_release = None if baseline is None else read_baseline(path_of(baseline), tolerance)
        request = logits_request(text, tokens, sequence_length, reference, trust_remote_code)
        request = replace(request, needs_kl=max_kl is not None)
        device = device_of(options)
        threads = options.get("threads")
        trial = trial_of(
            run, engine_python, run_timeout, max_output_error, trust_remote_code, tensor_parallel, device, threads
        )

        source_parts: list[StoredModel] = []
        if against is not None:
            source_options = options | {"revision": against_revision}
            source_parts = pipeline.read(against, source_options, StepOptions(adapter=adapter))
        source = source_parts[0] if source_parts else None
        settings = {
            "target": targets,
            "tensor_parallel": tensor_parallel,
            "run": run,
            "adapter": adapter_name(adapter),
            "baseline": None if baseline is None else path_of(baseline).resolve().name,
            "tolerance": tolerance,
            **request.settings,
            "max_output_error": max_output_error,
            "trust_remote_code": trust_remote_code,
        }
        try:
            parts = open_candidate(checkpoint, options.get("revision"), hints)
            references, transform = transformed_like(matching(source_parts, parts), parts[0])
        except BrokenCheckpointError as error:
            return finish(unreadable(error.finding, source, settings, thresholds), {}, started, reports)
        candidates = matching(parts, source_parts)

        # The models run first, so that a missing extra or text is refused before the weights are read.
        tried = _run_models(candidates[0], source, request if logits else None, trial, options)
        verification = Verification(candidates, references, settings, thresholds, tried, earlier_release, transform)
        run_section: Json = {}
        record = verify_checkpoint(verification, options, run_section)
        return finish(record, run_section | tried.run, started, reports)


def _refuse_without_source(flags: Json) -> None:
    """Raises for the first of these flags that has a value. Each of them needs `--against`."""
    for flag, value in flags.items():
        if value is not None:
            raise InputError(f"{flag} needs --against, to have something to compare with.")


def _run_models(
    candidate: StoredModel,
    source: StoredModel | None,
    request: LogitsRequest | None,
    trial: Trial | None,
    options: ReadOptions,
) -> Tried:
    """Does `--logits` and then `--run`, and returns what they found together. With neither, that is empty."""
    compared = Tried()
    if request and source:
        compared = predictions_of(source, request, options, [candidate]).compare(candidate)
    if not trial:
        return compared
    with _in_files(source, options) as source_files:
        tried = run_trial(trial, candidate.checkpoint, source_files)
    return compared.then(tried)


@contextmanager
def _in_files(source: StoredModel | None, options: ReadOptions) -> Generator[Checkpoint | None]:
    """Yields the source in files that an engine can load. If steps change it, that is a temporary copy."""
    if source is None or not source.is_changed_by_steps:
        yield source.checkpoint if source else None
        return
    with TemporaryDirectory(prefix="qconvert-merged-") as folder:
        merged = Path(folder, "model")
        merge_options: WriteOptions = {"output": merged, "threads": options.get("threads"), "device": "cpu"}
        record = pipeline.convert(partial(dense_conversion, [source], max_shard_size=None), merge_options)
        if not record["passed"]:
            finding = record["findings"][0]
            raise InputError(f"The source cannot be run: {finding['subject']}: {finding['problem']}.")
        yield pipeline.read(merged, {})[0].checkpoint
