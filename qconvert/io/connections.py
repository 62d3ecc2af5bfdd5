"""A pool of threads that wait on the network."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple, Self, TypeVar

R = TypeVar("R")


class _Call(NamedTuple):
    future: Future[Any]
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Connections:
    """A thread pool whose threads nobody waits for, so that a stalled server cannot delay Ctrl-C.

    Use it in a `with` block. Calls that have not begun when the block ends are never made.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._closed = False
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()  # None tells one thread to end

    def __enter__(self) -> Self:
        for _ in range(self._count):
            threading.Thread(target=self._work, name="qconvert-download", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed = True
        for _ in range(self._count):
            self._calls.put(None)

    def submit(self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        """Queues a call, and returns the future of its result."""
        future: Future[R] = Future()
        self._calls.put(_Call(future, function, arguments))
        return future

    def _work(self) -> None:
        while True:
            call = self._calls.get()
            if call is None or self._closed:
                return
            try:
                call.future.set_result(call.function(*call.arguments))
            except Exception as error:
                call.future.set_exception(error)
