"""What is done to a weight. A plan has one operation for each weight of the output.

They are never changed. They are not frozen, because that triples the cost of making one, and a plan may have 300,000.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from qconvert.io.header import Tensor
from qconvert.rounding import rounder_for
from qconvert.rounding.nearest import RoundToNearest
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import View, Weight, is_affine, weights_in

if TYPE_CHECKING:  # a dry run has no use for NumPy
    from qconvert.backends.base import Array, Backend, QuantizedTile, Tile


class Importance(NamedTuple):
    """Where a search finds how much each column matters."""

    squares: bytes | None = None  # measured, as FP32; nothing else is needed then
    gain: Weight | None = None  # of the norm before this layer, or before its feeders
    gain_offset: float = 0.0  # for norms that store gain − 1
    feeders: tuple[View, ...] = ()  # the layers whose outputs, multiplied together, are this one's inputs
    head_size: int = 0  # if the feeder has fewer heads than this layer takes in
    own_columns: bool = False  # a head's inputs are loud where its own columns are


@dataclass(slots=True)
class Operation:
    source: View
    target: Weight
    reason: str  # as a dry run shows it
    scheme: Scheme | None = None  # whose rounding the target's values carry

    @property
    def block_rows(self) -> int:
        """Its tiles start on multiples of this."""
        return (self.target.scheme and self.target.scheme.block[0]) or 1

    @property
    def inputs(self) -> list[Weight]:
        """All that it reads of the source."""
        return weights_in(self.source)

    @property
    def is_affine(self) -> bool:
        """Whether its arithmetic meets a bias."""
        return bool(self.scheme and self.scheme.affine) or is_affine(self.source)

    @property
    def roundings(self) -> tuple[str, ...]:
        """The schemes that it rounds to, other than the one that the target is stored in. They widen its tolerance."""
        return ()

    @property
    def moved(self) -> list[Tensor]:
        """Its tensors, if it only moves their bytes."""
        return []

    @property
    def keeps_codes(self) -> bool:
        """Whether tiles go from the source to the target with no arithmetic."""
        return False

    def apply(self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None") -> "Tile":
        """A tile of the target from one of the source. The errors between them go to the backend's tally."""
        assert self.target.format
        return backend.decode(x, self.target.format)


@dataclass(slots=True)
class Copy(Operation):
    """The same bytes."""

    @property
    def moved(self) -> list[Tensor]:
        return [self.target.data.tensor]


@dataclass(slots=True)
class Cast(Operation):
    """To another unquantized dtype, or from the FP32 in which an adapter was merged, rounding once."""


@dataclass(slots=True)
class Dequantize(Operation):
    """To an unquantized dtype, rounding once. Unquantized experts that are stacked or split go this way too."""


@dataclass(slots=True, kw_only=True)
class InScheme(Operation):
    """For a layer that was asked for in a scheme."""

    scheme: Scheme
    scale_format: Format
    input_scale: float | None = None  # multiplies activation codes; None carries the source's over
    rule: ScaleRule = ScaleRule()  # noqa: RUF009

    @property
    def rounder(self) -> RoundToNearest:
        # The `dense` layout holds the values that compressed-tensors would, whose global scale divides.
        divides = self.target.global_divides or self.target.scheme is None
        return rounder_for(self.scheme, self.scale_format, self.rule, divides)


@dataclass(slots=True, kw_only=True)
class Repack(InScheme):
    """The source's own codes and scales in another layout. The `dense` layout holds their values."""

    @property
    def keeps_codes(self) -> bool:
        return self.target.scheme is not None

    @property
    def moved(self) -> list[Tensor]:
        source, target = self.source, self.target
        if not isinstance(source, Weight) or source.data != target.data:
            return []
        parts, held = target.places, source.places
        alike = (source.scale_divides, source.global_divides) == (target.scale_divides, target.global_divides)
        same = alike and all(part in (None, other) for part, other in zip(parts, held, strict=True))
        return [part.tensor for part in parts if part] if same else []


@dataclass(slots=True, kw_only=True)
class Quantize(InScheme):
    """New scales and codes."""

    scale_set: str  # equal for weights that share a global or per-tensor scale
    importance: Importance | None = None
    chosen: str | None = None  # the file in which a method has left its codes and scales

    @property
    def block_rows(self) -> int:
        # One zero point for a whole matrix takes all of it to find.
        return self.scheme.block[0] or (max(self.target.geometry[1], 1) if self.scheme.zero_point else 1)

    @property
    def inputs(self) -> list[Weight]:
        views = (self.source, *((*self.importance.feeders, self.importance.gain) if self.importance else ()))
        return [weight for view in views if view for weight in weights_in(view)]

    def encode(
        self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None", compare: bool = True
    ) -> "QuantizedTile":
        scales = self.rounder.choose_scales(backend, x, shared, importance)
        return backend.encode(x, scales, self.scheme.element, compare)

    def apply(self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None") -> "Tile":
        return self.encode(backend, x, shared, importance)

    def adopt(self, backend: "Backend", x: "Tile", chosen: "Tile") -> "Tile":
        """`apply`, for codes and scales that were chosen beforehand."""
        backend.compare(x, chosen)
        return chosen


@dataclass(slots=True, kw_only=True)
class FakeQuantize(Quantize):
    """Quantized and dequantized again, for the `dense` layout."""

    @property
    def roundings(self) -> tuple[str, ...]:
        return (self.scheme.name,)

    def apply(self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None") -> "Tile":
        return self.adopt(backend, x, self.encode(backend, x, shared, importance, False))

    def adopt(self, backend: "Backend", x: "Tile", chosen: "Tile") -> "Tile":
        assert self.target.format
        rounded = backend.decode(chosen, self.target.format, False)
        backend.compare(x, rounded)
        return rounded
