"""Reading and writing one patch of a tile inside a kernel.

A patch is HEIGHT × WIDTH values, WIDTH being a power of two from 32 up, whose first lies at row `top` and column
`left`. What lies at or past row `bottom`, or past the tile's `columns`, is masked out. `tile` is a `launch.Operand`,
and `tile_type` a `launch.TileType`.
"""

import triton
import triton.language as tl

from qconvert.backends.cuda.elements import combine, widen


@triton.jit
def corner(columns: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the top and left of this program's part, in a tile that is cut into parts of this height and width.

    The grid of programs has one axis, because CUDA allows the other two only 65,535 programs.
    """
    parts_across = (columns + width - 1) // width
    top = tl.program_id(0) // parts_across * height
    left = tl.program_id(0) % parts_across * width
    return top, left


@triton.jit
def value_offsets(
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr = 8,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of a patch's items, and their mask.

    A thread takes `RUN` items at a time: eight values, which are 16 bytes of BF16. Left to itself Triton gives a
    thread 16 bytes of codes too, and must then shuffle values through shared memory.
    """
    row = top + tl.arange(0, HEIGHT)[:, None]
    column = tl.max_contiguous(tl.multiple_of(left + tl.arange(0, WIDTH), RUN), RUN)[None, :]
    offsets = row.to(tl.int64) * stride + column
    return offsets, (row < bottom) & (column < stride)


@triton.jit
def scale_offsets(
    tile_type: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of the scales of DOWN × ACROSS runs of `SPAN` values, and their mask.

    They are flat, so that each falls to the thread that holds its run.
    """
    run = tl.arange(0, DOWN * ACROSS)
    row = top + run // ACROSS
    column = left + run % ACROSS * SPAN
    block_row = row.to(tl.uint32) // tile_type.block_rows if tile_type.block_rows else row * 0
    offsets = block_row.to(tl.int64)
    if tile_type.block_columns:
        blocks_across = (columns + (tile_type.block_columns - 1)) // tile_type.block_columns
        offsets = offsets * blocks_across + column.to(tl.uint32) // tile_type.block_columns
    return tl.max_contiguous(offsets, 1), (row < bottom) & (column < columns)


@triton.jit
def _spread(per_run: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats one number for each run of a patch into one for each value."""
    repeated = tl.broadcast_to(per_run[:, None], (per_run.numel, HEIGHT * WIDTH // per_run.numel))
    return tl.reshape(repeated, (HEIGHT, WIDTH))


@triton.jit
def read_scales(
    tile: tl.tuple,
    tile_type: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each value's scale, with the global scale folded in, and its zero point."""
    SCALE_FORMAT: tl.constexpr = tile_type.scale_format  # Triton 3.6 can pass a record on only under a constexpr name
    # One load serves a whole row of the patch, or else the eight values that a thread holds together.
    SPAN: tl.constexpr = 8 if tile_type.block_columns != 0 and tile_type.block_columns < WIDTH else WIDTH
    offsets, inside = scale_offsets(tile_type, top, left, bottom, columns, HEIGHT, WIDTH // SPAN, SPAN)
    scale = widen(tl.load(tile.scales + offsets, inside, 0), SCALE_FORMAT)
    step = combine(scale, tl.cast(tile.global_scale, tl.float32), tile_type.global_divides)
    step = _spread(step, HEIGHT, WIDTH)
    zero_point = tl.full((HEIGHT, WIDTH), tile_type.element.midpoint if tile_type.element.is_integer else 0, tl.float32)
    if tile_type.zero_point:
        zero_point = _spread(tl.load(tile.zeros + offsets, inside, 0).to(tl.float32), HEIGHT, WIDTH)
    return step, zero_point


@triton.jit
def read_with_factors(
    tile: tl.tuple,
    tile_type: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a patch's values, and then what they are made of: their values on the grid, scales and zero points."""
    ELEMENT: tl.constexpr = tile_type.element
    offsets, inside = value_offsets(top, left, bottom, columns, HEIGHT, WIDTH)
    if ELEMENT.bits == 4:
        pair_offsets, pairs_inside = value_offsets(top, left // 2, bottom, tile.stride, HEIGHT, WIDTH // 2, 4)
        pairs = tl.load(tile.data + pair_offsets, pairs_inside, 0)
        code = tl.reshape(tl.join(pairs & 0xF, pairs >> 4), (HEIGHT, WIDTH))
    else:
        code = tl.load(tile.data + offsets, inside, 0)
    if tile_type.quantized:
        step, zero_point = read_scales(tile, tile_type, top, left, bottom, columns, HEIGHT, WIDTH)
        on_grid = code.to(tl.float32) - zero_point if ELEMENT.is_integer else widen(code, ELEMENT)
        if ELEMENT.is_integer or (ELEMENT.bits == 4 and tile_type.spare_nibble):
            on_grid = tl.where(inside, on_grid, 0.0)
        x = on_grid * step
    else:
        x = widen(code, ELEMENT)
        on_grid = x
        step = tl.full((HEIGHT, WIDTH), 1, tl.float32)
        zero_point = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    return x, on_grid, step, zero_point


@triton.jit
def read_values(
    tile: tl.tuple,
    tile_type: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns a patch's values in FP32, with zeros past the tile's edges."""
    x, _, _, _ = read_with_factors(tile, tile_type, top, left, bottom, columns, HEIGHT, WIDTH)
    return x


@triton.jit
def read_blocks(
    tile: tl.tuple,
    tile_type: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    patch: tl.constexpr,
) -> tl.tensor:
    """Returns the values of a `launch.BlockPatch`, with three axes: row, block, and column within the block."""
    x = read_values(tile, tile_type, top, left, bottom, columns, patch.rows, patch.columns)
    return tl.reshape(x, (patch.rows, patch.blocks, patch.span))


@triton.jit
def write_codes(
    tile: tl.tuple,
    tile_type: tl.constexpr,
    codes: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Stores a patch's codes, which come one to a byte. 4-bit codes are stored in pairs."""
    if tile_type.element.bits == 4:
        if tile_type.spare_nibble:  # it is stored as zero
            codes = tl.where(left + tl.arange(0, WIDTH)[None, :] < columns, codes, 0)
        even, odd = tl.split(tl.reshape(codes, (HEIGHT, WIDTH // 2, 2)))
        offsets, inside = value_offsets(top, left // 2, bottom, tile.stride, HEIGHT, WIDTH // 2, 4)
        tl.store(tile.data + offsets, even | (odd << 4), inside)
    else:
        offsets, inside = value_offsets(top, left, bottom, columns, HEIGHT, WIDTH)
        tl.store(tile.data + offsets, codes, inside)
