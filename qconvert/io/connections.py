"""Threads that wait on the network."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Self, TypeVar

R = TypeVar("R")


class Connections:
    """Like a ThreadPoolExecutor, except that nobody waits for its threads, so a stalled server cannot delay Ctrl-C."""

    def __init__(self, count: int) -> None:
        self._count, self._closed = count, False
        self._calls = SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]()

    def __enter__(self) -> Self:
        for _ in range(self._count):
            threading.Thread(target=self._work, name="qconvert-download", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        for _thread in range(self._count):
            self._calls.put(None)

    def submit(self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        future = Future[R]()
        self._calls.put((future, function, arguments))
        return future

    def _work(self) -> None:
        while (call := self._calls.get()) and not self._closed:
            future, function, arguments = call
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
