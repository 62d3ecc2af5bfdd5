"""A logical weight, and the stored tensors that make it up."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from qconvert.io.header import Tensor
from qconvert.schemes.formats import BY_DTYPE, E4M3, E8M0, Format
from qconvert.schemes.scheme import Scheme
from qconvert.weights.adapter_terms import Update
from qconvert.weights.packing import PLAIN, TRANSPOSED, Part

Activations = Literal["none", "dynamic", "static"]
INPUT_SCALES = ("input_scale", "input_scale_inverse")  # kinds of `Extra`
_NARROWEST_KERNEL_BLOCK = 16  # columns


class Extra(NamedTuple):
    """A companion tensor that the kernels do not read.

    An input scale multiplies activation codes, and its inverse divides them. A constant, such as a shape or a format
    marker, has known `content`. A `table` serves a `Lookup`. Anything else, such as a cache's scale, is `other`.
    """

    tensor: Tensor
    kind: Literal["input_scale", "input_scale_inverse", "constant", "table", "other"]
    content: bytes | None = None


class Lookup(NamedTuple):
    """An encoding in which value = level × scale × gain, in blocks that run on from row to row. NumPy decodes it.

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
    input_bits: int | None = None  # of its activations, where its scheme and `activations` do not show them

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def geometry(self) -> tuple[int, int, int]:
        """The number of matrices, and the rows and columns of each. A convolution has a row for each output channel."""
        shape = self.shape
        if len(shape) == 2 and not self.transposed:
            return 1, shape[0], shape[1]
        if len(shape) > 3 and not self.transposed:
            return 1, shape[0], math.prod(shape[1:])
        batch = math.prod(shape[:-2])
        rows = shape[-2] if len(shape) > 1 else 1
        columns = shape[-1] if shape else 1
        if self.transposed:
            return batch, columns, rows
        return batch, rows, columns

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)

    @property
    def tensors(self) -> list[Tensor]:
        """Every stored tensor that it is made of: its parts, its extras, and what an adapter adds to it."""
        tensors = [part.tensor for part in self.places if part is not None]
        for extra in self.extras:
            tensors.append(extra.tensor)
        if self.update:
            tensors += self.update.tensors
        return tensors

    @property
    def places(self) -> tuple[Part | None, ...]:
        """Its parts in a fixed order, with None for each that it lacks, so that two weights' parts can be paired."""
        return self.data, self.scale, self.zero, self.bias, self.global_scale, self.groups

    @property
    def parts(self) -> list[Part]:
        """The parts that decoding reads."""
        return list(filter(None, self.places))

    def decodes_like(self, other: "Weight") -> bool:
        """Returns whether the two differ at most in their extras and activations, which decoding ignores."""
        if self is other:
            return True
        return self._replace(extras=other.extras, activations=other.activations, input_bits=other.input_bits) == other

    @property
    def overall_scale(self) -> Part | None:
        """The outermost scale: the global one if there is one."""
        return self.global_scale or self.scale

    @property
    def nbytes(self) -> int:
        """The bytes of its stored tensors, counting only its share of an adapter's tensors for several experts."""
        total = sum(tensor.nbytes for tensor in self.tensors)
        if self.update:
            total -= self.update.shared_bytes
        return total

    @property
    def format(self) -> Format | None:
        """The format of its codes or values, or None for a dense tensor of a type that is only ever copied."""
        if self.scheme:
            return self.scheme.element
        return BY_DTYPE.get(self.data.tensor.dtype)

    @property
    def scale_format(self) -> Format | None:
        """The format of its stored scales, or None if it has none."""
        if self.scale is None or self.scheme is None:
            return None
        stored_format = BY_DTYPE.get(self.scale.tensor.dtype)
        if stored_format:
            return stored_format
        # Raw bytes are the scheme's own scale format, or else exponents.
        return E4M3 if self.scheme.scale_format == E4M3 else E8M0

    @property
    def is_regular(self) -> bool:
        """Whether kernels can apply its scales, which must be aligned and must multiply."""
        return self.is_aligned and not self.scale_divides

    @property
    def is_aligned(self) -> bool:
        """Whether each scale covers whole rows, or a run of 16, 32, 64… neighbouring columns."""
        if self.groups is not None or self.lookup is not None:
            return False
        width = self.scheme.block[1] if self.scheme else None
        if not width or width >= self.geometry[2]:
            return True
        return width >= _NARROWEST_KERNEL_BLOCK and width.bit_count() == 1

    @property
    def scheme_name(self) -> str:
        return self.scheme.name if self.scheme else "dense"


