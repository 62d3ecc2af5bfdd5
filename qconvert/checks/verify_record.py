"""The record of a stored checkpoint: its audit, its values against a source's, and where it loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from qconvert.checkpoint.contents import Checkpoint, folder_of
from qconvert.checks import Checked
from qconvert.checks.baseline import EarlierRelease, check_baseline
from qconvert.checks.checklist import NO_SOURCE, Checks, check_folder, check_model, conclude, doubted, joined
from qconvert.checks.config import audit_files
from qconvert.checks.digest_coverage import check_coverage
from qconvert.checks.thresholds import Thresholds
from qconvert.checks.values import Results, joined_results, judge_pair
from qconvert.engines import Verdict, verdicts
from qconvert.engines.deployment import Deployment
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.inference.trial.engine_trial import Tried
from qconvert.io.json_documents import Json
from qconvert.io.origin import Origin
from qconvert.layouts.stamp import Stamp
from qconvert.plan.pairing import Pair, pair_parts, pair_submodels
from qconvert.plan.source import StoredModel
from qconvert.plan.verification import CheckBatch, plan_verify
from qconvert.report.coverage import amount_of, coverage
from qconvert.report.joined_parts import joined_layout, joined_verdicts, named_findings, named_row, prefixes
from qconvert.report.layer_formats import stored_formats
from qconvert.report.record import identity, totals
from qconvert.runtime.measure.errors_against_source import Measurement


@dataclass(frozen=True)
class Verification:
    """A checkpoint's parts and their counterparts in a source, with the plan for reading them."""

    candidates: Sequence[StoredModel]
    references: Sequence[StoredModel]
    settings: Json
    thresholds: Thresholds
    tried: Tried  # what came of running it
    baseline: EarlierRelease | None = None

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


def unreadable(finding: Finding, reference: StoredModel | None, settings: Json, thresholds: Thresholds) -> Json:
    """No waiver applies, since nothing else has been checked."""
    summary = totals([], "unknown", 0, 0) | Results(thresholds, Stamp()).summary([])
    checks, source = {"files": Checked([finding])}, identity(reference.checkpoint) if reference else None
    record = conclude(
        "verify",
        checks,
        Thresholds(),
        summary,
        [],
        [],
        settings,
        unreached="unreadable",
        checkpoint=None,
        source=source,
    )
    return record | {"options": settings | thresholds.settings}


def check_checkpoint(verification: Verification, measured: Sequence[Measurement]) -> Json:
    """Rows and totals are of the model, or of a pipeline's denoisers. Submodels give only findings."""
    checkpoint, source = verification.candidates[0].checkpoint, verification.source
    (pairs, unpaired), (submodels, lost), plans = verification.parts, verification.submodels, verification.plans
    thresholds, tried, names, measurements = (
        verification.thresholds,
        verification.tried,
        prefixes(checkpoint),
        iter(measured),
    )
    rows, each, parts = list[Json](), list[Results](), list[tuple[str, Checks]]()
    for prefix, pair, (batches, unmatched) in zip(names, pairs, plans, strict=False):
        own, results, loose = judge_pair(pair, batches, measurements, thresholds)
        rows += [named_row(prefix, row) for row in own]
        parts.append((prefix, _check_part(pair, unmatched) | {"values": Checked(loose)}))
        each.append(results)
    results = joined_results(names, each)
    findings = [*results.findings, *unpaired, *lost]
    for (file, pair), (batches, unmatched) in zip(submodels.items(), plans[len(pairs) :], strict=True):
        copied = judge_pair(pair, batches, measurements, thresholds)[1]
        findings += named_findings(folder_of(file) or f"{file}/", (*unmatched, *copied.unexplained))
    checks = joined([*parts, ("", check_folder(checkpoint, source) | {"values": Checked(findings)})])
    checks |= {
        "logits": Checked() if "logits" in tried.summary else Checked(note="needs --logits", ran=False),
        "engine": Checked() if "engine" in tried.summary else Checked(note="needs --run", ran=False),
    }
    described, layout = identity(checkpoint), joined_layout(part.reading.layout for part in verification.candidates)
    summary = totals(rows, layout, described["bytes"], described["files"]) | results.summary(rows) | tried.summary
    summary |= coverage(
        amount_of(weight, part.model.role(name), bool(weight.scheme))
        for part in verification.candidates
        for name, weight in part.reading.weights.items()
    )
    summary |= stored_formats(verification.candidates, summary, verification.references)
    if source:
        summary["source_bytes"] = sum(pair.reference.checkpoint.size for pair in pairs if pair.reference)
    ranks, targets = verification.settings["tensor_parallel"], verification.settings["target"]
    predicted = joined_verdicts(_verdicts(part, ranks) for part in verification.candidates)
    unmet = [_unmet(each) for each in tried.settle(predicted) if each.engine in targets and not each.loads]
    settled = tried.settle(doubted(predicted, checks))
    if verification.baseline:
        checks["baseline"] = check_baseline(verification.baseline, summary, rows, settled)
    return conclude(
        "verify",
        checks,
        thresholds,
        summary,
        rows,
        settled,
        verification.settings,
        more=[*unmet, *tried.findings],
        checkpoint=described,
        source=identity(source) if source else None,
    )


def _check_part(pair: Pair, unmatched: Sequence[Finding]) -> Checks:
    (candidate, reference), checkpoint = pair, pair.candidate.checkpoint
    source = reference.checkpoint if reference else None
    checks = check_model(candidate.reading, candidate.model, source, not checkpoint.is_file, candidate.is_rearranged)
    if reference:  # it names what is missing tensor by tensor, which need not be said twice
        subjects = (finding.subject.split(".") for finding in unmatched if finding.severity == "error")
        named = {".".join(words[: end + 1]) for words in subjects for end in range(len(words))}
        others = [each for each in checks["completeness"].findings if each.subject not in named]
        checks["completeness"] = checks["completeness"]._replace(findings=others)
    files = Checked([*audit_files(checkpoint, candidate.reading)])
    error = Checked(unmatched) if reference else NO_SOURCE
    return checks | {"files": files, "digests": check_coverage(checkpoint), "error": error}


def _verdicts(opened: StoredModel, tensor_parallel: int) -> list[Verdict]:
    is_file, root = opened.checkpoint.is_file, opened.checkpoint.root
    return verdicts(Deployment(opened.reading, opened.model, tensor_parallel, is_file, bool(root)))


def _unmet(verdict: Verdict) -> Finding:
    engine, problem = verdict.engine, verdict.reason.rstrip(".")
    return Finding(FindingCode.TARGET, engine, problem, f"{engine} may not load it", f"Quantize with --target {engine}")
