"""What an adapter or a transform does to one weight, as terms that are applied in order to each tile that is read."""

from typing import NamedTuple

from qconvert.io.header import Tensor


class LowRank(NamedTuple):
    """A term that adds scale · B · A. With a magnitude, each output is then rescaled to that norm (DoRA)."""

    a: Tensor
    b: Tensor
    magnitude: Tensor | None
    scale: float
    turned: bool  # the dense matrix gets the product's transpose
    experts: int = 1  # A holds the rows of one expert after another, and B's columns cycle through the experts
    expert: int | None = None  # which of them the weight is, unless it is their whole stack
    rows: range | None = None  # the weight's share of that expert's matrix, as a gate projection has half of it


class TokenRows(NamedTuple):
    """A term that replaces the rows of some tokens."""

    values: Tensor
    tokens: tuple[int, ...]


class Shift(NamedTuple):
    """A term that adds scale · values to a bias."""

    values: Tensor
    scale: float


class Gain(NamedTuple):
    """A term that multiplies every value by the scale."""

    scale: float


class Resize(NamedTuple):
    """A term that cuts the stored tensor to the weight's shape, or pads it with zeros. It comes before any other."""

    stored_shape: tuple[int, ...]


class Rescale(NamedTuple):
    """A term that multiplies or divides each channel by a factor of its own."""

    axis: int  # of the dense tensor: −1 or −2
    factors: bytes  # as FP32: one for each place on that axis, or so many for each matrix of a stack in turn
    divides: bool = False
    offset: float = 0.0  # what the model adds to the stored values, as to a norm's gain that is stored less 1


class Rotate(NamedTuple):
    """A term that mixes each run of `size` channels by a Hadamard matrix, which is its own inverse."""

    axis: int  # of the dense tensor: −1 or −2
    size: int  # a power of four


class Fill(NamedTuple):
    """A term that sets every value, as for a norm whose gain has moved into the layers after it."""

    value: float


TransformTerm = Rescale | Rotate | Fill
Term = LowRank | TokenRows | Shift | Gain | Resize | TransformTerm


class Update(NamedTuple):
    """The mark of a source's weight that an adapter or a transform changes, so that no stored tensor has its values."""

    dtype: str  # of the base model's tensor, unless that is quantized
    terms: tuple[Term, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        """The adapter's tensors that the terms read."""
        tensors: list[Tensor] = []
        for term in self.terms:
            tensors.extend(field for field in term if isinstance(field, Tensor))
        return tensors

    @property
    def shared_bytes(self) -> int:
        """How many bytes of the terms' tensors belong to other experts than this weight's."""
        shared = 0
        for term in self.terms:
            if isinstance(term, LowRank) and term.expert is not None:
                of_all_experts = term.a.nbytes + term.b.nbytes
                shared += of_all_experts * (term.experts - 1) // term.experts
        return shared

    @property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for the updates of experts that can share one plan."""
        term_forms = [(type(term), getattr(term, "scale", None)) for term in self.terms]
        return self.dtype, *term_forms
