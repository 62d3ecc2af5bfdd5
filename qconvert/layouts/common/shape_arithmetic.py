"""Arithmetic on the shapes of stored tensors."""

from collections.abc import Sequence

WORD_BITS = 32
INT4_IN_A_WORD = 8


def ceil_div(count: int, size: int) -> int:
    """Returns how many runs of `size` hold `count` things, if the last run may be short."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def word_count(fields: int, bits: int) -> int:
    """Returns how many 32-bit words hold so many fields of so many bits."""
    return ceil_div(fields * bits, WORD_BITS)


def shape_fits(stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """Returns whether two shapes are the same but for axes of length 1.

    Such axes may come and go, but not change places: a row of scales is not a column of them.
    """
    if len(stored) == len(wanted):
        return tuple(stored) == tuple(wanted)
    return [size for size in stored if size != 1] == [size for size in wanted if size != 1]


def are_positive_integers(sizes: Sequence[object]) -> bool:
    """Returns whether values from a JSON document can be the lengths of axes. `true` is no length."""
    return all(type(size) is int and size > 0 for size in sizes)
