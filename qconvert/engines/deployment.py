"""A checkpoint, reduced to the few facts that decide whether an engine loads it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.common.conv1d import Conv1dForm, form_in
from qconvert.layouts.common.reader_and_writer import Reader
from qconvert.layouts.mixed import MixedReader
from qconvert.layouts.reading import Reading
from qconvert.layouts.registry import DENSE
from qconvert.models.model import Model
from qconvert.models.names import experts_of
from qconvert.models.roles import BY_DEFAULT, Role
from qconvert.schemes.formats import E4M3, E5M2
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Activations, Weight

# The parts of a model that engines load by separate code.
LINEAR = "linear"
EXPERTS = "experts"
HEAD = "head"
OTHER = "other"


class LayerShape(NamedTuple):
    """A layer that stands for all those with its last names, role and shape."""

    name: str
    role: Role
    rows: int
    columns: int

    @property
    def leaf(self) -> str:
        """The last word of its name, such as `q_proj`."""
        return self.name.rpartition(".")[2]


class _Storage(NamedTuple):
    """What the weights of one group have in common."""

    part: str
    scheme: Scheme
    activations: Activations
    tensors: tuple[str, ...]
    scale_dtype: str


@dataclass(frozen=True)
class WeightGroup:
    """The quantized weights of one part of the model that are stored in one way."""

    deployment: "Deployment"
    part: str
    scheme: Scheme
    activations: Activations
    tensors: tuple[str, ...]  # the last names of the codes, the scales and any column order
    scale_dtype: str
    layers: Sequence[LayerShape]

    @property
    def model(self) -> Model:
        return self.deployment.model

    @property
    def is_separate_experts(self) -> bool:
        """Whether these are experts that are stored one by one."""
        return self.part == EXPERTS and self.layers[0].role is not Role.STACKED_EXPERTS

    @property
    def is_stacked_experts(self) -> bool:
        """Whether these are experts that are quantized in their stacks."""
        return self.part == EXPERTS and not self.is_separate_experts

    @property
    def is_packed(self) -> bool:
        """Whether the codes are in compressed-tensors' `weight_packed`."""
        return self.tensors[0] == "weight_packed"

    @property
    def is_fp8(self) -> bool:
        """Whether the codes are FP8 with plain scales, which excludes MXFP8."""
        return self.scheme.element in (E4M3, E5M2) and self.scheme.scale_format is None

    @property
    def is_fp8_block(self) -> bool:
        """Whether the codes are FP8 with a scale for each block or group of columns."""
        return self.is_fp8 and None not in self.scheme.block

    def first_layer(self, test: Callable[[LayerShape], object]) -> str | None:
        """Returns the name of the first layer that passes a test, if any does."""
        return next((layer.name for layer in self.layers if test(layer)), None)

    def first_with_role(self, role: Role) -> str | None:
        """Returns the name of the first layer that has this role, if any does."""
        return self.first_layer(lambda layer: layer.role is role)

    def first_ragged(self) -> str | None:
        """Returns the name of the first layer whose rows do not divide into whole blocks, if any."""
        return self.first_layer(lambda layer: self.scheme.is_ragged(layer.columns))


@dataclass(frozen=True)
class Deployment:
    """A checkpoint as an engine is asked to load it."""

    reading: Reading
    model: Model
    ranks: int = 1  # of tensor parallelism
    one_file: bool = False  # it was named by itself, whatever config lay beside it
    in_pipeline: bool = False

    @property
    def reader(self) -> Reader | None:
        """The reader of the layout that the config declares. None for a dense checkpoint."""
        reader = self.reading.reader
        return reader.main if isinstance(reader, MixedReader) else reader

    @property
    def departures(self) -> Collection[str]:
        """The modules that are stored otherwise than the config describes. No rule on weights speaks of them."""
        reader = self.reading.reader
        return reader.departures if isinstance(reader, MixedReader) else ()

    @property
    def layout(self) -> str:
        """The name of its layout. One with no quantized weight is dense, whatever its config says."""
        return self.reading.layout if self.groups else DENSE

    @property
    def quantization_config(self) -> Json:
        return self.reader.catalog.quantization if self.reader else {}

    @property
    def is_decoded_on_load(self) -> bool:
        """Whether the config has transformers decode each weight as it reads it."""
        return self.quantization_config.get("dequantize") is True

    @property
    def conv1d_form(self) -> Conv1dForm | None:
        """How its quantized Conv1D layers are stored, if the config says."""
        return form_in(self.quantization_config)

    @cached_property
    def caches(self) -> dict[str, Any]:
        """What engines have worked out about it, each under the name of the module that asks."""
        return {}

    @cached_property
    def weights(self) -> list[tuple[Weight, Role]]:
        """Its weights and their roles. Of a layer's experts that are stored alike, only the first is listed."""
        by_kind: dict[object, Weight] = {}
        for name, weight in self.reading.weights.items():
            experts = experts_of(name)
            if experts:
                projection = weight.module.rpartition(".")[2]
                by_kind.setdefault((experts, projection, weight.scheme), weight)
            else:
                by_kind[name] = weight
        departures = self.departures
        described = (weight for weight in by_kind.values() if weight.module not in departures)
        return [(weight, self.model.role(weight.name)) for weight in described]

    @cached_property
    def skips_layers(self) -> bool:
        """Whether some layer that is quantized by default is not."""
        return any(role in BY_DEFAULT and not weight.scheme for weight, role in self.weights)

    @cached_property
    def has_stacks(self) -> bool:
        """Whether some experts are stored in stacks."""
        return any(role is Role.STACKED_EXPERTS for _, role in self.weights)

    @cached_property
    def expert_schemes(self) -> set[Scheme | None]:
        """The schemes of the experts that are stored one by one. None stands for unquantized experts."""
        return {weight.scheme for weight, role in self.weights if role is Role.LINEAR and experts_of(weight.name)}

    @cached_property
    def groups(self) -> list[WeightGroup]:
        """Its quantized weights, grouped by their part of the model and by how they are stored."""
        layers: dict[_Storage, dict[object, LayerShape]] = defaultdict(dict)
        for weight, role in self.weights:
            if weight.scheme is None:
                continue
            storage = _storage_of(weight, weight.scheme, role)
            _, rows, columns = weight.geometry
            last_names = tuple(weight.module.split(".")[-2:])
            layers[storage].setdefault((last_names, role, weight.shape), LayerShape(weight.module, role, rows, columns))
        return [WeightGroup(self, *storage, list(shapes.values())) for storage, shapes in layers.items()]


def _storage_of(weight: Weight, scheme: Scheme, role: Role) -> _Storage:
    parts = [part for part in (weight.data, weight.scale, weight.groups) if part]
    return _Storage(
        part=_part_of(weight, role),
        scheme=scheme,
        activations=weight.activations,
        tensors=tuple(part.tensor.name.rpartition(".")[2] for part in parts),
        scale_dtype=weight.scale.tensor.dtype if weight.scale else "",
    )


def _part_of(weight: Weight, role: Role) -> str:
    if role is Role.STACKED_EXPERTS or experts_of(weight.name):
        return EXPERTS
    # An engine runs without draft layers, and loads them by its code for the others.
    if role in (Role.LINEAR, Role.CONV1D, Role.DRAFT):
        return LINEAR
    return HEAD if role is Role.HEAD else OTHER
