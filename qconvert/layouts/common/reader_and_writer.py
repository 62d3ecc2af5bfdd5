"""What a layout provides, which is a reader and, if we write it, a writer; and the catalog that a reader looks at."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json, parse_object
from qconvert.layouts.common.cache_settings import declared_cache
from qconvert.layouts.common.config_section import setting
from qconvert.layouts.common.input_rounding import Rounding, usual_rounding
from qconvert.layouts.common.lazy_model import model_of
from qconvert.layouts.common.loader import Loader
from qconvert.layouts.common.shape_arithmetic import shape_fits
from qconvert.schemes.formats import BF16, F32, INT8, Format
from qconvert.schemes.scheme import Block, Scheme
from qconvert.weights.packing import PLAIN, Packing, Part
from qconvert.weights.weight import Activations, Extra, Weight

if TYPE_CHECKING:
    from qconvert.models.model import Model

ScaleAxis = Literal["row", "column"]
ScaleOrder = Literal["rows", "swizzled"]
Layers = Iterable[tuple[str, Weight]]  # each module, and a weight that is stored as the module's is
FLOATS = ("F32", "BF16", "F16")
FP8 = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
EXPONENTS = ("U8", "F8_E8M0")  # the dtypes of scales that are powers of two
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
    """All that a reader may look at. A tensor's last name is what follows the last dot in its name."""

    tensors: Mapping[str, Tensor]
    quantization: Json  # the config's section on quantization, wherever it was found; may be empty
    config: Json
    metadata: Mapping[str, str]  # the shards' header metadata, merged
    document: Callable[[str], Json | None]  # gives a JSON file beside the config
    read: Callable[[str], bytes]  # gives the content of a small tensor
    hints: Hints = field(default_factory=Hints)
    shard_metadata: Sequence[Mapping[str, str]] = ()

    @property
    def method(self) -> str:
        """The config's `quant_method` in lower case, or "" if it has none."""
        return str(setting(self.quantization, "quant_method", str, "")).lower()

    @cached_property
    def last_names(self) -> frozenset[str]:
        return frozenset({name.rpartition(".")[2] for name in self.tensors})

    @cached_property
    def dtypes(self) -> frozenset[str]:
        return frozenset({tensor.dtype for tensor in self.tensors.values()})

    def need(self, name: str, dtypes: Collection[str], rank: int | None = None) -> Tensor:
        """Returns a tensor, and raises BrokenCheckpointError if it is missing or has another dtype or rank."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise _missing_part(name)
        if tensor.dtype not in dtypes:
            raise misfit(name, f"its dtype is {tensor.dtype}, where the layout calls for {' or '.join(dtypes)}")
        if rank is not None and len(tensor.shape) != rank:
            raise misfit(name, f"its shape is {list(tensor.shape)}, where the layout calls for {rank} axes")
        return tensor

    def part(self, name: str, dtypes: Collection[str], shape: Sequence[int], packing: Packing = PLAIN) -> Part:
        """Returns a tensor as a weight's part, and raises unless it has this shape, give or take axes of length 1."""
        tensor = self.need(name, dtypes)
        if tensor.shape != shape and not shape_fits(tensor.shape, shape):
            problem = f"its shape is {list(tensor.shape)}, where the weight and its config call for {list(shape)}"
            raise misfit(name, problem)
        return Part(tensor, packing)

    def extras(self, prefix: str, kinds: Mapping[str, Any]) -> tuple[Extra, ...]:
        """Returns those of a weight's optional companions that are stored.

        `kinds` gives the kind of `Extra` for each name that may follow the prefix. Only a single float has that kind.
        """
        extras = []
        for suffix, kind in kinds.items():
            if suffix not in self.last_names and prefix.endswith("."):  # a quick answer for most companions
                continue
            tensor = self.tensors.get(prefix + suffix)
            if tensor:
                is_number = math.prod(tensor.shape) == 1 and tensor.dtype in FLOATS
                extras.append(Extra(tensor, kind if is_number else "other"))
        return tuple(extras)

    def first(self, *names: str) -> str | None:
        """Returns the first of these names that a tensor has."""
        for name in names:
            if name in self.tensors:
                return name
        return None

    def modules_with(self, last_names: Collection[str], weight_dtypes: Collection[str] = ()) -> list[str]:
        """Returns the modules that have a tensor with one of these last names, or a `weight` of one of these dtypes."""
        modules: dict[str, None] = {}
        for name, tensor in self.tensors.items():
            module, _, last_name = name.rpartition(".")
            if last_name in last_names or (last_name == "weight" and tensor.dtype in weight_dtypes):
                modules[module] = None
        return list(modules)

    def stacks_with(self, dtypes: Collection[str]) -> list[str]:
        """Returns the names of stacked experts of these dtypes, which are parameters such as `experts.down_proj`."""
        return [name for name, tensor in self.tensors.items() if name.endswith("_proj") and tensor.dtype in dtypes]

    def parse(self, text: bytes | str, label: str) -> Json:
        """Returns the JSON object that describes a layer. Most layers share theirs, so each text is parsed once."""
        if text not in self._parsed:
            self._parsed[text] = parse_object(text, label)
        return self._parsed[text]

    @cached_property
    def _parsed(self) -> dict[bytes | str, Json]:
        return {}


def _missing_part(name: str) -> BrokenCheckpointError:
    finding = Finding(
        FindingCode.MISSING_PART,
        name,
        problem="this part of a quantized weight is missing",
        effect="The layer loads with an uninitialised part, or not at all",
        mend="Restore it, or convert the model again",
    )
    return BrokenCheckpointError(finding)


