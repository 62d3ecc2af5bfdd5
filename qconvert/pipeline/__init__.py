"""The pipeline: read, plan, run, check, publish. `verifying.py` is the same, with nothing to run or publish.

NumPy and the kernels are imported only once there is work for them, so that a dry run or a refusal is quick.
"""

import time
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from qconvert.checks.conversion_record import StagedOutput, check_dry_run, check_jobs, check_output
from qconvert.checks.thresholds import Thresholds
from qconvert.errors import BrokenCheckpointError
from qconvert.inputs.locate import Source
from qconvert.io.json_documents import Json
from qconvert.options import ReadOptions, WriteOptions, hints_of, progress_counter, reports_of, thresholds_of
from qconvert.output.staging import Stage
from qconvert.pipeline.method_pass import choose_devices, run_method
from qconvert.pipeline.placement import note_occupied_output, place_output, reports_outside
from qconvert.pipeline.publishing import assemble_output, check_repository, finish, publish
from qconvert.plan.conversion import Conversion
from qconvert.plan.schedule import schedule
from qconvert.plan.source import StoredModel, open_parts
from qconvert.plan.steps import NO_STEPS, StepOptions, apply_steps
from qconvert.report.joined_parts import named_findings, prefixes

if TYPE_CHECKING:
    from qconvert.inference.trial.engine_trial import Tried


class Judge(Protocol):
    """What compares a model's predictions with the source's."""

    def run_source(self) -> None: ...

    def compare(self, candidate: StoredModel) -> "Tried": ...


def read(
    source: Source, options: ReadOptions, steps: StepOptions = NO_STEPS, text_encoders: Collection[str] = ()
) -> list[StoredModel]:
    """Reads a checkpoint's headers and configs, and returns its parts as they are after the steps.

    A language model is one part. A diffusers pipeline has one for each denoiser, and one for each text encoder whose
    name matches a glob in `text_encoders`.
    """
    parts = open_parts(source, options.get("revision"), hints_of(options), text_encoders)
    for part, prefix in zip(parts, prefixes(parts[0].checkpoint), strict=True):
        faults = named_findings(prefix, part.reading.faults)
        if faults:
            raise BrokenCheckpointError(faults[0])
    return apply_steps(parts, steps)


def convert(
    plan: Callable[[], Conversion],
    options: WriteOptions,
    max_kl: float | None = None,
    find_judge: Callable[[], Judge | None] | None = None,
    run_in_engine: "Callable[[StoredModel], Tried] | None" = None,
) -> Json:
    """Makes a checkpoint and returns the record. `plan` reads the source and plans; only that differs between verbs.

    `find_judge` reads no weight. It raises if the output is to be run, and could not be measured. `run_in_engine`
    tries the staged output, once all else has passed.
    """
    started = time.monotonic()
    thresholds = thresholds_of(options, max_kl)
    reports = reports_of(options)
    conversion, output = place_output(plan(), options)
    judge = find_judge() if find_judge else None

    run: Json = {"output": str(output), "dry_run": bool(options.get("dry_run")), "published": False}
    if run["dry_run"]:
        record = check_dry_run(conversion, thresholds)
        note_occupied_output(conversion, output, options, record)
    else:
        record = _run_check_publish(conversion, output, thresholds, judge, run_in_engine, options, run)

    if not run["published"]:
        reports = reports_outside(output, reports, record)
    return finish(record, run, started, reports)


def _run_check_publish(
    conversion: Conversion,
    output: Path,
    thresholds: Thresholds,
    judge: Judge | None,
    run_in_engine: "Callable[[StoredModel], Tried] | None",
    options: WriteOptions,
    run: Json,
) -> Json:
    """Writes the shards in the stage, and publishes them if they pass. Returns the record, and fills in `run`."""
    from qconvert.runtime.workers import workers_for

    # What headers, configs and side files can show is shown before any work.
    jobs, checks, refusal = check_jobs(conversion, map(schedule, conversion.plans), thresholds)
    if refusal:
        return refusal

    # The repository, the source's run, the cluster and the device are checked outside the stage, where a refusal
    # costs no finished shard.
    source = conversion.source
    stage = Stage(output, source.is_file, options.get("overwrite", False), conversion.files)
    check_repository(conversion, output, jobs, stage, options)
    if judge:
        judge.run_source()
    devices = choose_devices(conversion, options)
    batches = [batch for job in jobs for batch in job.batches]

    with workers_for(options.get("ray"), devices.jobs, devices.threads, batches) as workers, stage:
        run |= workers.description
        if conversion.replan:
            conversion, _ = place_output(conversion.replan(jobs, stage.measured), options)
            jobs, checks, refusal = check_jobs(conversion, map(schedule, conversion.plans), thresholds)
            if refusal:
                return refusal
        jobs, method_summary = run_method(conversion, jobs, stage, devices, options, run)
        start_progress = partial(progress_counter, options.get("progress"), workers.size)
        measured, run["resumed_files"] = workers.convert(jobs, source, stage, conversion.sides.copies, start_progress)

        # The output is put together only if it is to be scanned, run or published, and then once.
        assembled = cache(partial(assemble_output, conversion, stage))
        measure = partial(_run_output, assembled, judge.compare) if judge else None
        try_in_engine = partial(_run_output, assembled, run_in_engine) if run_in_engine else None
        staged = StagedOutput(assembled, workers, measure, try_in_engine)
        record = check_output(conversion, jobs, measured, checks, thresholds, method_summary, staged)
        run |= record.pop("run", {})
        if record["passed"]:
            publish(conversion, record, stage, assembled(), options, run)
    return record


def _run_output(assembled: Callable[[], Path], run_model: "Callable[[StoredModel], Tried]") -> "Tried":
    return run_model(read(assembled(), {})[0])
