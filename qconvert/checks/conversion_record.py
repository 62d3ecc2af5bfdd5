"""The record of a conversion, at each point where it can end: after headers, the planned output, or values.

NumPy is imported only once there are values, so that a dry run or a refusal is quick.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qconvert.checkpoint.contents import SUFFIX
from qconvert.checks import Checked
from qconvert.checks.checklist import Checks, add_result, findings_of, run_checklist
from qconvert.checks.conclusion import conclude, doubt_verdicts, unmet_targets
from qconvert.checks.conversion_summary import add_output_errors, conversion_rows, conversion_summary
from qconvert.checks.evidence import FolderEvidence, ModelEvidence, RunEvidence, SubmodelEvidence, ValueEvidence
from qconvert.checks.thresholds import Thresholds
from qconvert.checks.waivers import fails
from qconvert.io.json_documents import Json
from qconvert.layouts.mlx.layout import NAME as MLX
from qconvert.layouts.reading import Reading
from qconvert.layouts.stamp import read_stamp
from qconvert.methods.method import MethodSummary
from qconvert.models.model import Model
from qconvert.plan.conversion import Conversion
from qconvert.plan.operations import Operation
from qconvert.plan.planned_output import Plan
from qconvert.plan.quantize.pipeline_parts import advice
from qconvert.plan.schedule import Job
from qconvert.plan.verification import Check
from qconvert.report.joined_parts import joined_verdicts, prefixes
from qconvert.report.record import identity

if TYPE_CHECKING:
    from qconvert.inference.trial.engine_trial import Tried
    from qconvert.runtime.measure.errors_against_source import Measurement
    from qconvert.runtime.workers import Workers


class CheckedJobs(NamedTuple):
    """The work of a conversion, once its planned output has been checked."""

    jobs: list[Job]
    checks: Checks
    refusal: Json | None  # the record, if the planned output already fails


class StagedOutput(NamedTuple):
    """The means to check an output as a whole. They cost time, so they are used only if all else has passed."""

    assemble: Callable[[], Path]  # puts the output together inside the stage, once, and returns where it is
    workers: "Workers"
    run_model: "Callable[[], Tried] | None"  # compares its predictions with the source's, for --max-kl
    run_in_engine: "Callable[[], Tried] | None"  # for --run


def check_dry_run(conversion: Conversion, thresholds: Thresholds) -> Json:
    """Returns the record of a dry run, which reads nothing of a Hub repository but headers and configs."""
    checks: Checks = {}
    for prefix, plan in _prefixed_plans(conversion):
        run_checklist(checks, _model_evidence(plan, None), prefix)
    _check_side_files(checks, conversion, may_read=conversion.source.origin.is_local)
    return _record(conversion, thresholds, conversion_rows(conversion), checks, measured={}, why_stopped="dry run")


def check_jobs(
    conversion: Conversion, scheduled: Iterable[tuple[list[Job], Reading]], thresholds: Thresholds
) -> CheckedJobs:
    """Checks the planned output before any work. `scheduled` gives each plan's jobs, and its output as it reads back.

    Those readings are large, so they are taken one at a time.
    """
    jobs: list[Job] = []
    checks: Checks = {}
    for (prefix, plan), (plan_jobs, reading) in zip(_prefixed_plans(conversion), scheduled, strict=True):
        jobs += plan_jobs
        run_checklist(checks, _model_evidence(plan, reading), prefix)
    _check_side_files(checks, conversion, may_read=True)
    if not thresholds.limits_totals and not fails(findings_of(checks), thresholds.waive):
        return CheckedJobs(jobs, checks, None)
    rows = conversion_rows(conversion)
    record = _record(conversion, thresholds, rows, checks, measured={}, why_stopped="stopped before any work")
    return CheckedJobs(jobs, checks, None if record["passed"] else record)


def check_output(
    conversion: Conversion,
    jobs: Sequence[Job],
    measurements: Iterator["Measurement"],
    planned_checks: Checks,
    thresholds: Thresholds,
    method: MethodSummary | None,
    output: StagedOutput,
) -> Json:
    """Returns the record of a conversion whose shards are written, given a measurement for each of the jobs' weights.

    `planned_checks` are those of `check_jobs`.
    """
    checks = dict(planned_checks)
    rows = conversion_rows(conversion)
    measured = _check_values(checks, conversion, rows, jobs, measurements, thresholds)
    if method:
        measured["method"] = add_output_errors(rows, method)
    _check_copied_submodels(checks, conversion, output, thresholds)
    run = _run_evidence(checks, output, thresholds)
    run_checklist(checks, run)
    if output.run_in_engine is None or fails(findings_of(checks), thresholds.waive):
        return _record(conversion, thresholds, rows, checks, measured | run.summary)
    tried = output.run_in_engine()
    checks["engine"] = Checked()
    record = _record(conversion, thresholds, rows, checks, measured | run.summary | tried.summary, tried=tried)
    return record | {"run": tried.run}


def _prefixed_plans(conversion: Conversion) -> list[tuple[str, Plan]]:
    """Returns each plan with what stands before its names in the record."""
    return list(zip(prefixes(conversion.source), conversion.plans, strict=True))


def _model_evidence(plan: Plan, reading: Reading | None) -> ModelEvidence:
    """Describes a planned output. With no reading of it, the source's tensors stand for its own."""
    source = plan.source
    config_file = source.config_file or f"{source.root}config.json"
    return ModelEvidence(
        model=Model(plan.config, reading.weights.shapes) if reading else plan.model,
        reading=reading,
        source=source,
        config_file=config_file if plan.config else None,
        is_file=source.is_file,
        is_rearranged=plan.shards[0].metadata["format"] == MLX,
        shard_findings=plan.findings,
    )


