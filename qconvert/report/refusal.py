"""A run that ends in an exception: its exit status, its message, and the record that reports show of it."""

import re

from qconvert.errors import InputError, QconvertError
from qconvert.io.json_documents import Json
from qconvert.report import SCHEMA_VERSION

BAD_INPUT = 2
FAILURE = 3
INTERRUPTED = 130
_QUERY = re.compile(r"""((?:https?://|url: /)[^\s'"?]*)\?[^\s'"]*""")


def unsigned(text: str) -> str:
    """Drops the query from each URL in a text. A download's query is a signature, which lets anyone fetch the file."""
    return _QUERY.sub(r"\1?...", text)


def explain(error: BaseException) -> tuple[int, str]:
    """Returns the exit status and the message for an exception."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "interrupted. A conversion resumes if the same command is run again."
    if isinstance(error, QconvertError):
        status = BAD_INPUT if isinstance(error, InputError) else FAILURE
        return status, unsigned(f"error: {error}")
    if isinstance(error, MemoryError):
        return FAILURE, "error: out of memory. Try fewer --threads."
    kind = type(error).__name__
    if kind == "error":  # as the exceptions of re, struct and zlib are called
        kind = f"{type(error).__module__}.{kind}"
    return FAILURE, unsigned(f"unexpected error: {kind}: {error}. Run again with --debug, and report it.")


def refusal_record(command: str, status: int, message: str, seconds: float) -> Json:
    """Returns the record of a run that stopped, which has an `error` and no results."""
    return {
        "schema_version": SCHEMA_VERSION,
        "command": command,
        "passed": False,
        "error": {"status": status, "message": message},
        "summary": {},
        "findings": [],
        "notes": [],
        "loads": [],
        "run": {"seconds": round(seconds, 3)},
        "tensors": [],
    }
