"""One worker's share of a GPU: a stream of its own, and pinned host memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import CalledProcessError

import torch
from torch import Tensor
from triton.errors import TritonError

from qconvert.errors import ResourceError


class Card:
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        with self._current():
            self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
            # A blocking event sleeps, where waiting on the stream would spin on a core that could be reading.
            self._done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]

    def pinned(self, size: int) -> Tensor:
        with self._current():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    @contextmanager
    def queue(self) -> Iterator[None]:
        """Work started inside goes on this stream, and has finished on the way out."""
        with self._current(), torch.cuda.stream(self._stream):
            yield
            self._done.record(self._stream)
            self._done.synchronize()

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
