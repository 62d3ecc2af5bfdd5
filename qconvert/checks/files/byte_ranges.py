"""Comparing two ranges of files, of any size, in little memory."""

from typing import NamedTuple

from qconvert.io.origin import Origin

CHUNK_BYTES = 32 << 20


class FilePosition(NamedTuple):
    """Where a range of bytes starts."""

    origin: Origin
    file: str
    offset: int = 0


def are_bytes_equal(first: FilePosition, second: FilePosition, size: int) -> bool:
    """Whether the `size` bytes from one position are those from the other."""
    for start in range(0, size, CHUNK_BYTES):
        count = min(CHUNK_BYTES, size - start)
        first_chunk = first.origin.read(first.file, first.offset + start, count)
        second_chunk = second.origin.read(second.file, second.offset + start, count)
        if first_chunk != second_chunk:
            return False
    return True
