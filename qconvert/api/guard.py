"""What surrounds the work of every verb."""

import errno
import gc
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from typing import Any

from qconvert.errors import InputError, ResourceError


def refuse_unknown(name: str, options: Iterable[str], allowed: Any) -> None:
    """As Python would, if the keys of the TypedDict `allowed` were spelled out as parameters."""
    if unknown := set(options) - allowed.__optional_keys__:
        raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")


@contextmanager
def guarded() -> Generator[None]:
    """Keeps the set of errors closed, and pauses the cycle collector.

    A plan is millions of small records with no cycles, and collecting as they pile up doubles the time that it takes.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(2_000_000, 50, 1000)
    try:
        yield
    except OSError as error:
        message = f"{error.filename}: " * bool(error.filename) + f"{error.strerror or error}."
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            raise InputError(message) from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += " Make room and run the same command again: it resumes."
        raise ResourceError(message) from error
    finally:
        gc.set_threshold(*thresholds)
