"""One job in an engine's Python: a process group of its own, with a time limit, that never outlives us."""

import json
import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.io.system import end_group

CHILD = Path(__file__).with_name("child.py")
LOG_LINES = 200
LINE_LENGTH = 1000  # the most characters that are kept of one
GRACE = 2.0  # seconds for an engine's helpers to give back their shared memory
_RAISED = re.compile(r"\b\w*(?:Error|Exception)(?:: .*|$)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Attempt:
    """What came of one job."""

    result: Json  # as far as the child got; empty if it never ran
    outputs: NDArray[np.float32] | None
    status: int | None  # the exit status; None if the time ran out
    seconds: float  # the time that it was allowed
    log: list[str]  # the end of what it printed
    raised: list[str]  # the exceptions that its log shows; in an engine of many processes, the cause is among them

    @property
    def done(self) -> bool:
        return self.result.get("stage") == "done"

    @property
    def started(self) -> bool:
        """Whether the engine was imported, and found a device."""
        return self.result.get("stage") not in (None, "start")

    @property
    def is_of_loader(self) -> bool:
        """Whether only the engine's loader ran, without a GPU and without the checkpoint's values."""
        return "capability" in self.result

    @property
    def timed_out(self) -> bool:
        return self.status is None

    @property
    def unexplained(self) -> bool:
        """Whether the engine raised an error that might as well be the machine's."""
        return "error" in self.result and not self.result.get("missing") and not self.is_of_loader

    @property
    def cause(self) -> str:
        """Why it did not finish, in a few words."""
        if self.status is None:
            return f"stopped after {self.seconds:g} s"
        if self.status < 0:
            ending = f"signal {-self.status}, {signal.strsignal(-self.status)}"
        else:
            ending = f"exit status {self.status}"
        last = brief(self.result.get("error", ending))
        first = brief(self.raised[0]) if self.raised else ""
        # An engine of many processes raises only that one of them failed.
        return last if first[:80] in last else f"{last[:200]}, after {first}"

    def first_raised(self, *kinds: str) -> str | None:
        """Returns the first exception in its log that is of one of these classes, with its message."""
        return next((error for error in self.raised if error.startswith(kinds)), None)


def brief(text: str) -> str:
    """Returns an engine's message as one short line, to be quoted in ours."""
    return " ".join(text.split())[:400].rstrip(".")


def attempt(python: str, job: Json, seconds: float, environment: Mapping[str, str]) -> Attempt:
    """Has `child.py` do a job in this Python, with these further variables, and returns how far it got."""
    with TemporaryDirectory(prefix="qconvert-run-") as name:
        folder = Path(name)
        scratch = folder / "scratch"
        scratch.mkdir()
        (folder / "job.json").write_text(json.dumps(job | {"scratch": str(scratch), "log": str(folder / "log")}))
        with _start(python, folder, environment) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                end_group(process, GRACE)
        result_file = folder / "result.json"
        result = json.loads(result_file.read_text()) if result_file.exists() else {}
        outputs = np.load(folder / "outputs.npy") if "finite" in result else None
        log, raised = _read_log(folder / "log")
        return Attempt(result=result, outputs=outputs, status=status, seconds=seconds, log=log, raised=raised)


def _start(python: str, folder: Path, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    # As if its venv were active: engines start the compilers that were installed beside them.
    path = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)])
    with (folder / "log").open("wb") as log:
        try:
            return subprocess.Popen(
                [python, CHILD, folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **environment},
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"--engine-python {python} cannot be run: {error.strerror}. Name a Python.") from None


def _read_log(path: Path) -> tuple[list[str], list[str]]:
    """Returns the last lines of a log, and the exception that ends each of its tracebacks."""
    last_lines: deque[str] = deque(maxlen=LOG_LINES)
    raised = []
    in_traceback = False
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            plain = _COLOUR.sub("", line).rstrip()[:LINE_LENGTH]
            last_lines.append(plain)
            # A traceback that is logged as a warning did not stop the engine.
            if "Traceback (most recent call last)" in line and "WARNING" not in line:
                in_traceback = True
            exception = _RAISED.search(plain) if in_traceback else None
            if exception:
                raised.append(exception[0])
                in_traceback = False
    return [line for line in last_lines if line], raised
