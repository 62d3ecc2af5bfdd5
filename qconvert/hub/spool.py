"""Downloading batches of tensors ahead of their use, into scratch files that have no name."""

import io
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO

from qconvert.errors import ResourceError
from qconvert.hub.byte_ranges import AHEAD, Range, Server, Write, transfer
from qconvert.io.store import Extent, Place, Store
from qconvert.io.system import read_at, write_at


class _BatchFiles:
    """The open file of each batch, by the batch's number.

    A thread that was abandoned finds its file gone, so it never writes to a descriptor that has been reused.
    """

    def __init__(self) -> None:
        self.by_batch: dict[int, IO[bytes]] = {}
        self._lock = threading.Lock()

    def write(self, batch: int, position: int, data: bytes | memoryview) -> None:
        with self._lock:
            write_at(self.by_batch[batch].fileno(), data, position)

    def close(self) -> None:
        with self._lock:
            while self.by_batch:
                _, file = self.by_batch.popitem()
                file.close()


class _RecurringRanges:
    """The bytes of ranges that a later batch needs again. Only small tensors recur: the norms that guide a search."""

    def __init__(self, uses: Counter[Range], known: Mapping[Range, bytes]) -> None:
        self._uses_left = uses
        self.content = dict(known)

    def note_use(self, byte_range: Range, place: Place) -> None:
        """Keeps a range's bytes, which now lie at `place`, for as long as it has further uses."""
        self._uses_left[byte_range] -= 1
        if self._uses_left[byte_range] == 0:
            self.content.pop(byte_range, None)
        elif byte_range not in self.content:
            self.content[byte_range] = read_at(place.descriptor, place.size, place.offset)


def range_of(extent: Extent) -> Range:
    return Range(extent.file, extent.offset, extent.size)


def scratch_size(batches: Sequence[Sequence[Extent]]) -> int:
    """Returns the most bytes that spooling these batches holds at one time."""
    sizes = [sum(extent.size for extent in batch) for batch in batches]
    window_sizes = [sum(sizes[first : first + AHEAD + 1]) for first in range(len(sizes))]
    return max(window_sizes, default=0)


def gather(ranges: Sequence[Range], server: Server) -> dict[Range, bytes]:
    """Fetches small ranges into memory, and returns the bytes of each."""
    buffer = bytearray(sum(byte_range.size for byte_range in ranges))
    distinct = sorted(set(ranges))

    def write(batch: int, position: int, data: memoryview) -> None:
        buffer[position : position + len(data)] = data

    _transfer_batch(distinct, server, write)
    fetched = io.BytesIO(buffer)
    return {byte_range: fetched.read(byte_range.size) for byte_range in distinct}


def download(whole: Range, server: Server, destination: Path) -> None:
    """Fetches one range into a new local file."""
    with closing(_BatchFiles()) as files:
        files.by_batch[0] = destination.open("wb")
        _transfer_batch([whole], server, files.write)


def _transfer_batch(ranges: Sequence[Range], server: Server, write: Write) -> None:
    for _ in transfer([ranges], server, write):
        pass


def spool(
    batches: Sequence[Sequence[Extent]],
    server: Server,
    known: Mapping[Range, bytes],
    label: Callable[[str], str],
    scratch: Path | None,
) -> Generator[Store]:
    """Yields a store for each batch in turn, while the next batches are downloaded.

    What is `known`, or came with an earlier batch, is not fetched again. `label` gives a file's name for messages.
    """
    folder = _scratch_folder(scratch, needed=scratch_size(batches))
    uses: Counter[Range] = Counter()
    for batch in batches:
        uses.update(map(range_of, batch))
    recurring = _RecurringRanges(uses, known)
    downloads = _first_uses(batches, known)
    with closing(_BatchFiles()) as files, closing(transfer(downloads, server, files.write)) as arrivals:
        for number, batch in enumerate(batches):
            for upcoming in range(number, min(number + AHEAD + 1, len(batches))):
                if upcoming not in files.by_batch:
                    files.by_batch[upcoming] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            next(arrivals)
            descriptor = files.by_batch[number].fileno()
            yield _complete_batch(descriptor, batch, downloads[number], recurring, label)
            files.by_batch.pop(number).close()


def _scratch_folder(scratch: Path | None, needed: int) -> Path:
    """Returns the folder for scratch files, once it is known to have room for `needed` bytes."""
    folder = scratch or Path(tempfile.gettempdir())
    free = shutil.disk_usage(folder).free
    if free < needed:
        way_out = "Make room" if scratch else "Make room, or set TMPDIR"
        raise ResourceError(f"Downloads need {needed:,} bytes of scratch in {folder}, which has {free:,}. {way_out}.")
    return folder


def _first_uses(batches: Sequence[Sequence[Extent]], known: Collection[Range]) -> list[list[Range]]:
    """Returns, for each batch, the sorted ranges that are neither known nor in an earlier batch."""
    seen = set(known)
    first_uses = []
    for batch in batches:
        new_ranges = set(map(range_of, batch)) - seen
        first_uses.append(sorted(new_ranges))
        seen |= new_ranges
    return first_uses


def _complete_batch(
    descriptor: int,
    batch: Sequence[Extent],
    downloaded: Sequence[Range],
    recurring: _RecurringRanges,
    label: Callable[[str], str],
) -> Store:
    """Appends what was not downloaded to a batch's scratch file, and returns the store of the whole batch."""
    positions = {}
    end = 0
    for byte_range in downloaded:
        positions[byte_range] = end
        end += byte_range.size
    places = {}
    for extent in batch:
        byte_range = range_of(extent)
        if byte_range not in positions:
            write_at(descriptor, recurring.content[byte_range], end)
            positions[byte_range] = end
            end += byte_range.size
        place = Place(descriptor, positions[byte_range], extent.size, label(extent.file))
        places[extent.name] = place
        recurring.note_use(byte_range, place)
    return Store(places)
