"""The rule `search`: for each block, the scale near the `max` rule's that leaves the least weighted error."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from qconvert.rounding.nearest import RoundToNearest
from qconvert.schemes.formats import E4M3, E8M0, Format
from qconvert.schemes.scaling import COST_CAP, Candidates, Encoding

if TYPE_CHECKING:
    from qconvert.backends.base import Array, Backend, Scales, Tile

# A narrower affine range is tried between the block's extremes, against its least value, and against its greatest.
AFFINE_ANCHORS = (0.5, 0.0, 1.0)


class Search(RoundToNearest):
    """Starts from the `max` rule's scales, and keeps whichever of their neighbours is best."""

    headroom = 2  # exactly half the range: room above the max rule's scale, on the same grid

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.scaling, self.candidates)

    @cached_property
    def candidates(self) -> Candidates:
        element = self.scaling.scheme.element
        if self.scaling.scheme.affine:
            return _affine_candidates(element)
        space = _search_space(element, self.scaling.scale_format)
        offsets = tuple(move << space.shift for move in space.nearest_first())
        return Candidates(offsets, space.cost_gain(element))

    def choose_scales(
        self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None"
    ) -> "Scales":
        initial = super().choose_scales(backend, x, shared, importance)
        return backend.search_scales(x, initial, self.scaling, self.candidates, importance)


class _SearchSpace(NamedTuple):
    """How far a search moves a block's scale, and how large the errors are that it weighs."""

    moves: range
    shift: int  # one move adds 2^shift to the scale's FP32 bits, so at 23 it is an octave
    reach: int  # the largest error that must be told apart, in the element's top steps under the initial scale

    def nearest_first(self) -> list[int]:
        return sorted(self.moves, key=abs)

    def cost_gain(self, element: Format) -> float:
        """Returns the factor that brings the square of an error of `reach` to the cap of a term's cost."""
        return COST_CAP / (element.top_step * self.reach) ** 2


def _search_space(element: Format, scale_format: Format) -> _SearchSpace:
    if scale_format == E8M0:
        return _SearchSpace(range(-1, 2), shift=23, reach=2)
    if scale_format == E4M3:
        return _SearchSpace(range(-2, 8), shift=20, reach=2)
    if not element.is_integer:
        return _SearchSpace(range(16), shift=19, reach=1)  # one octave up: the same precision, other rounding points
    if element.bits > 4:
        return _SearchSpace(range(-12, 4), shift=16, reach=16)
    return _SearchSpace(range(-14, 4), shift=18, reach=8)


def _affine_candidates(element: Format) -> Candidates:
    """Returns the initial scale and bias, and then each other scale with a bias for each of `AFFINE_ANCHORS`."""
    shift = max(22 - element.bits, 16)  # a move is about a third of a code at the range's end, if BF16 allows
    space = _SearchSpace(range(-6, 3), shift, reach=8)
    offsets = [0]
    bias_shifts = [0.0]
    for move in space.nearest_first()[1:]:
        for anchor in AFFINE_ANCHORS:
            offsets.append(move << shift)
            bias_shifts.append(anchor * element.top_code)
    return Candidates(tuple(offsets), space.cost_gain(element), tuple(bias_shifts))
