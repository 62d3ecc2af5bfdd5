"""A planned output, read as a loader would read it: from its headers and its config, not from what was meant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qconvert.engines import verdicts
from qconvert.engines.deployment import Deployment
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import quantization_of
from qconvert.layouts.common.reader_and_writer import Catalog, Hints
from qconvert.layouts.reading import Reading, merged_metadata, read_catalog
from qconvert.layouts.stamp import KEY
from qconvert.models.model import Model
from qconvert.models.names import is_later_expert
from qconvert.plan.planned_output import UnshardedPlan
from qconvert.plan.source import StoredModel
from qconvert.weights.weight import Weight


def reading_of(
    targets: Sequence[Weight],
    config: Json,
    documents: Mapping[str, Json],
    shard_metadata: Sequence[Mapping[str, str]],
    hints: Hints,
) -> Reading:
    """Passes planned weights' tensors and config through the layouts' readers, as if they were on disk."""
    tensors = {}
    constants = {}
    for target in targets:
        for tensor in target.tensors:
            tensors[tensor.name] = tensor
        for extra in target.extras:
            constants[extra.tensor.name] = extra.content or b""
    quantization = quantization_of(config)
    metadata = merged_metadata(shard_metadata)
    read_constant = constants.__getitem__
    catalog = Catalog(tensors, quantization, config, metadata, documents.get, read_constant, hints, shard_metadata)
    planned = {target.name: target for target in targets}
    return read_catalog(catalog, planned)


def read_back(source: StoredModel, plan: UnshardedPlan, ranks: int = 1, one_file: bool = False) -> Deployment:
    """Returns the planned output in the form that engines judge. A layer's first expert stands for the others."""
    kinds = plan.operations.kinds
    operations = [operation for operation in kinds if not is_later_expert(operation.target.name)]
    if not any(operation.target.scheme for operation in operations):
        operations = kinds  # the source is a shard that holds only later experts, or the output is unquantized
    config = plan.described_config
    metadata = {**plan.whole.metadata, KEY: plan.stamp.text(), "format": source.file_format}
    targets = [operation.target for operation in operations]
    reading = reading_of(targets, config, plan.whole.documents, [metadata], plan.hints)
    model = Model(config if source.checkpoint.config else {}, reading.weights.shapes)
    is_pipeline_part = bool(source.checkpoint.root)
    return Deployment(reading, model, ranks, one_file, is_pipeline_part)


def judged(source: StoredModel, plan: UnshardedPlan, ranks: int = 1) -> UnshardedPlan:
    """Returns the plan with each engine's verdict on it, when served over `ranks` GPUs."""
    deployment = read_back(source, plan, ranks, source.checkpoint.is_file)
    return replace(plan, verdicts=verdicts(deployment))
