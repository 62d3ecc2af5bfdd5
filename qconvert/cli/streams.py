"""stdout and stderr as the command line uses them: a log that cannot be written does not stop a job."""

import os
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from qconvert.io.system import hold_standard_descriptors
from qconvert.report.refusal import unsigned


class Stream:
    """A text stream that notes its first failure, and from then on discards what it is given."""

    def __init__(self, stream: TextIO, rewrite: Callable[[str], str] = lambda text: text) -> None:
        self._stream, self._rewrite = stream, rewrite
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, self._rewrite(text))
        return len(text)

    def writelines(self, lines: list[str]) -> None:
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
            self.failure = self.failure or error
            # Or else Python would try its buffer again on the way out, and exit with 120.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def forgiving_streams() -> Generator[None]:
    hold_standard_descriptors()
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if getattr(sys, name) is None:  # it was closed when Python started
            setattr(sys, name, os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False))
    out: Any = Stream(sys.stdout)
    err: Any = Stream(sys.stderr, unsigned)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()
