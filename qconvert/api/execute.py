"""Carrying out a plan: stage, convert, judge, publish."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.api.common import WriteOptions, advancing, path_of, reports_of, versions
from qconvert.checkpoint.checkpoint import Checkpoint
from qconvert.checkpoint.documents import Json
from qconvert.checkpoint.sides import REPORT_FILE
from qconvert.engine.destination import default_output, inputs_of, refuse_overlap
from qconvert.errors import Finding, ResourceError
from qconvert.layouts.stamp import read_stamp
from qconvert.plan.plan import Plan
from qconvert.report.files import check_reports, write_reports
from qconvert.report.gates import Gates, judge_totals
from qconvert.report.json_file import render as render_json
from qconvert.report.record import STATISTICS, identity, make_record, totals, weight_row

if TYPE_CHECKING:
    from qconvert.engine.check import Outcome
    from qconvert.engine.cluster import Cluster
    from qconvert.engine.staging import Stage

REPORT_BYTES = 600  # a row


@dataclass(frozen=True)
class Conversion:
    command: str
    plan: Plan
    name: str  # of the result, for the default output
    settings: Json
    gates: Gates
    started: float
    input_files: Sequence[Path] = ()
    input_checkpoints: Sequence[Checkpoint] = ()


def execute(conversion: Conversion, options: WriteOptions) -> Json:
    plan, asked = conversion.plan, options.get("output")
    output = default_output(plan.source, conversion.name) if asked is None else path_of(asked)
    inputs = {*conversion.input_files}.union(*map(inputs_of, (plan.source, *conversion.input_checkpoints)))
    refuse_overlap(output, inputs)
    reports = reports_of(options)
    check_reports(
        reports,
        (plan.source, *conversion.input_checkpoints),
        [*conversion.input_files, *(output / file for file in (*plan.documents, *plan.copies))],
    )
    rows = [
        {**weight_row(task.target, task.scheme), "reason": task.reason, **dict.fromkeys(STATISTICS)}
        for task in plan.tasks
    ]
    summary = totals(rows, plan.layout, plan.size, len(plan.jobs)) | {"source_bytes": plan.source.size}
    findings = [*plan.findings, *judge_totals(summary, conversion.gates)]
    run = {"output": str(output), "dry_run": bool(options.get("dry_run")), "published": False}
    record = _record(conversion, summary, rows, findings)
    # A gate that headers can fail is failed before any work.
    if record["passed"] and not run["dry_run"]:
        record = _convert(conversion, options, output, summary, rows, findings, run)
    record["run"] = run | {"seconds": round(time.monotonic() - conversion.started, 3)}
    write_reports(record, reports)
    return record


def _record(conversion: Conversion, summary: Json, rows: list[Json], findings: list[Finding]) -> Json:
    plan, notes = conversion.plan, list(conversion.plan.notes)
    narrow = any(task.scale_set and task.scheme and task.scheme.element.bits == 4 for task in plan.tasks)
    if narrow and conversion.settings.get("scale_rule") == "max":
        notes.append("At 4 bits, --scale-rule search gives a closer model in the same format.")
    return make_record(
        conversion.command,
        summary,
        rows,
        findings,
        plan.verdicts,
        notes,
        options=conversion.settings | asdict(conversion.gates),
        versions=versions(),
        source=identity(plan.source),
    )


def _convert(
    conversion: Conversion,
    options: WriteOptions,
    output: Path,
    summary: Json,
    rows: list[Json],
    findings: list[Finding],
    run: Json,
) -> Json:
    # Imported here, so that a dry run loads neither NumPy nor a compiler.
    from qconvert.engine.cluster import connect
    from qconvert.engine.receipts import part_path
    from qconvert.engine.staging import Stage
    from qconvert.report.results import Results

    plan, origin = conversion.plan, conversion.plan.source.origin
    overwrite, repository = options.get("overwrite", False), options.get("push_to_hub")
    stage, single = Stage(output, plan.source.is_file, overwrite), output.name if plan.source.is_file else None
    # The repository and the cluster are checked outside the stage, where a refusal costs no finished shard.
    if repository is not None:
        from qconvert.engine.upload import check_push, push

        # With nothing left to convert, the model that is there may be this one. `push` can tell.
        converted = all(part_path(stage.parts, job).with_suffix(".receipt").exists() for job in plan.jobs)
        check_push(repository, origin, single, overwrite or converted)
    with connect(options.get("ray"), options.get("device", "auto"), options.get("threads")) as cluster, stage:
        outcomes = _run(plan, stage, cluster, options, run)
        results = Results(conversion.gates, read_stamp(plan.jobs[0].shard.metadata, str(output)))
        checks = (check for job in plan.jobs for wave in job.waves for check in wave.checks)
        for row, task, check, outcome in zip(rows, plan.tasks, checks, outcomes, strict=True):
            results.add(row, check, outcome, task.scheme if task.action == "round" else None)
        record = _record(conversion, summary | results.summary(rows), rows, findings + results.findings)
        if record["passed"]:
            # The stored report leaves out `run`, so that the same conversion gives the same folder, byte for byte.
            documents = {} if plan.source.is_file else {REPORT_FILE: render_json(record).encode(), **plan.documents}
            shards = {job.shard.file: part_path(stage.parts, job) for job in plan.jobs}
            ready = stage.assemble(shards, documents, {file: partial(origin.copy, file) for file in plan.copies})
            if repository is not None:  # before publishing, so that after a failure the same command resumes
                message, quiet = f"Add the {conversion.name} weights", options.get("progress") is None
                commit = push(repository, ready, single, overwrite, message, quiet)
                run["pushed"] = {"repository": repository, "commit": commit}
            stage.publish()
            run["published"] = True
    return record


def _run(plan: Plan, stage: "Stage", cluster: "Cluster | None", options: WriteOptions, run: Json) -> list["Outcome"]:
    from qconvert.backends.select import choose
    from qconvert.engine.check import work_size
    from qconvert.engine.receipts import fingerprint, load_receipt, part_path
    from qconvert.engine.run import run_jobs

    origin = plan.source.origin
    stamps = {shard.file: origin.stamp(shard.file) for shard in plan.source.shards}
    prints = [fingerprint(job, origin) for job in plan.jobs]
    done = [load_receipt(stage.parts, job, mark) for job, mark in zip(plan.jobs, prints, strict=True)]
    pending = [(job, mark) for job, mark, outcomes in zip(plan.jobs, prints, done, strict=True) if outcomes is None]
    sides = sum(map(len, plan.documents.values())) + sum(origin.files[file] for file in plan.copies)
    scratch = 0 if cluster else origin.scratch_size([wave.extents for job, _ in pending for wave in job.waves])
    stage.reserve(
        {
            part_path(stage.parts, job).stem
            for job, outcomes in zip(plan.jobs, done, strict=True)
            if outcomes is not None
        },
        sum(job.shard.size for job, _ in pending) + sides + scratch + 2 * REPORT_BYTES * len(plan.tasks),
    )
    total = sum(work_size(check) for job in plan.jobs for wave in job.waves for check in wave.checks)
    left = sum(work_size(check) for job, _ in pending for wave in job.waves for check in wave.checks)
    device = cluster.device if cluster else choose(options.get("device", "auto"), options.get("threads"), left)
    run |= {
        "device": device.name,
        "device_reason": device.reason,
        "threads": device.threads,
        "resumed_files": len(done) - len(pending),
    }
    advance = advancing(options.get("progress"), total, total - left)
    if cluster and pending:
        fresh = iter(cluster.run_jobs(pending, origin, stage.parts, advance))
    else:
        fresh = iter(run_jobs(pending, origin, stage.parts, device, advance) if pending else ())
    for file, stamp in stamps.items():
        if origin.stamp(file) != stamp:
            raise ResourceError(f"{origin.label(file)} changed during the run. Run the command again.")
    return [outcome for outcomes in done for outcome in (next(fresh) if outcomes is None else outcomes)]
