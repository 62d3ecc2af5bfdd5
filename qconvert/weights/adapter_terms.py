"""What an adapter does to one weight, as steps that `runtime/merging.py` applies in order to each tile that is read."""

from typing import NamedTuple

from qconvert.io.header import Tensor


class LowRank(NamedTuple):
    """Adds scale · B · A. With a magnitude, each output is then rescaled to that norm (DoRA)."""

    a: Tensor
    b: Tensor
    magnitude: Tensor | None
    scale: float
    turned: bool  # the dense matrix gets the product's transpose
    experts: int = 1  # A holds the rows of one expert after another, and B's columns cycle through the experts
    expert: int | None = None  # which of them the weight is, unless it is their whole stack
    rows: range | None = None  # the weight's share of that expert's matrix, as a gate projection has half of it


class TokenRows(NamedTuple):
    """Replaces the rows of some tokens."""

    values: Tensor
    tokens: tuple[int, ...]


class Shift(NamedTuple):
    """Adds scale · values to a bias."""

    values: Tensor
    scale: float


class Gain(NamedTuple):
    """Multiplies every value."""

    scale: float


class Resize(NamedTuple):
    """The stored tensor has this shape, and is cut or padded with zeros to the weight's. It comes first."""

    stored_shape: tuple[int, ...]


Term = LowRank | TokenRows | Shift | Gain | Resize


class Update(NamedTuple):
    """It marks a source's weight that an adapter has replaced or adds to. Its values are then in no stored form."""

    dtype: str  # of the base model's tensor, unless that is quantized
    terms: tuple[Term, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        """The adapter's tensors that the terms read."""
        return [field for term in self.terms for field in term if isinstance(field, Tensor)]

    @property
    def shared_bytes(self) -> int:
        """How many bytes of those tensors belong to other experts."""
        shared = 0
        for term in self.terms:
            if isinstance(term, LowRank) and term.expert is not None:
                shared += (term.a.nbytes + term.b.nbytes) * (term.experts - 1) // term.experts
        return shared

    @property
    def form(self) -> tuple[object, ...]:
        """Equal for the updates of experts that can share one plan."""
        return self.dtype, *[(type(term), getattr(term, "scale", None)) for term in self.terms]
