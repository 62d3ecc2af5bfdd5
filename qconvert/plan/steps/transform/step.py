"""A source as it is after a transform. Nothing is computed here: a weight says what to do as it is read."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from qconvert.checkpoint.contents import Checkpoint
from qconvert.io.json_documents import Json
from qconvert.models.tying import TIED
from qconvert.plan.source import StoredModel
from qconvert.plan.steps.adapter.draft import sections_of
from qconvert.plan.steps.transform.stored_transform import Transform, stored_transforms
from qconvert.weights.adapter_terms import Fill, Rotate, TransformTerm, Update
from qconvert.weights.weight import Weight, Weights, dense

_FP32_BYTES = 4


def transformed(source: StoredModel, transform: Transform) -> StoredModel:
    """Returns the model with the transform's terms on its weights.

    A weight that the terms do not fit stays as it is, so a checkpoint of another source fails where the two differ.
    """
    checkpoint = source.checkpoint
    weights = source.reading.weights
    stored = dict(weights.stored)
    for head, embedding in transform.untied.items():
        if embedding in weights and not weights[embedding].scheme:
            checkpoint = _untied(checkpoint, head, weights[embedding])
            tensor = weights[embedding].data.tensor._replace(name=head)
            stored[head] = dense(tensor)._replace(update=weights[embedding].update)
    weights = Weights(stored)
    changed = {name: with_terms(weights[name], terms) for name, terms in transform.terms.items() if name in weights}
    stamp = replace(source.reading.stamp, transforms=[*source.reading.stamp.transforms, transform.digest])
    reading = replace(source.reading, weights=Weights(stored | changed), stamp=stamp)
    return replace(source, checkpoint=checkpoint, reading=reading)


def with_terms(weight: Weight, terms: Sequence[TransformTerm]) -> Weight:
    """Returns the weight with these terms after any that it has, or as it is if they do not fit its shape."""
    if not terms or not all(_fits(term, weight) for term in terms):
        return weight
    update = weight.update or Update("" if weight.scheme else weight.data.tensor.dtype)
    return weight._replace(update=update._replace(terms=(*update.terms, *terms)))


def _fits(term: TransformTerm, weight: Weight) -> bool:
    if weight.format is None or not weight.parameters or len(weight.shape) not in (1, 2, 3):
        return False
    if isinstance(term, Fill):
        return True
    if len(weight.shape) < -term.axis:
        return False
    length = weight.shape[term.axis]
    if isinstance(term, Rotate):
        return length % term.size == 0
    return len(term.factors) in (_FP32_BYTES * length, _FP32_BYTES * length * weight.geometry[0])


def _untied(checkpoint: Checkpoint, head: str, embedding: Weight) -> Checkpoint:
    """Returns the checkpoint with a head of its own, which is read from the embedding's bytes."""
    extent = checkpoint.extent(embedding.data.tensor.name)
    alias = extent._replace(name=head, stored_as=extent.stored_as or extent.name, digest=None)
    config = copy.deepcopy(checkpoint.config)
    for section in sections_of(config):
        section[TIED] = False
    return replace(checkpoint, config=config, overlay={**checkpoint.overlay, head: alias})


def transformed_like(
    references: Sequence[StoredModel], candidate: StoredModel
) -> tuple[list[StoredModel], Json | None]:
    """Returns a source's parts after each transform that the candidate has been through and it has not, and a summary.

    Raises BrokenCheckpointError if the candidate's file of transforms is missing or altered.
    """
    if len(references) != 1:
        return list(references), None
    (source,) = references
    known = source.reading.stamp.transforms
    if set(candidate.reading.stamp.transforms) <= set(known):
        return [source], None
    transforms = [transform for transform in stored_transforms(candidate) if transform.digest not in known]
    for transform in transforms:
        source = transformed(source, transform)
    return [source], reduce(Transform.then, transforms).summary
