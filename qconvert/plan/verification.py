"""Planning a verification: which weights to scan, and what to hold each against."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Extent
from qconvert.models.model import Model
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
        """This check, and those of the norm and the bias that are read with its weight."""
        checks = [self]
        if self.rescaling:
            vectors = (self.rescaling.norm, self.rescaling.bias)
            checks += [vector for vector in vectors if vector]
        return checks

    @property
    def size(self) -> int:
        """The bytes that the check counts for in progress: the reference's, or else the candidate's."""
        if self.reference is None:
            return self.candidate.nbytes
        if isinstance(self.reference, Weight):
            return self.reference.nbytes
        first = weights_in(self.reference)[0]
        return first.nbytes * self.candidate.parameters // max(first.parameters, 1)


@dataclass(frozen=True)
class CheckBatch:
    """Checks whose tensors are fetched together. A batch depends on no other."""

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
    """Returns batches that check every weight of the candidate, and findings for weights that only one side has."""
    findings: list[Finding] = []
    if reference:
        checks, findings = _paired(candidate, reference)
        checks = _allowing_for_methods(checks, candidate)
    else:
        checks = [Check(weight, None) for weight in candidate.reading.weights.values()]
    checks += [Check(dense(tensor), None) for tensor in candidate.reading.loose]
    planned = []
    for groups in batches(_groups(checks), _unquantized_bytes, BATCH_BYTES):
        planned.append(_batch(list(chain.from_iterable(groups)), candidate, reference))
    return planned, findings


def _groups(checks: Sequence[Check]) -> Iterable[list[Check]]:
    """Groups the checks that must share a batch: the slices of one stack, and a weight with its feeder."""
    keys = {check.candidate.name: weights_in(check.reference or check.candidate)[0].name for check in checks}
    feeder_keys = {}
    for check in checks:
        if check.rescaling and check.rescaling.feeder:
            feeder_keys[keys[check.candidate.name]] = keys[check.rescaling.feeder]
    groups = defaultdict(list)
    for check, key in zip(checks, keys.values(), strict=True):
        groups[feeder_keys.get(key, key)].append(check)
    return groups.values()


def _unquantized_bytes(group: list[Check]) -> int:
    return sum(2 * check.candidate.parameters for check in group)


def _batch(checks: list[Check], candidate: StoredModel, reference: StoredModel | None) -> CheckBatch:
    """Returns these checks with the places of all the tensors that they read on either side."""
    candidate_weights = []
    reference_weights = []
    for check in checks:
        for read in check.with_vectors:
            candidate_weights.append(read.candidate)
            if read.reference:
                reference_weights += weights_in(read.reference)
    candidate_extents = extents_of(candidate.checkpoint, candidate_weights)
    reference_extents = extents_of(reference.checkpoint, reference_weights) if reference else []
    return CheckBatch(checks, candidate_extents, reference_extents)


def _allowing_for_methods(checks: list[Check], candidate: StoredModel) -> list[Check]:
    """Adds what it takes to recognise the work of another tool's GPTQ, AWQ or SmoothQuant.

    Our own codes need none of this: the stamp says how they were chosen, and the digests that they are intact.
    """
    method = candidate.reading.stamp.method
    if method and candidate.checkpoint.digests:
        return checks
    paired = {check.candidate.name: check for check in checks if check.reference and not check.reversed}
    widened = []
    for check in checks:
        weight = check.candidate
        if weight.name in paired and len(weight.shape) >= 2 and weight.format:
            rescaling = None if method else _rescaling(weight, candidate.model, paired)
            is_rounded = weight.scheme is not None or weight.name in candidate.history
            check = check._replace(rescaling=rescaling, by_channel=is_rounded)
        widened.append(check)
    return widened


def _rescaling(weight: Weight, model: Model, paired: Mapping[str, Check]) -> Rescaling | None:
    """Returns the norm or the layer that could make up for a rescaling of this weight's columns, if there is one."""
    wiring = rescalable(model, weight.module)
    if wiring is None or not weight.parameters:
        return None
    if model.is_conv1d(weight.module) and not weight.transposed:
        return None
    if wiring.feeders:
        return _rescaling_by_feeder(weight, wiring.feeders, model, paired)
    columns = weight.geometry[2]
    norm = _plain_vector(paired.get(wiring.norm), columns)
    if norm is None:
        return None
    bias_name = wiring.norm.removesuffix("weight") + "bias"
    return Rescaling(norm, wiring.gain_offset, bias=_plain_vector(paired.get(bias_name), columns))


