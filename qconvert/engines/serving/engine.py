"""A serving engine, as the rest of qconvert asks about it."""

from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import Engine, Verdict
from qconvert.engines.serving import config_spelling, evidence
from qconvert.engines.serving.built_model import built_model
from qconvert.engines.serving.knowledge import Knowledge
from qconvert.layouts.common.reader_and_writer import Description
from qconvert.layouts.modelopt import ModelOptReader
from qconvert.models.fusion import usual_leader
from qconvert.models.model import Model
from qconvert.models.roles import BY_DEFAULT, Role
from qconvert.weights.weight import Weight


class ServingEngine(Engine):
    """Answers from an engine's tables. `probe/` has a loader of the same name, by which the engine itself is asked."""

    known: ClassVar[Knowledge]

    def support(self, deployment: Deployment) -> Verdict:
        return evidence.support(self.known, deployment)

    def further_objections(self, deployment: Deployment) -> Iterable[Verdict]:
        yield from evidence.missing_kernels(self.known, deployment)
        yield from built_model(self.known, deployment).missed_layers()
        yield from evidence.tensor_parallel_failures(self.known, deployment)
        yield from evidence.cache_failures(self.known, deployment)

    def lacks_layers(self, model: Model) -> bool:
        """Whether the model has a layer that a scheme applies to, or a draft layer, which the table does not."""
        names = (name for name in model.shapes if ".experts." not in name or ".experts.0." in name)
        modules = (name.removesuffix(".weight") for name in names if model.role(name) in {*BY_DEFAULT, Role.DRAFT})
        is_unknown_class = self.known.layers.architecture(model.class_name) is None
        return is_unknown_class or any(self.known.layers.layer(model, module) is None for module in modules)

    def fused_members(self, model: Model, module: str) -> Sequence[str] | None:
        layer = self.known.layers.layer(model, module)
        if layer is None:
            return None
        if layer.split == "experts":  # of such a layer's members, only the gate and the up projection are joined
            return [usual_leader(module.rpartition(".")[2])]
        return layer.members

    def can_quantize(self, model: Model, module: str) -> bool:
        layer = self.known.layers.layer(model, module)
        return layer is not None and layer.prefix is not None

    def listed_names(self, model: Model, module: str) -> list[str]:
        return self.known.layers.listed_names(model, module)

    def knows_layers(self, deployment: Deployment) -> bool:
        return built_model(self.known, deployment).lists is not None

    def builds_as_stored(self, deployment: Deployment, weight: Weight) -> bool | None:
        return built_model(self.known, deployment).builds_as_stored(weight)

    def vouches_for(self, deployment: Deployment, weight: Weight) -> bool:
        """transformers does not load ModelOpt's layout, nor a draft model in any."""
        if not isinstance(deployment.reader, ModelOptReader) and not deployment.model.is_in_draft(weight.module):
            return False
        layer = self.known.layers.layer(deployment.model, weight.module)
        return bool(layer and layer.prefix and self.builds_as_stored(deployment, weight))

    def never_quantizes(self, deployment: Deployment, modules: Iterable[str]) -> Collection[str]:
        built = built_model(self.known, deployment)
        if built.lists is None:
            return ()
        return set(filter(built.never_quantizes, modules))

    def respelled(self, description: Description, deployment: Deployment) -> Description:
        return config_spelling.respelled(description, built_model(self.known, deployment))
