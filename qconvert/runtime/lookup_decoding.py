"""Decoding a weight that has a `Lookup`. The products come in bitsandbytes' order, so they round as its own do."""

import numpy as np

from qconvert.backends.base import Array
from qconvert.io.header import Tensor
from qconvert.io.store import Store
from qconvert.weights.weight import Weight


def look_up(store: Store, weight: Weight, matrix: int, start: int, stop: int) -> Array:
    """Rows of one matrix, as FP32."""
    assert weight.lookup and weight.scale and weight.format
    (block, gain, nested_block, nested_offset), (_, rows, columns) = weight.lookup, weight.geometry
    first, end = (matrix * rows + start) * columns, (matrix * rows + stop) * columns
    low, high = first // block, -(-end // block)
    tables = [extra.tensor for extra in weight.extras if extra.kind == "table"]
    with np.errstate(all="ignore"):  # a value that is not finite is named by whoever takes the tile
        if weight.format.is_integer:
            levels = _read(store, weight.data.tensor, np.int8, low * block, high * block).astype(np.float32)
        else:
            table, codes = _read(store, tables[0], np.float32, 0, 16), np.arange(256)
            pairs = np.stack((table[codes >> 4], table[codes & 15]), 1).view(np.uint64)[:, 0]  # one look-up a byte
            stored = _read(store, weight.data.tensor, np.uint8, low * block // 2, high * block // 2)
            levels = pairs.take(stored).view(np.float32)
        if nested_block:
            outer = _read(store, tables[2], np.float32, low // nested_block, -(-high // nested_block))
            scales = _read(store, tables[1], np.float32, 0, 256)[_read(store, weight.scale.tensor, np.uint8, low, high)]
            scales *= outer[np.arange(low, high) // nested_block - low // nested_block]
            scales += np.float32(nested_offset)
        else:
            scales = _read(store, weight.scale.tensor, np.float32, low, high)
        blocks = levels.reshape(-1, block)
        blocks *= scales[:, None]
        if gain != 1:
            blocks *= np.float32(gain)
    return levels[first - low * block : end - low * block].reshape(-1, columns)


def _read(store: Store, tensor: Tensor, dtype: type, start: int, stop: int) -> Array:
    """Items past the tensor's end, where its last block is short, are zero."""
    items: Array = np.zeros(stop - start, dtype)
    store.read(tensor.name, start * items.itemsize, items.view(np.uint8)[: tensor.nbytes - start * items.itemsize])
    return items
