"""What is done to a weight. A plan has one operation for each weight of the output.

They are never changed. They are not frozen, because that triples the cost of making one, and a plan may have 300,000.
"""

from dataclasses import dataclass
from typing import NamedTuple

from qconvert.layouts.weight import View, Weight, weights_in
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme


class Importance(NamedTuple):
    """Where a search finds how much each column matters."""

    squares: bytes | None = None  # measured, as FP32; nothing else is needed then
    gain: Weight | None = None  # of the norm before this layer, or before its feeders
    gain_offset: float = 0.0  # for norms that store gain − 1
    feeders: tuple[View, ...] = ()  # the layers whose outputs, multiplied together, are this one's inputs
    head_size: int = 0  # if the feeder has fewer heads than this layer takes in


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
    def roundings(self) -> tuple[str, ...]:
        """The schemes that it rounds to, other than the one that the target is stored in. They widen its tolerance."""
        return ()


@dataclass(slots=True)
class Copy(Operation):
    """The same bytes."""


@dataclass(slots=True)
class Dequantize(Operation):
    """To an unquantized dtype, rounding once. Unquantized experts that are stacked or split go this way too."""


@dataclass(slots=True, kw_only=True)
class InScheme(Operation):
    """For a layer that was asked for in a scheme."""

    scheme: Scheme
    scale_format: Format
    input_scale: float | None = None  # multiplies activation codes; None carries the source's over


@dataclass(slots=True, kw_only=True)
class Repack(InScheme):
    """The source's own codes and scales in another layout. The `dense` layout holds their values."""


@dataclass(slots=True, kw_only=True)
class Quantize(InScheme):
    """New scales and codes."""

    rule: ScaleRule
    scale_set: str  # equal for weights that share a global or per-tensor scale
    importance: Importance | None = None

    @property
    def block_rows(self) -> int:
        return self.scheme.block[0] or 1

    @property
    def inputs(self) -> list[Weight]:
        views = (self.source, *((*self.importance.feeders, self.importance.gain) if self.importance else ()))
        return [weight for view in views if view for weight in weights_in(view)]


@dataclass(slots=True, kw_only=True)
class FakeQuantize(Quantize):
    """Quantized and dequantized again, for the `dense` layout."""

    @property
    def roundings(self) -> tuple[str, ...]:
        return (self.scheme.name,)
