"""The record of a conversion, at each point where it can end: after headers, the planned output, or values."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from statistics import median
from typing import TYPE_CHECKING

from qconvert.checks import Checked
from qconvert.checks.checklist import Checks, check_folder, check_model, conclude, doubted, findings_of, joined
from qconvert.checks.thresholds import Thresholds
from qconvert.checks.waivers import fails
from qconvert.io.json_documents import Json
from qconvert.layouts.mlx.layout import NAME as MLX
from qconvert.layouts.reading import Reading
from qconvert.layouts.stamp import read_stamp
from qconvert.methods.method import MethodSummary
from qconvert.models.model import Model
from qconvert.plan.conversion import Conversion
from qconvert.plan.operations import InScheme, Operation
from qconvert.plan.quantize.pipeline_parts import advice
from qconvert.plan.records import Plan
from qconvert.plan.schedule import Job
from qconvert.report.coverage import Amount, amount_of, coverage
from qconvert.report.joined_parts import joined_layout, joined_verdicts, prefixes
from qconvert.report.layer_formats import format_of, formats, is_mixed, kv_cache_of
from qconvert.report.record import identity, planned_rows, totals
from qconvert.weights.weight import weights_in

if TYPE_CHECKING:
    from qconvert.inference.trial.engine_trial import Tried
    from qconvert.runtime.measure.errors_against_source import Measurement

STOPPED = "stopped before any work"


def check_dry_run(conversion: Conversion, thresholds: Thresholds) -> Json:
    """It reads nothing of a Hub repository but headers and configs."""
    checks = _check_plans(conversion, [None] * len(conversion.plans), conversion.source.origin.is_local)
    return _record(conversion, thresholds, _rows(conversion), checks, unreached="dry run")


def check_jobs(
    conversion: Conversion, scheduled: Iterable[tuple[list[Job], Reading]], thresholds: Thresholds
) -> tuple[list[Job], Checks, Json | None]:
    """Checks each planned output as it reads back. Returns all the jobs, the checks, and a record if they fail."""
    jobs = list[Job]()

    def readings() -> Iterator[Reading]:  # one at a time, since they are large
        for own, written in scheduled:
            jobs.extend(own)
            yield written

    checks = _check_plans(conversion, readings(), True)
    if (
        fails(findings_of(checks), thresholds.waive)
        or thresholds.min_quantized is not None
        or thresholds.max_size is not None
    ):
        record = _record(conversion, thresholds, _rows(conversion), checks, unreached=STOPPED)
        return jobs, checks, None if record["passed"] else record
    return jobs, checks, None


def _check_plans(conversion: Conversion, readings: Iterable[Reading | None], with_folder: bool) -> Checks:
    parts = zip(prefixes(conversion.source), map(_check_plan, conversion.plans, readings), strict=True)
    source, excluded = conversion.source, conversion.sides.excluded
    kept = replace(source, excluded=source.excluded | excluded)  # what --exclude leaves out is missed, if it matters
    folder = check_folder(kept, source if excluded else None) if with_folder else {}
    return joined([*parts, ("", folder | {"files": Checked(conversion.sides.findings)})])


def _check_plan(plan: Plan, written: Reading | None) -> Checks:
    """With no reading of the output, the source's tensors stand for it."""
    model = Model(plan.config, written.weights.shapes) if written else plan.model
    in_mlx_form = plan.shards[0].metadata["format"] == MLX
    return check_model(written, model, plan.source, not plan.source.is_file, in_mlx_form) | {
        "files": Checked(plan.findings)
    }


