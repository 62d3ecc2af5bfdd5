"""Progress on stderr: a bar in a terminal, and a plain line now and then in a log."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import Any

from qconvert.report import wording

LINE_SECONDS = 10
Update = Callable[[int, int], None]


@contextmanager
def progress_of(command: str) -> Generator[Update]:
    """Nothing shows before the first update, so a command that only reads headers shows none."""
    with ExitStack() as stack:
        if sys.stderr.isatty():
            yield _bar(command, stack)
        else:
            os.environ.setdefault("TQDM_DISABLE", "1")  # the libraries' own bars
            yield _lines(command)


def _bar(command: str, stack: ExitStack) -> Update:
    bar: Any = None
    stream = sys.stderr

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            from tqdm import tqdm

            tqdm.set_lock(threading.RLock())  # its own would import multiprocessing
            unit = "tok" if command == "calibrate" else "B"
            options: dict[str, Any] = {"unit_scale": True, "leave": False, "dynamic_ncols": True, "file": stream}
            bar = stack.enter_context(tqdm(None, command, total, initial=done, unit=unit, **options))
        if done < bar.n:  # a new phase, as after GPTQ's pass
            bar.reset(total)
        bar.total = total
        bar.update(done - bar.n)

    return update


def _lines(command: str) -> Update:
    started, stream = time.monotonic(), sys.stderr
    last, shown = started, -1

    def update(done: int, total: int) -> None:
        nonlocal last, shown
        if (now := time.monotonic()) - last >= LINE_SECONDS or (done == total and shown != done):
            whole = f"{total:,} tokens" if command == "calibrate" else wording.size(total)
            share = 100 * done // total if total else 100
            print(f"{command}: {share}% of {whole}, after {now - started:.0f} s", file=stream, flush=True)
            last, shown = now, done

    return update
