"""A logical weight, and the stored tensors that make it up."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from qconvert.io.header import Tensor
from qconvert.schemes.formats import BY_DTYPE, E4M3, E8M0, Format
from qconvert.schemes.scheme import Scheme
from qconvert.weights.adapter_terms import Update
from qconvert.weights.packing import PLAIN, TRANSPOSED, Part

Activations = Literal["none", "dynamic", "static"]
INPUT_SCALES = ("input_scale", "input_scale_inverse")  # kinds of `Extra`


class Extra(NamedTuple):
    """A companion tensor that the kernels do not read.

    An input scale multiplies activation codes, and its inverse divides them. A constant, such as a shape or a format
    marker, has known `content`. A `table` serves a `Lookup`. Anything else, such as a cache's scale, is `other`.
    """

    tensor: Tensor
    kind: Literal["input_scale", "input_scale_inverse", "constant", "table", "other"]
    content: bytes | None = None


class Lookup(NamedTuple):
    """value = level × scale × gain, in blocks that run on from row to row. NumPy decodes it.

    Its tables are the weight's extras of that kind: the levels, unless codes are integers; then, if the scales are
    themselves codes, their levels and their scales.
    """

    block: int
    gain: float = 1.0
    nested_block: int = 0
    nested_offset: float = 0.0


class Weight(NamedTuple):
    """A batch of matrices whose rows are output channels. No block spans two matrices of a batch."""

    name: str  # the name and shape of the dense tensor that it stands for
    shape: tuple[int, ...]
    data: Part  # codes, or dense values
    scheme: Scheme | None = None
    scale: Part | None = None  # `scheme.grid` for each matrix, or one number for all; None means 1
    zero: Part | None = None  # the same grid; fields as wide as the element's
    global_scale: Part | None = None  # one number for each matrix, or one for all
    global_divides: bool = False
    scale_divides: bool = False
    groups: Part | None = None  # each column's block (GPTQ's g_idx), as I32
    transposed: bool = False  # the dense tensor's last two axes are (columns, rows); each part has its own packing
    extras: tuple[Extra, ...] = ()
    activations: Activations = "none"  # what the config declares
    inherits: bool = False  # it is a piece of a table, whose pieces share one tensor: `overall_scale`
    update: Update | None = None
    bias: Part | None = None  # like `scale`, in an affine scheme
    lookup: Lookup | None = None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def geometry(self) -> tuple[int, int, int]:
        """Batch, rows and columns. A convolution's kernel is one row for each output channel."""
        if len(self.shape) == 2 and not self.transposed:
            return 1, *self.shape
        if len(self.shape) > 3 and not self.transposed:
            return 1, self.shape[0], math.prod(self.shape[1:])
        *batch, rows, columns = (1, 1, *self.shape)
        return (math.prod(batch), columns, rows) if self.transposed else (math.prod(batch), rows, columns)

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)

    @property
    def tensors(self) -> list[Tensor]:
        parts = (*self.places, *self.extras)
        own = [part.tensor for part in parts if part is not None]
        return [*own, *self.update.tensors] if self.update else own

    @property
    def places(self) -> tuple[Part | None, ...]:
        return self.data, self.scale, self.zero, self.bias, self.global_scale, self.groups

    @property
    def parts(self) -> list[Part]:
        """Those that take part in decoding."""
        return [part for part in self.places if part]

    def decodes_like(self, other: "Weight") -> bool:
        return self is other or self._replace(extras=other.extras, activations=other.activations) == other

    @property
    def overall_scale(self) -> Part | None:
        return self.global_scale or self.scale

    @property
    def nbytes(self) -> int:
        total = sum(tensor.nbytes for tensor in self.tensors)
        return total - self.update.shared_bytes if self.update else total

    @property
    def format(self) -> Format | None:
        """Of its codes or values; None for a dense tensor of a type that is only ever copied."""
        return self.scheme.element if self.scheme else BY_DTYPE.get(self.data.tensor.dtype)

    @property
    def scale_format(self) -> Format | None:
        if self.scale is None or self.scheme is None:
            return None
        # Raw bytes are the scheme's own scale format, or else exponents.
        return BY_DTYPE.get(self.scale.tensor.dtype) or (E4M3 if self.scheme.scale_format == E4M3 else E8M0)

    @property
    def is_regular(self) -> bool:
        """Whether kernels can apply its scales: they multiply, over whole rows or 16, 32, 64… columns."""
        return self.is_aligned and not self.scale_divides

    @property
    def is_aligned(self) -> bool:
        width = self.scheme and self.scheme.block[1]
        aligned = not width or width >= self.geometry[2] or (width >= 16 and width.bit_count() == 1)
        return aligned and self.groups is None and self.lookup is None

    @property
    def scheme_name(self) -> str:
        return self.scheme.name if self.scheme else "dense"


