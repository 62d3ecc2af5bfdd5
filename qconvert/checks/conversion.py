"""The record of a conversion, at each point where it can end: after headers, the planned output, or values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING

from qconvert.checks.completeness import audit_experts
from qconvert.checks.config import audit_weights
from qconvert.checks.gates import Gates, judge_totals
from qconvert.errors import Finding
from qconvert.layouts.reading import Reading
from qconvert.layouts.stamp import read_stamp
from qconvert.models.model import Model
from qconvert.plan.conversion import Conversion
from qconvert.plan.parts import advice
from qconvert.plan.schedule import Job
from qconvert.report.parts import joined_layout, joined_verdicts, named_findings, prefixes
from qconvert.report.record import identity, make_record, planned_rows, totals, versions
from qconvert.storage.documents import Json

if TYPE_CHECKING:
    from qconvert.runtime.check import Measurement


def check_headers(conversion: Conversion, gates: Gates, dry_run: bool) -> Json | None:
    """The record of a dry run, or of a conversion that misses a limit on its totals. None if it is to go on."""
    if not dry_run and gates.min_quantized is None and gates.max_size is None:
        return None
    record = _record(conversion, gates, _rows(conversion))
    return record if dry_run or any(judge_totals(record["summary"], gates)) else None


def check_jobs(
    conversion: Conversion, scheduled: Iterable[tuple[list[Job], Reading]], gates: Gates
) -> tuple[list[Job], Json | None, list[Finding]]:
    """Audits each planned output as it reads back. Returns all the jobs, a record if that fails, and the findings."""
    jobs, findings = list[Job](), list[Finding]()
    for prefix, plan, (own, written) in zip(prefixes(conversion.source), conversion.plans, scheduled, strict=True):
        model, whole = (
            Model(plan.config, written.weights.shapes),
            not plan.source.is_file,
        )
        found = [*audit_weights(written, model, whole), *(audit_experts(model, False) if whole else ())]
        jobs += own
        findings += named_findings(prefix, found)
    fails = any(finding.severity == "error" for finding in findings)
    return jobs, _record(conversion, gates, _rows(conversion), findings) if fails else None, findings


def check_output(
    conversion: Conversion,
    jobs: Sequence[Job],
    measurements: Iterator["Measurement"],
    findings: list[Finding],
    gates: Gates,
) -> Json:
    from qconvert.checks.values import Results, joined_results

    rows, each = _rows(conversion), []
    steps = ((op, batch.check_of(op)) for job in jobs for batch in job.batches for op in batch.operations)
    measured = zip(rows, steps, measurements, strict=True)
    for plan in conversion.plans:
        each.append(Results(gates, read_stamp(plan.shards[0].metadata, plan.shards[0].file), plan.model))
        for row, (operation, check), measurement in islice(measured, sum(len(s.contents) for s in plan.shards)):
            each[-1].add(row, check, measurement, operation.roundings)
    results = joined_results(prefixes(conversion.source), each)
    return _record(conversion, gates, rows, findings + results.findings, results.summary(rows))


def _rows(conversion: Conversion) -> list[Json]:
    parts = zip(prefixes(conversion.source), conversion.plans, strict=True)
    return [row for prefix, plan in parts for row in planned_rows(plan, prefix)]


def _record(
    conversion: Conversion,
    gates: Gates,
    rows: list[Json],
    findings: Iterable[Finding] = (),
    measured: Json | None = None,
) -> Json:
    plans, parts = conversion.plans, list(zip(prefixes(conversion.source), conversion.plans, strict=True))
    summary = totals(rows, joined_layout(p.layout for p in plans), sum(p.size for p in plans), len(conversion.shards))
    summary |= {"source_bytes": sum(plan.source.size for plan in plans), **(measured or {})}
    notes = [f"{prefix}: {note}" if prefix else note for prefix, plan in parts for note in plan.notes]
    planned = [finding for prefix, plan in parts for finding in named_findings(prefix, plan.findings)]
    return make_record(
        conversion.command,
        summary,
        rows,
        [*planned, *conversion.sides.findings, *judge_totals(summary, gates), *findings],
        joined_verdicts(plan.verdicts for plan in plans),
        [*notes, *conversion.sides.notes, *advice(plans)],
        options=conversion.settings | asdict(gates),
        versions=versions(),
        source=identity(conversion.source),
    )
