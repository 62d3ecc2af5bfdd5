"""Worker threads, each with a backend of its own.

Work nests: an item, such as a shard, may map over items of its own, such as tiles. A worker does those itself, and
only one with nothing else to start helps another. So workers seldom write to one file, where they would take turns.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from qconvert.backends.base import Backend
from qconvert.backends.select import Device

T = TypeVar("T")
R = TypeVar("R")


@dataclass(eq=False)
class _Batch:
    """One call of `Pool.map`."""

    function: Callable[[Backend, Any], Any]
    items: Sequence[Any]
    results: list[Any]
    limit: int  # items from this one on are not wanted: an earlier one has failed, or the caller has left
    parent: "tuple[_Batch, int] | None"  # the item that made the call
    failures: dict[int, BaseException] = field(default_factory=dict)
    taken: int = 0
    busy: int = 0

    def wants(self, number: int) -> bool:
        return number < self.limit and (self.parent is None or self.parent[0].wants(self.parent[1]))

    @property
    def is_open(self) -> bool:
        return self.wants(self.taken)


class Pool:
    def __init__(self, device: Device, advance: Callable[[int], None] | None = None) -> None:
        self._backends = [device.backend(worker) for worker in range(device.threads)]
        self.tilings: dict[Hashable, list[Any]] = {}  # what passes have worked out for each form of weight
        self._advance, self._advancing = advance, threading.Lock()
        self._lock, self._own = threading.Lock(), threading.local()
        self._opened, self._settled = threading.Condition(self._lock), threading.Condition(self._lock)
        self._batches: list[_Batch] = []
        self._closed = False
        self._threads = [
            threading.Thread(None, self._serve, "qconvert", (backend,), daemon=True) for backend in self._backends
        ]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            self._opened.notify_all()
        for thread in self._threads:
            thread.join()

    @property
    def backend(self) -> Backend:
        """The calling worker's. The pool's owner borrows one, since all are idle between its calls of `map`."""
        return getattr(self._own, "backend", self._backends[0])

    def advance(self, size: int) -> None:
        """Count bytes of work as done."""
        if self._advance and size:
            with self._advancing:
                self._advance(size)

    def map(self, function: Callable[[Backend, T], R], items: Sequence[T]) -> list[R]:
        """Results in order. Of several failures the earliest item's is raised, whichever thread met it first."""
        batch = _Batch(function, items, [None] * len(items), len(items), getattr(self._own, "item", None))
        try:
            with self._lock:
                self._batches.append(batch)
                self._opened.notify(len(items))
            if batch.parent:
                self._work(batch)
            with self._lock:
                self._settled.wait_for(lambda: not (batch.is_open or batch.busy))
        finally:
            with self._lock:  # after an interrupt, no worker may outlive the files that it uses
                batch.limit = 0
                self._settled.wait_for(lambda: not batch.busy)
                self._batches = [other for other in self._batches if other is not batch]
        if batch.failures:
            raise batch.failures[min(batch.failures)]
        if batch.taken < len(items):
            raise CancelledError
        return batch.results

    def _serve(self, backend: Backend) -> None:
        self._own.backend = backend
        while True:
            with self._lock:
                self._opened.wait_for(lambda: self._closed or any(batch.is_open for batch in self._batches))
                if self._closed:
                    return
                waiting = (batch for batch in self._batches if batch.is_open)
                chosen = min(waiting, key=lambda batch: (batch.parent is not None, batch.busy))
            self._work(chosen)

    def _work(self, batch: _Batch) -> None:
        while True:
            with self._lock:
                if not batch.is_open:
                    if not batch.busy:
                        self._settled.notify_all()
                    break
                number, batch.taken, batch.busy = batch.taken, batch.taken + 1, batch.busy + 1
            self._own.item = batch, number
            try:
                batch.results[number] = batch.function(self.backend, batch.items[number])
            except BaseException as error:
                with self._lock:
                    batch.failures[number], batch.limit = error, min(batch.limit, number)
            with self._lock:
                batch.busy -= 1
        self._own.item = batch.parent
