"""stdout and stderr as the command line uses them: a log that cannot be written does not stop a job."""

import os
import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from qconvert.io.system import hold_standard_descriptors
from qconvert.report.refusal import unsigned

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class ForgivingStream:
    """A text stream that keeps its first failure in `failure`, and from then on discards what it is given."""

    def __init__(self, stream: TextIO, rewrite: Callable[[str], str] | None = None) -> None:
        self._stream = stream
        self._rewrite = rewrite
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, self._rewrite(text) if self._rewrite else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            if self.failure is None:
                self.failure = error
            # The stream now leads nowhere. Or else Python would try its buffer again on the way out, and exit with 120.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_streams() -> Generator[None]:
    """Makes stdout and stderr forgiving. On stderr, URLs lose their signatures, which would give access to a file."""
    hold_standard_descriptors()
    for name, descriptor in _DESCRIPTORS.items():
        if getattr(sys, name) is None:  # it was closed when Python started
            setattr(sys, name, os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False))
    stdout: Any = ForgivingStream(sys.stdout)
    stderr: Any = ForgivingStream(sys.stderr, rewrite=unsigned)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()
            stderr.flush()