@dataclass(frozen=True, slots=True)
class Slice:
    """Evenly spaced rows of one matrix in a batch: one projection of one of a stack of experts."""

    weight: Weight
    index: int
    first: int
    step: int
    rows: int


@dataclass(frozen=True, slots=True)
class Stack:
    """The reverse: for each matrix of a batch, the views whose rows follow, or alternate with, one another."""

    members: tuple[tuple[Weight | Slice, ...], ...]
    interleaved: bool


View = Weight | Slice | Stack


def weights_in(view: View) -> list[Weight]:
    if isinstance(view, Stack):
        return [each.weight if isinstance(each, Slice) else each for matrix in view.members for each in matrix]
    return [view.weight if isinstance(view, Slice) else view]


def geometry_of(view: View) -> tuple[int, int, int]:
    if isinstance(view, Stack):
        sizes = [geometry_of(member) for member in view.members[0]]
        return len(view.members), sum(rows for _, rows, _ in sizes), sizes[0][2]
    return (1, view.rows, view.weight.geometry[2]) if isinstance(view, Slice) else view.geometry


def is_affine(view: View | None) -> bool:
    return view is not None and any(weight.bias for weight in weights_in(view))


def precision_of(weight: Weight) -> str:
    """As the field writes it, such as W4A16. Only FP4 has activations of 4 bits."""
    if weight.scheme is None:
        return ""
    element = weight.scheme.element
    inputs = 16 if weight.activations == "none" else 4 if element.bits == 4 and not element.is_integer else 8
    return f"W{element.bits}A{inputs}"


def input_scale_of(weight: Weight) -> Extra | None:
    return next((extra for extra in weight.extras if extra.kind in INPUT_SCALES), None)


def batched(weight: Weight, count: int) -> Weight:
    """So many like it, in tensors with one more axis."""
    parts: dict[str, Any] = {
        field: Part(part.tensor._replace(shape=(count, *part.tensor.shape)), part.packing)
        for field, part in weight._asdict().items()
        if isinstance(part, Part)
    }
    return weight._replace(shape=(count, *weight.shape), **parts)


def dense(tensor: Tensor, transposed: bool = False) -> Weight:
    return Weight(tensor.name, tensor.shape, Part(tensor, TRANSPOSED if transposed else PLAIN), transposed=transposed)


class Weights(Mapping[str, Weight]):
    """By dense name. An unquantized one is held as its tensor and made on demand, since there may be 300,000."""

    def __init__(self, stored: Mapping[str, Weight | Tensor]) -> None:
        self.stored = stored

    def __getitem__(self, name: str) -> Weight:
        held = self.stored[name]
        return dense(held) if isinstance(held, Tensor) else held

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    @cached_property
    def quantized(self) -> list[Weight]:
        return [held for held in self.stored.values() if isinstance(held, Weight) and held.scheme]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: held.shape for name, held in self.stored.items()}


def renamer(weight: Weight) -> Callable[[str], Weight]:
    """Gives the same weight under another name. Each of its tensors' names must start with its module's."""
    start = len(weight.module)
    parts = [(place, *part.tensor, part.packing) for place, part in enumerate(weight) if isinstance(part, Part)]
    extras_place = Weight._fields.index("extras")

    def rename(name: str) -> Weight:
        module = name.removesuffix(".weight")
        fields: list[Any] = [name, *weight[1:]]
        for place, old, dtype, shape, packing in parts:
            fields[place] = Part(Tensor(name if old == weight.name else module + old[start:], dtype, shape), packing)
        if weight.extras:
            fields[extras_place] = tuple(
                Extra(Tensor(module + old[start:], dtype, shape), kind, content)
                for (old, dtype, shape), kind, content in weight.extras
            )
        return Weight._make(fields)

    return rename


def oriented(weight: Weight, transposed: bool) -> Weight:
    """The same stored tensors, with the matrix taken the given way round."""
    if weight.transposed == transposed:
        return weight

    def turn(part: Part, narrow: bool) -> Part:
        packing = part.packing
        shares_words = narrow or part.tensor.dtype in ("I32", "U32")  # as packed 8-bit codes do too
        across = packing.across != shares_words
        return Part(part.tensor, replace(packing, transposed=not packing.transposed, across=across))

    scheme = weight.scheme
    narrow = scheme is not None and scheme.element.bits < 8 and not weight.data.packing.spread
    return weight._replace(
        transposed=transposed,
        data=turn(weight.data, narrow),
        scheme=scheme and replace(scheme, block=scheme.block[::-1]),
        scale=weight.scale and turn(weight.scale, False),
        zero=weight.zero and turn(weight.zero, narrow),
        bias=weight.bias and turn(weight.bias, False),
    )
