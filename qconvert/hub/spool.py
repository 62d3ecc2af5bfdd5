"""Downloading batches of tensors ahead of their use, into scratch files that have no name."""

import io
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import IO

from qconvert.errors import ResourceError
from qconvert.hub.byte_ranges import AHEAD, Range, Server, transfer
from qconvert.io.store import Extent, Place, Store
from qconvert.io.system import read_at, write_at


def range_of(extent: Extent) -> Range:
    return Range(extent.file, extent.offset, extent.size)


def scratch_size(batches: Sequence[Sequence[Extent]]) -> int:
    """The most that spooling these holds at one time."""
    sizes = [sum(extent.size for extent in batch) for batch in batches]
    return max((sum(sizes[first : first + AHEAD + 1]) for first in range(len(sizes))), default=0)


def gather(ranges: Sequence[Range], server: Server) -> dict[Range, bytes]:
    """Small ranges, in memory."""
    ranges, whole = sorted(set(ranges)), bytearray(sum(each.size for each in ranges))

    def write(_: int, position: int, data: memoryview) -> None:
        whole[position : position + len(data)] = data

    list(transfer([ranges], server, write))
    data = io.BytesIO(whole)
    return {each: data.read(each.size) for each in ranges}


class _Files(dict[int, IO[bytes]]):
    """By batch. A thread that was abandoned finds its file gone, so it never writes to a reused descriptor."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def write(self, batch: int, position: int, data: bytes | memoryview) -> None:
        with self._lock:
            write_at(self[batch].fileno(), data, position)

    def close(self) -> None:
        with self._lock:
            while self:
                self.popitem()[1].close()


def download(whole: Range, server: Server, destination: Path) -> None:
    with closing(_Files()) as files:
        files[0] = destination.open("wb")
        list(transfer([[whole]], server, files.write))


def spool(
    batches: Sequence[Sequence[Extent]],
    server: Server,
    known: Mapping[Range, bytes],
    label: Callable[[str], str],
    scratch: Path | None,
) -> Generator[Store]:
    """A store for each batch in turn. What is `known`, or came with an earlier batch, is not fetched again."""
    folder = scratch or Path(tempfile.gettempdir())
    if (free := shutil.disk_usage(folder).free) < (needed := scratch_size(batches)):
        way_out = "Make room" if scratch else "Make room, or set TMPDIR"
        raise ResourceError(f"Downloads need {needed:,} bytes of scratch in {folder}, which has {free:,}. {way_out}.")
    uses = Counter(range_of(extent) for batch in batches for extent in batch)
    held, asked, fresh = dict(known), set(known), list[list[Range]]()
    for batch in batches:
        fresh.append(sorted(set(map(range_of, batch)) - asked))
        asked.update(fresh[-1])
    with closing(_Files()) as files, closing(transfer(fresh, server, files.write)) as arrivals:
        for number, batch in enumerate(batches):
            for coming in range(number + len(files), min(number + AHEAD + 1, len(batches))):
                files[coming] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            next(arrivals)
            *starts, end = accumulate((where.size for where in fresh[number]), initial=0)
            descriptor, positions, places = files[number].fileno(), dict(zip(fresh[number], starts, strict=True)), {}
            for extent in batch:
                where = range_of(extent)
                if where not in positions:
                    positions[where], end = end, end + where.size
                    files.write(number, positions[where], held[where])
                places[extent.name] = Place(descriptor, positions[where], where.size, label(where.file))
                uses[where] -= 1
                # Only small tensors recur: the norms that guide a search.
                if not uses[where]:
                    held.pop(where, None)
                elif where not in held:
                    held[where] = read_at(descriptor, where.size, positions[where])
            yield Store(places)
            files.pop(number).close()
