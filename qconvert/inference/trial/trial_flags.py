"""The flags of `--run`, checked before any work is done."""

import math
import os
import shutil
import sys
from dataclasses import dataclass

from qconvert.backends.select import checked_name
from qconvert.engines.registry import ENGINES, RUNNABLE
from qconvert.engines.serving.engine import ServingEngine
from qconvert.errors import InputError
from qconvert.inference.trial.process import attempt, brief
from qconvert.inputs.locate import Source, path_of

FIND_SECONDS = 60  # for a Python to say which packages it has


@dataclass(frozen=True)
class Trial:
    """The trial that was asked for."""

    engine: str
    python: str
    seconds: float | None  # None allows a time that grows with the checkpoint
    max_output_error: float | None
    trust_remote_code: bool
    tensor_parallel: int
    device: str
    threads: int | None
    version: str | None  # of the engine; None if its package does not say

    @property
    def has_loader(self) -> bool:
        """Whether the engine's loader can be asked by itself, with no GPU."""
        return isinstance(ENGINES[self.engine], ServingEngine)

    @property
    def has_tabled_version(self) -> bool:
        """Whether our tables are of this version of a serving engine, as far as that can be told."""
        engine = ENGINES[self.engine]
        if self.version is None or not isinstance(engine, ServingEngine):
            return True
        return self.version.split(".")[:2] == engine.known.version.split(".")

    @property
    def needs_outputs(self) -> bool:
        """Whether the flags ask for what only a run on a real device gives."""
        return self.max_output_error is not None or self.device.startswith("cuda")

    @property
    def title(self) -> str:
        """The engine's name in a sentence."""
        return ENGINES[self.engine].title


def trial_of(
    engine: str | None,
    python: Source | None,
    seconds: float | None,
    max_output_error: float | None,
    trust_remote_code: bool,
    tensor_parallel: int,
    device: str,
    threads: int | None,
) -> Trial | None:
    """Returns the trial that these flags ask for, if any. Raises InputError for a bad flag or an absent engine."""
    if engine is None:
        flags = {"--engine-python": python, "--run-timeout": seconds, "--max-output-error": max_output_error}
        for flag, value in flags.items():
            if value is not None:
                raise InputError(f"{flag} needs --run.")
        return None
    if engine not in RUNNABLE:
        raise InputError(f"--run is {engine!r}. Choose from {', '.join(RUNNABLE)}.")
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"--run-timeout is {seconds}. Give a positive number of seconds.")
    if max_output_error is not None and not 0 <= max_output_error < math.inf:
        raise InputError(f"--max-output-error is {max_output_error}. Give a finite number that is not negative.")
    program = _program(python)
    version = _require_engine(engine, program)
    return Trial(
        engine=engine,
        python=program,
        seconds=seconds,
        max_output_error=max_output_error,
        trust_remote_code=trust_remote_code,
        tensor_parallel=tensor_parallel,
        device=checked_name(device, threads).replace("reference", "cpu"),
        threads=threads,
        version=version,
    )


def _program(python: Source | None) -> str:
    """Returns the full path of the engine's Python, which by default is ours."""
    program = sys.executable if python is None else shutil.which(path_of(python))
    if program is None:
        raise InputError(f"--engine-python {python} is not a program. Name a Python, such as VENV/bin/python.")
    return os.path.abspath(program)  # not resolved: a venv's Python is a link to another


def _require_engine(engine: str, python: str) -> str | None:
    """Returns the engine's version. Raises InputError unless this program is a Python that has its packages."""
    job = {"runner": str(ENGINES[engine].runner), "task": "find"}
    search = attempt(python, job, FIND_SECONDS, environment={})
    if "absent" not in search.result:
        last_words = f" ({brief(search.log[-1])})" if search.log else ""
        raise InputError(f"--engine-python {python} does not work as Python 3.10 or later{last_words}. Name a Python.")
    absent = search.result["absent"]
    if absent:
        raise InputError(
            f"--run {engine} needs {absent[0]}, which {python} does not have. "
            "Install it there, or name the engine's own Python with --engine-python."
        )
    version: str | None = search.result.get("version")
    return version
