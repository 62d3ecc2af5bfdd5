"""Fetching batches of byte ranges in few requests. A response stays open from batch to batch, and is cut up here.

Ranges are cut into pieces. Pieces that lie near each other in a file make a stream, which is one request. A stream is
read in legs, each as soon as there is somewhere to write its pieces.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from typing import NamedTuple

from qconvert.io.connections import Connections

CONNECTIONS = 8  # that are read at one time, and as many again may be left open for a later batch
AHEAD = 2  # batches are fetched beyond the one in use
PIECE_BYTES = 16 << 20  # so that a single batch keeps every connection busy
GAP_BYTES = 1 << 20  # reading past this much takes about as long as a new request

Write = Callable[[int, int, memoryview], None]  # takes a batch's number, a position in it, and the bytes


class Range(NamedTuple):
    file: str
    offset: int
    size: int


class Server(NamedTuple):
    """What a transfer needs of the place that it reads from."""

    fetch: Callable[[Range], Generator[bytes]]  # makes one request, and yields its body in chunks
    unlimited: Callable[[str], bool]  # whether requests for a file count against no rate limit


class Piece(NamedTuple):
    """Up to `PIECE_BYTES` of a range, and where they are to be written."""

    file: str
    offset: int
    end: int
    batch: int
    position: int  # among its batch's bytes


class Leg(NamedTuple):
    """Consecutive pieces of a stream, which can be read once `batch` has been started."""

    batch: int  # the latest that any piece of the stream so far belongs to
    pieces: list[Piece]


class Stream:
    """Pieces of one file, in the file's order, that one response can serve."""

    def __init__(self, first: Piece) -> None:
        self.file = first.file
        self.start = first.offset
        self.end = first.end
        self.legs = deque([Leg(first.batch, [first])])  # those that have not been started
        self._body: Generator[bytes] | None = None
        self._chunk = b""  # the last that the body gave
        self._chunk_offset = 0  # where that chunk starts in the file
        self._last_step: Future[None] | None = None

    def add(self, piece: Piece) -> None:
        """Extends the stream by a piece that lies further on in the file."""
        if piece.batch > self.legs[-1].batch:
            self.legs.append(Leg(piece.batch, []))
        self.legs[-1].pieces.append(piece)
        self.end = piece.end

    def enqueue(self, connections: Connections, step: Callable[..., None], *arguments: object) -> Future[None]:
        """Has a thread run a step after this stream's earlier steps, unless one of those failed."""

        def run_after(previous: Future[None] | None) -> None:
            try:
                if previous is not None:
                    previous.result()
                step(*arguments)
            except Exception:
                self.close()
                raise

        self._last_step = connections.submit(run_after, self._last_step)
        return self._last_step

    def read(self, pieces: Sequence[Piece], server: Server, write: Write) -> None:
        """Reads and writes one leg. If no response is open, it asks for all that is left of the stream."""
        body = self._body
        if body is None:
            start = pieces[0].offset
            body = server.fetch(Range(self.file, start, self.end - start))
            self._chunk_offset = start
            self._body = body
        for piece in pieces:
            self._copy_piece(piece, body, write)
        if pieces[-1].end == self.end:
            next(body, None)  # a response that is read to its end leaves its connection for the next
            self.close()

    def _copy_piece(self, piece: Piece, body: Generator[bytes], write: Write) -> None:
        """Skips through the body to a piece, and writes it chunk by chunk."""
        offset = piece.offset
        while offset < piece.end:
            while offset >= self._chunk_offset + len(self._chunk):
                self._chunk_offset += len(self._chunk)
                self._chunk = next(body)
            data = memoryview(self._chunk)[offset - self._chunk_offset : piece.end - self._chunk_offset]
            write(piece.batch, piece.position + offset - piece.offset, data)
            offset += len(data)

    def close(self) -> None:
        """Closes the response, if one is open. A later leg makes a new request."""
        body = self._body
        self._body = None
        self._chunk = b""
        if body is not None:
            with suppress(ValueError):  # a thread is waiting in it, and will close it when it cannot write
                body.close()


