"""The errors that qconvert raises, and `Finding`, which says what is wrong with a checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from qconvert.finding_codes import FindingCode, Severity


class QconvertError(Exception):
    """Base of every error that qconvert raises on purpose."""


class InputError(QconvertError):
    """Bad usage or bad input (exit status 2)."""


class ResourceError(QconvertError):
    """A disk, network or device failure (exit status 3)."""


@dataclass(frozen=True, slots=True, init=False)
class Finding:
    """One thing that is wrong with a checkpoint. Unless a severity is given, it has its code's usual one."""

    code: FindingCode
    subject: str  # the tensor or file
    problem: str
    effect: str  # what a loader will do with it
    mend: str  # what the user can do about it
    severity: Severity

    def __init__(
        self, code: FindingCode, subject: str, problem: str, effect: str, mend: str, severity: Severity | None = None
    ) -> None:
        object.__setattr__(self, "code", code)
        object.__setattr__(self, "subject", subject)
        object.__setattr__(self, "problem", problem)
        object.__setattr__(self, "effect", effect)
        object.__setattr__(self, "mend", mend)
        object.__setattr__(self, "severity", severity or code.facts.severity)

    def __str__(self) -> str:
        return f"{self.subject}: {self.problem}. {self.mend}."

    def to_json(self) -> dict[str, str]:
        """Returns the finding's entry in a record, which holds plain strings only."""
        return asdict(self) | {"code": self.code.value}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Returns the finding that `to_json` gave this entry for."""
        fields = dict(entry)
        fields["code"] = FindingCode(entry["code"])
        return cls(**fields)


class BrokenCheckpointError(InputError):
    """A checkpoint is too broken to read on. A conversion refuses it as bad input, and `verify` reports the finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
