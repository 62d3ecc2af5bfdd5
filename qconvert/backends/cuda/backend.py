"""The CUDA backend. A tile goes up once, and each step queues a kernel; only `download` and `collect` wait.

A worker does not overlap its own copies with its own compute. Several workers, each on its own stream, overlap
one another's, and their reads and writes too.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from qconvert.backends.base import (
    Array,
    Backend,
    Bytes,
    ErrorSums,
    FloatTile,
    QuantizedTile,
    Scales,
    Tally,
    Tile,
    carrier,
)
from qconvert.backends.cuda import launch
from qconvert.backends.cuda.card import Card
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import Candidates, Scaling


class _PendingStatistics(NamedTuple):
    """What a kernel has left on the device for the tally, with one entry for each patch."""

    partial: Tensor
    compared_values: int | None  # how many values its error sums cover, or None if it holds peaks


class CudaBackend(Backend):
    """Runs Triton kernels on one stream of a GPU. Its tiles hold device tensors where the host's hold arrays."""

    tile_values = 1 << 24  # Python's share of a tile is the same at any size, and workers take turns at it
    takes_biases = False
    is_remote = True

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card = card
        self._tally = Tally()
        self._pending: list[_PendingStatistics] = []
        self._deferred_choice: launch.ScaleChoice | None = None  # in case `encode` can make it in the same pass

    def _allocate(self, size: int) -> Bytes:
        return self._card.pinned(size)

    @contextmanager
    def _queue(self) -> Iterator[None]:
        """Enters the card's queue. What comes next may read scales whose choice was deferred, so that goes first."""
        with self._card.queue():
            choice = self._deferred_choice
            if choice is not None:
                self._deferred_choice = None
                launch.choose_scales(choice)
            yield

    def upload(self, tile: Tile) -> Tile:
        with self._queue():
            return _moved(tile, lambda array, name, dtype: self._card.upload(array))

    def download(self, tile: Tile) -> Tile:
        with self._queue():
            on_host = _moved(tile, self._fetch)
            self._wait()
        return on_host

    def collect(self) -> Tally:
        if self._pending or self._card.is_copying:
            with self._queue():
                self._wait()
        tally = self._tally
        self._tally = Tally()
        return tally

    def measure(self, tile: Tile) -> None:
        with self._queue():
            self._pending.append(_PendingStatistics(launch.peaks(tile), compared_values=None))

    def choose_scales(self, x: Tile, scaling: Scaling, shared: Array | None) -> Scales:
        with self._queue():
            self._deferred_choice = launch.prepare_scales(x, scaling, shared)
        return self._deferred_choice.scales

    def search_scales(
        self, x: Tile, scales: Scales, scaling: Scaling, candidates: Candidates, importance: Array | None
    ) -> Scales:
        columns = x.shape[1]
        weights = 1 if importance is None else importance
        # The table is pinned, since a copy from other memory may wait for all that is queued before it.
        table = self._card.pinned(4 * (columns + len(candidates.offsets))).view(np.float32)
        table[:columns] = weights * np.float32(candidates.cost_gain)
        table[columns:].view(np.int32)[:] = candidates.offsets
        with self._queue():
            return launch.search_scales(x, scales, scaling, self._card.upload(table))

    def encode(self, x: Tile, scales: Scales, element: Format, compare: bool = True) -> QuantizedTile:
        choice = self._take_deferred_choice(x, scales, element)
        with self._queue():
            encoded = launch.encode(x, scales, element) if choice is None else launch.choose_and_encode(choice)
            if compare:
                self._compare(x, encoded)
        return encoded

    def decode(self, tile: Tile, format: Format, compare: bool = True) -> FloatTile:
        with self._queue():
            decoded, peaks = launch.decode(tile, format)
            self._pending.append(_PendingStatistics(peaks, compared_values=None))
            if compare:
                self._compare(tile, decoded)
        return decoded

    def compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        with self._queue():
            self._compare(reference, candidate, gain)

    def _take_deferred_choice(self, x: Tile, scales: Scales, element: Format) -> launch.ScaleChoice | None:
        """Returns the deferred choice, for the caller to make, if it is of these very scales for this very tile."""
        choice = self._deferred_choice
        if choice is None or choice.x is not x or choice.scales is not scales or choice.element != element:
            return None
        self._deferred_choice = None
        return choice

    def _compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        partial = launch.compare(reference, candidate, gain)
        self._pending.append(_PendingStatistics(partial, compared_values=math.prod(reference.shape)))

    def _fetch(self, tensor: Tensor, name: str, dtype: Any) -> Array:
        """Queues a copy to the host. The array that it returns is filled only after `_wait`."""
        array: Array = self.buffer(f"cuda.{name}", tensor.nbytes).view(dtype).reshape(tensor.shape)
        self._card.download(tensor, array)
        return array

    def _wait(self) -> None:
        """Waits for the stream. The tally's numbers come along, so that `collect` after `download` need not wait."""
        pending = self._pending
        self._pending = []
        arrays = [self._fetch(entry.partial, f"tally.{number}", np.float32) for number, entry in enumerate(pending)]
        self._card.wait()
        for entry, array in zip(pending, arrays, strict=True):
            if entry.compared_values is None:
                self._tally += Tally(peak=_peak(array))
            else:
                self._tally += Tally(errors=_error_sums(array, entry.compared_values))


def _moved(tile: Tile, move: Callable[[Any, str, Any], Any]) -> Tile:
    """Returns the tile with each array replaced by `move(array, a name for it, its dtype on the host)`."""
    if isinstance(tile, FloatTile):
        return FloatTile(move(tile.bits, "data", carrier(tile.format)), tile.format)
    # Small arrays go first: a copy from memory that is not pinned may wait for all that is queued before it.
    scales = tile.scales
    scale_format = scales.values.format
    values = FloatTile(move(scales.values.bits, "scales", carrier(scale_format)), scale_format)
    zeros = None if scales.zeros is None else move(scales.zeros, "zeros", np.uint8)
    codes = move(tile.codes, "data", np.uint8)
    moved_scales = Scales(scales.block, values, zeros, scales.global_scale, scales.global_divides)
    return QuantizedTile(tile.element, tile.columns, codes, moved_scales)


def _peak(peaks: Array) -> float:
    """Returns the greatest of the patches' peaks, or infinity if one is NaN. As integers, NaN outranks any number."""
    peak = float(peaks.view(np.int32).max().view(np.float32))
    return peak if math.isfinite(peak) else math.inf


def _error_sums(fields: Array, count: int) -> ErrorSums:
    """Adds up the patches' statistics, which are as `launch.compare` returns them."""
    with np.errstate(invalid="ignore"):  # infinities of both signs: the caller reports them
        xx, xe, ee, _, _, clipped, flushed = fields.sum(1, dtype=np.float64).tolist()
        largest, steps = fields[3:5].max(1).tolist()
    return ErrorSums(count, xx, xe, ee, largest, steps, int(clipped), int(flushed))
