"""Planning a verification: which weights to scan, and what to hold each against."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Extent
from qconvert.models.roles import Role
from qconvert.models.wiring import rescalable
from qconvert.plan.expert_views import Matcher
from qconvert.plan.files.sharding import batches, extents_of
from qconvert.plan.source import StoredModel
from qconvert.weights.weight import View, Weight, dense, geometry_of, weights_in

# Work goes in batches of about this many source bytes, which are still in the page cache when they are read again.
BATCH_BYTES = 128 << 20
BATCH_WEIGHTS = 2048


class Rescaling(NamedTuple):
    """What a method such as SmoothQuant or AWQ may have changed, to make up for rescaling a weight's columns."""

    norm: "Check | None" = None
    gain_offset: float = 0.0
    feeder: str = ""  # or else the weight, in the same batch, whose last rows give this one's inputs
    head_size: int = 0  # if the feeder has fewer heads than this weight takes in
    bias: "Check | None" = None  # of the norm or the feeder


class Check(NamedTuple):
    """A stored weight to scan and, if there is a reference, to compare with it."""

    candidate: Weight
    reference: View | None
    # The candidate is unquantized, and may be what the quantized reference was made from. So it is held to that grid.
    reversed: bool = False
    rescaling: Rescaling | None = None
    # Where rounding to nearest does not account for its error, it is compared row by row and column by column.
    by_channel: bool = False

    @property
    def with_vectors(self) -> list["Check"]:
        """It, and the small tensors that are read with it."""
        return [self, *filter(None, (self.rescaling.norm, self.rescaling.bias) if self.rescaling else ())]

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
        checks = _for_any_method(checks, candidate)
    checks += [Check(dense(tensor), None) for tensor in candidate.reading.loose]
    # Slices of one stack are checked together, so that it is fetched once. So are a weight and its feeder.
    keys = {check.candidate.name: weights_in(check.reference or check.candidate)[0].name for check in checks}
    leaders = {keys[c.candidate.name]: keys[c.rescaling.feeder] for c in checks if c.rescaling and c.rescaling.feeder}
    together: dict[str, list[Check]] = {}
    for check, key in zip(checks, keys.values(), strict=True):
        together.setdefault(leaders.get(key, key), []).append(check)
    planned = []
    for batch in batches(
        together.values(), lambda group: sum(2 * check.candidate.parameters for check in group), BATCH_BYTES
    ):
        own_checks = [check for group in batch for check in group]
        read = [each for check in own_checks for each in check.with_vectors]
        references = [weight for check in read if check.reference for weight in weights_in(check.reference)]
        own = extents_of(candidate.checkpoint, (check.candidate for check in read))
        planned.append(CheckBatch(own_checks, own, extents_of(reference.checkpoint, references) if reference else []))
    return planned, findings


def _for_any_method(checks: list[Check], candidate: StoredModel) -> list[Check]:
    """Our own codes need none of this: the stamp says how they were chosen, and the digests that they are intact."""
    method, model = candidate.reading.stamp.method, candidate.model
    if method and candidate.checkpoint.digests:
        return checks
    paired = {check.candidate.name: check for check in checks if check.reference and not check.reversed}

    def vector(name: str, size: int) -> Check | None:
        check = paired.get(name)
        sides = (check.candidate, check.reference) if check else (None,)
        is_plain = all(isinstance(w, Weight) and w.format and not w.scheme and w.shape == (size,) for w in sides)
        return check if is_plain and not any(isinstance(w, Weight) and w.update for w in sides) else None

    def rescaling(weight: Weight) -> Rescaling | None:
        found, (batch, _, columns) = rescalable(model, weight.module), weight.geometry
        if found is None or not weight.parameters or (model.is_conv1d(weight.module) and not weight.transposed):
            return None
        if not found.feeders:
            norm, bias = (vector(name, columns) for name in (found.norm, found.norm.removesuffix("weight") + "bias"))
            return norm and Rescaling(norm, found.gain_offset, bias=bias)
        feeder = next((paired[name].candidate for m in found.feeders if (name := f"{m}.weight") in paired), None)
        if feeder is None or batch > 1 or feeder.geometry[0] > 1 or not feeder.parameters:
            return None
        rows, heads = feeder.geometry[1], model.count("num_attention_heads") or columns + 1
        size = 0 if rows >= columns or columns % heads else columns // heads
        fits = rows >= columns or (size and not rows % size and not columns % rows)
        return Rescaling(None, 0, feeder.name, size, vector(f"{feeder.module}.bias", rows)) if fits else None

    def widened(check: Check) -> Check:
        weight = check.candidate
        if weight.name not in paired or len(weight.shape) < 2 or not weight.format:
            return check
        is_rounded = weight.scheme is not None or weight.name in candidate.history
        return check._replace(rescaling=None if method else rescaling(weight), by_channel=is_rounded)

    return list(map(widened, checks))


def _tied_embedding(reference: StoredModel, head: Weight) -> Weight | None:
    """The embedding that serves the reference as this head, if only one has its shape."""
    embeddings = (reference.reading.weights[name] for name in reference.model.embeddings)
    fitting = [embedding for embedding in embeddings if embedding.shape == head.shape]
    return fitting[0] if len(fitting) == 1 else None


def _paired(candidate: StoredModel, reference: StoredModel) -> tuple[list[Check], list[Finding]]:
    theirs = candidate.reading.counterparts(candidate.model, reference.reading, reference.model)
    matcher = Matcher(theirs, reference.model, candidate.model)
    sizes = {name: weight.parameters for name, weight in theirs.items()}
    names = {weight.name: name for name, weight in theirs.items() if weight.name != name}
    checks, findings, covered = [], [], dict.fromkeys(theirs, 0)
    for weight in candidate.reading.weights.values():
        turned, view = matcher.match(weight)
        if view is None and candidate.model.role(weight.name) is Role.TIED_HEAD:
            # transformers uses a stored head that differs from the embedding, whatever the config says.
            view = _tied_embedding(reference, weight)
            if view is not None:
                checks.append(Check(weight, view, not weight.scheme and bool(view.scheme)))
                continue
        if view is None:
            problem, effect = (
                "the source has no such tensor, so it is only scanned",
                "A loader uses it, or calls it unexpected",
            )
            findings.append(
                Finding(FindingCode.EXTRA_TENSOR, weight.name, problem, effect, "Check that it belongs here")
            )
        else:
            members = [names.get(member.name, member.name) for member in weights_in(view)]
            for name in members:
                covered[name] += max(math.prod(geometry_of(view)) // len(members), 1)
            if view.shape != weight.shape if isinstance(view, Weight) else geometry_of(view) != turned.geometry:
                covered |= {name: sizes[name] + 1 for name in members}
                problem = f"its shape, {list(weight.shape)}, is not the source's"
                findings.append(
                    Finding(FindingCode.SHAPE_DIFFERS, weight.name, problem, "Loading fails", "Convert the model again")
                )
                view = None
        settled = turned.scheme or turned.name in candidate.history or (view and weights_in(view)[0].update)
        checks.append(Check(turned, view, not settled and view is not None and bool(weights_in(view)[0].scheme)))
    for name, count in covered.items():
        if count < max(sizes[name], 1):
            problem = f"{'part of it' if count else 'it'} is in the source but not in the checkpoint"
            findings.append(
                Finding(
                    FindingCode.MISSING_TENSOR,
                    name,
                    problem,
                    "The layer is left uninitialised",
                    "Convert the model again",
                )
            )
    return checks, findings
