"""The record of a stored checkpoint: its audit, its values against a source's, and where it loads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checks import Checked
from qconvert.checks.baseline import check_baseline
from qconvert.checks.checklist import BASELINE, Checks, run_checklist
from qconvert.checks.conclusion import conclude, doubt_verdicts, unmet_targets
from qconvert.checks.earlier_release import EarlierRelease
from qconvert.checks.evidence import FolderEvidence, ModelEvidence, RunEvidence, SubmodelEvidence, ValueEvidence
from qconvert.checks.files.shards_and_index import audit_shards
from qconvert.checks.pairing import PairedParts, pair_parts, pair_submodels
from qconvert.checks.thresholds import Thresholds
from qconvert.checks.values.error_statistics import ErrorTotals, joined_totals
from qconvert.checks.values.stored_values import JudgedModel, PlannedPair, judge_pair, judge_submodels, plan_pair
from qconvert.engines import Verdict, verdicts
from qconvert.engines.deployment import Deployment
from qconvert.errors import Finding
from qconvert.inference.trial.engine_trial import Tried
from qconvert.io.json_documents import Json
from qconvert.io.origin import Origin
from qconvert.plan.source import StoredModel
from qconvert.plan.verification import CheckBatch
from qconvert.report.coverage import Amount, amount_of, coverage
from qconvert.report.joined_parts import joined_layout, joined_verdicts, named_row, prefixes
from qconvert.report.layer_formats import stored_formats
from qconvert.report.record import identity, totals
from qconvert.runtime.measure.errors_against_source import Measurement


@dataclass(frozen=True)
class Verification:
    """A checkpoint's parts and their counterparts in a source, with the plan for reading them."""

    candidates: Sequence[StoredModel]
    references: Sequence[StoredModel]  # empty if there is no source
    settings: Json
    thresholds: Thresholds
    tried: Tried  # what came of running it
    baseline: EarlierRelease | None = None
    transform: Json | None = None  # the summary of what `references` have been through to be like the candidates

    @property
    def checkpoint(self) -> Checkpoint:
        return self.candidates[0].checkpoint

    @property
    def source(self) -> Checkpoint | None:
        return self.references[0].checkpoint if self.references else None

    @property
    def origins(self) -> tuple[Origin, Origin | None]:
        """Where the checkpoint's files are, and where the source's are."""
        return self.checkpoint.origin, self.source.origin if self.source else None

    @cached_property
    def folder(self) -> FolderEvidence:
        return FolderEvidence(self.checkpoint, self.source)

    @cached_property
    def paired_parts(self) -> PairedParts:
        return pair_parts(self.candidates, self.references)

    @cached_property
    def parts(self) -> list[PlannedPair]:
        """The model, or each denoiser of a pipeline."""
        return [plan_pair(pair) for pair in self.paired_parts.pairs]

    @cached_property
    def submodels(self) -> dict[str, PlannedPair]:
        """The weights that are only copied, by the names of their files."""
        pairs = pair_submodels(self.folder.submodels, self.folder.source_submodels)
        return {file: plan_pair(pair) for file, pair in pairs.items()}

    @property
    def batches(self) -> list[CheckBatch]:
        """All that is to be read, in the order in which `check_checkpoint` takes the measurements."""
        batches = []
        for planned in [*self.parts, *self.submodels.values()]:
            batches += planned.batches
        return batches


def unreadable(finding: Finding, reference: StoredModel | None, settings: Json, thresholds: Thresholds) -> Json:
    """Returns the record of a checkpoint that cannot be opened. No waiver applies, as nothing else was checked."""
    record = conclude(
        "verify",
        {"files": Checked([finding])},
        Thresholds(),
        summary=totals([], "unknown", 0, 0) | ErrorTotals().summary([]),
        rows=[],
        verdicts=[],
        settings=settings,
        why_stopped="unreadable",
        checkpoint=None,
        source=identity(reference.checkpoint) if reference else None,
    )
    return record | {"options": settings | thresholds.settings}