def misfit(name: str, problem: str) -> BrokenCheckpointError:
    """Returns the error for a tensor that does not fit its weight or its config."""
    effect = "Loading fails, or the weight is decoded wrongly"
    mend = "Correct the config, or convert the model again"
    return BrokenCheckpointError(Finding(FindingCode.MISFIT_PART, name, problem, effect, mend))


def open_question(name: str, problem: str, mend: str) -> BrokenCheckpointError:
    """Returns the error for a tensor that could be decoded in several ways. `mend` names the flag that chooses one."""
    effect = "Only its own loader can decode it"
    return BrokenCheckpointError(Finding(FindingCode.NEEDS_FLAG, name, problem, effect, mend))


class Reader(ABC):
    """Finds the quantized weights among a checkpoint's tensors, as one layout stores them.

    Its constructor parses the config. It raises InputError for what we cannot read, which is never passed as dense.
    """

    name: str
    admits_others = True  # what it cannot read may be read by its own tensors: see `layouts/mixed.py`
    is_fused = True  # its usual engines fuse layers, which then need one scheme
    takes_embeddings = False  # its loaders take embeddings quantized
    reads_only_matrices = False  # a stack of experts must be shown to it as one matrix
    signs: Collection[str] = ()  # the last names in `layouts/common/unread_encodings.py` that it reads
    likely_blocks: Sequence[Block] = ()  # for weights of another convention, where a shape leaves the block open

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    @cached_property
    def model(self) -> "Model":
        """The model, as far as its config alone describes it."""
        return model_of(self.catalog.config)

    @staticmethod
    @abstractmethod
    def recognises(catalog: Catalog) -> bool:
        """Returns whether the config, or else the tensors, show this layout."""

    @abstractmethod
    def modules(self) -> Iterable[str]:
        """Returns a key for each weight that has any quantized part. All its tensors' names start with the key."""

    @abstractmethod
    def weight(self, module: str) -> Weight:
        """Returns the weight for a key of `modules`, or raises BrokenCheckpointError for a missing or bad part."""

    def declares(self, module: str) -> bool | None:
        """Returns whether the config has loaders expect this linear layer quantized; None if they go by the tensors."""
        return None

    def is_skipped(self, module: str) -> bool:
        """Returns whether a skip list has this name, which says more than that no list of targets has it."""
        return self.declares(module) is False

    def contradiction(self, weight: Weight) -> Finding | None:
        """Returns how a weight that it decoded all the same differs from what the config says, if it does."""
        return None

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        """Returns the faults that do not stop us decoding these quantized weights, but would trip a loader."""
        return ()

    def absences(self) -> Iterable[Finding]:
        """Returns a fault for what the config promises beside the weights and no tensor holds.

        It is asked only of a whole model, since one shard cannot show that.
        """
        return ()

    def input_rounding(self, weight: Weight) -> Rounding | None:
        """Returns how an engine rounds the inputs of a weight's layer, or None if it does not.

        The weight may be a dense one. This and the next two methods serve `layouts/served.py`, and raise InputError
        for a rounding that we cannot reproduce.
        """
        return usual_rounding(weight)

    def cache_settings(self) -> Json | str | None:
        """Returns the format that the config declares for the KV cache, as `declared_cache` gives it."""
        return declared_cache(self.catalog.quantization)

    def attention_settings(self) -> Json | None:
        """Returns the like settings for queries, keys and values, if the config has all three rounded."""
        return None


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
    experts: bool  # some quantized layers are experts
    powers_of_two: bool = False  # every scale is one, whatever dtype holds it
    kv_cache: bool = False  # the output has scales for the key-value cache
    dtype: Format = BF16  # in which loaders hold the model
    int8_activations: Activations | None = None  # for int8 layers, in place of `activations`

    def activations_for(self, scheme: Scheme) -> Activations | None:
        """Returns how engines are to treat the inputs of layers in this scheme. None leaves it to the layout.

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


class Writer(ABC):
    """Says which tensors store a quantized weight in one layout, and what its config says. It writes no bytes."""

    name: ClassVar[str]
    only_stacks = False  # it quantizes stacked experts as they are, and nothing else
    loader: ClassVar[Loader | None] = None  # if it has one that chooses and stacks layers in a way of its own
    exclusive_schemes: ClassVar[Collection[Scheme]] = ()  # those that no other layout holds

    def __init__(self, options: WriterOptions) -> None:
        self.options = options

    @staticmethod
    def stored(scheme: Scheme) -> Scheme:
        """Returns the scheme in which this layout stores weights that are asked for in the given one."""
        return scheme

    @staticmethod
    @abstractmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        """Returns why the layout has no place for this mix of schemes, or None if it has."""

    @staticmethod
    @abstractmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        """Returns why a layer of this shape must stay dense, or None if it can be quantized."""

    @property
    def settings(self) -> Json:
        """What the config needs outside its section on quantization."""
        return {}

    def scale_format(self, model_format: Format) -> Format:
        """Returns the dtype in which this layout's loaders hold a scale that the scheme leaves open."""
        return F32

    def cache_scales(self, attention: str) -> tuple[Tensor, Tensor]:
        """Returns the FP32 tensors for the scales of an attention module's keys and of its values."""
        raise InputError(f"--layout {self.name} has no place for --kv-cache. Use compressed-tensors or modelopt.")

    @abstractmethod
    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        """Returns the tensors to store for a matrix of this shape. Reading them back must give an equal Weight."""

    def metadata(self, weights: Layers) -> Mapping[str, str]:
        """Returns entries for the header of every shard, given all the output's weights by name, dense ones too."""
        return {}

    @abstractmethod
    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        """Returns what tells a loader about the `quantized` layers, of which there is at least one.

        `kinds` has at least one weight of each form among them. `kept` names the dense modules that a loader might
        take for linear layers.
        """
