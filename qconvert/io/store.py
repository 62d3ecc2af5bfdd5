"""Positioned reads and writes inside tensors. Any number of threads may share a store."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from qconvert.errors import ResourceError
from qconvert.io.system import read_into, write_at


class Extent(NamedTuple):
    """Where a tensor's bytes lie in a checkpoint."""

    name: str
    file: str
    offset: int
    size: int
    digest: int | None = None  # what the bytes must give, if the checkpoint says
    stored_as: str = ""  # its name in the file, if that is another


class Place(NamedTuple):
    """Where a tensor's bytes lie in an open file."""

    descriptor: int
    offset: int
    size: int
    label: str  # the file, as messages name it


class Store:
    """A set of tensors in open files, which are read and written by name."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self.places = places
        self.derived: dict[object, Any] = {}  # a cache of values computed from its tensors, which ends with the store

    def read(self, name: str, offset: int, into: Any) -> None:
        """Fills a flat byte buffer, starting `offset` bytes into a tensor."""
        place, view = self._span(name, offset, into)
        try:
            count = read_into(place.descriptor, view, place.offset + offset)
        except OSError as error:
            raise ResourceError(f"{place.label}: cannot read {name}: {error.strerror}.") from error
        if count < view.nbytes:
            raise ResourceError(f"{place.label}: the file ended inside {name}. It changed during the run.")

    def write(self, name: str, offset: int, data: Any) -> None:
        """Writes a flat byte buffer, starting `offset` bytes into a tensor."""
        place, view = self._span(name, offset, data)
        write_at(place.descriptor, view, place.offset + offset)

    def _span(self, name: str, offset: int, buffer: Any) -> tuple[Place, memoryview]:
        """Returns a tensor's place and a view of the buffer, once the access is known to stay inside the tensor.

        This is why bytes that have been verified cannot be written over.
        """
        place = self.places[name]
        view = memoryview(buffer)
        if offset < 0 or offset + view.nbytes > place.size:
            raise IndexError(f"{view.nbytes} bytes at {offset} lie outside {name}")
        return place, view
