"""The rule `search`: for each block, the scale near the `max` rule's that leaves the least weighted error."""

from functools import cached_property
from typing import TYPE_CHECKING

from qconvert.rounding.nearest import RoundToNearest
from qconvert.schemes.formats import E4M3, E8M0
from qconvert.schemes.scaling import COST_CAP, Candidates, Encoding

if TYPE_CHECKING:
    from qconvert.backends.base import Array, Backend, Scales, Tile

AFFINE_SHARES = (0.5, 0.0, 1.0)


class Search(RoundToNearest):
    headroom = 2  # exactly half the range: room above the max rule's scale, on the same grid

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.scaling, self.candidates)

    @cached_property
    def candidates(self) -> Candidates:
        """`reach` is the largest error that the search must tell apart, in top steps under the block's own scale."""
        element, scale_format = self.scaling.scheme.element, self.scaling.scale_format
        if self.scaling.scheme.affine:
            return self._affine_candidates()
        if scale_format == E8M0:
            low, high, shift, reach = -1, 2, 23, 2
        elif scale_format == E4M3:
            low, high, shift, reach = -2, 8, 20, 2
        elif not element.is_integer:
            low, high, shift, reach = 0, 16, 19, 1  # one octave up: the same precision, other rounding points
        elif element.bits > 4:
            low, high, shift, reach = -12, 4, 16, 16
        else:
            low, high, shift, reach = -14, 4, 18, 8
        offsets = tuple(step << shift for step in sorted(range(low, high), key=abs))
        return Candidates(offsets, COST_CAP / (element.top_step * reach) ** 2)

    def _affine_candidates(self) -> Candidates:
        """A narrower range is tried against the block's least value, against its greatest, and between them."""
        element = self.scaling.scheme.element
        shift = max(22 - element.bits, 16)  # a step is about a third of a code at the range's end, if BF16 allows
        steps = [step for step in sorted(range(-6, 3), key=abs) if step]
        pairs = [(0, 0.0), *((step << shift, share * element.top_code) for step in steps for share in AFFINE_SHARES)]
        offsets, shifts = zip(*pairs, strict=True)
        return Candidates(offsets, COST_CAP / 8**2, shifts)

    def choose_scales(
        self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None"
    ) -> "Scales":
        own = super().choose_scales(backend, x, shared, importance)
        return backend.search_scales(x, own, self.scaling, self.candidates, importance)
