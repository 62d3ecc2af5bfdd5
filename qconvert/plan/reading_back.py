"""A planned output, read as a loader would read it: from its headers and its config, not from what was meant."""

from collections.abc import Mapping, Sequence

from qconvert.engines.case import Deployment
from qconvert.layouts.base import Catalog, Hints
from qconvert.layouts.reading import Reading, merged_metadata, read_catalog
from qconvert.layouts.settings import quantization_of
from qconvert.layouts.stamp import KEY
from qconvert.models.model import Model
from qconvert.models.names import is_later_expert
from qconvert.plan.operations import Operation
from qconvert.plan.plan import UnshardedPlan
from qconvert.plan.source import StoredModel
from qconvert.storage.documents import Json


def reading_of(
    operations: Sequence[Operation],
    config: Json,
    documents: Mapping[str, Json],
    shard_metadata: Sequence[Mapping[str, str]],
    hints: Hints,
) -> Reading:
    tensors = {tensor.name: tensor for op in operations for tensor in op.target.tensors}
    constants = {extra.tensor.name: extra.content or b"" for op in operations for extra in op.target.extras}
    metadata, read = merged_metadata(shard_metadata), constants.__getitem__
    return read_catalog(
        Catalog(tensors, quantization_of(config), config, metadata, documents.get, read, hints, shard_metadata)
    )


def read_back(source: StoredModel, draft: UnshardedPlan, ranks: int = 1, one_file: bool = False) -> Deployment:
    """What engines are judged on. A layer's first expert stands for the others, as it does in vLLM."""
    operations = [op for op in draft.operations if not is_later_expert(op.target.name)]
    if not any(op.target.scheme for op in operations):  # a shard that holds only later experts
        operations = list(draft.operations)
    config, metadata = draft.described_config, {**draft.whole.metadata, KEY: draft.stamp.text()}
    reading = reading_of(operations, config, draft.whole.documents, [metadata], draft.hints)
    model = Model(config if source.checkpoint.config else {}, {name: w.shape for name, w in reading.weights.items()})
    return Deployment(reading, model, ranks, one_file)