def check_checkpoint(verification: Verification, measured: Sequence[Measurement]) -> Json:
    """Returns the record, given a measurement for each check of `verification.batches`.

    Its rows and totals are of the model, or of a pipeline's denoisers. Submodels give only findings.
    """
    thresholds = verification.thresholds
    tried = verification.tried
    part_prefixes = prefixes(verification.checkpoint)
    measurements = iter(measured)
    checks: Checks = {}
    rows = []
    part_totals = []
    for prefix, planned in zip(part_prefixes, verification.parts, strict=True):
        judged = judge_pair(planned, measurements, thresholds)
        rows += [named_row(prefix, row) for row in judged.rows]
        part_totals.append(judged.totals)
        run_checklist(checks, _model_evidence(planned), prefix)
        run_checklist(checks, _value_evidence(planned, judged), prefix)
    submodel_findings = judge_submodels(verification.submodels, measurements, thresholds)
    run_checklist(checks, verification.folder)
    run_checklist(checks, SubmodelEvidence([*verification.paired_parts.unpaired, *submodel_findings]))
    run = RunEvidence(summary=tried.summary, why_no_logits="needs --logits", why_no_engine="needs --run")
    run_checklist(checks, run)

    checkpoint_identity = identity(verification.checkpoint)
    summary = _summary(verification, checkpoint_identity, rows, joined_totals(part_prefixes, part_totals))
    predicted_verdicts = _predicted_verdicts(verification)
    unmet = unmet_targets(tried.settle(predicted_verdicts), verification.settings["target"])
    final_verdicts = tried.settle(doubt_verdicts(predicted_verdicts, checks))
    if verification.baseline:
        config = verification.checkpoint.config
        checks[BASELINE] = check_baseline(verification.baseline, summary, rows, final_verdicts, config)
    return conclude(
        "verify",
        checks,
        thresholds,
        summary=summary,
        rows=rows,
        verdicts=final_verdicts,
        settings=verification.settings,
        engine_findings=[*unmet, *tried.findings],
        checkpoint=checkpoint_identity,
        source=identity(verification.source) if verification.source else None,
    )


def _model_evidence(planned: PlannedPair) -> ModelEvidence:
    candidate, reference = planned.pair
    return ModelEvidence(
        model=candidate.model,
        reading=candidate.reading,
        source=reference.checkpoint if reference else None,
        config_file=candidate.checkpoint.config_file,
        is_file=candidate.checkpoint.is_file,
        is_rearranged=candidate.is_rearranged,
        shard_findings=audit_shards(candidate.checkpoint, candidate.reading),
        unpaired_tensors=planned.unpaired_tensors,
    )


def _value_evidence(planned: PlannedPair, judged: JudgedModel) -> ValueEvidence:
    return ValueEvidence(
        findings=[*judged.cache_findings, *judged.findings],
        stored=planned.pair.candidate.checkpoint,
        has_source=planned.pair.reference is not None,
        unpaired_tensors=planned.unpaired_tensors,
    )


def _summary(verification: Verification, checkpoint_identity: Json, rows: list[Json], errors: ErrorTotals) -> Json:
    candidates = verification.candidates
    layout = joined_layout(part.reading.layout for part in candidates)
    summary = totals(rows, layout, checkpoint_identity["bytes"], checkpoint_identity["files"])
    summary |= errors.summary(rows)
    summary |= verification.tried.summary
    if verification.transform:
        summary["transform"] = verification.transform
    summary |= coverage(_amounts(candidates))
    summary |= stored_formats(candidates, summary, verification.references)
    if verification.source:
        references = [pair.reference for pair in verification.paired_parts.pairs if pair.reference]
        summary["source_bytes"] = sum(reference.checkpoint.size for reference in references)
    return summary


def _amounts(parts: Sequence[StoredModel]) -> Iterator[Amount]:
    """Yields what each weight adds to the summary's account of what is quantized."""
    for part in parts:
        for name, weight in part.reading.weights.items():
            yield amount_of(weight, part.model.role(name), bool(weight.scheme))


def _predicted_verdicts(verification: Verification) -> list[Verdict]:
    """Returns what the tables say of each engine, over all the parts."""
    tensor_parallel = verification.settings["tensor_parallel"]
    part_verdicts = []
    for part in verification.candidates:
        is_in_pipeline = bool(part.checkpoint.root)
        deployment = Deployment(part.reading, part.model, tensor_parallel, part.checkpoint.is_file, is_in_pipeline)
        part_verdicts.append(verdicts(deployment))
    return joined_verdicts(part_verdicts)
