"""The CUDA backend. A tile goes up once, and each step queues a kernel; only `download` and `collect` wait.

A worker does not overlap its own copies with its own compute. Several workers, each on its own stream, overlap
one another's, and their reads and writes too.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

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


class CudaBackend(Backend):
    """Its tiles hold device tensors where the host's hold arrays."""

    tile_values = 1 << 24  # Python's share of a tile is the same at any size, and workers take turns at it
    takes_biases = False
    is_remote = True

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card, self._tally = card, Tally()
        self._unread: list[tuple[Tensor, int]] = []  # peaks, with 0; or error sums, with how many values they cover
        self._choice: launch.ScaleChoice | None = None  # put off, in case `encode` can make it in the same pass

    def _allocate(self, size: int) -> Bytes:
        return self._card.pinned(size)

    @contextmanager
    def _queue(self) -> Iterator[None]:
        """Whatever comes next may read the scales that were put off, so they go first."""
        with self._card.queue():
            if choice := self._choice:
                self._choice = None
                launch.choose_scales(choice)
            yield

    def upload(self, tile: Tile) -> Tile:
        with self._queue():
            return _moved(tile, lambda array, *_: self._card.upload(array))

    def download(self, tile: Tile) -> Tile:
        with self._queue():
            tile = _moved(tile, self._fetch)
            self._wait()
        return tile

    def collect(self) -> Tally:
        if self._unread or self._card.is_copying:
            with self._queue():
                self._wait()
        tally, self._tally = self._tally, Tally()
        return tally

    def measure(self, tile: Tile) -> None:
        with self._queue():
            self._unread.append((launch.peaks(tile), 0))

    def choose_scales(self, x: Tile, scaling: Scaling, shared: Array | None) -> Scales:
        with self._queue():
            self._choice = launch.prepare_scales(x, scaling, shared)
        return self._choice.scales

    def search_scales(
        self, x: Tile, scales: Scales, scaling: Scaling, candidates: Candidates, importance: Array | None
    ) -> Scales:
        # Pinned, since a copy from other memory may wait for all that is queued before it.
        table = self._card.pinned(4 * (x.shape[1] + len(candidates.offsets))).view(np.float32)
        table[: x.shape[1]] = (1 if importance is None else importance) * np.float32(candidates.cost_gain)
        table[x.shape[1] :].view(np.int32)[:] = candidates.offsets
        with self._queue():
            return launch.search_scales(x, scales, scaling, self._card.upload(table))

    def encode(self, x: Tile, scales: Scales, element: Format, compare: bool = True) -> QuantizedTile:
        fused = None
        if (choice := self._choice) and choice.x is x and choice.scales is scales and choice.element == element:
            fused, self._choice = choice, None
        with self._queue():
            encoded = launch.choose_and_encode(fused) if fused else launch.encode(x, scales, element)
            if compare:
                self._compare(x, encoded)
        return encoded

    def decode(self, tile: Tile, format: Format, compare: bool = True) -> FloatTile:
        with self._queue():
            decoded, peaks = launch.decode(tile, format)
            self._unread.append((peaks, 0))
            if compare:
                self._compare(tile, decoded)
        return decoded

    def compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        with self._queue():
            self._compare(reference, candidate, gain)

    def _compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        self._unread.append((launch.compare(reference, candidate, gain), math.prod(reference.shape)))

    def _fetch(self, tensor: Tensor, slot: str, dtype: Any) -> Array:
        """The array is filled only after `_wait`."""
        array: Array = self.buffer(f"cuda.{slot}", tensor.nbytes).view(dtype).reshape(tensor.shape)
        self._card.download(tensor, array)
        return array

    def _wait(self) -> None:
        """The tally's numbers come along, so that `collect` after `download` has nothing to wait for."""
        unread, self._unread = self._unread, []
        found = [self._fetch(tensor, f"tally.{place}", np.float32) for place, (tensor, _) in enumerate(unread)]
        self._card.wait()
        for numbers, (_, count) in zip(found, unread, strict=True):
            self._tally += Tally(_error_sums(numbers, count)) if count else Tally(peak=_peak(numbers))


def _moved(tile: Tile, move: Callable[[Any, str, Any], Any]) -> Tile:
    """`move` takes each array, a name for it, and its dtype on the host."""
    if isinstance(tile, FloatTile):
        return FloatTile(move(tile.bits, "data", carrier(tile.format)), tile.format)
    # Small arrays go first: a copy from memory that is not pinned may wait for all that is queued before it.
    held, format = tile.scales, tile.scales.values.format
    values = FloatTile(move(held.values.bits, "scales", carrier(format)), format)
    zeros = None if held.zeros is None else move(held.zeros, "zeros", np.uint8)
    scales = Scales(held.block, values, zeros, held.global_scale, held.global_divides)
    return QuantizedTile(tile.element, tile.columns, move(tile.codes, "data", np.uint8), scales)


def _peak(peaks: Array) -> float:
    peak = float(peaks.view(np.int32).max().view(np.float32))
    return peak if math.isfinite(peak) else math.inf


def _error_sums(fields: Array, count: int) -> ErrorSums:
    with np.errstate(invalid="ignore"):  # infinities of both signs: the caller reports them
        xx, xe, ee, _, _, clipped, flushed = fields.sum(1, dtype=np.float64).tolist()
        largest, steps = fields[3:5].max(1).tolist()
    return ErrorSums(count, xx, xe, ee, largest, steps, int(clipped), int(flushed))