def plan_streams(batches: Sequence[Sequence[Range]], unlimited: Callable[[str], bool]) -> list[Stream]:
    """Joins the batches' ranges into streams.

    Where requests are free the streams are short, to be read side by side. Elsewhere each is as long as it can be.
    """
    streams = []
    for file, pieces in _pieces_by_file(batches).items():
        if unlimited(file):
            streams += _join(sorted(pieces), longest=PIECE_BYTES, widest_gap=0)
        else:
            streams += _join(sorted(pieces), longest=math.inf, widest_gap=GAP_BYTES)
    return streams


def _pieces_by_file(batches: Sequence[Sequence[Range]]) -> dict[str, list[Piece]]:
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for number, batch in enumerate(batches):
        position = 0
        for file, offset, size in batch:
            for start in range(0, size, PIECE_BYTES):
                end = min(start + PIECE_BYTES, size)
                pieces[file].append(Piece(file, offset + start, offset + end, number, position + start))
            position += size
    return pieces


def _join(pieces: Iterable[Piece], longest: float, widest_gap: int) -> list[Stream]:
    """Deals the sorted pieces of one file into streams. Both limits are in bytes."""
    streams = []
    in_reach: list[Stream] = []
    for piece in pieces:
        in_reach = [stream for stream in in_reach if piece.offset - stream.end <= widest_gap]
        in_reach = [stream for stream in in_reach if piece.end - stream.start <= longest]
        for stream in in_reach:
            # All that comes before a piece must have somewhere to go by the time that the piece is needed.
            if stream.legs[-1].batch <= piece.batch + AHEAD:
                stream.add(piece)
                break
        else:
            new_stream = Stream(piece)
            in_reach.append(new_stream)
            streams.append(new_stream)
    return streams


class _Schedule:
    """Starts each stream's legs as their batches come up, and keeps only a few responses open between legs."""

    def __init__(self, connections: Connections, server: Server, write: Write) -> None:
        self._connections = connections
        self._server = server
        self._write = write
        self._due: dict[int, list[Stream]] = defaultdict(list)  # by the batch of their next leg
        self._reads: dict[int, list[Future[None]]] = defaultdict(list)  # by each batch that they write to
        self._left_open: list[Stream] = []

    def add(self, stream: Stream) -> None:
        """Notes when a stream's next leg is due, if it has one."""
        if stream.legs:
            self._due[stream.legs[0].batch].append(stream)

    def start(self, batch: int) -> None:
        """Starts the legs that are due with this batch. Of the unfinished streams, those needed soonest stay open."""
        legs = {stream: stream.legs.popleft() for stream in self._due.pop(batch, ())}
        active = list(dict.fromkeys([*self._left_open, *legs]))
        unfinished = [stream for stream in active if stream.legs]
        unfinished.sort(key=lambda stream: stream.legs[0].batch)
        self._left_open = unfinished[:CONNECTIONS]
        for stream in active:
            if stream in legs:
                self._start_leg(stream, legs[stream])
            if stream.legs and stream not in self._left_open:
                stream.enqueue(self._connections, stream.close)

    def _start_leg(self, stream: Stream, leg: Leg) -> None:
        read = stream.enqueue(self._connections, stream.read, leg.pieces, self._server, self._write)
        for batch in {piece.batch for piece in leg.pieces}:
            self._reads[batch].append(read)
        self.add(stream)

    def wait_for(self, batch: int) -> None:
        """Returns once all of a batch is written, or raises as soon as a read for it fails."""
        for read in as_completed(self._reads.pop(batch, [])):
            read.result()


def transfer(batches: Sequence[Sequence[Range]], server: Server, write: Write) -> Generator[None]:
    """Writes each batch's ranges end to end, and yields as each is whole. No batch over `AHEAD` later is written."""
    streams = plan_streams(batches, server.unlimited)
    try:
        with Connections(min(CONNECTIONS, len(streams))) as connections:
            schedule = _Schedule(connections, server, write)
            for stream in streams:
                schedule.add(stream)
            for batch in range(len(batches) + AHEAD):
                schedule.start(batch)
                if batch >= AHEAD:
                    schedule.wait_for(batch - AHEAD)
                    yield
    finally:
        for stream in streams:
            stream.close()
