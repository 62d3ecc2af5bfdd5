"""The one ordered list of checks, which both a conversion and `verify` go through.

Each entry names the evidence that it needs. A verb calls `run_checklist` with each piece of evidence as it has it: a
conversion with its planned output before any work, and with its values afterwards. So a new check is one entry here,
and both verbs then run it. The measurements of the weights themselves are one list too, in `runtime/local_jobs.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from qconvert.checks import Checked
from qconvert.checks.evidence import (
    Evidence,
    FolderEvidence,
    ModelEvidence,
    RunEvidence,
    SubmodelEvidence,
    ValueEvidence,
)
from qconvert.checks.files.config_changes import check_config
from qconvert.checks.files.side_file_contents import check_side_files
from qconvert.checks.files.submodel_files import check_submodel_files
from qconvert.checks.headers.completeness import check_completeness
from qconvert.checks.headers.layout_audit import audit_declaration, audit_weights
from qconvert.checks.values.digest_coverage import check_coverage
from qconvert.errors import Finding
from qconvert.report.joined_parts import named_findings

Checks = dict[str, Checked]  # what each check that was reached found, by its name
NO_SOURCE = Checked(note="needs --against", ran=False)
BASELINE = "baseline"  # it compares two records, so it comes after the list, and only if it is asked for

_EvidenceT = TypeVar("_EvidenceT", bound=Evidence)


@dataclass(frozen=True)
class ChecklistEntry(Generic[_EvidenceT]):
    """One check. Entries that share a name are one line of the record."""

    name: str
    needs: type[_EvidenceT]
    run: Callable[[_EvidenceT], Checked | None]  # it gives None if the run ends before it can tell


def _check_model_files(evidence: ModelEvidence) -> Checked:
    findings = list(evidence.shard_findings)
    if evidence.reading and not evidence.is_file:
        findings += audit_declaration(evidence.reading, evidence.config_file)
    return Checked(findings)


def _check_layout(evidence: ModelEvidence) -> Checked | None:
    if evidence.reading is None:
        return None
    return Checked(list(audit_weights(evidence.reading, evidence.model, whole=not evidence.is_file)))


def _check_completeness(evidence: ModelEvidence) -> Checked:
    if evidence.reading and evidence.reading.faults:
        return Checked(note="some weights cannot be read", ran=False)
    if evidence.is_rearranged:
        return Checked(note="mlx-lm has rearranged its tensors", ran=False)
    checked = check_completeness(evidence.model, whole=not evidence.is_file)
    # The comparison with a source names what is missing tensor by tensor, which need not be said twice.
    reported = _failed_tensors_and_their_modules(evidence.unpaired_tensors)
    return checked._replace(findings=[finding for finding in checked.findings if finding.subject not in reported])


def _failed_tensors_and_their_modules(findings: Sequence[Finding]) -> set[str]:
    names = set()
    for finding in findings:
        if finding.severity == "error":
            words = finding.subject.split(".")
            names.update([".".join(words[: end + 1]) for end in range(len(words))])
    return names


def _check_config(evidence: ModelEvidence) -> Checked:
    if evidence.source is None:
        return NO_SOURCE
    config = evidence.model.config
    source_config = dict(evidence.source.config)
    if evidence.is_rearranged and "vision_config" not in config:  # it was dropped with the tower itself
        source_config.pop("vision_config", None)
    return check_config(config, source_config, evidence.source.config_file or "")


def _check_side_files(evidence: FolderEvidence) -> Checked:
    return check_side_files(evidence.checkpoint, evidence.comparable_source)


def _check_digests(evidence: ValueEvidence) -> Checked:
    return check_coverage(evidence.stored) if evidence.stored else Checked(note="stored")


def _check_values(evidence: ValueEvidence | SubmodelEvidence) -> Checked:
    return Checked(evidence.findings)


def _check_error(evidence: ValueEvidence) -> Checked:
    return Checked(evidence.unpaired_tensors) if evidence.has_source else NO_SOURCE


def _check_logits(evidence: RunEvidence) -> Checked:
    ran = "logits" in evidence.summary
    return Checked(evidence.logit_findings, "" if ran else evidence.why_no_logits, ran)


def _check_engine(evidence: RunEvidence) -> Checked:
    return Checked() if "engine" in evidence.summary else Checked(note=evidence.why_no_engine, ran=False)


CHECKLIST: Sequence[ChecklistEntry[Any]] = (
    ChecklistEntry("files", ModelEvidence, _check_model_files),
    ChecklistEntry("files", FolderEvidence, check_submodel_files),
    ChecklistEntry("layout", ModelEvidence, _check_layout),
    ChecklistEntry("completeness", ModelEvidence, _check_completeness),
    ChecklistEntry("config", ModelEvidence, _check_config),
    ChecklistEntry("side files", FolderEvidence, _check_side_files),
    ChecklistEntry("digests", ValueEvidence, _check_digests),
    ChecklistEntry("values", ValueEvidence, _check_values),
    ChecklistEntry("values", SubmodelEvidence, _check_values),
    ChecklistEntry("error", ValueEvidence, _check_error),
    ChecklistEntry("logits", RunEvidence, _check_logits),
    ChecklistEntry("engine", RunEvidence, _check_engine),
)
NAMES = tuple(dict.fromkeys(entry.name for entry in CHECKLIST))


def run_checklist(checks: Checks, evidence: Evidence, prefix: str = "") -> None:
    """Runs every check that needs this kind of evidence, and adds what it finds to `checks`.

    `prefix` is the folder of the denoiser that the evidence is of, if a pipeline has several.
    """
    for entry in CHECKLIST:
        if not isinstance(evidence, entry.needs):
            continue
        checked = entry.run(evidence)
        if checked is not None:
            add_result(checks, entry.name, checked._replace(findings=named_findings(prefix, checked.findings)))


def add_result(checks: Checks, name: str, checked: Checked) -> None:
    """Adds one more result of a check to those before. A check counts as run only if it ran every time."""
    earlier = checks.get(name)
    if earlier is None:
        checks[name] = checked
        return
    findings = [*earlier.findings, *checked.findings]
    deciding = checked if earlier.ran and not checked.ran else earlier
    checks[name] = deciding._replace(findings=findings)


def findings_of(checks: Mapping[str, Checked], names: Iterable[str] = (*NAMES, BASELINE)) -> list[Finding]:
    """Returns the findings of these checks, in their order, and each only once."""
    findings: list[Finding] = []
    for name in names:
        if name in checks:
            findings += checks[name].findings
    return list(dict.fromkeys(findings))
