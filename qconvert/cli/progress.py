"""Progress on stderr: a bar in a terminal, and a plain line now and then in a log."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from qconvert.report import wording

# A log gets a line at most so often, and one at the end.
LINE_SECONDS = 10


@contextmanager
def progress_of(command: str) -> Generator[Callable[[int, int], None]]:
    """Yields a function that takes the work done and the work in all, in bytes or, for `calibrate`, in tokens.

    Nothing shows before its first call, so a command that only reads headers shows no progress.
    """
    counts_tokens = command == "calibrate"
    with ExitStack() as stack:
        if sys.stderr.isatty():
            yield _Bar(command, counts_tokens, sys.stderr, stack).update
        else:
            os.environ.setdefault("TQDM_DISABLE", "1")  # the libraries' own bars
            now = time.monotonic()
            yield _LogLines(command, counts_tokens, sys.stderr, started=now, last_shown_at=now).update


@dataclass
class _Bar:
    """A bar that appears at the first update, and is cleared when `stack` closes."""

    command: str
    counts_tokens: bool
    stream: TextIO
    stack: ExitStack
    bar: Any = None

    def update(self, done: int, total: int) -> None:
        if self.bar is None:
            self.bar = self.stack.enter_context(self._new_bar(done, total))
        if done < self.bar.n:  # a new phase, as after a method's pass over the model
            self.bar.reset(total)
        self.bar.total = total
        self.bar.update(done - self.bar.n)

    def _new_bar(self, done: int, total: int) -> Any:
        from tqdm import tqdm

        tqdm.set_lock(threading.RLock())  # its own would import multiprocessing
        return tqdm(
            desc=self.command,
            total=total,
            initial=done,
            unit="tok" if self.counts_tokens else "B",
            unit_scale=True,
            leave=False,
            dynamic_ncols=True,
            file=self.stream,
        )


@dataclass
class _LogLines:
    """Progress for a log. The times are from `time.monotonic`."""

    command: str
    counts_tokens: bool
    stream: TextIO
    started: float
    last_shown_at: float
    last_shown_done: int | None = None

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        is_due = now - self.last_shown_at >= LINE_SECONDS
        has_just_finished = done == total and done != self.last_shown_done
        if not is_due and not has_just_finished:
            return
        whole = f"{total:,} tokens" if self.counts_tokens else wording.size(total)
        percent = 100 * done // total if total else 100
        seconds = now - self.started
        print(f"{self.command}: {percent}% of {whole}, after {seconds:.0f} s", file=self.stream, flush=True)
        self.last_shown_at = now
        self.last_shown_done = done
