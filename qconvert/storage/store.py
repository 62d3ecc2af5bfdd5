"""Positioned reads and writes inside tensors. Any number of threads may share a store."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from qconvert.errors import ResourceError


class Extent(NamedTuple):
    """Where a tensor's bytes lie in a checkpoint."""

    name: str
    file: str
    offset: int
    size: int


class Place(NamedTuple):
    """Where they lie in an open file."""

    descriptor: int
    offset: int
    size: int
    label: str


class Store:
    def __init__(self, places: Mapping[str, Place]) -> None:
        self.places = places

    def read(self, name: str, offset: int, into: Any) -> None:
        """Fill a flat byte buffer from `offset` bytes into a tensor."""
        place, view = self._span(name, offset, into)
        position = place.offset + offset
        while view:
            try:
                count = os.preadv(place.descriptor, [view], position)
            except OSError as error:
                raise ResourceError(f"{place.label}: cannot read {name}: {error.strerror}.") from error
            if count == 0:
                raise ResourceError(f"{place.label}: the file ended inside {name}. It changed during the run.")
            view, position = view[count:], position + count

    def write(self, name: str, offset: int, data: Any) -> None:
        place, view = self._span(name, offset, data)
        write_at(place.descriptor, view, place.offset + offset)

    def _span(self, name: str, offset: int, buffer: Any) -> tuple[Place, memoryview]:
        """No access leaves its tensor, so bytes that have been verified cannot be written over."""
        place, view = self.places[name], memoryview(buffer)
        if offset < 0 or offset + view.nbytes > place.size:
            raise IndexError(f"{view.nbytes} bytes at {offset} lie outside {name}")
        return place, view


def write_at(descriptor: int, data: bytes | memoryview, position: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, position)
        view, position = view[count:], position + count


def advise(descriptor: int, offset: int, size: int, advice: Literal["WILLNEED", "DONTNEED", "RANDOM"]) -> None:
    """A hint to the page cache, where the system takes one."""
    with suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, offset, size, getattr(os, f"POSIX_FADV_{advice}"))
