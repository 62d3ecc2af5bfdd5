"""Progress through a run of a model."""

from collections.abc import Callable
from dataclasses import dataclass

# Takes the work in all and the work that is done already. Returns what counts further work, if progress is shown.
StartProgress = Callable[[int, int], Callable[[int], None] | None]


@dataclass
class Steps:
    """Counts some work that comes in equal steps, such as layers or sampled tokens."""

    advance: Callable[[int], None] | None
    work: int  # in the unit of `advance`
    count: int  # of the steps
    done: int = 0

    def add(self, steps: int = 1) -> None:
        """Counts so many more steps as done, up to `count` in all."""
        work_before = self.work * self.done // max(self.count, 1)
        self.done = min(self.done + steps, self.count)
        if self.advance:
            self.advance(self.work * self.done // max(self.count, 1) - work_before)

    def finish(self) -> None:
        self.add(self.count)
