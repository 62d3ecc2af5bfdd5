"""Following the progress of Ray tasks from the driver."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from qconvert.runtime.pool import Advance


class ProgressActor:
    """Holds the bytes done by each task. A retried task counts from nothing, so the actor keeps the most."""

    def __init__(self) -> None:
        self.sizes_done: dict[int, int] = {}

    def note(self, task_number: int, size_done: int) -> None:
        self.sizes_done[task_number] = max(size_done, self.sizes_done.get(task_number, 0))

    def read(self) -> dict[int, int]:
        return self.sizes_done


class TaskProgress:
    """Passes what tasks tell the actor on to `advance`. If the actor's node is lost, it goes on by whole tasks."""

    def __init__(self, ray: Any, actor: Any, sizes: Sequence[int], advance: Advance) -> None:
        self.actor = actor
        self._ray = ray
        self._sizes = sizes
        self._advance = advance
        self._sizes_done = [0] * len(sizes)
        self._total_shown = 0
        self._pending_read: Any = None

    def finish(self, task_number: int) -> None:
        """Counts all of a task's work as done."""
        self._sizes_done[task_number] = self._sizes[task_number]

    def update(self) -> None:
        """Reports whatever has been done since the last call. It never waits for the actor."""
        self._poll_actor()
        total = sum(min(done, size) for done, size in zip(self._sizes_done, self._sizes, strict=True))
        if total > self._total_shown:
            self._advance(total - self._total_shown)
            self._total_shown = total

    def _poll_actor(self) -> None:
        """Takes the actor's answer to the last question, if it has come, and then asks again."""
        if self._pending_read is not None:
            ready, _ = self._ray.wait([self._pending_read], timeout=0)
            if not ready:
                return
            with suppress(self._ray.exceptions.RayError):
                for task_number, size_done in self._ray.get(self._pending_read).items():
                    self._sizes_done[task_number] = max(self._sizes_done[task_number], size_done)
        self._pending_read = self.actor.read.remote()
