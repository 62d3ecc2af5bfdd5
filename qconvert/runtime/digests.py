"""Digests of tiles, by which verification reads the source once.

A tile is compared with its source as soon as it is made, while both are at hand. If what is later read back from the
file has the same digest, those errors are its own. Anything else is compared afresh.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from qconvert.backends.base import ErrorSums, FloatTile, Tile
from qconvert.runtime.tiles import Span


class Compared(NamedTuple):
    digest: bytes
    errors: ErrorSums


Known = Mapping[tuple[str, Span], Compared]  # by the name of the written weight


def digest(tile: Tile) -> bytes:
    """Of all that the tile's values depend on."""
    if isinstance(tile, FloatTile):
        facts, arrays = [tile.format, tile.shape], [tile.bits]
    else:
        block = list(map(min, tile.block, tile.shape))
        overall = None if tile.global_scale == 1 else (tile.global_scale, tile.global_divides)
        facts = [tile.element, tile.shape, block, tile.scales.format, tile.scales.shape, overall]
        arrays = [tile.codes, tile.scales.bits, *(() if tile.zeros is None else [tile.zeros])]
    state = xxh3_128(repr(facts).encode())
    for array in arrays:
        state.update(np.ascontiguousarray(array).data)
    return state.digest()
