"""How a matrix of codes, scales or zero points lies in a stored tensor. The runtime does the moving."""

from dataclasses import dataclass
from typing import NamedTuple

from qconvert.io.header import Tensor

HIGH_FIRST = (1, 0)  # the first of two 4-bit fields lies in the byte's high half
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # AWQ's order of the eight 4-bit fields in a word


@dataclass(frozen=True)
class Packing:
    """How a matrix lies in a stored tensor.

    By default it lies row after row, and fields narrower than a byte fill each row from its low bits up.
    Little-endian 32-bit words filled from the low bits are the same bytes, so they need nothing more.
    """

    transposed: bool = False  # the stored tensor's last axis runs along the matrix's rows
    across: bool = False  # the narrow fields that share a word belong to successive rows, not successive columns
    order: tuple[int, ...] = ()  # where each field of a run lies, if not in order
    signed: bool = False  # two's complement, where tiles hold offset binary
    offset: int = 0  # added to the stored field, modulo its range
    spread: bool = False  # each narrow field takes a whole byte
    whole_fields: bool = False  # no field straddles two 32-bit words, whose top bits are spare
    padded: bool = False  # the 2-D stored tensor has rows or columns to spare
    swizzled: bool = False  # in the 128 × 4 tiles of Blackwell's scale layout


PLAIN = Packing()
SIGNED = Packing(signed=True)
TRANSPOSED = Packing(transposed=True)
SWIZZLED = Packing(swizzled=True)


class Part(NamedTuple):
    """One stored tensor of a weight, such as its codes or its scales, and how the matrix lies in it."""

    tensor: Tensor
    packing: Packing = PLAIN
