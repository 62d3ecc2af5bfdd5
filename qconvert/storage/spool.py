"""Downloading batches of tensors ahead of their use, into scratch files that have no name."""

import io
import shutil
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from qconvert.errors import ResourceError
from qconvert.storage.connections import Connections
from qconvert.storage.store import Extent, Place, Store
from qconvert.storage.system import read_at, write_at

CONNECTIONS = 8
PIECE_BYTES = 16 << 20  # of one request, so that a single wave keeps every connection busy
AHEAD = 2  # batches, beyond the one in use


class Range(NamedTuple):
    file: str
    offset: int
    size: int


Sink = Callable[[int, bytes], None]  # takes bytes, with their offset into the range
Fetch = Callable[[Range, Sink], None]


def range_of(extent: Extent) -> Range:
    return Range(extent.file, extent.offset, extent.size)


def coalesce(ranges: Iterable[Range]) -> list[Range]:
    """Join neighbours. A gap is never bridged: its bytes belong to another batch, or to none."""
    runs: list[Range] = []
    for each in sorted(ranges):
        if runs and (runs[-1].file, runs[-1].offset + runs[-1].size) == (each.file, each.offset):
            runs[-1] = runs[-1]._replace(size=runs[-1].size + each.size)
        else:
            runs.append(each)
    return runs


def scratch_size(batches: Sequence[Sequence[Extent]]) -> int:
    """The most that spooling these holds at one time."""
    sizes = [sum(extent.size for extent in batch) for batch in batches]
    return max((sum(sizes[first : first + AHEAD + 1]) for first in range(len(sizes))), default=0)


def gather(ranges: Sequence[Range], fetch: Fetch, abandoned: Future[Any]) -> dict[Range, bytes]:
    """Small ranges, in memory. Another thread can end the wait by completing `abandoned`."""

    def get(run: Range) -> bytes:
        chunks: list[bytes] = []
        fetch(run, lambda _, chunk: chunks.append(chunk))
        return b"".join(chunks)

    runs = coalesce(ranges)
    with Connections(min(len(runs), CONNECTIONS)) as connections:
        data = io.BytesIO()
        for future in [connections.submit(get, run) for run in runs]:
            if future not in wait([future, abandoned], return_when=FIRST_COMPLETED).done:
                raise ResourceError("The download was interrupted.")
            data.write(future.result())
    data.seek(0)
    return {each: data.read(each.size) for each in sorted(ranges)}


class _Download:
    """A file that is being filled with ranges, end to end."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.positions = file, dict[Range, int]()
        self._end, self._lock, self._pieces = 0, threading.Lock(), list[Future[None]]()

    def request(self, ranges: Iterable[Range], fetch: Fetch, connections: Connections) -> None:
        position, ordered = self._end, sorted(ranges)
        for each in ordered:
            self.positions[each], self._end = self._end, self._end + each.size
        for run in coalesce(ordered):
            for skip in range(0, run.size, PIECE_BYTES):
                piece = Range(run.file, run.offset + skip, min(PIECE_BYTES, run.size - skip))
                self._pieces.append(connections.submit(fetch, piece, partial(self._write, position + skip)))
            position += run.size

    def add(self, where: Range, data: bytes) -> None:
        self.positions[where], self._end = self._end, self._end + where.size
        self._write(self.positions[where], 0, data)

    def wait(self) -> None:
        for piece in as_completed(self._pieces):
            piece.result()

    def close(self) -> None:
        with self._lock:
            self.file.close()

    def _write(self, position: int, offset: int, data: bytes) -> None:
        # Once the file is closed `fileno` raises, so an abandoned thread never writes to a reused descriptor.
        with self._lock:
            write_at(self.file.fileno(), data, position + offset)


def download(whole: Range, fetch: Fetch, destination: Path) -> None:
    with destination.open("wb") as file, closing(_Download(file)) as target, Connections(CONNECTIONS) as connections:
        target.request([whole], fetch, connections)
        target.wait()


def spool(
    batches: Sequence[Sequence[Extent]],
    fetch: Fetch,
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
    held, asked = dict(known), set(known)
    downloads = deque[_Download]()
    try:
        with Connections(CONNECTIONS) as connections:
            for number, batch in enumerate(batches):
                for coming in batches[number + len(downloads) : number + AHEAD + 1]:
                    downloads.append(_Download(tempfile.TemporaryFile(dir=folder)))  # noqa: SIM115
                    fresh = set(map(range_of, coming)) - asked
                    downloads[-1].request(fresh, fetch, connections)
                    asked |= fresh
                current, places = downloads[0], {}
                current.wait()
                for extent in batch:
                    where = range_of(extent)
                    if where not in current.positions:
                        current.add(where, held[where])
                    places[extent.name] = Place(
                        current.file.fileno(), current.positions[where], where.size, label(where.file)
                    )
                    uses[where] -= 1
                    # Only small tensors recur: the norms that guide a search.
                    if not uses[where]:
                        held.pop(where, None)
                    elif where not in held:
                        held[where] = read_at(current.file.fileno(), where.size, current.positions[where])
                yield Store(places)
                downloads.popleft().close()
    finally:
        for each in downloads:
            each.close()