def check_output(
    conversion: Conversion,
    jobs: Sequence[Job],
    measurements: Iterator["Measurement"],
    checks: Checks,
    thresholds: Thresholds,
    method: MethodSummary | None,
    run_model: "Callable[[], Tried] | None",
) -> Json:
    """`run_model` is called only if all else has passed."""
    from qconvert.checks.values import Results, joined_results

    rows, each = _rows(conversion), []
    steps = ((op, batch.check_of(op)) for job in jobs for batch in job.batches for op in batch.operations)
    measured = zip(rows, steps, measurements, strict=True)
    for plan in conversion.plans:
        each.append(Results(thresholds, read_stamp(plan.shards[0].metadata, plan.shards[0].file), plan.model))
        for row, (operation, check), measurement in islice(measured, sum(len(s.contents) for s in plan.shards)):
            each[-1].add(row, check, measurement, operation.roundings)
    results = joined_results(prefixes(conversion.source), each)
    checks = checks | {
        "digests": Checked(note="stored"),
        "values": Checked(results.findings),
        "error": Checked(),
        "logits": Checked(note="needs verify --logits", ran=False),
        "engine": Checked(note="needs verify --run", ran=False),
    }
    summary = results.summary(rows) | ({"method": _method(rows, method)} if method else {})
    if run_model and fails(findings_of(checks), thresholds.waive):
        checks["logits"] = Checked(note="another check failed", ran=False)
    elif run_model:
        tried = run_model()
        summary, checks["logits"] = summary | tried.summary, Checked(tried.findings, ran=bool(tried.summary))
    return _record(conversion, thresholds, rows, checks, summary)


def _method(rows: Sequence[Json], method: MethodSummary) -> Json:
    """Gives each row its output errors, and returns their medians."""
    for row in (row for row in rows if row["name"] in method.errors):
        outputs, *errors = method.errors[row["name"]]
        row["output_error"], row["rtn_output_error"] = (
            math.sqrt(each / outputs) if outputs else None for each in errors
        )
    measured = [row for row in rows if row.get("output_error") is not None]
    medians = {
        key: median(row[key] for row in measured) if measured else None for key in ("output_error", "rtn_output_error")
    }
    return {"name": method.name, **method.counts, **medians}


def _rows(conversion: Conversion) -> list[Json]:
    parts = zip(prefixes(conversion.source), conversion.plans, strict=True)
    return [row for prefix, plan in parts for row in planned_rows(plan, prefix)]


def _amounts(plan: Plan) -> Iterator[Amount]:
    def amount(op: Operation) -> Amount:
        role = plan.model.role(weights_in(op.source)[0].name)
        return amount_of(op.target, role, isinstance(op, InScheme), op.reason)

    return chain.from_iterable(shard.contents.each(amount) for shard in plan.shards)


def _formats(plans: Sequence[Plan], summary: Json) -> Json:
    """The summary's entries on mixed formats, the KV cache, and the schemes that the source has been through."""
    entries: Json = {}
    if is_mixed(summary):
        contents = (shard.contents for plan in plans for shard in plan.shards)
        named = (zip(each.names, each.each(lambda op: format_of(op.target)), strict=True) for each in contents)
        entries["formats"] = formats(chain.from_iterable(named))
    in_source = set[str]()
    for plan in plans:
        if cache := kv_cache_of(plan.config):
            entries["kv_cache"] = cache
        in_source.update(weight.scheme_name for op in plan.kinds for weight in weights_in(op.source) if weight.scheme)
        in_source.update(*(read_stamp(shard.metadata, shard.file).been_through for shard in plan.source.shards))
    if in_source:
        entries["source_schemes"] = sorted(in_source)
    return entries


def _record(
    conversion: Conversion,
    thresholds: Thresholds,
    rows: list[Json],
    checks: Checks,
    measured: Json | None = None,
    unreached: str = "",
) -> Json:
    plans, parts = conversion.plans, list(zip(prefixes(conversion.source), conversion.plans, strict=True))
    summary = totals(rows, joined_layout(p.layout for p in plans), sum(p.size for p in plans), len(conversion.shards))
    summary |= coverage(chain.from_iterable(map(_amounts, plans)))
    summary |= {"source_bytes": sum(plan.source.size for plan in plans), **(measured or {})}
    summary |= _formats(plans, summary)
    notes = [f"{prefix}: {note}" if prefix else note for prefix, plan in parts for note in plan.notes]
    return conclude(
        conversion.command,
        checks,
        thresholds,
        summary,
        rows,
        doubted(joined_verdicts(plan.verdicts for plan in plans), checks),
        conversion.settings,
        [*notes, *conversion.sides.notes, *advice(plans)],
        unreached=unreached,
        source=identity(conversion.source),
        left_out=list(conversion.sides.left_out),
    )
