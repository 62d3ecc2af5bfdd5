"""What a layout provides: a reader and, if we write it, a writer."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json, parse_object
from qconvert.layouts.common.config_section import setting
from qconvert.layouts.common.loader import Loader
from qconvert.schemes.formats import BF16, F32, INT8, Format
from qconvert.schemes.scheme import Block, Scheme
from qconvert.weights.packing import PLAIN, Packing, Part
from qconvert.weights.weight import Activations, Extra, Weight

if TYPE_CHECKING:
    from qconvert.models.model import Model

ScaleAxis = Literal["row", "column"]
ScaleOrder = Literal["rows", "swizzled"]
FLOATS = ("F32", "BF16", "F16")
FP8 = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
EXPONENTS = ("U8", "F8_E8M0")
# Last names that only a part of a quantized weight has.
PART_NAME = re.compile(
    r"_?weight_(?:scale\w*|packed|global_scale|zero_point|qdata|per_tensor_scale|g_idx)"
    r"|scale_weight|qscale_weight|qweight|qzeros|g_idx|comfy_quant"
    r"|\w+_proj_(?:blocks|scales?|scale_inv|weight_scale\w*)"
)


@dataclass(frozen=True)
class Hints:
    """What only the user can know, where neither a config nor the tensors say it."""

    block_size: tuple[int, int] | None = None
    scale_axis: ScaleAxis | None = None
    scale_divides: bool = False
    unscaled: bool = False
    scale_order: ScaleOrder | None = None


@dataclass(frozen=True)
class Catalog:
    """All that a reader may look at."""

    tensors: Mapping[str, Tensor]
    quantization: Json  # the config's section on quantization, wherever it was found; may be empty
    config: Json
    metadata: Mapping[str, str]  # the shards' header metadata, merged
    document: Callable[[str], Json | None]  # a JSON file beside the config
    read: Callable[[str], bytes]  # a small tensor
    hints: Hints = field(default_factory=Hints)
    shard_metadata: Sequence[Mapping[str, str]] = ()

    def need(self, name: str, dtypes: Collection[str], rank: int | None = None) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None:
            problem = "this part of a quantized weight is missing"
            effect = "The layer loads with an uninitialised part, or not at all"
            raise BrokenCheckpointError(
                Finding(FindingCode.MISSING_PART, name, problem, effect, "Restore it, or convert the model again")
            )
        if tensor.dtype not in dtypes:
            raise misfit(name, f"its dtype is {tensor.dtype}, where the layout calls for {' or '.join(dtypes)}")
        if rank is not None and len(tensor.shape) != rank:
            raise misfit(name, f"its shape is {list(tensor.shape)}, where the layout calls for {rank} axes")
        return tensor

    def part(self, name: str, dtypes: Collection[str], shape: Sequence[int], packing: Packing = PLAIN) -> Part:
        """A tensor of the given shape, give or take axes of length 1."""
        tensor = self.need(name, dtypes)
        if tensor.shape != shape and not fits(tensor.shape, shape):
            raise misfit(
                name, f"its shape is {list(tensor.shape)}, where the weight and its config call for {list(shape)}"
            )
        return Part(tensor, packing)

    def extras(self, prefix: str, kinds: Mapping[str, Any]) -> tuple[Extra, ...]:
        """Those present among a weight's optional companions, given as suffix: kind."""
        found = []
        for suffix, kind in kinds.items():
            if (suffix in self.last_names or prefix[-1:] != ".") and (tensor := self.tensors.get(prefix + suffix)):
                is_number = math.prod(tensor.shape) == 1 and tensor.dtype in FLOATS
                found.append(Extra(tensor, kind if is_number else "other"))
        return tuple(found)

    def parse(self, text: bytes | str, label: str) -> Json:
        """A layer's own description. Most layers share theirs, so each text is parsed once."""
        if text not in self._parsed:
            self._parsed[text] = parse_object(text, label)
        return self._parsed[text]

    @cached_property
    def _parsed(self) -> dict[bytes | str, Json]:
        return {}

    def first(self, *names: str) -> str | None:
        return next(filter(self.tensors.__contains__, names), None)

    @cached_property
    def last_names(self) -> frozenset[str]:
        return frozenset({name.rpartition(".")[2] for name in self.tensors})

    @cached_property
    def dtypes(self) -> frozenset[str]:
        return frozenset(map(attrgetter("dtype"), self.tensors.values()))

    @property
    def method(self) -> str:
        return str(setting(self.quantization, "quant_method", str, "")).lower()

    def modules_with(self, suffixes: Collection[str], weight_dtypes: Collection[str] = ()) -> list[str]:
        """Modules that have a tensor with one of these last names, or a `weight` of one of these dtypes."""
        modules: dict[str, None] = {}
        for name, tensor in self.tensors.items():
            module, _, suffix = name.rpartition(".")
            if suffix in suffixes or (suffix == "weight" and tensor.dtype in weight_dtypes):
                modules[module] = None
        return list(modules)


