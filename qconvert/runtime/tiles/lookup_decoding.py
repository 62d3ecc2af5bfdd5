"""Decoding a weight whose codes index a table of levels, as bitsandbytes stores it.

The products are taken in bitsandbytes' order, so they round as they do there.
"""

import numpy as np

from qconvert.backends.base import Array
from qconvert.io.header import Tensor
from qconvert.io.store import Store
from qconvert.runtime.tiles.cutting import Span
from qconvert.weights.weight import Weight

NIBBLE_LEVELS = 16
BYTE_LEVELS = 256


def look_up(store: Store, weight: Weight, span: Span) -> Array:
    """Returns a span of the weight as FP32 values. Blocks run on from row to row, so a little more may be read."""
    assert weight.lookup
    block = weight.lookup.block
    _, rows, columns = weight.geometry
    first_value = (span.matrix * rows + span.start) * columns
    end_value = (span.matrix * rows + span.stop) * columns
    first_block = first_value // block
    end_block = -(-end_value // block)
    with np.errstate(all="ignore"):  # a value that is not finite is named by whoever takes the tile
        values = _read_levels(store, weight, first_block * block, end_block * block)
        blocks = values.reshape(-1, block)
        blocks *= _read_block_scales(store, weight, first_block, end_block)[:, None]
        if weight.lookup.gain != 1:
            blocks *= np.float32(weight.lookup.gain)
    offset = first_block * block
    return values[first_value - offset : end_value - offset].reshape(-1, columns)


def _tables(weight: Weight) -> list[Tensor]:
    """Returns the table of the codes' levels and, if the scales are codes too, those of their levels and scales."""
    return [extra.tensor for extra in weight.extras if extra.kind == "table"]


def _read_levels(store: Store, weight: Weight, start: int, stop: int) -> Array:
    """Returns the unscaled FP32 levels of the codes from `start` up to `stop`."""
    assert weight.format
    if weight.format.is_integer:
        return _read_items(store, weight.data.tensor, np.int8, start, stop).astype(np.float32)
    levels = _read_items(store, _tables(weight)[0], np.float32, 0, NIBBLE_LEVELS)
    # Both levels of a byte, its high nibble's first, make one 64-bit item, so that a byte takes one look-up.
    every_byte = np.arange(BYTE_LEVELS)
    pairs = np.stack((levels[every_byte >> 4], levels[every_byte & 15]), axis=1).view(np.uint64)[:, 0]
    codes = _read_items(store, weight.data.tensor, np.uint8, start // 2, stop // 2)
    return pairs.take(codes).view(np.float32)


def _read_block_scales(store: Store, weight: Weight, start: int, stop: int) -> Array:
    """Returns the FP32 scales of the blocks from `start` up to `stop`, decoding them if they are quantized too."""
    assert weight.lookup and weight.scale
    nested_block = weight.lookup.nested_block
    if not nested_block:
        return _read_items(store, weight.scale.tensor, np.float32, start, stop)
    tables = _tables(weight)
    first_nested = start // nested_block
    nested_scales = _read_items(store, tables[2], np.float32, first_nested, -(-stop // nested_block))
    levels = _read_items(store, tables[1], np.float32, 0, BYTE_LEVELS)
    scales: Array = levels[_read_items(store, weight.scale.tensor, np.uint8, start, stop)]
    scales *= nested_scales[np.arange(start, stop) // nested_block - first_nested]
    scales += np.float32(weight.lookup.nested_offset)
    return scales


def _read_items(store: Store, tensor: Tensor, dtype: type, start: int, stop: int) -> Array:
    """Reads a range of a tensor's items. Those past its end, where its last block is short, are zero."""
    items: Array = np.zeros(stop - start, dtype)
    offset = start * items.itemsize
    store.read(tensor.name, offset, items.view(np.uint8)[: tensor.nbytes - offset])
    return items
