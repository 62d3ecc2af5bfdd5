"""Keeping the libraries' logs, warnings and progress bars off the screen while they run a model."""

import io
import logging
import sys
import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import ParamSpec, TextIO, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class _Muted(io.TextIOBase):
    """Stands in for a stream. A library that is imported meanwhile may keep it for its logs, so it can be unmuted."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.is_muted = True

    def write(self, text: str) -> int:
        if self.is_muted or self.stream.closed:
            return len(text)
        return self.stream.write(text)


@contextmanager
def silenced() -> Generator[None]:
    """What matters in those logs, such as a missing tensor, reaches the user as one of our own errors."""
    stdout = _Muted(sys.stdout)
    stderr = _Muted(sys.stderr)
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # a handler keeps the stream that it was made with
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)
        stdout.is_muted = False
        stderr.is_muted = False


def audible(callback: Callable[P, R]) -> Callable[P, R]:
    """The callback, printing to the streams of this moment even when it is called within `silenced`."""
    stdout = sys.stdout
    stderr = sys.stderr

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            return callback(*args, **kwargs)

    return call
