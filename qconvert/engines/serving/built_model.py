"""A checkpoint's weights, held against the layers that an engine builds from its config."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import FP8, Verdict
from qconvert.engines.serving.knowledge import Knowledge
from qconvert.engines.serving.layers import ANY_NUMBER, DRAFT, BuiltLayer
from qconvert.engines.serving.lists import Lists
from qconvert.models.roles import Role
from qconvert.weights.weight import Weight

_SOME_DEPTHS = ("24", "61")  # a config that fits a layer after both of these fits it after any


class Doubt(NamedTuple):
    """A weight whose layer the engine is not known to build as the weight is stored."""

    weight: Weight
    role: Role
    layer: BuiltLayer | None  # None if the table does not have it


@dataclass(frozen=True)
class BuiltModel:
    """The model that an engine builds for one checkpoint, with its draft model."""

    known: Knowledge
    deployment: Deployment
    # None if we do not know how it reads this layout's lists, or this architecture's.
    lists: Lists[Any, Any] | None
    draft_lists: Lists[Any, Any] | None

    def lists_for(self, module: str) -> Lists[Any, Any] | None:
        """Returns the lists as the model that takes this module reads them."""
        return self.draft_lists if self.deployment.model.is_in_draft(module) else self.lists

    def layer(self, module: str) -> BuiltLayer | None:
        """Returns the layer that it loads a module into under this config, or None if that is unknown."""
        lists = self.lists_for(module)
        return None if lists is None else self.known.layers.layer(self.deployment.model, module, lists.method)

    def builds_as_stored(self, weight: Weight) -> bool | None:
        """Whether it builds this weight's layer in the weight's scheme. None if the layer is unknown."""
        layer = self.layer(weight.module)
        lists = self.lists_for(weight.module)
        if lists is None or layer is None:
            return None
        if not layer.kind:  # it does not load the weight at all
            return True
        if layer.prefix is None:
            return weight.scheme is None
        prefixes = {layer.prefix.replace(ANY_NUMBER, depth) for depth in _SOME_DEPTHS}
        return all(lists.fits(layer._replace(prefix=prefix), weight.scheme) for prefix in prefixes)

    def never_quantizes(self, module: str) -> bool:
        """Whether it loads this module, and builds it unquantized whatever the config says."""
        layer = self.layer(module)
        return layer is not None and bool(layer.kind) and layer.prefix is None

    @cached_property
    def doubts(self) -> list[Doubt]:
        """The matrices with which it is not known to agree."""
        if self.lists is None:
            return []
        doubts = []
        for weight, role in self.deployment.weights:
            if len(weight.shape) > 1 and not self.builds_as_stored(weight):
                doubts.append(Doubt(weight, role, self.layer(weight.module)))
        return doubts

    @property
    def knows_draft_layers(self) -> bool:
        """Whether we know the layer of each of the draft model's projections."""
        return self.lists is not None and not any(role is Role.DRAFT and not layer for _, role, layer in self.doubts)

    def missed_layers(self) -> Iterator[Verdict]:
        """Yields an objection for each matrix whose layer it is not known to build as the weight is stored."""
        if self.deployment.groups:
            yield from filter(None, map(self._objection_to, self.doubts))

    def _objection_to(self, doubt: Doubt) -> Verdict | None:
        weight, role, layer = doubt
        ladder = self.known.ladder
        layout = self.deployment.layout
        is_draft = self.deployment.model.is_in_draft(weight.module)
        if layer is None:
            # In the other layouts, one entry of ours covers a whole tower, whatever its layers are called.
            matters = weight.scheme or role is Role.LINEAR or (role is Role.VISION and layout == FP8)
            if matters and not is_draft:  # the model runs without its draft, of which `evidence.py` speaks
                return ladder.unknown(f"{weight.module} is a layer that it has not been tried with")
            return None
        subject = "Its draft model" if is_draft else "It"
        if layer.prefix is None:
            # Some models decode a sparse-attention indexer as they load it.
            loads = None if layout == FP8 and role is Role.SENSITIVE else False
            reason = f"{subject} builds {weight.module} unquantized whatever the config says; --skip it."
            return Verdict(self.known.name, loads, reason, self.known.ran)
        fault = "gives that another scheme" if weight.scheme else "does not skip that; list it by its whole name"
        return ladder.fails(f"{subject} looks {weight.module} up as {layer.prefix!r}, and the config {fault}.")


def built_model(known: Knowledge, deployment: Deployment) -> BuiltModel:
    """Returns the model that an engine builds for a checkpoint. It is made once for each deployment."""
    key = f"{__name__} {known.name}"
    if key not in deployment.caches:
        class_name = deployment.model.class_name
        lists = known.lists(deployment.reader, known.layers.architecture(class_name))
        draft_lists = known.lists(deployment.reader, known.layers.architecture(class_name + DRAFT))
        deployment.caches[key] = BuiltModel(known, deployment, lists, draft_lists)
    built: BuiltModel = deployment.caches[key]
    return built
