"""What a transform did to each weight, and the file in which an output keeps that, so that `verify` can do it again."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from qconvert.checkpoint.side_files import TRANSFORM_FILE
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io import limits
from qconvert.io.json_documents import Json, parse_object
from qconvert.plan.source import StoredModel
from qconvert.weights.adapter_terms import Fill, Rescale, Rotate, TransformTerm

VERSION = 1
ROTATION_SIZES = (256, 64, 16)


@dataclass(frozen=True)
class Transform:
    """A change to a model's weights that leaves what it computes as it was."""

    terms: Mapping[str, Sequence[TransformTerm]] = field(default_factory=dict)  # by the name of a stored weight
    # A head that is stored apart from now on, and the embedding that it was tied to and starts from.
    untied: Mapping[str, str] = field(default_factory=dict)
    residual_rotation: int = 0  # the size of the runs of channels in which the residual stream is rotated, if it is
    rotated_values: int = 0  # how many attention layers' values are rotated
    smoothed: int = 0  # how many groups of channels are rescaled
    tokens: int = 0  # that were run to choose it

    def then(self, later: "Transform") -> "Transform":
        """Returns the transform that does this one and then another."""
        terms = dict(self.terms)
        for name, later_terms in later.terms.items():
            terms[name] = [*terms.get(name, ()), *later_terms]
        return Transform(
            terms=terms,
            untied={**self.untied, **later.untied},
            residual_rotation=self.residual_rotation or later.residual_rotation,
            rotated_values=self.rotated_values + later.rotated_values,
            smoothed=self.smoothed + later.smoothed,
            tokens=max(self.tokens, later.tokens),
        )

    @property
    def summary(self) -> Json:
        """The record's `summary.transform`."""
        parts = {"residual": self.residual_rotation, "values": self.rotated_values}
        rotated = [part for part, count in parts.items() if count]
        name = "rotate" if rotated else "smooth"
        return {"name": name, "smoothed": self.smoothed, "rotated": rotated, "tokens": self.tokens}

    @cached_property
    def document(self) -> Json:
        """Its entry in the file. Several weights take the same factors, so terms name those by their number."""
        numbers: dict[bytes, int] = {}
        weights = {}
        for name, terms in self.terms.items():
            weights[name] = [_term_as_json(term, numbers) for term in terms]
        return {
            "untied": dict(self.untied),
            "residual_rotation": self.residual_rotation,
            "rotated_values": self.rotated_values,
            "smoothed": self.smoothed,
            "tokens": self.tokens,
            "weights": weights,
            "factors": [base64.b64encode(factors).decode() for factors in numbers],
        }

    @cached_property
    def digest(self) -> str:
        """What a shard's stamp knows it by."""
        return hashlib.sha256(json.dumps(self.document, sort_keys=True).encode()).hexdigest()


def _term_as_json(term: TransformTerm, numbers: dict[bytes, int]) -> Json:
    if isinstance(term, Rescale):
        number = numbers.setdefault(term.factors, len(numbers))
        return {"term": "rescale", **term._asdict(), "factors": number}
    return {"term": "rotate" if isinstance(term, Rotate) else "fill", **term._asdict()}


def file_content(transforms: Sequence[Transform]) -> bytes:
    """Returns the file for a model that has been through these transforms, in this order."""
    document = {"version": VERSION, "transforms": [transform.document for transform in transforms]}
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def parse_transforms(content: bytes, label: str) -> list[Transform]:
    """Returns the transforms in a file. Raises BrokenCheckpointError if it is malformed."""
    document = parse_object(content, label)
    if document.get("version") != VERSION:
        raise InputError(f"{label} is of version {document.get('version')!r:.20}. Upgrade qconvert.")
    try:
        return [_transform_of(entry) for entry in document["transforms"]]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _bad_file("it is malformed") from None


def _transform_of(entry: Json) -> Transform:
    factors = [base64.b64decode(text, validate=True) for text in entry["factors"]]
    terms = {}
    for name, listed in entry["weights"].items():
        terms[name] = [_term_of(term, factors) for term in listed]
    return Transform(
        terms=terms,
        untied={head: str(embedding) for head, embedding in entry["untied"].items()},
        residual_rotation=int(entry["residual_rotation"]),
        rotated_values=int(entry["rotated_values"]),
        smoothed=int(entry["smoothed"]),
        tokens=int(entry["tokens"]),
    )


def _term_of(entry: Json, factors: Sequence[bytes]) -> TransformTerm:
    kind = entry["term"]
    if kind == "fill":
        return Fill(float(entry["value"]))
    if entry["axis"] not in (-1, -2):
        raise ValueError(entry["axis"])
    if kind == "rescale":
        return Rescale(int(entry["axis"]), factors[entry["factors"]], bool(entry["divides"]), float(entry["offset"]))
    if kind != "rotate" or entry["size"] not in ROTATION_SIZES:
        raise ValueError(kind)
    return Rotate(int(entry["axis"]), int(entry["size"]))


def stored_transforms(model: StoredModel) -> list[Transform]:
    """Returns the transforms that a checkpoint's stamp says it has been through, from the file beside it."""
    digests = model.reading.stamp.transforms
    if not digests:
        return []
    origin = model.checkpoint.origin
    size = origin.size(TRANSFORM_FILE)
    if size is None:
        raise _bad_file("it is missing, though the weights have been transformed")
    if size > limits.SIDE_FILE_BYTES:
        raise InputError(f"{origin.label(TRANSFORM_FILE)} is past the limit of {limits.SIDE_FILE_BYTES:,} bytes.")
    transforms = parse_transforms(origin.read(TRANSFORM_FILE, 0, size), origin.label(TRANSFORM_FILE))
    if [transform.digest for transform in transforms] != digests:
        raise _bad_file("it is not the one that the weights were made with")
    return transforms


def _bad_file(problem: str) -> BrokenCheckpointError:
    effect = "Engines do not read it, but the weights cannot be held to their source"
    mend = "Restore it, or convert the model again"
    return BrokenCheckpointError(Finding(FindingCode.BAD_TRANSFORM, TRANSFORM_FILE, problem, effect, mend))
