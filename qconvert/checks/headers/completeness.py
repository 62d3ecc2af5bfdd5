"""Whether a checkpoint holds all of the model that its config describes.

A finding needs certainty. What depends on a value that the config does not state is left unchecked.
"""

from collections.abc import Iterator

from qconvert.checks import Checked
from qconvert.checks.headers.architecture_audit import ArchitectureAudit, missing_tensor
from qconvert.checks.headers.tensor_inventory import ExpertList, first_gap, separate_experts, take_inventory
from qconvert.errors import Finding
from qconvert.models.expected import Expected, expected_of
from qconvert.models.model import Model

LONGEST_NAME = 60  # characters of a name from the config that a note shows


def check_completeness(model: Model, whole: bool) -> Checked:
    """Holds a model to the table of its architecture. `whole` is False for a lone file, which may be one shard."""
    if not whole:
        return Checked(note="a single file need not be a whole model", ran=False)
    return compare(model, expected_of(model.type) if model.architecture else None)


def compare(model: Model, expected: Expected | None) -> Checked:
    """Holds a model's tensors to what its architecture expects. Where it cannot, experts are held to each other."""
    expert_lists, other_names = separate_experts(model.shapes)
    expert_findings: list[Finding] = []
    for parent, experts in expert_lists.items():
        expert_findings += _uneven_experts(parent, experts)

    def unchecked(reason: str) -> Checked:
        return Checked(expert_findings, reason, ran=bool(expert_findings))

    if expected is None:
        return unchecked(_unknown_tensors(model.type) if model.type else "the config has no model_type")
    if _has_own_code(model):
        return unchecked("the model has its own code")
    if model.class_name and model.class_name not in expected.classes:
        return unchecked(_unknown_tensors(model.class_name))
    audit = ArchitectureAudit(model, expected, take_inventory(expert_lists, other_names, expected.prefix))
    if obstacle := audit.obstacle():
        return unchecked(obstacle)
    by_subject = {finding.subject: finding for finding in [*audit.findings(), *expert_findings]}
    note = f"{audit.count_checked():,} of {len(model.shapes):,} tensors against the config"
    return Checked(list(by_subject.values()), note)


def _unknown_tensors(name: str) -> str:
    return f"the tensors of {name[:LONGEST_NAME]!r} are unknown"


def _has_own_code(model: Model) -> bool:
    auto_map = model.config.get("auto_map")
    return isinstance(auto_map, dict) and any(key.startswith(("AutoModel", "AutoConfig")) for key in auto_map)


def _uneven_experts(parent: str, experts: ExpertList) -> Iterator[Finding]:
    """Yields a finding if an expert is skipped, and one for each tensor that only the others have."""
    numbers = experts.numbers
    gap = first_gap(numbers)
    if gap < len(numbers):
        yield missing_tensor(f"{parent}.{gap}", "this expert is missing")
    for inner_name, names in experts.tensors.items():
        for number in sorted(numbers.difference(names)):
            problem = "the layer's other experts have it, but this one does not"
            yield missing_tensor(f"{parent}.{number}.{inner_name}", problem)
