"""Adding an adapter's low-rank terms to a weight's rows, in FP32."""

from collections.abc import Callable

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, Tile, carrier
from qconvert.backends.cpu.backend import in_panels
from qconvert.layouts.weight import LowRank, Weight
from qconvert.runtime import values
from qconvert.schemes.formats import BY_DTYPE, F32
from qconvert.storage.header import Tensor
from qconvert.storage.store import Store

BAND_VALUES = 1 << 19  # a product and its sum stay in a core's own cache
Rows = Callable[[int, int], Tile]  # the stored weight's, from a start to a stop


def merged(backend: Backend, store: Store, weight: Weight, read: Rows, start: int, stop: int, slot: str) -> Tile:
    assert weight.update
    terms, columns = weight.update.terms, weight.geometry[2]

    def rows(first: int, last: int, count: int, out: Array) -> Array:
        """With the first `count` terms."""
        x = values.to_float32(backend.aside, read(first, last))
        for number, term in enumerate(terms[:count]):
            x = _sum(backend, store, weight, term, x, first, out)
            if term.magnitude and term.turned == weight.transposed:
                x *= (_numbers(store, term.magnitude).ravel()[first:last] / _norms(x, 1))[:, None]
            elif term.magnitude:
                x *= gains[number]
        return x

    def column_gains(number: int, term: LowRank) -> Array:
        """Where the outputs run along a row, DoRA's norms take the whole weight to find."""
        assert term.magnitude
        if (key := (weight.name, weight.transposed, number)) not in store.derived:
            squares, count = np.zeros(columns), weight.geometry[1]
            for first in range(0, count, height):
                out = np.empty((min(height, count - first), columns), np.float32)
                x = _sum(backend, store, weight, term, rows(first, first + len(out), number, out), first, out)
                squares += np.square(_norms(x, 0), dtype=np.float64)
            store.derived[key] = _numbers(store, term.magnitude).ravel() / np.sqrt(squares).astype(np.float32)
        found: Array = store.derived[key]
        return found

    height, gains = max(BAND_VALUES // columns, 1), dict[int, Array]()
    out = backend.buffer(f"{slot}.merged", 4 * (stop - start) * columns).view(np.float32).reshape(-1, columns)
    with np.errstate(all="ignore"):  # a value that is not finite is named by whoever takes the tile
        for number, term in enumerate(terms):
            if term.magnitude and term.turned != weight.transposed:
                gains[number] = column_gains(number, term)
        for first in range(start, stop, height):
            rows(first, last := min(first + height, stop), len(terms), out[first - start : last - start])
    return FloatTile(out.view(np.uint32), F32)


def _sum(backend: Backend, store: Store, weight: Weight, term: LowRank, x: Array, first: int, out: Array) -> Array:
    if (key := (term, weight.transposed)) not in store.derived:
        a, b = _numbers(store, term.a), _numbers(store, term.b) * np.float32(term.scale)
        left, right = (b, a) if term.turned == weight.transposed else (a.T.copy(), b.T)
        store.derived[key] = left, in_panels(right)
    left, panels = store.derived[key]
    np.add(backend.aside.multiply(left[first : first + len(x)], panels)[:, : x.shape[1]], x, out=out)
    return out


def _norms(x: Array, axis: int) -> Array:
    norms: Array = np.sqrt(np.square(x).sum(axis, dtype=np.float64)).astype(np.float32)
    return norms


def _numbers(store: Store, tensor: Tensor) -> Array:
    """As a matrix."""
    raw, format = np.empty(tensor.nbytes, np.uint8), BY_DTYPE[tensor.dtype]
    store.read(tensor.name, 0, raw)
    return values.widen(FloatTile(raw.view(carrier(format)), format)).reshape(tensor.shape[0], -1)
