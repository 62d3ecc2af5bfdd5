"""Programs: the kernel calls of one tile, recorded, so that one native call can repeat them for many tiles.

Python's lock is then held only between long calls. A program is a list of words: for each call a `CallHeader`, and
then the arguments. A word may advance from tile to tile, and may add a slot. Slots hold what differs between weights.
"""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qconvert.backends.base import Array, ErrorSums, Tally
from qconvert.backends.cpu.arguments import TALLY, WORD_BYTES, Operand, ProgramWord, ReplayArguments
from qconvert.backends.cpu.native import kernel

# The words of `TallyOffsets`, without `failed`. "f4x" is an FP32 number in the low half of a word.
_TALLY_STRUCT = struct.Struct("q 3d f4x f4x 2q f4x Q q 8x")


class Slot(NamedTuple):
    """An argument that differs between weights, such as a file descriptor or an offset."""

    number: int


Argument = int | float | Array | Slot | None


@dataclass(frozen=True, slots=True)
class Program:
    """The calls that convert or measure a run of tiles."""

    words: Array  # a `ProgramWord` a row
    address: int  # of `words`
    tiles: int
    recorded: list[Argument]  # keeps alive the buffers whose addresses the words hold


def word(argument: Argument) -> int:
    """Returns the 64 bits that a kernel is given: an array's address, a float's FP64 bits, or 0 for None or a slot."""
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, float):
        bits: int = struct.unpack("q", struct.pack("d", argument))[0]
        return bits
    return argument if isinstance(argument, int) else 0


def flatten(record: tuple[Any, ...]) -> list[Argument]:
    """Returns a kernel's arguments with one entry for each word."""
    arguments: list[Argument] = []
    for field in record:
        if isinstance(field, Operand):
            arguments.extend(field)
        else:
            arguments.append(field)
    return arguments


def make_program(
    first_tile: list[Argument],
    last_tile: list[Argument],
    tiles: int,
    weight_arrays: Sequence[Array],
    buffer_ids: Collection[int],
) -> Program:
    """Builds a run's program from the calls that were recorded for its first tile and for its last.

    Each array in those lies in a backend's buffer, whose `id` is in `buffer_ids`, or in one of `weight_arrays`, whose
    addresses fill the first slots.
    """
    words = []
    for argument, last_argument in zip(first_tile, last_tile, strict=True):
        value = word(argument)
        stride, remainder = divmod(word(last_argument) - value, max(tiles - 1, 1))
        assert not remainder
        slot = 0  # the slot that holds 0 comes before those that the caller numbers
        if isinstance(argument, Slot):
            slot = argument.number + 1
        elif isinstance(argument, np.ndarray) and id(argument.base) not in buffer_ids:
            number = _number_of_base(argument, weight_arrays)
            value -= word(weight_arrays[number])
            slot = number + 1
        words.append(ProgramWord(value, stride, slot))
    table = np.array(words, np.int64)
    return Program(table, word(table), tiles, first_tile)


def _number_of_base(view: Array, arrays: Sequence[Array]) -> int:
    """Returns the number of the array in which a view lies."""
    for number, array in enumerate(arrays):
        if np.may_share_memory(view, array):
            return number
    raise AssertionError("a replay would leave out the step that made this array")


def replay(runs: Sequence[tuple[Program, list[int]]]) -> list[Tally] | None:
    """Runs each program with the values of its slots. Returns a tally for each, or None if a read or a write failed."""
    table: list[int] = []
    for program, slots in runs:
        table += (1 + len(slots), program.address, len(program.words), program.tiles)  # a `RunHeader`
        table += (0, *slots)
    longest = max(len(program.words) for program, _ in runs)
    arguments = ReplayArguments(
        runs=np.array(table, np.int64), run_count=len(runs), scratch=np.empty(longest, np.int64)
    )
    argument_words = np.array([word(argument) for argument in arguments], np.int64)
    tallies = blank_tallies(len(runs))
    kernel("byte_kernels.replay").call(word(argument_words), word(tallies))
    if tallies[:, TALLY.failed // WORD_BYTES].any():
        return None
    return read_tallies(tallies)


def blank_tallies(count: int) -> Array:
    """Returns tallies for kernels to add to, one a row."""
    return np.zeros((count, len(TALLY)), np.int64)


def read_tallies(rows: Array) -> list[Tally]:
    """Converts the tallies that kernels have added to. A peak that is NaN becomes infinite."""
    tallies = []
    for *error_sums, peak, digest, flagged in _TALLY_STRUCT.iter_unpack(rows.data):
        if math.isnan(peak):
            peak = math.inf
        tallies.append(Tally(ErrorSums(*error_sums), peak, digest, bool(flagged)))
    return tallies
