"""Programs: the kernel calls of one tile, recorded, so that one native call can repeat them for many tiles.

Python's lock is then held only between long calls. A program is a list of words: for each call its kernel, the number
of its arguments, and those. A word is value + tile number × stride + slot. Slots hold what differs between weights.
"""

import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, ErrorSums, Tally
from qconvert.backends.cpu import operands as o
from qconvert.backends.cpu.native import kernel


class Slot(NamedTuple):
    """An argument that is a weight's own: a file descriptor, or an offset."""

    number: int


Argument = int | float | Array | Slot | None


def word(argument: Argument) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, float):
        bits: int = struct.unpack("q", struct.pack("d", argument))[0]
        return bits
    return argument if isinstance(argument, int) else 0


class Program:
    def __init__(
        self, first: list[Argument], last: list[Argument], tiles: int, arrays: Sequence[Array], owned: Collection[int]
    ) -> None:
        """From the words of a run's first and last tiles. `arrays` fill the first slots, and `owned` names buffers."""
        rows = []
        for argument, later in zip(first, last, strict=True):
            value, slot = word(argument), argument.number + 1 if isinstance(argument, Slot) else 0
            stride, uneven = divmod(word(later) - value, max(tiles - 1, 1))
            assert not uneven
            if isinstance(argument, np.ndarray) and id(argument.base) not in owned:
                slot = next((at for at, each in enumerate(arrays, 1) if np.may_share_memory(argument, each)), 0)
                assert slot, "a replay would leave out the step that made this array"
                value -= word(arrays[slot - 1])
            rows.append((value, stride, slot))
        self._words, self._buffers = np.array(rows, np.int64), first
        self.head = word(self._words), len(rows), tiles, 0


def replay(runs: Sequence[tuple[Program, list[int]]]) -> list[Tally] | None:
    """Each program with its slots. None if a read or a write failed."""
    table: list[int] = []
    for program, slots in runs:
        table += (len(slots) + 5, *program.head, *slots)
    rows, tallies = np.array(table, np.int64), blank_tallies(len(runs))
    words = np.empty(max(program.head[1] for program, _ in runs), np.int64)
    arguments = np.array([word(rows), len(runs), word(words)], np.int64)
    kernel("byte_kernels.replay").call(word(arguments), word(tallies))
    return None if tallies[:, o.FAILED // 8].any() else read_tallies(tallies)


def blank_tallies(count: int) -> Array:
    return np.zeros((count, o.TALLY_BYTES // 8), np.int64)


def read_tallies(tallies: Array) -> list[Tally]:
    rows = struct.iter_unpack("q3d f4x f4x 2q f4x Q q8x", tallies.data)
    return [
        Tally(ErrorSums(*sums), peak if peak < np.inf else np.inf, digest, bool(flagged))
        for *sums, peak, digest, flagged in rows
    ]
