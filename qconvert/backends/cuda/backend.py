"""The CUDA backend: each call queues its uploads, one kernel and its downloads, then waits once.

A worker does not overlap its own copies with its own compute. Several workers, each on its own stream, overlap
one another's, and their reads and writes too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.base import (
    Array,
    Backend,
    Bytes,
    ErrorSums,
    FloatTile,
    NonFiniteError,
    QuantizedTile,
    Tile,
    carrier,
    step_grid,
)
from qconvert.backends.cuda import launch
from qconvert.backends.cuda.card import Card
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import Scaling

# torch does little with wide unsigned integers, so bit patterns cross as signed ones.
_SIGNED: dict[Any, Any] = {np.dtype(np.uint16): np.int16, np.dtype(np.uint32): np.int32}


class CudaBackend(Backend):
    tile_values = 1 << 24  # Python's share of a tile is the same at any size, and workers take turns at it

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card = card
        self._sending: list[Array] = []  # kept alive until their copies are known to be over

    def _allocate(self, size: int) -> Bytes:
        return self._card.pinned(size).numpy()

    @contextmanager
    def _queue(self) -> Iterator[None]:
        with self._card.queue():
            yield
        self._sending.clear()

    def amax(self, tile: Tile) -> float:
        with self._queue():
            peaks = self._download("partial", launch.peaks(self._upload(tile)), np.float32)
        return _greatest(peaks)

    def encode(self, tile: Tile, scaling: Scaling, importance: Array | None = None) -> QuantizedTile:
        scheme, search = scaling.scheme, None
        with self._queue():
            if len(scaling.offsets) > 1:
                weights = np.ones(tile.shape[1], np.float32) if importance is None else importance.astype(np.float32)
                search = self._send(np.array(scaling.offsets, np.int32)), self._send(weights)
            target, partial = launch.encode(self._upload(tile), scaling, search)
            peaks = self._download("partial", partial, np.float32)
            codes = self._download("codes", target.operand.data, np.uint8)
            scales = self._download("scales", target.operand.scales, carrier(scaling.scale_format))
            zeros = self._download("zeros", target.operand.zeros, np.uint8) if scheme.zero_point else None
        if not np.isfinite(peaks).all():
            raise NonFiniteError
        return QuantizedTile(
            element=scheme.element,
            columns=tile.shape[1],
            codes=codes,
            block=scheme.block_shape(*tile.shape),
            scales=FloatTile(scales, scaling.scale_format),
            zeros=zeros,
            global_scale=scaling.global_scale,
            global_divides=scaling.global_divides,
        )

    def decode(self, tile: Tile, format: Format) -> FloatTile:
        with self._queue():
            out, partial = launch.decode(self._upload(tile), format)
            peaks = self._download("partial", partial, np.float32)
            bits = self._download("decoded", out, carrier(format))
        if not _greatest(peaks) < format.overflow:
            raise NonFiniteError
        return FloatTile(bits, format)

    def _compare(self, reference: Tile, candidate: Tile, gain: float) -> ErrorSums:
        with self._queue():
            partial = launch.compare(self._upload(reference), self._upload(candidate), step_grid(candidate), gain)
            fields = self._download("partial", partial, np.float32)
        with np.errstate(invalid="ignore"):  # infinities of both signs: the caller reports them
            xx, xe, ee, _, _, clipped, flushed = fields.sum(0, dtype=np.float64).tolist()
            largest, steps = fields[:, 3:5].max(0).tolist()
        return ErrorSums(
            reference.shape[0] * reference.shape[1], xx, xe, ee, largest, steps, int(clipped), int(flushed)
        )

    def _upload(self, tile: Tile) -> launch.Matrix:
        if isinstance(tile, FloatTile):
            return launch.dense(self._send(tile.bits), tile.format)
        # Small arrays go first: a copy from memory that is not pinned may wait for all that is queued before it.
        scales, zeros = self._upload(tile.scales), None if tile.zeros is None else self._send(tile.zeros)
        codes = self._send(tile.codes)
        return launch.coded(
            tile.element, tile.columns, codes, tile.block, scales, zeros, tile.global_scale, tile.global_divides
        )

    def _send(self, array: Array) -> Tensor:
        """CUDA knows pinned memory by its address. Any other is slower, and just as right."""
        flat = np.require(array, requirements=["C", "A", "W"]).reshape(-1)
        self._sending.append(flat)
        host = torch.from_numpy(flat.view(_SIGNED.get(flat.dtype, flat.dtype)))
        return host.to(self._card.device, non_blocking=True, copy=True).view(array.shape)

    def _download(self, slot: str, tensor: Tensor, dtype: Any) -> Array:
        """The array is filled only once the queue has been left."""
        host = self.buffer(f"cuda.{slot}", tensor.nbytes)
        torch.from_numpy(host).copy_(tensor.view(-1).view(torch.uint8), non_blocking=True)
        array: Array = host.view(dtype).reshape(tensor.shape)
        return array


def _greatest(peaks: Array) -> float:
    return float(peaks.view(np.int32).max().view(np.float32))