def _check_side_files(checks: Checks, conversion: Conversion, may_read: bool) -> None:
    """Checks the files that are to be copied, where they lie in the source."""
    add_result(checks, "files", Checked(conversion.sides.findings))
    if not may_read:
        return
    source = conversion.source
    excluded = conversion.sides.excluded
    kept = replace(source, excluded=source.excluded | excluded)
    # Copies need no comparison with their source, but what --exclude leaves out is missed, if it matters.
    run_checklist(checks, FolderEvidence(kept, source if excluded else None))


def _check_values(
    checks: Checks,
    conversion: Conversion,
    rows: list[Json],
    jobs: Sequence[Job],
    measurements: Iterator["Measurement"],
    thresholds: Thresholds,
) -> Json:
    """Judges each written weight and fills in its row. Returns the summary's entries on errors."""
    from qconvert.checks.values.error_statistics import joined_totals
    from qconvert.checks.values.value_judge import ValueJudge

    weights = zip(rows, _operations_and_checks(jobs), measurements, strict=True)
    part_totals = []
    for prefix, plan in _prefixed_plans(conversion):
        first_shard = plan.shards[0]
        judge = ValueJudge(thresholds, read_stamp(first_shard.metadata, first_shard.file), plan.model)
        weight_count = sum(len(shard.contents) for shard in plan.shards)
        for row, (operation, check), measurement in islice(weights, weight_count):
            judge.add(row, check, measurement, operation.roundings)
        part_totals.append(judge.totals)
        run_checklist(checks, ValueEvidence(findings=judge.findings(), stored=None, has_source=True), prefix)
    return joined_totals(prefixes(conversion.source), part_totals).summary(rows)


def _operations_and_checks(jobs: Sequence[Job]) -> Iterator[tuple[Operation, Check]]:
    for job in jobs:
        for batch in job.batches:
            for operation in batch.operations:
                yield operation, batch.check_of(operation)


def _check_copied_submodels(
    checks: Checks, conversion: Conversion, output: StagedOutput, thresholds: Thresholds
) -> None:
    """Scans the weights that are only copied, such as a VAE's. `verify` does not read those that --include adds."""
    from qconvert.checks.values.stored_values import scan_copied_submodels

    copies = [file for file in conversion.sides.copies if file not in conversion.sides.included]
    if not any(file.endswith(SUFFIX) for file in copies) or fails(findings_of(checks), thresholds.waive):
        return
    findings = scan_copied_submodels(
        output.assemble(), copies, lambda batches, origin: output.workers.check(batches, origin, None, None), thresholds
    )
    run_checklist(checks, SubmodelEvidence(findings))


def _run_evidence(checks: Checks, output: StagedOutput, thresholds: Thresholds) -> RunEvidence:
    """Runs the output, if that is asked for and all else has passed."""
    not_run = RunEvidence(summary={}, why_no_logits="needs verify --logits", why_no_engine="needs --run")
    if output.run_in_engine:
        not_run = replace(not_run, why_no_engine="another check failed")
    if output.run_model is None:
        return not_run
    if fails(findings_of(checks), thresholds.waive):
        return replace(not_run, why_no_logits="another check failed")
    tried = output.run_model()
    return replace(not_run, summary=tried.summary, logit_findings=tried.findings, why_no_logits="")


def _record(
    conversion: Conversion,
    thresholds: Thresholds,
    rows: list[Json],
    checks: Checks,
    measured: Json,
    why_stopped: str = "",
    tried: "Tried | None" = None,
) -> Json:
    notes = list(conversion.notes)
    for prefix, plan in _prefixed_plans(conversion):
        notes += [f"{prefix}: {note}" if prefix else note for note in plan.notes]
    predicted_verdicts = joined_verdicts(plan.verdicts for plan in conversion.plans)
    verdicts = doubt_verdicts(predicted_verdicts, checks)
    engine_findings = []
    if tried:
        verdicts = tried.settle(verdicts)
        engine_findings = list(tried.findings)
        if not fails(engine_findings, thresholds.waive):
            engine_findings += unmet_targets(verdicts, conversion.settings["target"])
    return conclude(
        conversion.command,
        checks,
        thresholds,
        summary=conversion_summary(conversion, rows, measured),
        rows=rows,
        verdicts=verdicts,
        engine_findings=engine_findings,
        settings=conversion.settings,
        notes=[*notes, *conversion.sides.notes, *_transform_notes(conversion)],
        why_stopped=why_stopped,
        source=identity(conversion.source),
        left_out=list(conversion.sides.left_out),
    )


def _transform_notes(conversion: Conversion) -> list[str]:
    """Says that a transform is still to come, or else what would give a closer model where none was sought."""
    choice = conversion.settings.get("transform", "none")
    if choice == "none":
        return advice(conversion.plans)
    if conversion.replan:
        return [f"A full run first runs the model, for --transform {choice}. This plan is from before that."]
    return []
