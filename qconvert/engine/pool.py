"""Worker threads, each with a backend of its own."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

from qconvert.backends.base import Backend
from qconvert.backends.select import Device

T = TypeVar("T")
R = TypeVar("R")


class Pool:
    def __init__(self, device: Device, advance: Callable[[int], None] | None = None) -> None:
        self.backends = [device.backend(worker) for worker in range(device.threads)]
        self.tile_values = self.backends[0].tile_values
        self._threads = ThreadPoolExecutor(device.threads, "qconvert")
        self._advance, self._lock = advance, threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown()

    def advance(self, size: int) -> None:
        """Count bytes of work as done."""
        if self._advance:
            with self._lock:
                self._advance(size)

    def map(self, function: Callable[[Backend, T], R], items: Sequence[T]) -> list[R]:
        """Results in order. Of several failures the earliest item's is raised, whichever thread met it first."""
        results: list[Any] = [None] * len(items)
        numbers, stop = iter(range(len(items))), threading.Event()
        failures: dict[int, Exception] = {}

        def work(backend: Backend) -> None:
            while not stop.is_set():
                with self._lock:
                    number = next(numbers, None)
                if number is None:
                    return
                try:
                    results[number] = function(backend, items[number])
                except Exception as error:
                    failures[number] = error
                    stop.set()

        running = []
        try:
            for backend in self.backends[: len(items)]:
                running.append(self._threads.submit(work, backend))
            for future in running:
                future.result()
        finally:
            stop.set()  # after an interrupt, no worker may outlive the files that it uses
            wait(running)
        if failures:
            raise failures[min(failures)]
        return results
