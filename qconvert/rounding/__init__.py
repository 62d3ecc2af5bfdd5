"""Rounders, which implement the scale rules. A rounder chooses a tile's scales through any backend."""

from functools import cache

from qconvert.rounding.nearest import RoundToNearest, scaling_for
from qconvert.rounding.search import Search
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme


@cache
def rounder_for(scheme: Scheme, scale_format: Format, rule: ScaleRule, global_divides: bool = False) -> RoundToNearest:
    """Returns the rounder that chooses this scheme's scales by this rule. The same arguments give the same object."""
    scaling = scaling_for(scheme, scale_format, rule, global_divides)
    # Floats round relative to magnitude, so one scale for a whole tensor leaves nothing to search for.
    spans_all_rows = scheme.block[0] is None
    if rule.name == "search" and not spans_all_rows:
        return Search(scaling)
    return RoundToNearest(scaling)
