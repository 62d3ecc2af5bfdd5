"""A conversion's steps: stage, convert what is not there yet, judge, publish."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.api.options import WriteOptions, advancing
from qconvert.backends.select import choose, workload
from qconvert.checks.completeness import audit_experts
from qconvert.checks.config import audit_weights
from qconvert.checks.values import Results, joined_results
from qconvert.errors import Finding, ResourceError
from qconvert.layouts.stamp import read_stamp
from qconvert.models.model import Model
from qconvert.plan.assemble import documents_of
from qconvert.plan.plan import Job
from qconvert.plan.schedule import schedule
from qconvert.report import json_file
from qconvert.report.parts import named_findings, prefixes
from qconvert.runtime.check import Measurement, work_size
from qconvert.runtime.cluster import connect
from qconvert.runtime.receipts import fingerprint, load_receipt
from qconvert.runtime.run import run_jobs
from qconvert.storage.checkpoint import Checkpoint
from qconvert.storage.documents import Json
from qconvert.storage.sides import REPORT_FILE
from qconvert.storage.staging import Stage, part_path, receipt_path

if TYPE_CHECKING:
    from qconvert.api.execute import Conversion

BOOKKEEPING_BYTES = 1500  # for each weight: its receipt, its row in the report and its lines in the index


def convert_and_publish(conversion: "Conversion", options: WriteOptions, output: Path, run: Json) -> Json:
    """Returns the record, and fills in `run`."""
    source, jobs, findings = conversion.source, list[Job](), list[Finding]()
    for prefix, plan in conversion.parts:
        own, written = schedule(plan)
        model = Model(plan.config, written.weights.shapes)
        whole = not plan.source.is_file
        found = [*audit_weights(written, model, whole), *(audit_experts(model, False) if whole else ())]
        jobs += own
        findings += named_findings(prefix, found)
    if any(finding.severity == "error" for finding in findings):
        return conversion.record(list(conversion.rows()), findings)
    overwrite, repository = options.get("overwrite", False), options.get("push_to_hub")
    stage, single = Stage(output, source.is_file, overwrite, conversion.files), output.name if source.is_file else None
    parts = {job.shard.file: part_path(stage.parts, job.shard.file) for job in jobs}
    # The repository, the cluster and the device are checked outside the stage, where a refusal costs no finished shard.
    if repository is not None:
        from qconvert.storage.upload import check_push, push

        # With nothing left to convert, the model that is there may be this one. `push` can tell.
        converted = all(receipt_path(part).exists() for part in parts.values())
        check_push(repository, source.origin, single, overwrite or converted)
    work = {job.shard.file: sum(work_size(check) for wave in job.waves for check in wave.checks) for job in jobs}
    asked = options.get("device", "auto"), options.get("threads")
    with connect(options.get("ray"), *asked) as cluster, ExitStack() as stack:
        count = sum(len(plan.operations) for plan in conversion.plans)
        load = workload(sum(work.values()), count, any(job.rule.name == "search" for job in jobs))
        device = cluster.device if cluster else choose(*asked, load)
        run |= {"device": device.name, "device_reason": device.reason, "threads": device.threads}
        stack.enter_context(stage)
        finished, pending = _resume(conversion, jobs, stage, spools=cluster is None)
        run["resumed_files"] = len(finished)
        advance = advancing(options.get("progress"), sum(work.values()), sum(work[file] for file in finished))
        if pending:
            runner = cluster.run_jobs if cluster else partial(run_jobs, device=device)
            with _unchanging(source):
                fresh = map(deque, runner(pending, source.origin, stage.parts, advance=advance))
            finished |= zip((job.shard.file for job, _ in pending), fresh, strict=True)
        record = _judge(conversion, jobs, finished, findings)
        if record["passed"]:
            documents = dict[str, Iterable[bytes]]({file: [text] for file, text in conversion.documents.items()})
            for plan in conversion.plans:
                documents |= documents_of(plan)
            # The stored report leaves out `run`, so that the same conversion gives the same folder, byte for byte.
            report = map(str.encode, json_file.lines(record))
            copies = {
                file: partial(source.origin.copy, file) for file in conversion.sides.copies if file not in documents
            }
            ready = stage.assemble(parts, {} if source.is_file else {REPORT_FILE: report, **documents}, copies)
            if repository is not None:  # before publishing, so that after a failure the same command resumes
                message, quiet = f"Add the {conversion.name} weights", options.get("progress") is None
                run["pushed"] = {
                    "repository": repository,
                    "commit": push(repository, ready, single, overwrite, message, quiet),
                }
            stage.publish()
            run["published"] = True
    return record


def _judge(
    conversion: "Conversion", jobs: Sequence[Job], outcomes: dict[str, deque[Measurement]], findings: list[Finding]
) -> Json:
    """Each outcome is let go as its row is made, so that the two are never in memory in full together."""
    rows, blank_rows, each = [], conversion.rows(), []
    checks = (
        (check, outcomes[job.shard.file].popleft()) for job in jobs for wave in job.waves for check in wave.checks
    )
    for plan in conversion.plans:
        each.append(Results(conversion.gates, read_stamp(plan.shards[0].metadata, plan.shards[0].file), plan.model))
        for op in plan.operations:
            rows.append(next(blank_rows))
            each[-1].add(rows[-1], *next(checks), op.roundings)
    results = joined_results(prefixes(conversion.source), each)
    return conversion.record(rows, findings + results.findings, results.summary(rows))


def _resume(
    conversion: "Conversion", jobs: Sequence[Job], stage: Stage, spools: bool
) -> tuple[dict[str, deque[Measurement]], list[tuple[Job, str]]]:
    """The outcomes of the shards that are staged already, and the other jobs, once there is room for those."""
    origin, finished, pending = conversion.source.origin, {}, []
    for job in jobs:
        mark = fingerprint(job, origin)
        if (outcomes := load_receipt(stage.parts, job, mark)) is None:
            pending.append((job, mark))
        else:
            finished[job.shard.file] = deque(outcomes)
    size = sum(job.shard.size for job, _ in pending) + sum(origin.files[file] for file in conversion.sides.copies)
    size += origin.scratch_size([wave.extents for job, _ in pending for wave in job.waves]) if spools else 0
    kept = {part_path(stage.parts, file).stem for file in finished}
    stage.reserve(kept, size + BOOKKEEPING_BYTES * sum(len(plan.operations) for plan in conversion.plans))
    return finished, pending


@contextmanager
def _unchanging(source: Checkpoint) -> Generator[None]:
    stamps = {shard.file: source.origin.stamp(shard.file) for part in source.parts for shard in part.shards}
    yield
    for file, stamp in stamps.items():
        if source.origin.stamp(file) != stamp:
            raise ResourceError(f"{source.origin.label(file)} changed during the run. Run the command again.")