def _rescaling_by_feeder(
    weight: Weight, modules: Sequence[str], model: Model, paired: Mapping[str, Check]
) -> Rescaling | None:
    """Returns the rescaling by the first of these modules that the model has, if its rows fit the weight's columns."""
    present = [paired[f"{module}.weight"].candidate for module in modules if f"{module}.weight" in paired]
    if not present:
        return None
    feeder = present[0]
    batch, _, columns = weight.geometry
    feeder_batch, rows, _ = feeder.geometry
    if batch > 1 or feeder_batch > 1 or not feeder.parameters:
        return None
    head_size = 0
    if rows < columns:  # grouped-query attention: each value head serves several query heads
        heads = model.count("num_attention_heads")
        if not heads or columns % heads:
            return None
        head_size = columns // heads
        if rows % head_size or columns % rows:
            return None
    bias = _plain_vector(paired.get(f"{feeder.module}.bias"), rows)
    return Rescaling(feeder=feeder.name, head_size=head_size, bias=bias)


def _plain_vector(check: Check | None, size: int) -> Check | None:
    """Returns the check if both its sides are unquantized vectors of this size that no adapter changes."""
    if check is None:
        return None
    for side in (check.candidate, check.reference):
        if not isinstance(side, Weight) or not side.format or side.scheme or side.update or side.shape != (size,):
            return None
    return check


def _tied_embedding(reference: StoredModel, head: Weight) -> Weight | None:
    """Returns the embedding that serves the reference as this head, if only one has its shape."""
    embeddings = (reference.reading.weights[name] for name in reference.model.embeddings)
    fitting = [embedding for embedding in embeddings if embedding.shape == head.shape]
    return fitting[0] if len(fitting) == 1 else None


def _paired(candidate: StoredModel, reference: StoredModel) -> tuple[list[Check], list[Finding]]:
    """Pairs each of the candidate's weights with its counterpart, and reports what is extra, reshaped or missing."""
    counterparts = candidate.reading.counterparts(candidate.model, reference.reading, reference.model)
    matcher = Matcher(counterparts, reference.model, candidate.model)
    coverage = _Coverage(counterparts)
    checks = []
    findings = []
    for weight in candidate.reading.weights.values():
        turned, view = matcher.match(weight)
        if view is None and candidate.model.role(weight.name) is Role.TIED_HEAD:
            # transformers uses a stored head that differs from the embedding, whatever the config says.
            embedding = _tied_embedding(reference, weight)
            if embedding is not None:
                checks.append(Check(weight, embedding, reversed=not weight.scheme and bool(embedding.scheme)))
                continue
        if view is None:
            findings.append(_extra_tensor(weight))
        elif _has_same_shape(weight, turned, view):
            coverage.add(view)
        else:
            coverage.excuse(view)
            findings.append(_shape_differs(weight))
            view = None
        checks.append(Check(turned, view, reversed=_is_reversed(candidate, turned, view)))
    return checks, [*findings, *coverage.missing()]


def _has_same_shape(weight: Weight, turned: Weight, view: View) -> bool:
    if isinstance(view, Weight):
        return view.shape == weight.shape
    return geometry_of(view) == turned.geometry


def _is_reversed(candidate: StoredModel, weight: Weight, reference: View | None) -> bool:
    """Whether the weight has never been rounded while its reference has, so that it may be the reference's source."""
    if reference is None or weight.scheme or weight.name in candidate.history:
        return False
    stored = weights_in(reference)[0]
    return bool(stored.scheme) and not stored.update


class _Coverage:
    """Counts how many values of each of the reference's weights the candidate has a counterpart for."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._sizes = {name: max(weight.parameters, 1) for name, weight in weights.items()}
        self._renamed = {weight.name: name for name, weight in weights.items() if weight.name != name}
        self._covered = dict.fromkeys(weights, 0)

    def _names_in(self, view: View) -> list[str]:
        return [self._renamed.get(member.name, member.name) for member in weights_in(view)]

    def add(self, view: View) -> None:
        """Counts the view's values as covered."""
        names = self._names_in(view)
        share = math.prod(geometry_of(view)) // len(names)
        for name in names:
            self._covered[name] += max(share, 1)

    def excuse(self, view: View) -> None:
        """Counts the view's weights as whole, so that one which is reported for its shape is not also missing."""
        for name in self._names_in(view):
            self._covered[name] = self._sizes[name]

    def missing(self) -> Iterator[Finding]:
        """Yields a finding for each weight that is not wholly covered."""
        for name, count in self._covered.items():
            if count < self._sizes[name]:
                what = "part of it" if count else "it"
                problem = f"{what} is in the source but not in the checkpoint"
                effect = "The layer is left uninitialised"
                yield Finding(FindingCode.MISSING_TENSOR, name, problem, effect, "Convert the model again")


def _extra_tensor(weight: Weight) -> Finding:
    problem = "the source has no such tensor, so it is only scanned"
    effect = "A loader uses it, or calls it unexpected"
    return Finding(FindingCode.EXTRA_TENSOR, weight.name, problem, effect, "Check that it belongs here")


def _shape_differs(weight: Weight) -> Finding:
    problem = f"its shape, {list(weight.shape)}, is not the source's"
    return Finding(FindingCode.SHAPE_DIFFERS, weight.name, problem, "Loading fails", "Convert the model again")
