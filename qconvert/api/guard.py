"""What surrounds the work of every verb: a check of its keywords, and a closed set of errors."""

import errno
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from typing import Any

from qconvert.errors import InputError, QconvertError, ResourceError
from qconvert.io.system import hold_standard_descriptors

_BAD_PATH = (errno.ENAMETOOLONG, errno.ELOOP)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def refuse_unknown(verb: str, options: Iterable[str], allowed: Any) -> None:
    """Raises TypeError for a keyword that the TypedDict `allowed` lacks, as Python would for a plain parameter."""
    unknown = set(options) - allowed.__optional_keys__
    if unknown:
        raise TypeError(f"{verb}() got an unexpected keyword argument {min(unknown)!r}")


@contextmanager
def guarded() -> Generator[None]:
    """Turns an OSError into one of the documented errors, so that a caller need catch no others."""
    try:
        hold_standard_descriptors()
        yield
    except OSError as error:
        raise _documented_error(error) from error


def _documented_error(error: OSError) -> QconvertError:
    message = f"{error.strerror or error}."
    if error.filename:
        message = f"{error.filename}: {message}"
    if error.errno in _BAD_PATH:
        return InputError(message)
    if error.errno in _NO_ROOM:
        message += " Make room and run the same command again: it resumes."
    return ResourceError(message)


@contextmanager
def advising(advice: str) -> Generator[None]:
    """Adds a sentence, if there is one, to any refusal of the input."""
    try:
        yield
    except InputError as error:
        if not advice:
            raise
        raise InputError(f"{error} {advice}") from None
