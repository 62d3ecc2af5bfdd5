"""Keeping what libraries print, such as their logs and bars, out of a command's own output."""

import io
import logging
import sys
from collections.abc import Generator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO


class _Sink(io.StringIO):
    """Discards what it is given, and remembers the stream that it stands in for."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def silenced(keep_own_log: bool) -> Generator[None]:
    """Drops all that is printed. With `keep_own_log`, qconvert's own log, as of a retry, still goes to stderr."""
    log = logging.getLogger("qconvert")
    handler = logging.StreamHandler(sys.stderr) if keep_own_log else logging.NullHandler()
    sink = _Sink(sys.stderr)
    log.addHandler(handler)
    try:
        with redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        log.removeHandler(handler)


@contextmanager
def audible() -> Generator[None]:
    """Lets stderr through inside `silenced`, for a library whose bars are the only sign of progress."""
    stream = sys.stderr.stream if isinstance(sys.stderr, _Sink) else sys.stderr
    with redirect_stderr(stream):
        yield
