"""One worker's share of a GPU: a stream of its own, pinned host memory, and the copies between the two.

Every tensor is made and used on that one stream. So torch's allocator can hand a dropped tensor's memory to the next
tile at once: whatever still needs it is earlier in the queue.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError

import numpy as np
import torch
from torch import Tensor
from triton.errors import TritonError

from qconvert.backends.base import Array, Bytes
from qconvert.errors import ResourceError


class Card:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        # Torch does not know that these are in use, and would lend a dropped one's pinned memory to another worker.
        self._copying: list[Array] = []
        with self._current():
            self._stream = torch.cuda.Stream(self.device)
            # A blocking event sleeps, where waiting on the stream would spin on a core that could be reading.
            self._done = torch.cuda.Event(blocking=True)

    def pinned(self, size: int) -> Bytes:
        with self._current():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    @contextmanager
    def queue(self) -> Iterator[None]:
        """Work started inside goes on this stream. `upload`, `download` and `wait` are for use there."""
        with self._current(), torch.cuda.stream(self._stream):
            yield

    def upload(self, array: Array) -> Tensor:
        """CUDA knows pinned memory by its address. Any other is slower, and just as right."""
        array = np.require(array, requirements=["C", "A", "W"])
        return self._on_host(array).to(self.device, non_blocking=True, copy=True)

    def download(self, tensor: Tensor, array: Array) -> None:
        self._on_host(array).copy_(tensor, non_blocking=True)

    @property
    def is_copying(self) -> bool:
        return bool(self._copying)

    def wait(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()
        self._copying.clear()

    def _on_host(self, array: Array) -> Tensor:
        """Torch does little with wide unsigned integers, so bit patterns cross as signed ones."""
        self._copying.append(array)
        # By way of one axis, since NumPy leaves any stride on an axis of length 1, and torch refuses some.
        flat = array.reshape(-1).view(np.uint8 if array.itemsize == 1 else f"i{array.itemsize}")
        return torch.from_numpy(flat.reshape(array.shape))

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Triton launches on the calling thread's current device, and every new thread starts on device 0."""
        try:
            with torch.cuda.device(self.device):
                yield
        except (RuntimeError, TritonError, CalledProcessError) as error:  # the last is Triton's C compiler
            raise ResourceError(f"{self.device} failed: {first_line(error)}. Run again with --device cpu.") from error


def first_line(error: BaseException) -> str:
    """CUDA's errors go on for a paragraph about debugging."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
