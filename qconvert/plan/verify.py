"""Planning a verification: which weights to scan, and what to hold each against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qconvert.errors import Finding
from qconvert.layouts.weight import View, Weight, dense, geometry_of, weights_in
from qconvert.plan.experts import Matcher
from qconvert.plan.sharding import batches, extents_of
from qconvert.plan.source import StoredModel
from qconvert.storage.store import Extent

# Work goes in batches of about this many source bytes, which are still in the page cache when they are read again.
BATCH_BYTES = 128 << 20
BATCH_WEIGHTS = 2048


class Check(NamedTuple):
    """A stored weight to scan and, if there is a reference, to compare with it."""

    candidate: Weight
    reference: View | None
    # The candidate is unquantized, and may be what the quantized reference was made from. So it is held to that grid.
    reversed: bool = False

    @property
    def size(self) -> int:
        """What it counts for in progress: the bytes of the reference, or else its own."""
        if self.reference is None or isinstance(self.reference, Weight):
            return (self.reference or self.candidate).nbytes
        first = weights_in(self.reference)[0]
        return first.nbytes * self.candidate.parameters // max(first.parameters, 1)


@dataclass(frozen=True)
class CheckBatch:
    """Checks that are fetched together. It depends on no other."""

    checks: Sequence[Check]
    candidate_extents: Sequence[Extent]
    reference_extents: Sequence[Extent]

    @property
    def count(self) -> int:
        return len(self.checks)

    @property
    def size(self) -> int:
        return sum(check.size for check in self.checks)


def plan_verify(candidate: StoredModel, reference: StoredModel | None) -> tuple[list[CheckBatch], list[Finding]]:
    checks = [Check(weight, None) for weight in candidate.reading.weights.values()]
    findings: list[Finding] = []
    if reference:
        checks, findings = _paired(candidate, reference)
    checks += [Check(dense(tensor), None) for tensor in candidate.reading.loose]
    # Slices of one stack are checked together, so that it is fetched once.
    together: dict[str, list[Check]] = {}
    for check in checks:
        together.setdefault(weights_in(check.reference or check.candidate)[0].name, []).append(check)
    planned = []
    for batch in batches(
        together.values(), lambda group: sum(2 * check.candidate.parameters for check in group), BATCH_BYTES
    ):
        own_checks = [check for group in batch for check in group]
        references = [weight for check in own_checks if check.reference for weight in weights_in(check.reference)]
        own = extents_of(candidate.checkpoint, (check.candidate for check in own_checks))
        planned.append(CheckBatch(own_checks, own, extents_of(reference.checkpoint, references) if reference else []))
    return planned, findings


def _paired(candidate: StoredModel, reference: StoredModel) -> tuple[list[Check], list[Finding]]:
    matcher = Matcher(reference.reading.weights, reference.model, candidate.model)
    checks, findings, covered = [], [], dict.fromkeys(reference.reading.weights, 0)
    for weight in candidate.reading.weights.values():
        turned, view = matcher.match(weight)
        if view is None:
            problem, effect = (
                "the source has no such tensor, so it is only scanned",
                "A loader uses it, or calls it unexpected",
            )
            findings.append(
                Finding("extra-tensor", weight.name, problem, effect, "Check that it belongs here", "warning")
            )
        else:
            for member in weights_in(view):
                covered[member.name] += max(min(member.parameters, turned.parameters), 1)
            if view.shape != weight.shape if isinstance(view, Weight) else geometry_of(view) != turned.geometry:
                covered |= {member.name: member.parameters + 1 for member in weights_in(view)}
                problem = f"its shape, {list(weight.shape)}, is not the source's"
                findings.append(
                    Finding("shape-differs", weight.name, problem, "Loading fails", "Convert the model again")
                )
                view = None
        settled = turned.scheme or turned.name in candidate.history
        checks.append(Check(turned, view, not settled and view is not None and bool(weights_in(view)[0].scheme)))
    for name, count in covered.items():
        if count < max(reference.reading.weights[name].parameters, 1):
            problem = f"{'part of it' if count else 'it'} is in the source but not in the checkpoint"
            findings.append(
                Finding("missing-tensor", name, problem, "The layer is left uninitialised", "Convert the model again")
            )
    return checks, findings
