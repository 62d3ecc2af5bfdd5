"""What surrounds the work of every verb."""

import errno
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from typing import Any

from qconvert.errors import InputError, ResourceError
from qconvert.io.system import hold_standard_descriptors


def refuse_unknown(name: str, options: Iterable[str], allowed: Any) -> None:
    """As Python would, if the keys of the TypedDict `allowed` were spelled out as parameters."""
    if unknown := set(options) - allowed.__optional_keys__:
        raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")


@contextmanager
def guarded() -> Generator[None]:
    """Keeps the set of errors closed."""
    try:
        hold_standard_descriptors()
        yield
    except OSError as error:
        message = f"{error.filename}: " * bool(error.filename) + f"{error.strerror or error}."
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            raise InputError(message) from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += " Make room and run the same command again: it resumes."
        raise ResourceError(message) from error
