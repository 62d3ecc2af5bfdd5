"""What a quantized output says of itself: the config's section on quantization, side files and header metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from qconvert.engines import demands
from qconvert.engines.layer_lookup import listed_names
from qconvert.io.json_documents import Json
from qconvert.layouts.common.conv1d import CONFIG_KEY, Conv1dForm, has_conv1d
from qconvert.layouts.common.reader_and_writer import Description, Writer
from qconvert.models.model import Model
from qconvert.models.roles import LINEAR_TO_LOADERS, Role
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operations import Operation
from qconvert.weights.weight import Slice, Stack, Weight


@dataclass(frozen=True)
class Describer:
    """Describes the operations of a whole output, or of one shard, in one layout."""

    model: Model
    layout: str
    writer: Writer
    conv1d_form: Conv1dForm | None
    metadata: Mapping[str, str]  # for the header of every shard

    def describe(self, operations: Operations) -> Description:
        """Returns the layout's description of these operations' targets, with what engines need besides."""
        kinds = [op.target for op in operations.kinds if op.target.scheme]
        if not kinds:
            return Description(metadata=self.metadata)
        quantizing = operations.where(lambda op: op.target.scheme)
        quantized = ((name.removesuffix(".weight"), op.target) for name, op in quantizing)
        unquantized = self._unquantized_modules(operations) + self._heads_without_weights(kinds)
        description = self.writer.describe(kinds, quantized, unquantized)
        settings = self._further_settings(kinds)
        if description.quantization and settings:
            description = replace(description, quantization={**description.quantization, **settings})
        if self.metadata:
            description = replace(description, metadata={**description.metadata, **self.metadata})
        return description

    def _heads_without_weights(self, quantized: list[Weight]) -> list[str]:
        """Returns the model's absent heads, but for those that a loader fills from a quantized one of another name."""
        model = self.model
        stored = (weight for weight in quantized if weight.name in model.shapes)  # experts may have new names
        heads = [weight.module for weight in stored if model.role(weight.name) in (Role.HEAD, Role.TIED_HEAD)]
        filled: set[str] = set()
        for head in heads:
            filled |= {head.rpartition(".")[2], *listed_names(model, head)}
        return [head for head in model.absent_heads if head not in filled]

    def _further_settings(self, weights: list[Weight]) -> Json:
        """Returns what the config must also say where these quantized weights include Conv1D layers or stacks."""
        settings: Json = {}
        if self.conv1d_form and has_conv1d(weights):
            settings[CONFIG_KEY] = self.conv1d_form.value
        return settings | demands.config_settings(weights, self.layout, self.conv1d_form)

    def _unquantized_modules(self, operations: Operations) -> list[str]:
        """Returns those that a loader might take for linear layers, and then engines' names for the draft layers."""
        modules = []
        draft_names = []
        for name, op in operations.where(self._is_unquantized_linear):
            module = name.removesuffix(".weight")
            modules.append(module)
            if self._role_of(op) is Role.DRAFT:
                draft_names += demands.draft_names(self.model, module)
        return modules + draft_names

    def _is_unquantized_linear(self, op: Operation) -> bool:
        return not op.target.scheme and self._role_of(op) in LINEAR_TO_LOADERS

    def _role_of(self, op: Operation) -> Role:
        if isinstance(op.source, Slice | Stack):
            return Role.LINEAR
        return self.model.role(op.target.name)
