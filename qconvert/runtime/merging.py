"""Applying an adapter's terms to a weight's rows, in FP32."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, Tile, carrier
from qconvert.backends.cpu.backend import in_panels
from qconvert.io.header import Tensor
from qconvert.io.store import Store
from qconvert.runtime import numpy_decoding
from qconvert.schemes.formats import BY_DTYPE, F32
from qconvert.weights.adapter_terms import Gain, LowRank, Resize, Shift, Term, TokenRows
from qconvert.weights.weight import Weight

BAND_VALUES = 1 << 19  # a product and its sum stay in a core's own cache
Rows = Callable[[Weight, int, int], Tile]  # reads a weight's stored rows, from a start to a stop


def merged_rows(
    backend: Backend, store: Store, weight: Weight, read: Rows, span: tuple[int, int, int], slot: str
) -> Tile:
    """The merged values of a span, which is a matrix of the weight's batch, a first row and a stop."""
    assert weight.update
    matrix, start, stop = span
    columns = weight.geometry[2]
    merger = _Merger(backend, store, weight, read, matrix)
    out = backend.buffer(f"{slot}.merged", 4 * (stop - start) * columns).view(np.float32).reshape(-1, columns)
    with np.errstate(all="ignore"):  # a value that is not finite is named by whoever takes the tile
        for first in range(0, len(out), merger.height):
            merger.fill(out[first : first + merger.height], start + first, weight.update.terms)
    return FloatTile(out.view(np.uint32), F32)


@dataclass(frozen=True)
class _Merger:
    """Works on one matrix of a weight. What serves all its tiles is kept in the store."""

    backend: Backend
    store: Store
    weight: Weight
    read: Rows
    matrix: int

    @property
    def height(self) -> int:
        return max(BAND_VALUES // self.weight.geometry[2], 1)

    def fill(self, out: Array, first: int, terms: tuple[Term, ...]) -> None:
        """Fills `out` with the rows from `first` on, as they are after these terms."""
        if not terms:
            out[:] = self._stored(self.weight, first, first + len(out))
            return
        earlier, term = terms[:-1], terms[-1]
        if isinstance(term, Resize):
            self._fill_resized(out, first, term)
        elif isinstance(term, LowRank):
            self._fill_sum(out, first, earlier, term)
            if term.magnitude:
                out *= self._dora_gains(out, first, earlier, term, term.magnitude)
        else:
            self.fill(out, first, earlier)
            self._adjust(out, first, term)

    def _stored(self, weight: Weight, first: int, last: int) -> Array:
        return numpy_decoding.to_float32(self.backend.untallied, self.read(weight, first, last))

    def _fill_resized(self, out: Array, first: int, term: Resize) -> None:
        stored = self.weight._replace(shape=term.stored_shape)
        _, rows, columns = stored.geometry
        last = min(first + len(out), rows)
        width = min(columns, out.shape[1])
        out[:] = 0
        if first < last and width:
            out[: last - first, :width] = self._stored(stored, first, last)[:, :width]

    def _adjust(self, out: Array, first: int, term: TokenRows | Shift | Gain) -> None:
        if isinstance(term, Gain):
            out *= np.float32(term.scale)
        elif isinstance(term, Shift):
            out += self._numbers(term.values).ravel() * np.float32(term.scale)
        elif self.weight.transposed:
            out[:, list(term.tokens)] = self._numbers(term.values).T[first : first + len(out)]
        else:
            places = np.array(term.tokens) - first
            inside = (places >= 0) & (places < len(out))
            out[places[inside]] = self._numbers(term.values)[inside]

    def _fill_sum(self, out: Array, first: int, earlier: tuple[Term, ...], term: LowRank) -> None:
        """The rows after the earlier terms, plus the term's product."""
        if earlier:
            self.fill(out, first, earlier)
        before = out if earlier else self._stored(self.weight, first, first + len(out))
        np.add(self._product(term, first, first + len(out)), before, out=out)

    def _product(self, term: LowRank, first: int, last: int) -> Array:
        _, rows, columns = self.weight.geometry
        if len(term.a.shape) == 3:  # each matrix of a 1-D convolution is one output channel, so one row of the product
            left, panels = self._factors(term, 0)
            channel = self.backend.untallied.multiply(left[self.matrix : self.matrix + 1], panels)
            return channel[0, : rows * columns].reshape(rows, columns)[first:last]
        left, panels = self._factors(term, self.matrix if term.expert is None else term.expert)
        return self.backend.untallied.multiply(left[first:last], panels)[:, :columns]

    def _factors(self, term: LowRank, expert: int) -> tuple[Array, Array]:
        """Two matrices whose product is the change to the rows as tiles hold them. The second is cut into panels."""
        key = term, expert, self.weight.transposed
        if key not in self.store.derived:
            rank = term.a.shape[0] // term.experts
            a = self._numbers(term.a)[expert * rank : (expert + 1) * rank]
            b = self._numbers(term.b)[:, expert :: term.experts] * np.float32(term.scale)
            left, right = (a.T, b.T) if term.turned else (b, a)
            if term.rows:
                left = left[term.rows.start : term.rows.stop : term.rows.step]
            if self.weight.transposed:
                left, right = right.T, left.T
            self.store.derived[key] = np.ascontiguousarray(left), in_panels(right)
        factors: tuple[Array, Array] = self.store.derived[key]
        return factors

    def _dora_gains(self, out: Array, first: int, earlier: tuple[Term, ...], term: LowRank, magnitude: Tensor) -> Array:
        """What brings each output's norm to its magnitude."""
        wanted = self._numbers(magnitude).ravel()
        if term.turned == self.weight.transposed:
            return (wanted[first : first + len(out)] / _norms(out, 1))[:, None]
        # The outputs run along a row, so their norms take the whole weight to find.
        key = self.weight.name, self.weight.transposed, len(earlier)
        if key not in self.store.derived:
            _, rows, columns = self.weight.geometry
            squares = np.zeros(columns)
            for start in range(0, rows, self.height):
                band = np.empty((min(self.height, rows - start), columns), np.float32)
                self._fill_sum(band, start, earlier, term)
                squares += np.square(_norms(band, 0), dtype=np.float64)
            self.store.derived[key] = wanted / np.sqrt(squares).astype(np.float32)
        gains: Array = self.store.derived[key]
        return gains

    def _numbers(self, tensor: Tensor) -> Array:
        """One of the adapter's tensors, as an FP32 matrix."""
        if tensor not in self.store.derived:
            raw = np.empty(tensor.nbytes, np.uint8)
            self.store.read(tensor.name, 0, raw)
            format = BY_DTYPE[tensor.dtype]
            numbers = numpy_decoding.widen(FloatTile(raw.view(carrier(format)), format))
            self.store.derived[tensor] = numbers.reshape(tensor.shape[0], -1)
        matrix: Array = self.store.derived[tensor]
        return matrix


def _norms(x: Array, axis: int) -> Array:
    norms: Array = np.sqrt(np.square(x).sum(axis, dtype=np.float64)).astype(np.float32)
    return norms
