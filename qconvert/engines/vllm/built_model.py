"""A checkpoint's weights, held against the layers that vLLM builds from its config."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from qconvert.engines.deployment import Deployment
from qconvert.engines.vllm.config_lists import Lists, lists_of
from qconvert.engines.vllm.layers import VllmLayer, vllm_layer, vllm_model
from qconvert.models.roles import Role
from qconvert.weights.weight import Weight


class Doubt(NamedTuple):
    """A weight whose layer vLLM is not known to build as the weight is stored."""

    weight: Weight
    role: Role
    layer: VllmLayer | None  # None if the table does not have it


@dataclass(frozen=True)
class BuiltModel:
    """The model that vLLM builds for one checkpoint."""

    deployment: Deployment
    lists: Lists[Any, Any] | None  # None if we do not know how it reads this layout's lists, or this architecture's

    def layer(self, module: str) -> VllmLayer | None:
        """Returns the layer that it loads a module into under this config, or None if that is unknown."""
        if self.lists is None:
            return None
        return vllm_layer(self.deployment.model, module, self.lists.method)

    def builds_as_stored(self, weight: Weight) -> bool | None:
        """Whether it builds this weight's layer in the weight's scheme. None if the layer is unknown."""
        layer = self.layer(weight.module)
        if self.lists is None or layer is None:
            return None
        if not layer.kind:  # it does not load the weight at all
            return True
        if layer.prefix is None:
            return weight.scheme is None
        return self.lists.fits(layer, weight.scheme)

    def never_quantizes(self, module: str) -> bool:
        """Whether it loads this module, and builds it unquantized whatever the config says."""
        layer = self.layer(module)
        return layer is not None and bool(layer.kind) and layer.prefix is None

    @cached_property
    def doubts(self) -> list[Doubt]:
        """The weights with which it is not known to agree. Draft layers are left out, since it runs without them."""
        if self.lists is None:
            return []
        doubts = []
        for weight, role in self.deployment.weights:
            if role is not Role.DRAFT and not self.builds_as_stored(weight):
                doubts.append(Doubt(weight, role, self.layer(weight.module)))
        return doubts


def built_model(deployment: Deployment) -> BuiltModel:
    """Returns the model that vLLM builds for a checkpoint. It is made once for each deployment."""
    if __name__ not in deployment.caches:
        lists = lists_of(deployment.reader, vllm_model(deployment.model.class_name))
        deployment.caches[__name__] = BuiltModel(deployment, lists)
    built: BuiltModel = deployment.caches[__name__]
    return built
