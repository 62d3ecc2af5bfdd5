"""Carrying out a plan: a dry run, or a conversion with its reports."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from qconvert.api.options import WriteOptions, reports_of
from qconvert.backends.select import checked_name
from qconvert.checks.gates import Gates, judge_totals
from qconvert.errors import Finding, InputError
from qconvert.plan.parts import advice
from qconvert.plan.plan import Plan, PlannedShard
from qconvert.plan.sides import SideFiles, plan_sides
from qconvert.report.files import check_reports, write_reports
from qconvert.report.parts import joined_layout, joined_verdicts, named_findings, prefixes
from qconvert.report.record import identity, make_record, planned_rows, totals, versions
from qconvert.storage.checkpoint import SUFFIX, Checkpoint
from qconvert.storage.destination import inputs_of, output_for, refuse_occupied, refuse_overlap
from qconvert.storage.documents import Json
from qconvert.storage.origin import Folder
from qconvert.storage.sides import REPORT_FILE


@dataclass(frozen=True)
class Conversion:
    command: str
    plans: Sequence[Plan]  # one for each of the source's parts
    name: str  # of the result, for the default output
    settings: Json
    gates: Gates
    started: float
    input_files: Sequence[Path] = ()
    input_checkpoints: Sequence[Checkpoint] = ()
    documents: Mapping[str, bytes] = field(default_factory=dict)  # more files for the output folder
    sides: SideFiles = field(default_factory=SideFiles)  # `execute` plans them

    @property
    def source(self) -> Checkpoint:
        return self.plans[0].source

    @property
    def parts(self) -> list[tuple[str, Plan]]:
        """Each plan, with what stands before its names in the record."""
        return list(zip(prefixes(self.source), self.plans, strict=True))

    @property
    def shards(self) -> list[PlannedShard]:
        return [shard for plan in self.plans for shard in plan.shards]

    @property
    def files(self) -> list[str]:
        """The output's shards and copies."""
        return [*(shard.file for shard in self.shards), *self.sides.copies]

    def rows(self) -> Iterator[Json]:
        return (row for prefix, plan in self.parts for row in planned_rows(plan, prefix))

    def totals(self, rows: Iterable[Json]) -> Json:
        layout, size = joined_layout(plan.layout for plan in self.plans), sum(plan.size for plan in self.plans)
        return totals(rows, layout, size, len(self.shards)) | {"source_bytes": sum(p.source.size for p in self.plans)}

    def record(self, rows: list[Json], findings: Iterable[Finding] = (), measured: Json | None = None) -> Json:
        summary = self.totals(rows) | (measured or {})
        notes = [f"{prefix}: {note}" if prefix else note for prefix, plan in self.parts for note in plan.notes]
        notes += [*self.sides.notes, *advice(self.plans)]
        planned = [finding for prefix, plan in self.parts for finding in named_findings(prefix, plan.findings)]
        findings = [*planned, *self.sides.findings, *judge_totals(summary, self.gates), *findings]
        sections = {
            "options": self.settings | asdict(self.gates),
            "versions": versions(),
            "source": identity(self.source),
        }
        verdicts = joined_verdicts(plan.verdicts for plan in self.plans)
        return make_record(self.command, summary, rows, findings, verdicts, notes, **sections)


def execute(conversion: Conversion, options: WriteOptions) -> Json:
    source, gates, reports = conversion.source, conversion.gates, reports_of(options)
    checked_name(options.get("device", "auto"), options.get("threads"))
    output = output_for(source, options.get("output"), conversion.name)
    inputs = {*conversion.input_files}.union(*map(inputs_of, (source, *conversion.input_checkpoints)))
    refuse_overlap(output, inputs)
    sides = plan_sides(source, {shard.file for shard in conversion.shards})
    if isinstance(origin := source.origin, Folder):  # an earlier run's report is no part of the model
        stale = {path.resolve() for path in reports}
        sides = replace(sides, copies=[file for file in sides.copies if origin.path / file not in stale])
    conversion, own = replace(conversion, sides=sides), [REPORT_FILE, *sides.copies]
    for plan in conversion.plans:
        own += [plan.source.config_file or "config.json", plan.index_file or ""]
        own += [plan.source.root + name for name in plan.side_configs]
    check_reports(reports, inputs, [*conversion.input_files, *(output / file for file in own)])
    run: Json = {"output": str(output), "dry_run": bool(options.get("dry_run")), "published": False}
    # A gate that headers can fail is failed before any work.
    has_totals = gates.min_quantized is not None or gates.max_size is not None
    if run["dry_run"] or (has_totals and any(judge_totals(conversion.totals(conversion.rows()), gates))):
        record = conversion.record(list(conversion.rows()))
        try:
            refuse_occupied(output, source.is_file, options.get("overwrite", False), conversion.files)
        except InputError as error:
            record["notes"].append(f"A real run would stop: {error}")
    else:
        from qconvert.api.publish import convert_and_publish  # so that a dry run loads neither NumPy nor a compiler

        record = convert_and_publish(conversion, options, output, run)
    if source.is_file and run["published"]:  # no folder holds them
        for file, content in conversion.documents.items():
            beside = output.with_name(f"{output.name.removesuffix(SUFFIX)}.{file}")
            beside.write_bytes(content)
            record["notes"].append(f"{beside} is saved beside the output.")
    record["run"] = run | {"seconds": round(time.monotonic() - conversion.started, 3)}
    if not run["published"]:  # the folder must stay as it was: absent, or an earlier output
        inside = [path for path in reports if path.resolve().is_relative_to(output.resolve())]
        record["notes"] += [f"{path} lies in the unpublished output, so it is not written." for path in inside]
        reports = [path for path in reports if path not in inside]
    write_reports(record, reports)
    return record
