"""Reading tensors that are small enough to take whole, such as norms, input scales and stored shapes."""

from collections.abc import Iterator

import numpy as np

from qconvert.backends.base import Array, FloatTile, carrier
from qconvert.errors import Finding
from qconvert.io.header import Tensor
from qconvert.io.store import Store
from qconvert.layouts.common.reader_and_writer import misfit
from qconvert.runtime import numpy_decoding
from qconvert.schemes.formats import BY_DTYPE
from qconvert.weights.weight import Weight


def read_numbers(store: Store, tensor: Tensor) -> Array:
    """Returns all the values of a float tensor, flat, as FP32."""
    format = BY_DTYPE[tensor.dtype]
    raw = np.empty(tensor.nbytes, np.uint8)
    store.read(tensor.name, 0, raw)
    return numpy_decoding.widen(FloatTile(raw.view(carrier(format)), format))


def wrong_constants(store: Store, weight: Weight) -> Iterator[Finding]:
    """Yields a finding for each companion, such as a stored shape, that contradicts how the weight was read."""
    for extra in weight.extras:
        if extra.content is None:
            continue
        stored = bytearray(extra.tensor.nbytes)
        store.read(extra.tensor.name, 0, stored)
        if stored != extra.content:
            yield misfit(extra.tensor.name, "its content does not fit the weight").finding