def dense(tensor: Tensor, transposed: bool = False) -> Weight:
    """Returns the weight that an unquantized tensor is."""
    packing = TRANSPOSED if transposed else PLAIN
    return Weight(tensor.name, tensor.shape, Part(tensor, packing), transposed=transposed)


def precision_of(weight: Weight) -> str:
    """Returns the bits of a weight and of its activations as the field writes them, such as W4A16; "" if dense."""
    if weight.scheme is None:
        return ""
    element = weight.scheme.element
    usual_bits = 16 if weight.activations == "none" else _usual_input_bits(element)
    return f"W{element.bits}A{weight.input_bits or usual_bits}"


def with_input_bits(weight: Weight, bits: object) -> Weight:
    """Returns a quantized weight that notes the width which its config gives its inputs, if that is not the usual."""
    assert weight.scheme
    if not isinstance(bits, int) or bits == _usual_input_bits(weight.scheme.element):
        return weight
    return weight._replace(input_bits=bits)


def _usual_input_bits(element: Format) -> int:
    is_fp4 = element.bits == 4 and not element.is_integer
    return 4 if is_fp4 else 8


def input_scale_of(weight: Weight) -> Extra | None:
    """Returns the stored scale of a weight's input activations, or its inverse, if it has either."""
    for extra in weight.extras:
        if extra.kind in INPUT_SCALES:
            return extra
    return None


class Weights(Mapping[str, Weight]):
    """A checkpoint's weights, by their dense names.

    An unquantized one is kept as its tensor and made into a `Weight` on demand, since there may be 300,000.
    """

    def __init__(self, stored: Mapping[str, Weight | Tensor]) -> None:
        self.stored = stored

    def __getitem__(self, name: str) -> Weight:
        entry = self.stored[name]
        return dense(entry) if isinstance(entry, Tensor) else entry

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    @cached_property
    def quantized(self) -> list[Weight]:
        return [entry for entry in self.stored.values() if isinstance(entry, Weight) and entry.scheme]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.stored.items()}


@dataclass(frozen=True, slots=True)
class Slice:
    """Evenly spaced rows of one matrix in a batch: one projection of one of a stack of experts."""

    weight: Weight
    index: int  # of the matrix in the batch
    first: int  # the first row
    step: int
    rows: int  # how many there are


@dataclass(frozen=True, slots=True)
class Stack:
    """A batch of matrices that is put together from other weights, as when separate experts are stacked."""

    members: tuple[tuple[Weight | Slice, ...], ...]  # for each matrix, the views that give it its rows
    interleaved: bool  # the members' rows alternate, where otherwise they follow one another


View = Weight | Slice | Stack


def weights_in(view: View) -> list[Weight]:
    """Returns the stored weight behind each member of a view, in order and with any repeats."""
    if isinstance(view, Slice):
        return [view.weight]
    if not isinstance(view, Stack):
        return [view]
    weights = []
    for matrix in view.members:
        for member in matrix:
            weights.append(member.weight if isinstance(member, Slice) else member)
    return weights


def geometry_of(view: View) -> tuple[int, int, int]:
    """Returns the number of matrices in a view, and the rows and columns of each."""
    if isinstance(view, Slice):
        return 1, view.rows, view.weight.geometry[2]
    if not isinstance(view, Stack):
        return view.geometry
    geometries = [geometry_of(member) for member in view.members[0]]
    rows = sum(member_rows for _, member_rows, _ in geometries)
    columns = geometries[0][2]
    return len(view.members), rows, columns


def is_affine(view: View | None) -> bool:
    """Returns whether any weight in a view has a real-valued bias for each block."""
    return view is not None and any(weight.bias for weight in weights_in(view))
