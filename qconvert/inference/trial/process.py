"""One job in an engine's Python: a process group of its own, with a time limit, that never outlives us."""

import json
import os
import re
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
GRACE = 2.0  # seconds for an engine's helpers to give back their shared memory
_RAISED = re.compile(r"\b\w*(?:Error|Exception)(?:: .*|$)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Attempt:
    result: Json  # as far as the child got; empty if it never ran
    outputs: NDArray[np.float32] | None
    status: int | None  # None if the time ran out
    log: list[str]  # the end of what it printed
    raised: list[str]  # the exceptions that its log shows; in an engine of many processes, the cause is among them

    @property
    def done(self) -> bool:
        return self.result.get("stage") == "done"

    def first_raised(self, *kinds: str) -> str | None:
        return next((error for error in self.raised if error.startswith(kinds)), None)

    @property
    def unexplained(self) -> bool:
        """Whether the engine raised an error that might as well be the machine's."""
        return "error" in self.result and not self.result.get("missing")


def attempt(python: str, job: Json, seconds: float, environment: Mapping[str, str]) -> Attempt:
    with TemporaryDirectory(prefix="qconvert-run-") as name:
        folder = Path(name)
        (folder / "scratch").mkdir()
        (folder / "job.json").write_text(json.dumps(job | {"scratch": str(folder / "scratch")}))
        # As if its venv were active: engines start the compilers that were installed beside them.
        path = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)])
        with (folder / "log").open("wb") as log:
            try:
                process = subprocess.Popen(
                    [python, CHILD, folder],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **environment},
                    start_new_session=True,
                )
            except OSError as error:
                raise InputError(f"--engine-python {python} cannot be run: {error.strerror}. Name a Python.") from None
        with process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                end_group(process, GRACE)
        result = json.loads((folder / "result.json").read_text()) if (folder / "result.json").exists() else {}
        outputs = np.load(folder / "outputs.npy") if "finite" in result else None
        return Attempt(result, outputs, status, *_read_log(folder / "log"))


def _read_log(path: Path) -> tuple[list[str], list[str]]:
    lines, raised, in_traceback = deque[str](maxlen=LOG_LINES), list[str](), False
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            lines.append(_COLOUR.sub("", line).rstrip()[:1000])
            # A traceback that is logged as a warning did not stop the engine.
            in_traceback |= "Traceback (most recent call last)" in line and "WARNING" not in line
            if in_traceback and (found := _RAISED.search(lines[-1])):
                raised.append(found[0])
                in_traceback = False
    return [line for line in lines if line], raised
