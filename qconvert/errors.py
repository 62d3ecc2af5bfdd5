"""The closed set of errors, and findings: what is wrong with a checkpoint."""

from dataclasses import dataclass
from typing import Literal


class QconvertError(Exception):
    """Base of every error that qconvert raises on purpose."""


class InputError(QconvertError):
    """Bad usage or bad input (exit status 2)."""


class ResourceError(QconvertError):
    """A disk, network or device failure (exit status 3)."""


@dataclass(frozen=True, slots=True)
class Finding:
    code: str  # stable, for programs
    subject: str  # the tensor or file
    problem: str
    effect: str  # what a loader will do with it
    mend: str
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        return f"{self.subject}: {self.problem}. {self.mend}."


class BrokenCheckpointError(InputError):
    """Bad input to a conversion; to `verify`, the very finding that it is there to report."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
