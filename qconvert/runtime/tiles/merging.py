"""Applying an adapter's or a transform's terms to a weight's rows, in FP32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

import numpy as np

from qconvert.backends.base import Array, Backend, FloatTile, Tile
from qconvert.backends.cpu.backend import in_panels
from qconvert.io.header import Tensor
from qconvert.io.store import Store
from qconvert.runtime import numpy_decoding
from qconvert.runtime.tiles.cutting import Span
from qconvert.runtime.tiles.hadamard import rotate_columns, rotate_rows
from qconvert.runtime.tiles.small_tensors import read_numbers
from qconvert.schemes.formats import F32
from qconvert.weights.adapter_terms import Fill, Gain, LowRank, Rescale, Resize, Rotate, Shift, Term, TokenRows
from qconvert.weights.weight import Weight

BAND_VALUES = 1 << 19  # merged at a time, so that a product and its sum stay in a core's cache
RowReader = Callable[[Weight, int, int], Tile]  # reads a weight's stored rows, from a start up to a stop


def merged_rows(backend: Backend, store: Store, weight: Weight, read: RowReader, span: Span, slot: str) -> Tile:
    """Returns a span of the weight as FP32 values, with all its terms applied."""
    assert weight.update
    columns = weight.geometry[2]
    size = np.float32().itemsize * (span.stop - span.start) * columns
    merged = backend.buffer(f"{slot}.merged", size).view(np.float32).reshape(-1, columns)
    merger = _Merger(backend, store, weight, read, span.matrix)
    with np.errstate(all="ignore"):  # a value that is not finite is named by whoever takes the tile
        for first in range(0, len(merged), merger.band_rows):
            merger.fill(merged[first : first + merger.band_rows], span.start + first, weight.update.terms)
    return FloatTile(merged.view(np.uint32), F32)


@dataclass(frozen=True)
class _Merger:
    """Merges bands of rows of one matrix of a weight. What serves all its tiles is cached in the store.

    In each method, `band` is an array of whole rows, and `start` is the number of its first row in the matrix.
    """

    backend: Backend
    store: Store
    weight: Weight
    read: RowReader
    matrix: int

    @property
    def band_rows(self) -> int:
        return max(BAND_VALUES // self.weight.geometry[2], 1)

    def fill(self, band: Array, start: int, terms: tuple[Term, ...]) -> None:
        """Fills the band with the rows as they are after these terms have been applied in order."""
        if not terms:
            band[:] = self._stored_rows(self.weight, start, start + len(band))
            return
        earlier_terms = terms[:-1]
        term = terms[-1]
        if isinstance(term, Resize):
            self._fill_resized(band, start, term)
        elif isinstance(term, Rotate):
            self._fill_rotated(band, start, earlier_terms, term)
        elif isinstance(term, LowRank):
            self._fill_with_product(band, start, earlier_terms, term)
            if term.magnitude:
                band *= self._dora_gains(band, start, earlier_terms, term)
        else:
            self.fill(band, start, earlier_terms)
            self._apply_in_place(band, start, term)

    def _stored_rows(self, weight: Weight, start: int, stop: int) -> Array:
        return numpy_decoding.to_float32(self.backend.untallied, self.read(weight, start, stop))

    def _fill_resized(self, band: Array, start: int, term: Resize) -> None:
        """Fills the band from a stored weight of another shape, with zeros where that has no values."""
        stored = self.weight._replace(shape=term.stored_shape)
        _, rows, columns = stored.geometry
        stop = min(start + len(band), rows)
        width = min(columns, band.shape[1])
        band[:] = 0
        if start < stop and width:
            band[: stop - start, :width] = self._stored_rows(stored, start, stop)[:, :width]

    def _runs_along_rows(self, axis: int) -> bool:
        """Whether this axis of the dense tensor is the one that runs along a band's rows."""
        return (axis == -1) != self.weight.transposed

    def _fill_rotated(self, band: Array, start: int, earlier_terms: tuple[Term, ...], term: Rotate) -> None:
        if self._runs_along_rows(term.axis):
            self.fill(band, start, earlier_terms)
            rotate_columns(band, term.size)
            return
        # Each row is mixed from all the rows of its run, which may reach past the band.
        rows_before = start % term.size
        rows_after = -(start + len(band)) % term.size
        whole_runs = np.empty((rows_before + len(band) + rows_after, band.shape[1]), np.float32)
        self.fill(whole_runs, start - rows_before, earlier_terms)
        rotate_rows(whole_runs, term.size)
        band[:] = whole_runs[rows_before : rows_before + len(band)]

    def _rescale(self, band: Array, start: int, term: Rescale) -> None:
        _, rows, columns = self.weight.geometry
        is_by_column = self._runs_along_rows(term.axis)
        by_matrix = np.frombuffer(term.factors, "<f4").reshape(-1, columns if is_by_column else rows)
        factors = by_matrix[self.matrix % len(by_matrix)]
        if not is_by_column:
            factors = factors[start : start + len(band), None]
        if term.offset:
            band += np.float32(term.offset)
        if term.divides:
            band /= factors
        else:
            band *= factors
        if term.offset:
            band -= np.float32(term.offset)

    def _apply_in_place(self, band: Array, start: int, term: TokenRows | Shift | Gain | Rescale | Fill) -> None:
        if isinstance(term, Rescale):
            self._rescale(band, start, term)
        elif isinstance(term, Fill):
            band[:] = term.value
        elif isinstance(term, Gain):
            band *= np.float32(term.scale)
        elif isinstance(term, Shift):
            band += self._adapter_matrix(term.values).ravel() * np.float32(term.scale)
        elif isinstance(term, TokenRows):
            self._replace_token_rows(band, start, term)
        else:
            assert_never(term)

    def _replace_token_rows(self, band: Array, start: int, term: TokenRows) -> None:
        if self.weight.transposed:
            band[:, list(term.tokens)] = self._adapter_matrix(term.values).T[start : start + len(band)]
        else:
            rows = np.array(term.tokens) - start
            is_in_band = (rows >= 0) & (rows < len(band))
            band[rows[is_in_band]] = self._adapter_matrix(term.values)[is_in_band]

    def _fill_with_product(self, band: Array, start: int, earlier_terms: tuple[Term, ...], term: LowRank) -> None:
        """Fills the band with the rows after the earlier terms, plus this term's low-rank product."""
        stop = start + len(band)
        if earlier_terms:
            self.fill(band, start, earlier_terms)
            base = band
        else:  # this saves copying the stored rows into the band
            base = self._stored_rows(self.weight, start, stop)
        np.add(self._product(term, start, stop), base, out=band)

    def _product(self, term: LowRank, start: int, stop: int) -> Array:
        """Returns the change that a low-rank term makes to these rows."""
        _, rows, columns = self.weight.geometry
        if len(term.a.shape) == 3:  # each matrix of a 1-D convolution is one output channel, so one row of the product
            left, panels = self._factors(term, 0)
            channel = self.backend.untallied.multiply(left[self.matrix : self.matrix + 1], panels)
            return channel[0, : rows * columns].reshape(rows, columns)[start:stop]
        expert = self.matrix if term.expert is None else term.expert
        left, panels = self._factors(term, expert)
        return self.backend.untallied.multiply(left[start:stop], panels)[:, :columns]

    def _factors(self, term: LowRank, expert: int) -> tuple[Array, Array]:
        """Returns two matrices whose product is the change to the rows as tiles hold them. The second is in panels."""
        key = (term, expert, self.weight.transposed)
        if key not in self.store.derived:
            rank = term.a.shape[0] // term.experts
            lora_a = self._adapter_matrix(term.a)[expert * rank : (expert + 1) * rank]
            lora_b = self._adapter_matrix(term.b)[:, expert :: term.experts] * np.float32(term.scale)
            left = lora_a.T if term.turned else lora_b
            right = lora_b.T if term.turned else lora_a
            if term.rows:
                left = left[term.rows.start : term.rows.stop : term.rows.step]
            if self.weight.transposed:
                left, right = right.T, left.T
            self.store.derived[key] = (np.ascontiguousarray(left), in_panels(right))
        factors: tuple[Array, Array] = self.store.derived[key]
        return factors

    def _dora_gains(self, band: Array, start: int, earlier_terms: tuple[Term, ...], term: LowRank) -> Array:
        """Returns the factors that bring each output channel's norm to the magnitude that DoRA learned for it."""
        assert term.magnitude
        magnitudes = self._adapter_matrix(term.magnitude).ravel()
        if term.turned == self.weight.transposed:
            return (magnitudes[start : start + len(band)] / _norms(band, axis=1))[:, None]
        # The output channels are the columns, so their norms take the whole weight to find.
        key = (self.weight.name, self.weight.transposed, len(earlier_terms))
        if key not in self.store.derived:
            self.store.derived[key] = magnitudes / self._column_norms(earlier_terms, term)
        gains: Array = self.store.derived[key]
        return gains

    def _column_norms(self, earlier_terms: tuple[Term, ...], term: LowRank) -> Array:
        """Returns the norm of each column of the whole matrix, once the term's product has been added."""
        _, rows, columns = self.weight.geometry
        squares = np.zeros(columns)
        for start in range(0, rows, self.band_rows):
            band = np.empty((min(self.band_rows, rows - start), columns), np.float32)
            self._fill_with_product(band, start, earlier_terms, term)
            squares += np.square(_norms(band, axis=0), dtype=np.float64)
        return np.sqrt(squares).astype(np.float32)

    def _adapter_matrix(self, tensor: Tensor) -> Array:
        """Returns one of the adapter's tensors as an FP32 matrix."""
        if tensor not in self.store.derived:
            self.store.derived[tensor] = read_numbers(self.store, tensor).reshape(tensor.shape[0], -1)
        matrix: Array = self.store.derived[tensor]
        return matrix


def _norms(values: Array, axis: int) -> Array:
    norms: Array = np.sqrt(np.square(values).sum(axis, dtype=np.float64)).astype(np.float32)
    return norms
