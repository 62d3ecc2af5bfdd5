"""Cutting weights into tiles of whole rows, and moving those tiles between stores and backends."""

from qconvert.runtime.tiles.cutting import Span, spans
from qconvert.runtime.tiles.read_tiles import read_tile

__all__ = ["Span", "read_tile", "spans"]
