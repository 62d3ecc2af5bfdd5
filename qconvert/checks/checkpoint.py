"""The record of a stored checkpoint: its audit, its values against a source's, and where it loads."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from qconvert.checks.completeness import audit_decoder, audit_experts
from qconvert.checks.config import audit_files, audit_weights
from qconvert.checks.gates import Gates, judge_totals
from qconvert.checks.values import Results, joined_results, judge_pair
from qconvert.engines import Verdict, verdicts
from qconvert.engines.case import Deployment
from qconvert.engines.rules import NOT_RUN
from qconvert.errors import Finding
from qconvert.layouts.stamp import Stamp
from qconvert.plan.pairing import Pair, pair_parts, pair_submodels
from qconvert.plan.source import StoredModel
from qconvert.plan.verify import CheckBatch, plan_verify
from qconvert.report.parts import joined_layout, joined_verdicts, named_findings, named_row, prefixes
from qconvert.report.record import identity, make_record, totals, versions
from qconvert.runtime.check import Measurement
from qconvert.runtime.inference.trial import Tried
from qconvert.storage.checkpoint import Checkpoint, folder_of
from qconvert.storage.documents import Json
from qconvert.storage.origin import Origin

OF_VALUES = ("max-error", "block-error", "scale-bias", "copy-differs")  # findings that do not keep a model from loading


@dataclass(frozen=True)
class Verification:
    """A checkpoint's parts and their counterparts in a source, with the plan for reading them."""

    candidates: Sequence[StoredModel]
    references: Sequence[StoredModel]
    settings: Json
    gates: Gates
    tried: Tried  # what came of running it

    @property
    def origins(self) -> tuple[Origin, Origin | None]:
        return self.candidates[0].checkpoint.origin, self.source.origin if self.source else None

    @property
    def source(self) -> Checkpoint | None:
        return self.references[0].checkpoint if self.references else None

    @cached_property
    def parts(self) -> tuple[list[Pair], list[Finding]]:
        return pair_parts(self.candidates, self.references)

    @cached_property
    def submodels(self) -> tuple[dict[str, Pair], list[Finding]]:
        return pair_submodels(self.candidates[0].checkpoint, self.source)

    @cached_property
    def plans(self) -> list[tuple[list[CheckBatch], list[Finding]]]:
        return [plan_verify(*pair) for pair in (*self.parts[0], *self.submodels[0].values())]

    @property
    def batches(self) -> list[CheckBatch]:
        return [batch for batches, _ in self.plans for batch in batches]


def unreadable(finding: Finding, reference: StoredModel | None, settings: Json, gates: Gates) -> Json:
    summary = totals([], "unknown", 0, 0) | Results(gates, Stamp()).summary([])
    sections = _sections(None, reference.checkpoint if reference else None, settings, gates)
    return make_record("verify", summary, [], [finding], **sections)


def _sections(checkpoint: Checkpoint | None, source: Checkpoint | None, settings: Json, gates: Gates) -> Json:
    return {
        "checkpoint": checkpoint and identity(checkpoint),
        "options": settings | asdict(gates),
        "versions": versions(),
        "source": source and identity(source),
    }


def check_checkpoint(verification: Verification, measured: Sequence[Measurement]) -> Json:
    """Rows and totals are of the model, or of a pipeline's denoisers. Submodels give only findings."""
    checkpoint, gates, tried = verification.candidates[0].checkpoint, verification.gates, verification.tried
    (pairs, findings), (submodels, lost), plans = verification.parts, verification.submodels, verification.plans
    names, rows, each, measurements = prefixes(checkpoint), list[Json](), list[Results](), iter(measured)
    for prefix, pair, (batches, unmatched) in zip(names, pairs, plans, strict=False):
        own, results, loose = judge_pair(pair, batches, measurements, gates)
        rows += [named_row(prefix, row) for row in own]
        findings += named_findings(prefix, (*_audit(pair), *unmatched, *loose))
        each.append(results)
    joined = joined_results(names, each)
    findings += [*joined.findings, *lost]
    for (file, pair), (batches, unmatched) in zip(submodels.items(), plans[len(pairs) :], strict=True):
        copied = judge_pair(pair, batches, measurements, gates)[1]
        findings += named_findings(folder_of(file) or f"{file}/", (*unmatched, *copied.findings))
    sections = _sections(checkpoint, verification.source, verification.settings, gates)
    layout = joined_layout(part.reading.layout for part in verification.candidates)
    summary = totals(rows, layout, sections["checkpoint"]["bytes"], sections["checkpoint"]["files"]) | joined.summary(
        rows
    )
    if verification.references:
        summary["source_bytes"] = sum(pair.reference.checkpoint.size for pair in pairs if pair.reference)
    summary |= tried.summary
    ranks, targets = verification.settings["tensor_parallel"], verification.settings["target"]
    predicted = joined_verdicts(_verdicts(part, ranks) for part in verification.candidates)
    found = tried.settle([_doubted(verdict, findings) for verdict in predicted])
    findings += [_unmet(each) for each in tried.settle(predicted) if each.engine in targets and not each.loads]
    return make_record(
        "verify", summary, rows, [*findings, *tried.findings, *judge_totals(summary, gates)], found, **sections
    )


def _audit(pair: Pair) -> list[Finding]:
    checkpoint, reading, model = pair.candidate.checkpoint, pair.candidate.reading, pair.candidate.model
    whole = not checkpoint.is_file
    findings = [*audit_files(checkpoint, reading), *audit_weights(reading, model, whole)]
    if whole and not reading.faults and pair.reference is None:  # a source says better what should be there
        findings += [*audit_experts(model, True), *audit_decoder(model)]
    return findings


def _verdicts(opened: StoredModel, tensor_parallel: int) -> list[Verdict]:
    return verdicts(Deployment(opened.reading, opened.model, tensor_parallel, opened.checkpoint.is_file))


def _doubted(verdict: Verdict, findings: Sequence[Finding]) -> Verdict:
    """Engines were only ever tried on sound checkpoints."""
    faults = (each.code for each in findings if each.severity == "error" and each.code not in OF_VALUES)
    if verdict.loads and (fault := next(faults, None)):
        return Verdict(verdict.engine, None, f"Its form suits the engine, but it has the fault {fault}.", NOT_RUN)
    return verdict


def _unmet(verdict: Verdict) -> Finding:
    engine, problem = verdict.engine, verdict.reason.rstrip(".")
    return Finding("target", engine, problem, f"{engine} may not load it", f"Quantize with --target {engine}")
