"""Fetching batches of byte ranges in few requests. A response stays open from batch to batch, and is cut up here."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from typing import NamedTuple

from qconvert.io.connections import Connections

CONNECTIONS = 8  # that are read at one time, and as many again may be left open for a later batch
AHEAD = 2  # batches, beyond the one in use
PIECE_BYTES = 16 << 20  # so that a single batch keeps every connection busy
GAP_BYTES = 1 << 20  # reading past this much takes about as long as a new request


class Range(NamedTuple):
    file: str
    offset: int
    size: int


class Server(NamedTuple):
    fetch: Callable[[Range], Generator[bytes]]
    unlimited: Callable[[str], bool]  # whether requests for a file count against no rate limit


class Piece(NamedTuple):
    file: str
    offset: int
    end: int
    batch: int
    position: int  # among its batch's bytes


Write = Callable[[int, int, memoryview], None]  # takes a batch's number, a position in it, and the bytes


class Stream:
    """Pieces in file order, in legs. A leg can be read once the batch that it is listed with has been started."""

    def __init__(self, first: Piece) -> None:
        self.file, self.start, self.end = first.file, first.offset, first.end
        self.legs = deque([(first.batch, [first])])
        self._body: Generator[bytes] | None = None
        self._chunk, self._chunk_offset = b"", 0
        self._last: Future[None] | None = None

    def add(self, piece: Piece) -> None:
        if piece.batch > self.legs[-1][0]:
            self.legs.append((piece.batch, []))
        self.legs[-1][1].append(piece)
        self.end = piece.end

    def then(self, connections: Connections, step: Callable[..., None], *arguments: object) -> Future[None]:
        """Steps run in order, and none runs after one that failed."""

        def run(before: Future[None] | None) -> None:
            try:
                if before:
                    before.result()
                step(*arguments)
            except Exception:
                self.close()
                raise

        self._last = connections.submit(run, self._last)
        return self._last

    def read(self, pieces: Sequence[Piece], server: Server, write: Write) -> None:
        if not (body := self._body):
            self._chunk_offset = first = pieces[0].offset
            self._body = body = server.fetch(Range(self.file, first, self.end - first))
        for _, offset, end, batch, position in pieces:
            while offset < end:
                while offset >= self._chunk_offset + len(self._chunk):
                    self._chunk_offset, self._chunk = self._chunk_offset + len(self._chunk), next(body)
                data = memoryview(self._chunk)[offset - self._chunk_offset : end - self._chunk_offset]
                write(batch, position, data)
                offset, position = offset + len(data), position + len(data)
        if pieces[-1].end == self.end:
            next(body, None)  # a response that is read to its end leaves its connection for the next
            self.close()

    def close(self) -> None:
        body, self._body, self._chunk = self._body, None, b""
        if body:
            with suppress(ValueError):  # a thread is waiting in it, and will close it when it cannot write
                body.close()


def plan_streams(batches: Sequence[Sequence[Range]], unlimited: Callable[[str], bool]) -> list[Stream]:
    """Short ones where requests are free, to be read side by side. Elsewhere each is as long as it can be."""
    pieces = defaultdict[str, list[Piece]](list)
    for number, batch in enumerate(batches):
        position = 0
        for file, offset, size in batch:
            for skip in range(0, size, PIECE_BYTES):
                end = offset + min(skip + PIECE_BYTES, size)
                pieces[file].append(Piece(file, offset + skip, end, number, position + skip))
            position += size
    streams = []
    for file in pieces:
        longest, gap = (PIECE_BYTES, 0) if unlimited(file) else (float("inf"), GAP_BYTES)
        near: list[Stream] = []
        for piece in sorted(pieces[file]):
            near = [each for each in near if piece.offset - each.end <= gap and piece.end - each.start <= longest]
            # All that comes before a piece must have somewhere to go by the time that the piece is needed.
            if stream := next((each for each in near if each.legs[-1][0] <= piece.batch + AHEAD), None):
                stream.add(piece)
            else:
                near.append(Stream(piece))
                streams.append(near[-1])
    return streams


def transfer(batches: Sequence[Sequence[Range]], server: Server, write: Write) -> Generator[None]:
    """Writes each batch's ranges end to end, and yields as each is whole. No batch over `AHEAD` later is written."""
    due, awaited = defaultdict[int, list[Stream]](list), defaultdict[int, list[Future[None]]](list)
    streams, kept = plan_streams(batches, server.unlimited), list[Stream]()
    for stream in streams:
        due[stream.legs[0][0]].append(stream)
    try:
        with Connections(min(CONNECTIONS, len(streams))) as connections:
            for coming in range(len(batches) + AHEAD):
                legs = {stream: stream.legs.popleft()[1] for stream in due.pop(coming, ())}
                # Those that are needed soonest stay open.
                active = list(dict.fromkeys([*kept, *legs]))
                kept = sorted((each for each in active if each.legs), key=lambda each: each.legs[0][0])[:CONNECTIONS]
                for stream in active:
                    if pieces := legs.get(stream):
                        leg = stream.then(connections, stream.read, pieces, server, write)
                        for batch in {piece.batch for piece in pieces}:
                            awaited[batch].append(leg)
                        if stream.legs:
                            due[stream.legs[0][0]].append(stream)
                    if stream.legs and stream not in kept:
                        stream.then(connections, stream.close)
                if coming >= AHEAD:
                    for leg in as_completed(awaited.pop(coming - AHEAD, [])):
                        leg.result()
                    yield
    finally:
        for stream in streams:
            stream.close()
