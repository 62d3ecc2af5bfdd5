"""How transformers finds its layers in the lists of a compressed-tensors config."""

from collections.abc import Iterator

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import Verdict
from qconvert.engines.transformers.evidence import LADDER
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.models.names import experts_of
from qconvert.weights.weight import Weight


def builds_as_stored(deployment: Deployment, weight: Weight) -> bool | None:
    """Whether the config fits this weight's layer under transformers' name for it. None if that is unknown."""
    reader = deployment.reader
    model = deployment.model
    if not isinstance(reader, CompressedTensorsReader) or not model.architecture or experts_of(weight.name):
        return None
    name = model.transformers_name(weight.module)
    if name is None:
        return None
    group = reader.group_named(name)
    return group.describes(weight.scheme) if group else weight.scheme is None


def missed_layers(deployment: Deployment) -> Iterator[Verdict]:
    """Yields an objection for the first layer that the config misses under transformers' name for it."""
    if deployment.is_decoded_on_load:  # then the model is built unquantized, so its names do not matter
        return
    for weight, _ in deployment.weights:
        if builds_as_stored(deployment, weight) is False:
            name = deployment.model.transformers_name(weight.module)
            place = "in that scheme's targets" if weight.scheme else "under ignore"
            yield LADDER.fails(f"It calls {weight.module} {name}, which the config misses; list that {place}.")
            return
