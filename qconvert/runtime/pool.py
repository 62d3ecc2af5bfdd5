"""Worker threads, each with its own backend.

Work nests: an item, such as a shard, may map over further items, such as its tiles. A worker does those itself, and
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
Advance = Callable[[int], None]  # is told how many more bytes of work are done


@dataclass(eq=False)
class _MapCall:
    """The state of one call of `Pool.map`."""

    function: Callable[[Backend, Any], Any]
    items: Sequence[Any]
    results: list[Any]
    limit: int  # items from this one on are not wanted: an earlier one has failed, or the caller has left
    parent: "tuple[_MapCall, int] | None"  # the outer call, and the number of its item that made this one
    failures: dict[int, BaseException] = field(default_factory=dict)  # by item number
    started: int = 0
    running: int = 0

    def wants(self, number: int) -> bool:
        """Whether this item's result is still needed, here and by every outer call."""
        if number >= self.limit:
            return False
        if self.parent is None:
            return True
        outer_call, outer_number = self.parent
        return outer_call.wants(outer_number)

    @property
    def is_open(self) -> bool:
        """Whether a worker may start another of its items."""
        return self.wants(self.started)


class Pool:
    """The threads of one device. They run from the start of a `with` block until its end."""

    def __init__(self, device: Device, advance: Advance | None = None) -> None:
        self.tilings: dict[Hashable, list[Any]] = {}  # how passes have cut and recorded each form of weight
        self._device = device
        self._advance = advance
        self._advance_lock = threading.Lock()
        self._lock = threading.Lock()
        self._work_added = threading.Condition(self._lock)
        self._work_settled = threading.Condition(self._lock)
        self._worker = threading.local()  # a worker's `backend`, and the `item` that it is running
        self._backends: list[Backend] = []
        self._threads: list[threading.Thread] = []
        self._calls: list[_MapCall] = []
        self._closed = False

    def __enter__(self) -> Self:
        self._backends = [self._device.backend(worker) for worker in range(self._device.threads)]
        for backend in self._backends:
            thread = threading.Thread(target=self._serve, name="qconvert", args=(backend,), daemon=True)
            thread.start()
            self._threads.append(thread)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            self._work_added.notify_all()
        for thread in self._threads:
            thread.join()

    @property
    def backend(self) -> Backend:
        """The calling worker's backend. The pool's owner borrows one, since all are idle between its calls of `map`."""
        return getattr(self._worker, "backend", self._backends[0])

    def advance(self, size: int) -> None:
        """Counts `size` bytes of work as done."""
        if self._advance and size:
            with self._advance_lock:
                self._advance(size)

    def map(self, function: Callable[[Backend, T], R], items: Sequence[T]) -> list[R]:
        """Calls the function on the workers, with a backend and each item, and returns the results in order.

        Of several failures the earliest item's is raised, whichever thread met it first.
        """
        assert self._threads, "a pool works only inside its `with` block"
        parent = getattr(self._worker, "item", None)
        call = _MapCall(function, items, results=[None] * len(items), limit=len(items), parent=parent)
        try:
            with self._lock:
                self._calls.append(call)
                self._work_added.notify(len(items))
            if parent:
                self._work_on(call)
            with self._lock:
                self._work_settled.wait_for(lambda: not (call.is_open or call.running))
        finally:
            with self._lock:  # after an interrupt, no worker may outlive the files that it uses
                call.limit = 0
                self._work_settled.wait_for(lambda: not call.running)
                self._calls = [other for other in self._calls if other is not call]
        if call.failures:
            raise call.failures[min(call.failures)]
        if call.started < len(items):
            raise CancelledError
        return call.results

    def _serve(self, backend: Backend) -> None:
        """Runs one worker until the pool closes. It prefers an outermost call, and then the one with fewest workers."""
        self._worker.backend = backend
        while True:
            with self._lock:
                self._work_added.wait_for(lambda: self._closed or any(call.is_open for call in self._calls))
                if self._closed:
                    return
                open_calls = (call for call in self._calls if call.is_open)
                chosen = min(open_calls, key=lambda call: (call.parent is not None, call.running))
            self._work_on(chosen)

    def _work_on(self, call: _MapCall) -> None:
        """Runs the call's items on this thread until none is left to start."""
        while (number := self._start_item(call)) is not None:
            self._worker.item = (call, number)
            try:
                call.results[number] = call.function(self.backend, call.items[number])
            except BaseException as error:
                with self._lock:
                    call.failures[number] = error
                    call.limit = min(call.limit, number)
            with self._lock:
                call.running -= 1
        self._worker.item = call.parent

    def _start_item(self, call: _MapCall) -> int | None:
        """Claims the call's next item and returns its number. With none left, the last worker wakes the caller."""
        with self._lock:
            if not call.is_open:
                if not call.running:
                    self._work_settled.notify_all()
                return None
            number = call.started
            call.started += 1
            call.running += 1
            return number
