"""What goes with integers that compressed-tensors packs into 32-bit words: their shape, and their zero points."""

import struct

from qconvert.io.header import Tensor
from qconvert.layouts.common.shape_arithmetic import word_count
from qconvert.weights.packing import Packing
from qconvert.weights.weight import Extra

ZERO_POINT_PACKING = Packing(across=True)
_SHAPE_STRUCTS = {"I64": struct.Struct("<2q"), "I32": struct.Struct("<2i")}
SHAPE_DTYPES = tuple(_SHAPE_STRUCTS)


def shape_extra(tensor: Tensor, shape: tuple[int, int]) -> Extra:
    """Returns a `weight_shape` tensor as the constant that holds these rows and columns."""
    return Extra(tensor, "constant", _SHAPE_STRUCTS[tensor.dtype].pack(*shape))


def parse_shape(tensor: Tensor, content: bytes) -> tuple[int, int]:
    """Returns the rows and columns in the content of a `weight_shape` tensor."""
    rows, columns = _SHAPE_STRUCTS[tensor.dtype].unpack(content)
    return rows, columns


def zero_point_shape(grid: tuple[int, int], bits: int) -> tuple[int, int]:
    """Returns the shape of packed zero points, whose words run down the rows of the grid of scales."""
    return word_count(grid[0], bits), grid[1]