def fits(stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """Axes of length 1 may come and go, but not change places: a row of scales is not a column of them."""
    if len(stored) == len(wanted):
        return tuple(stored) == tuple(wanted)
    return [n for n in stored if n != 1] == [n for n in wanted if n != 1]


def words(count: int, bits: int) -> int:
    """How many 32-bit words hold so many fields."""
    return -(-count * bits // 32)


def misfit(name: str, problem: str) -> BrokenCheckpointError:
    effect = "Loading fails, or the weight is decoded wrongly"
    return BrokenCheckpointError(
        Finding(FindingCode.MISFIT_PART, name, problem, effect, "Correct the config, or convert the model again")
    )


def open_question(name: str, problem: str, mend: str) -> BrokenCheckpointError:
    return BrokenCheckpointError(
        Finding(FindingCode.NEEDS_FLAG, name, problem, "Only its own loader can decode it", mend)
    )


class Reader(ABC):
    """Construction parses the config. It raises InputError for what we cannot read, which is never passed as dense."""

    name: str
    admits_others = True  # what it cannot read may be read by its own tensors: see `layouts/mixed.py`
    is_fused = True  # its usual engines fuse layers, which then need one scheme
    takes_embeddings = False
    signs: Collection[str] = ()  # those of `layouts/common/unread_encodings.py` that are its own
    likely_blocks: Sequence[Block] = ()  # for such weights, where a shape leaves the block open

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    @staticmethod
    @abstractmethod
    def recognises(catalog: Catalog) -> bool: ...

    @abstractmethod
    def modules(self) -> Iterable[str]:
        """A key for each weight that has any quantized part. All its tensors' names start with the key."""

    @abstractmethod
    def weight(self, module: str) -> Weight:
        """Raises BrokenCheckpointError if a part is missing or does not fit."""

    def declares(self, module: str) -> bool | None:
        """Whether the config has loaders expect this linear layer quantized; None if they go by the tensors."""
        return None

    def contradiction(self, weight: Weight) -> Finding | None:
        """How a weight that it decoded all the same differs from what the config says."""
        return None

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        """Faults that do not stop us decoding these quantized weights, but would trip a loader."""
        return ()

    def absences(self) -> Iterable[Finding]:
        """What the config promises beside the weights, and no tensor holds. One shard of a model cannot show that."""
        return ()


@dataclass(frozen=True)
class Description:
    """What tells a loader about the quantized weights."""

    quantization: Json | None = None  # for the config
    documents: Mapping[str, Json] = field(default_factory=dict)  # files beside it
    metadata: Mapping[str, str] = field(default_factory=dict)  # for the header of a shard with these weights
    keys: Sequence[str] = ("quantization_config",)  # under which the config holds `quantization`


@dataclass(frozen=True)
class WriterOptions:
    """Facts about the whole conversion that bear on how each weight is stored."""

    model: "Model"
    activations: Activations | None  # None leaves it to the layout: what most engines take, with no calibration
    ragged: bool  # some row does not divide into whole blocks
    experts: bool
    powers_of_two: bool = False  # every scale is one, whatever dtype holds it
    kv_cache: bool = False
    dtype: Format = BF16  # in which loaders hold the model
    int8_activations: Activations | None = None  # for int8 layers, in place of `activations`

    def activations_for(self, scheme: Scheme) -> Activations | None:
        """How engines are to treat the inputs of layers in this scheme. None leaves it to the layout.

        Only FP8 layers are left to it. Rounding inputs to int8 or to 4 bits can ruin a model whose activations have
        outliers, so that happens only on request.
        """
        element = scheme.element
        if element == INT8 and self.int8_activations:
            return self.int8_activations
        if self.activations:
            return self.activations
        is_fp8 = element.bits == 8 and not element.is_integer
        return None if is_fp8 else "none"


Layers = Iterable[tuple[str, Weight]]  # each module, and a weight that is stored as its own is


class Writer(ABC):
    name: ClassVar[str]
    only_stacks = False  # it quantizes stacked experts as they are, and nothing else
    loader: ClassVar[Loader | None] = None  # if it has one that chooses and stacks layers in a way of its own
    exclusive_schemes: ClassVar[Collection[Scheme]] = ()  # those that no other layout holds

    def __init__(self, options: WriterOptions) -> None:
        self.options = options

    @staticmethod
    def stored(scheme: Scheme) -> Scheme:
        """The layout's own form of a scheme."""
        return scheme

    @staticmethod
    @abstractmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        """Why the layout has no place for this mix of schemes, if so."""

    @staticmethod
    @abstractmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        """Why a layer of this shape must stay dense, if so."""

    @property
    def settings(self) -> Json:
        """What the config needs outside its section on quantization."""
        return {}

    def scale_format(self, model_format: Format) -> Format:
        """The dtype in which this layout's loaders hold a scale that the scheme leaves open."""
        return F32

    def cache_scales(self, attention: str) -> tuple[Tensor, Tensor]:
        """The FP32 scales of a module's keys and of its values."""
        raise InputError(f"--layout {self.name} has no place for --kv-cache. Use compressed-tensors or modelopt.")

    @abstractmethod
    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        """The tensors to store. Reading them back must give an equal Weight."""

    def metadata(self, weights: Layers) -> Mapping[str, str]:
        """For the header of every shard, from all of the output's weights by their names, dense ones too."""
        return {}

    @abstractmethod
    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        """`kinds` has at least one weight of each form among those that are `quantized`, of which there is some.

        `kept` names dense modules that a loader might take for linear layers.
        """
