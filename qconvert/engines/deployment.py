"""A checkpoint, reduced to the few facts that decide whether an engine loads it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.common.conv1d import Conv1dForm, form_in
from qconvert.layouts.common.interfaces import Reader
from qconvert.layouts.mixed import MixedReader
from qconvert.layouts.reading import Reading
from qconvert.layouts.registry import DENSE
from qconvert.models.model import Model
from qconvert.models.names import experts_of
from qconvert.models.roles import BY_DEFAULT, Role
from qconvert.schemes.formats import E4M3, E5M2
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Activations, Weight

LINEAR, EXPERTS, HEAD, OTHER = "linear", "experts", "head", "other"  # the parts of a model that engines load apart


class LayerShape(NamedTuple):
    """One for all the layers that have its last name, role and shape."""

    name: str
    role: Role
    rows: int
    columns: int

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class Case:
    """The weights of one part of the model that are stored in one way."""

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
    def experts(self) -> bool:
        """Whether these are experts that are stored one by one."""
        return self.part == EXPERTS and self.layers[0].role is not Role.STACKED_EXPERTS

    @property
    def stacked(self) -> bool:
        """Whether these are experts that are quantized in their stacks."""
        return self.part == EXPERTS and not self.experts

    @property
    def packed(self) -> bool:
        return self.tensors[0] == "weight_packed"

    @property
    def is_fp8(self) -> bool:
        return self.scheme.element in (E4M3, E5M2) and self.scheme.scale_format is None

    @property
    def is_fp8_block(self) -> bool:
        return self.is_fp8 and None not in self.scheme.block

    def first(self, test: Callable[[LayerShape], object]) -> str | None:
        return next((layer.name for layer in self.layers if test(layer)), None)


@dataclass(frozen=True)
class Deployment:
    """A checkpoint as an engine is asked to load it."""

    reading: Reading
    model: Model
    ranks: int = 1
    one_file: bool = False  # it was named by itself, whatever config lay beside it
    in_pipeline: bool = False

    @property
    def reader(self) -> Reader | None:
        reader = self.reading.reader
        return reader.main if isinstance(reader, MixedReader) else reader

    @property
    def departures(self) -> Collection[str]:
        """The modules that are stored otherwise than the config describes. No rule speaks of them."""
        reader = self.reading.reader
        return reader.departures if isinstance(reader, MixedReader) else ()

    @property
    def layout(self) -> str:
        return self.reading.layout if self.cases else DENSE

    @property
    def config(self) -> Json:
        return self.reader.catalog.quantization if self.reader else {}

    @property
    def decoded(self) -> bool:
        """Whether the config has transformers decode each weight as it reads it."""
        return self.config.get("dequantize") is True

    @property
    def conv1d_form(self) -> Conv1dForm | None:
        """How its quantized Conv1D layers are stored, if the config says."""
        return form_in(self.config)

    @cached_property
    def caches(self) -> dict[str, Any]:
        """What engines have worked out about it, each under the name of the module that asks."""
        return {}

    @cached_property
    def weights(self) -> list[tuple[Weight, Role]]:
        """With only the first of a layer's experts that are stored alike."""
        kinds: dict[object, Weight] = {}
        for name, weight in self.reading.weights.items():
            experts = experts_of(name)
            kinds.setdefault((experts, weight.module.rpartition(".")[2], weight.scheme) if experts else name, weight)
        return [
            (weight, self.model.role(weight.name)) for weight in kinds.values() if weight.module not in self.departures
        ]

    @cached_property
    def skips(self) -> bool:
        """Whether some layer that is quantized by default is not."""
        return any(role in BY_DEFAULT and not weight.scheme for weight, role in self.weights)

    @cached_property
    def stacks(self) -> bool:
        return any(role is Role.STACKED_EXPERTS for _, role in self.weights)

    @cached_property
    def expert_schemes(self) -> set[Scheme | None]:
        """Of those that are stored one by one. None stands for unquantized experts."""
        return {weight.scheme for weight, role in self.weights if role is Role.LINEAR and experts_of(weight.name)}

    @cached_property
    def cases(self) -> list[Case]:
        kinds: dict[tuple[str, Scheme, Activations, tuple[str, ...], str], dict[object, LayerShape]] = defaultdict(dict)
        for weight, role in self.weights:
            if weight.scheme:
                parts = (part.tensor for part in (weight.data, weight.scale, weight.groups) if part)
                names = tuple(tensor.name.rpartition(".")[2] for tensor in parts)
                dtype = weight.scale.tensor.dtype if weight.scale else ""
                layer = LayerShape(weight.module, role, *weight.geometry[1:])
                layers = kinds[_part(weight, role), weight.scheme, weight.activations, names, dtype]
                layers.setdefault((*layer.name.split(".")[-2:], role, weight.shape), layer)
        return [Case(self, *kind, list(layers.values())) for kind, layers in kinds.items()]


def _part(weight: Weight, role: Role) -> str:
    if role is Role.STACKED_EXPERTS or experts_of(weight.name):
        return EXPERTS
    # An engine runs without draft layers, and loads them by its code for the others.
    if role in (Role.LINEAR, Role.CONV1D, Role.DRAFT):
        return LINEAR
    return HEAD if role is Role.HEAD else OTHER
