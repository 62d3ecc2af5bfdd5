"""Measuring a weight's error against its source for each row and for each column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, Backend, ErrorSums, QuantizedTile
from qconvert.io.store import Store
from qconvert.plan.verification import Check
from qconvert.runtime import numpy_decoding, tiles
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.passes import map_tiles
from qconvert.runtime.pool import Pool

TILE_VALUES = 1 << 18  # NumPy makes several passes, so its tiles are small enough to stay in cache
TILES_AT_ONCE = 64  # each tile's result has sums for every column, so few are kept at a time
# The worst error, in steps, of rounding to nearest by a tool that computes in BF16. docs/verify.md has the measures.
NEAREST_STEPS = 1.5
NEAREST_STEPS_IN_4_BITS = 0.6  # or fewer bits
WRONG_WEIGHTS = "The model loads, and computes with wrong weights"


class ChannelSums(NamedTuple):
    """Sums for each row, or for each column, over reference values x and errors e, as in `ErrorSums`.

    n is the error that rounding to nearest would leave under the same scales. It is zero for an unquantized weight.
    """

    xx: Array
    xe: Array
    ee: Array
    xn: Array
    nn: Array

    @property
    def gains(self) -> Array:
        """For each channel, the multiple of the reference that fits the candidate best."""
        return 1 + np.divide(self.xe, self.xx, out=np.zeros_like(self.xx), where=self.xx > 0)

    @property
    def gain_error(self) -> Array:
        """The part of the squared error that the gain accounts for."""
        return np.asarray((self.gains - 1) * self.xe)

    @property
    def residual(self) -> Array:
        """The rest of the squared error."""
        return np.asarray(self.ee - self.gain_error)


class Profile(NamedTuple):
    """A weight's errors: in all, by row and by column."""

    errors: ErrorSums
    rows: ChannelSums
    columns: ChannelSums


class _Comparison(NamedTuple):
    """A check whose reference is first multiplied by a factor for each row, and for each column."""

    check: Check
    row_factors: Array | None
    column_factors: Array | None  # a column whose factor is zero was shut off, and is taken to have no error


@dataclass
class ChannelStudy:
    """One weight that is looked at by channel, with what has been found of how its channels were rescaled."""

    pool: Pool
    stores: Sequence[Store]  # the candidate's and the reference's
    check: Check
    result: Measurement
    row_factors: Array | None = None  # by which the reference is multiplied
    column_factors: Array | None = None
    _profile: Profile | None = None

    @property
    def is_rescaled(self) -> bool:
        return self.row_factors is not None or self.column_factors is not None

    @property
    def is_nearest(self) -> bool:
        """Whether rounding to nearest accounts for the error of the weight's worst value."""
        errors = self.result.errors
        weight = self.check.candidate
        if errors is None or not errors.ee:
            return True
        if weight.scheme is None:  # its dtype is its grid
            return errors.steps <= NEAREST_STEPS
        if not weight.is_regular:
            return False
        limit = NEAREST_STEPS_IN_4_BITS if weight.scheme.element.bits <= 4 else NEAREST_STEPS
        return errors.steps <= limit

    def profile(self) -> Profile:
        """Returns the weight's errors under the factors that have been accepted. They are measured once."""
        if self._profile is None:
            comparison = _Comparison(self.check, self.row_factors, self.column_factors)
            self._profile = _measure_profile(self.pool, self.stores, comparison)
        return self._profile

    def try_column_factors(self, factors: Array) -> Profile:
        """Returns the errors that the weight would have under these factors alone."""
        return _measure_profile(self.pool, self.stores, _Comparison(self.check, None, factors))

    def accept_column_factors(self, factors: Array, profile: Profile) -> None:
        """Takes factors that have been tried, with the profile that the trial gave."""
        self.column_factors = factors
        self._profile = profile

    def accept_row_factors(self, factors: Array) -> None:
        self.row_factors = factors
        self._profile = None


def _measure_profile(pool: Pool, stores: Sequence[Store], comparison: _Comparison) -> Profile:
    weight = comparison.check.candidate
    block_height = weight.scheme.block[0] if weight.scheme else None
    spans = tiles.spans(weight, TILE_VALUES, comparison.check.reference, block_rows=block_height or 1)
    sum_count = len(ChannelSums._fields)
    errors = ErrorSums()
    row_sums = [np.zeros((sum_count, 0))]
    column_sums = np.zeros((sum_count, weight.geometry[2]))
    for _, tile in map_tiles(pool, _profile_tile, stores, [(comparison, spans)], TILES_AT_ONCE):
        errors += tile.errors
        row_sums.append(np.array(tile.rows, np.float64))
        column_sums += np.array(tile.columns, np.float32)
    return Profile(errors, ChannelSums(*np.concatenate(row_sums, axis=1)), ChannelSums(*column_sums))


def _profile_tile(backend: Backend, stores: Sequence[Store], comparison: _Comparison, span: tiles.Span) -> Profile:
    check, row_factors, column_factors = comparison
    assert check.reference
    host = backend.host
    reference_tile = tiles.read_tile(host, stores[1], check.reference, span, "reference")
    expected = numpy_decoding.to_float32(host, reference_tile).copy()
    tile = tiles.read_tile(host, stores[0], check.candidate, span)
    actual = numpy_decoding.to_float32(host, tile).copy()
    if row_factors is not None:
        expected *= row_factors[span.start : span.stop, None].astype(np.float32)
    if column_factors is not None:
        expected = np.where(column_factors == 0, actual, expected * column_factors.astype(np.float32))
    errors = host.errors(numpy_decoding.as_tile(expected), tile)
    if isinstance(tile, QuantizedTile):
        nearest = host.encode(numpy_decoding.as_tile(expected), tile.scales, tile.element, compare=False)
        nearest_error = numpy_decoding.to_float32(host, nearest) - expected
    else:
        nearest_error = np.zeros_like(expected)
    host.collect()  # leaves the tally empty for other work
    error = actual - expected

    def sums(subscripts: str) -> ChannelSums:
        return ChannelSums(
            xx=np.einsum(subscripts, expected, expected),
            xe=np.einsum(subscripts, expected, error),
            ee=np.einsum(subscripts, error, error),
            xn=np.einsum(subscripts, expected, nearest_error),
            nn=np.einsum(subscripts, nearest_error, nearest_error),
        )

    return Profile(errors, rows=sums("ij,ij->i"), columns=sums("ij,ij->j"))
