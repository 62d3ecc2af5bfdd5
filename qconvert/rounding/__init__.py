"""How scales and codes are chosen. Each rounder is one file, and works through any backend."""

from functools import cache

from qconvert.rounding.nearest import RoundToNearest
from qconvert.rounding.search import Search
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme


@cache
def rounder_for(scheme: Scheme, scale_format: Format, rule: ScaleRule, global_divides: bool = False) -> RoundToNearest:
    """The rounder that chooses this scheme's scales by this rule."""
    # Floats round relative to magnitude, so one scale for a whole tensor leaves nothing to search for.
    kind = Search if rule.name == "search" and scheme.block[0] is not None else RoundToNearest
    return kind(scheme, scale_format, rule, global_divides)
