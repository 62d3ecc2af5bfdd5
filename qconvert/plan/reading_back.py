"""A planned output, read as a loader would read it: from its headers and its config, not from what was meant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qconvert.engines import verdicts
from qconvert.engines.deployment import Deployment
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import quantization_of
from qconvert.layouts.common.interfaces import Catalog, Hints
from qconvert.layouts.reading import Reading, merged_metadata, read_catalog
from qconvert.layouts.stamp import KEY
from qconvert.models.model import Model
from qconvert.models.names import is_later_expert
from qconvert.plan.operations import Operation
from qconvert.plan.records import UnshardedPlan
from qconvert.plan.source import StoredModel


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
    catalog = Catalog(tensors, quantization_of(config), config, metadata, documents.get, read, hints, shard_metadata)
    return read_catalog(catalog, {op.target.name: op.target for op in operations})


def read_back(source: StoredModel, plan: UnshardedPlan, ranks: int = 1, one_file: bool = False) -> Deployment:
    """What engines are judged on. A layer's first expert stands for the others, as it does in vLLM."""
    kinds = plan.operations.kinds
    operations = [op for op in kinds if not is_later_expert(op.target.name)]
    if not any(op.target.scheme for op in operations):  # a shard that holds only later experts, or a dense model
        operations = kinds
    config, metadata = (
        plan.described_config,
        {**plan.whole.metadata, KEY: plan.stamp.text(), "format": source.file_format},
    )
    reading = reading_of(operations, config, plan.whole.documents, [metadata], plan.hints)
    return Deployment(
        reading,
        Model(config if source.checkpoint.config else {}, reading.weights.shapes),
        ranks,
        one_file,
        bool(source.checkpoint.root),
    )


def judged(source: StoredModel, plan: UnshardedPlan, ranks: int = 1) -> UnshardedPlan:
    return replace(plan, verdicts=verdicts(read_back(source, plan, ranks, source.checkpoint.is_file)))
