"""The block that each scale covers, where no config states it and the shapes must show it."""

import math
from collections.abc import Sequence

from qconvert.io.header import Tensor
from qconvert.layouts.common.codes_and_scales import batch_axes
from qconvert.layouts.common.reader_and_writer import EXPONENTS, Hints, misfit, open_question
from qconvert.layouts.common.shape_arithmetic import ceil_div, shape_fits
from qconvert.schemes.scheme import COLUMN, MXFP4, ROW, TENSOR, Block
from qconvert.weights.weight import Weight

_MX_WIDTH = 32
_DEEPSEEK_SIDE = 128
_DEEPSEEK_BLOCK = (_DEEPSEEK_SIDE, _DEEPSEEK_SIDE)
_DEEPSEEK_SCALE_ENDINGS = ("_scale_inv", ".scale")
_USUAL_BLOCKS = ((128, 128), (1, 128), (64, 64), (1, 64), (1, 32))  # an error suggests the first that fits


def infer_block(weight: Weight, scale: Tensor, hints: Hints, likely: Sequence[Block]) -> Block:
    """Returns the block of these scales, or raises an error that names the flag which would settle it.

    `likely` has the blocks that a config suggests, which count only where the user's hints and the shape leave it open.
    """
    _, rows, columns = weight.geometry
    if math.prod(scale.shape) == 1 or _fits(TENSOR, weight, scale):
        return TENSOR
    if hints.block_size and _fits(hints.block_size, weight, scale):
        return hints.block_size
    if hints.scale_axis is None and _fits(ROW, weight, scale) and _fits(COLUMN, weight, scale):
        problem = f"its {rows} scales could belong to the rows or to the columns of a square weight"
        raise open_question(scale.name, problem, "Pass --scale-axis row or --scale-axis column")
    candidates = [COLUMN, ROW] if hints.scale_axis == "column" else [ROW, COLUMN]
    if scale.dtype in EXPONENTS and columns % _MX_WIDTH == 0:
        candidates.append(MXFP4.block)
    candidates += likely
    # DeepSeek's names come with its block, unless blocks that divide the weight evenly would fit as well.
    has_rival = _divides_into_as_many_blocks(rows) or _divides_into_as_many_blocks(columns)
    if scale.name.endswith(_DEEPSEEK_SCALE_ENDINGS) and not has_rival and not hints.block_size:
        candidates.append(_DEEPSEEK_BLOCK)
    for block in candidates:
        if _fits(block, weight, scale):
            return block
    return _only_block(weight, scale, hints)


def _fits(block: Block, weight: Weight, scale: Tensor) -> bool:
    """Returns whether the scales have the shape that this block would give them."""
    _, rows, columns = weight.geometry
    height, width = block
    grid_rows = ceil_div(rows, height) if height else 1
    grid_columns = ceil_div(columns, width) if width else 1
    return shape_fits(scale.shape, (*batch_axes(weight), grid_rows, grid_columns))


def _divides_into_as_many_blocks(size: int) -> bool:
    """Returns whether an axis that DeepSeek's blocks leave ragged divides evenly into as many smaller ones."""
    if size <= _DEEPSEEK_SIDE or size % _DEEPSEEK_SIDE == 0:
        return False
    return size % ceil_div(size, _DEEPSEEK_SIDE) == 0


def _only_block(weight: Weight, scale: Tensor, hints: Hints) -> Block:
    """Returns the one block that gives the scales their shape, and raises if none does or several do."""
    _, rows, columns = weight.geometry
    subject = f"the shape {list(scale.shape)} of these scales, for a weight of {list(weight.shape)},"
    grid_rows = scale.shape[-2] if len(scale.shape) > 1 else 1
    grid_columns = scale.shape[-1]
    is_within_weight = 0 < grid_rows <= rows and 0 < grid_columns <= columns
    if not is_within_weight or not shape_fits(scale.shape, (*batch_axes(weight), grid_rows, grid_columns)):
        raise misfit(scale.name, f"{subject} fits no block")
    height = _only_extent(rows, grid_rows)
    width = _only_extent(columns, grid_columns)
    if height is not None and width is not None:
        return height or None, width or None
    if hints.block_size:
        problem = f"{subject} does not fit blocks of {_spelled(hints.block_size)}"
        raise open_question(scale.name, problem, "Pass the right --block-size")
    mend = "Pass --block-size"
    examples = [block for block in _USUAL_BLOCKS if _fits(block, weight, scale)]
    if examples:
        mend += f", such as {_spelled(examples[0])}"
    raise open_question(scale.name, f"{subject} does not settle the block size", mend)


def _only_extent(size: int, count: int) -> int | None:
    """Returns the block size that cuts an axis into `count` blocks, if just one does, or 0 for the whole axis."""
    if count <= 1:
        return 0
    smallest = ceil_div(size, count)
    largest = (size - 1) // (count - 1)
    return smallest if smallest == largest else None


def _spelled(block: tuple[int, int]) -> str:
    """Returns a block as --block-size takes it."""
    return f"{block[0]}x{block[1]}"
