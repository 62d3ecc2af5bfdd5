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
    """A stream on the GPU with this index. Any failure of CUDA's in it is raised as a `ResourceError`."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        # Torch does not know that these are in use, and would lend a dropped one's pinned memory to another worker.
        self._copying: list[Array] = []
        with self._current():
            self._stream = torch.cuda.Stream(self.device)
            # A blocking event sleeps, where waiting on the stream would spin on a core that could be reading.
            self._done = torch.cuda.Event(blocking=True)

    def pinned(self, size: int) -> Bytes:
        """Allocates page-locked memory on the host, which the GPU copies from and to by itself."""
        with self._current():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    @contextmanager
    def queue(self) -> Iterator[None]:
        """Work started inside goes on this stream. `upload`, `download` and `wait` are for use there."""
        with self._current(), torch.cuda.stream(self._stream):
            yield

    def upload(self, array: Array) -> Tensor:
        """Queues a copy to the GPU. CUDA knows pinned memory by its address. Any other is slower, and as right."""
        array = np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED", "WRITEABLE"])
        return self._on_host(array).to(self.device, non_blocking=True, copy=True)

    def download(self, tensor: Tensor, array: Array) -> None:
        """Queues a copy into the array, which is filled only after `wait`."""
        self._on_host(array).copy_(tensor, non_blocking=True)

    @property
    def is_copying(self) -> bool:
        return bool(self._copying)

    def wait(self) -> None:
        """Sleeps until all that was queued has run."""
        self._done.record(self._stream)
        self._done.synchronize()
        self._copying.clear()

    def _on_host(self, array: Array) -> Tensor:
        """Returns a tensor that shares the array's memory, and keeps the array alive until `wait`.

        Torch does little with wide unsigned integers, so bit patterns cross as signed ones.
        """
        self._copying.append(array)
        dtype = "u1" if array.itemsize == 1 else f"i{array.itemsize}"
        # The array is flattened first, since NumPy leaves any stride on an axis of length 1, and torch refuses some.
        flat = array.reshape(-1).view(dtype)
        return torch.from_numpy(flat.reshape(array.shape))

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes this GPU the thread's current one, where Triton launches. Every new thread starts on device 0."""
        try:
            with torch.cuda.device(self.device):
                yield
        except (RuntimeError, TritonError, CalledProcessError) as error:  # the last is Triton's C compiler
            raise ResourceError(f"{self.device} failed: {first_line(error)}. Run again with --device cpu.") from error


def first_line(error: BaseException) -> str:
    """Returns an error's first line, without its full stop. CUDA's errors go on for a paragraph about debugging."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")
