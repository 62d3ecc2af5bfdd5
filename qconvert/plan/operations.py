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
    """Tells the scale search where to find how much each of a layer's input columns matters."""

    squares: bytes | None = None  # measured, as FP32; nothing else is needed then
    gain: Weight | None = None  # of the norm before this layer, or before its feeders
    gain_offset: float = 0.0  # for norms that store gain − 1
    feeders: tuple[View, ...] = ()  # the layers whose outputs, multiplied together, are this one's inputs
    head_size: int = 0  # if the feeder has fewer heads than this layer takes in
    own_columns: bool = False  # a head's inputs are loud where its own columns are


@dataclass(slots=True)
class Operation:
    """Makes one weight of the output, `target`, from `source`, which is a view of the source's weights."""

    source: View
    target: Weight
    reason: str  # as a dry run shows it
    scheme: Scheme | None = None  # whose rounding the target's values carry

    @property
    def block_rows(self) -> int:
        """The number of rows that share a scale. Every tile starts on a multiple of it."""
        if self.target.scheme is None:
            return 1
        return self.target.scheme.block[0] or 1

    @property
    def inputs(self) -> list[Weight]:
        """Every weight of the source that the operation reads."""
        return weights_in(self.source)

    @property
    def is_affine(self) -> bool:
        """Whether the source or the target has a bias for each block."""
        return bool(self.scheme and self.scheme.affine) or is_affine(self.source)

    @property
    def roundings(self) -> tuple[str, ...]:
        """The schemes that values are rounded to, other than the target's own. They widen its limit on error."""
        return ()

    @property
    def moved(self) -> list[Tensor]:
        """The target's tensors, if the operation only copies their bytes from the source. Otherwise it is empty."""
        return []

    @property
    def keeps_codes(self) -> bool:
        """Whether tiles go from the source to the target with no arithmetic."""
        return False

    def apply(self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None") -> "Tile":
        """Makes a tile of the target from a tile of the source. The errors between them go to the backend's tally."""
        assert self.target.format
        return backend.decode(x, self.target.format)


@dataclass(slots=True)
class Copy(Operation):
    """Copies a tensor's bytes."""

    @property
    def moved(self) -> list[Tensor]:
        return [self.target.data.tensor]


@dataclass(slots=True)
class Cast(Operation):
    """Rounds an unquantized weight to another dtype, or from the FP32 in which an adapter was merged."""


@dataclass(slots=True)
class Dequantize(Operation):
    """Decodes a weight into an unquantized dtype. Unquantized experts that are stacked or split go this way too."""


@dataclass(slots=True, kw_only=True)
class InScheme(Operation):
    """The base of the operations on a layer that was asked for in a scheme."""

    scheme: Scheme
    scale_format: Format
    input_scale: float | None = None  # multiplies activation codes; None carries the source's over
    rule: ScaleRule = ScaleRule()  # noqa: RUF009

    @property
    def rounder(self) -> RoundToNearest:
        """The implementation of the scale rule for this scheme."""
        # The `dense` layout holds the values that compressed-tensors would, whose global scale divides.
        divides = self.target.global_divides or self.target.scheme is None
        return rounder_for(self.scheme, self.scale_format, self.rule, divides)


@dataclass(slots=True, kw_only=True)
class Repack(InScheme):
    """Stores the source's own codes and scales in another layout. The `dense` layout holds their values."""

    @property
    def keeps_codes(self) -> bool:
        return self.target.scheme is not None

    @property
    def moved(self) -> list[Tensor]:
        source = self.source
        target = self.target
        if not isinstance(source, Weight) or source.data != target.data:
            return []
        if source.scale_divides != target.scale_divides or source.global_divides != target.global_divides:
            return []
        for target_part, source_part in zip(target.places, source.places, strict=True):
            if target_part is not None and target_part != source_part:
                return []
        return [part.tensor for part in target.places if part]


@dataclass(slots=True, kw_only=True)
class Quantize(InScheme):
    """Chooses new scales and codes."""

    scale_set: str  # equal for weights that share a global or per-tensor scale
    importance: Importance | None = None
    chosen: str | None = None  # the file in which a method has left its codes and scales

    @property
    def block_rows(self) -> int:
        block_height = self.scheme.block[0]
        if block_height:
            return block_height
        if self.scheme.zero_point:  # one zero point for a whole matrix takes all of it to find
            return max(self.target.geometry[1], 1)
        return 1

    @property
    def inputs(self) -> list[Weight]:
        weights = list(weights_in(self.source))
        if self.importance:
            for feeder in self.importance.feeders:
                weights += weights_in(feeder)
            if self.importance.gain:
                weights.append(self.importance.gain)
        return weights

    def encode(
        self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None", compare: bool = True
    ) -> "QuantizedTile":
        """Chooses a tile's scales, and returns it encoded under them."""
        scales = self.rounder.choose_scales(backend, x, shared, importance)
        return backend.encode(x, scales, self.scheme.element, compare)

    def apply(self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None") -> "Tile":
        return self.encode(backend, x, shared, importance)

    def adopt(self, backend: "Backend", x: "Tile", chosen: "Tile") -> "Tile":
        """Takes the place of `apply` where a method has chosen the codes and scales beforehand."""
        backend.compare(x, chosen)
        return chosen


@dataclass(slots=True, kw_only=True)
class FakeQuantize(Quantize):
    """Quantizes a weight and decodes it again, for the `dense` layout."""

    @property
    def roundings(self) -> tuple[str, ...]:
        return (self.scheme.name,)

    def apply(self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None") -> "Tile":
        encoded = self.encode(backend, x, shared, importance, compare=False)
        return self.adopt(backend, x, encoded)

    def adopt(self, backend: "Backend", x: "Tile", chosen: "Tile") -> "Tile":
        assert self.target.format
        rounded = backend.decode(chosen, self.target.format, False)
        backend.compare(x, rounded)
        return rounded
