"""The Triton kernels. `backends/reference.py` is their specification, and `launch.py` prepares their arguments.

A program, which is Triton's word for a block of threads, works on patches of a tile: see `patches.py`. Each writes its
own maxima and sums to its own place in `partial`, so there are no atomics, nothing to clear first, and the same result
on every run.
"""

import triton
import triton.language as tl

from qconvert.backends.cuda.elements import (
    EXPONENT_BIAS,
    EXPONENT_MASK,
    INTEGER_ROUNDER,
    MAGNITUDE_MASK,
    MANTISSA_BITS,
    SIGN_MASK,
    bits_of,
    clamp,
    combine,
    divide,
    from_bits,
    narrow,
    nearest_scale,
    rounding_error,
    scale_by_rule,
    to_codes,
    widen,
)
from qconvert.backends.cuda.patches import (
    corner,
    read_blocks,
    read_scales,
    read_values,
    read_with_factors,
    scale_offsets,
    value_offsets,
    write_codes,
)
from qconvert.schemes import scaling as scaling_constants

COST_CAP = tl.constexpr(scaling_constants.COST_CAP)
LEAST_NORMAL_BITS = tl.constexpr(0x800000)
LARGEST_FLOAT_BITS = tl.constexpr(0x7F7FFFFF)


@triton.jit(do_not_specialize=["rows"])
def decode(
    tile: tl.tuple,
    out: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    tile_type: tl.constexpr,
    format: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Stores the tile's values in `format`, unless that is None.

    `partial` gets the bits of each patch's largest magnitude, where NaN outranks any number.
    """
    top, left = corner(columns, HEIGHT, WIDTH)
    x = read_values(tile, tile_type, top, left, rows, columns, HEIGHT, WIDTH)
    if format is not None:
        offsets, inside = value_offsets(top, left, rows, columns, HEIGHT, WIDTH)
        tl.store(out + offsets, narrow(x, format), inside)
    tl.store(partial + tl.program_id(0), tl.max(bits_of(x) & MAGNITUDE_MASK))


@triton.jit(do_not_specialize=["rows"])
def compare(
    reference: tl.tuple,
    candidate: tl.tuple,
    partial: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    reference_type: tl.constexpr,
    candidate_type: tl.constexpr,
    mantissa_bits: tl.constexpr,
    min_exponent: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Stores in `partial` each patch's `ErrorSums` but for the count, in FP32, which holds a patch's counts exactly."""
    ELEMENT: tl.constexpr = candidate_type.element
    top, left = corner(columns, HEIGHT, WIDTH)
    x = read_values(reference, reference_type, top, left, rows, columns, HEIGHT, WIDTH)
    decoded, stored, step, zero_point = read_with_factors(
        candidate, candidate_type, top, left, rows, columns, HEIGHT, WIDTH
    )
    scaled = x
    wanted = x
    if candidate_type.quantized:
        # A scale that another tool wrote may be zero, or negative.
        step_magnitude = tl.maximum(bits_of(step) & MAGNITUDE_MASK, LEAST_NORMAL_BITS)
        scaled = tl.div_rn(x, from_bits(step_magnitude | (bits_of(step) & SIGN_MASK)))
        wanted = clamp(scaled, zero_point, ELEMENT)
    # The grid's step is 2^(exponent − mantissa_bits). Taking a biased exponent from twice the bias inverts its power.
    exponent = tl.minimum(bits_of(wanted) & EXPONENT_MASK, bits_of(stored) & EXPONENT_MASK) >> MANTISSA_BITS
    exponent = tl.maximum(exponent, EXPONENT_BIAS + min_exponent)
    # Triton's interpreter cannot take a tensor from a constexpr, only from its value.
    steps_per_unit = from_bits(((2 * EXPONENT_BIAS.value + mantissa_bits) - exponent) << MANTISSA_BITS)
    gained = x * gain
    error = decoded * gain - gained

    out = partial + tl.program_id(0)
    stride = tl.num_programs(0).to(tl.int64)
    tl.store(out, bits_of(tl.sum(gained * gained)))
    tl.store(out + stride, bits_of(tl.sum(gained * error)))
    tl.store(out + 2 * stride, bits_of(tl.sum(error * error)))
    tl.store(out + 3 * stride, bits_of(tl.max(tl.abs(error))))
    tl.store(out + 4 * stride, bits_of(tl.max(tl.abs(wanted - stored) * steps_per_unit)))
    tl.store(out + 5 * stride, bits_of(_count(tl.abs(scaled - wanted) > ELEMENT.top_step / 2)))
    tl.store(out + 6 * stride, bits_of(_count((x != 0) & (decoded == 0))))


@triton.jit
def _count(mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, 1.0, 0.0))


@triton.jit(do_not_specialize=["rows"])
def encode(
    source: tl.tuple,
    target: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    source_type: tl.constexpr,
    target_type: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Stores the nearest codes under the target's scales. Those may be of any size, which `divide` does not allow."""
    ELEMENT: tl.constexpr = target_type.element
    top, left = corner(columns, HEIGHT, WIDTH)
    x = read_values(source, source_type, top, left, rows, columns, HEIGHT, WIDTH)
    step, zero_point = read_scales(target, target_type, top, left, rows, columns, HEIGHT, WIDTH)
    codes = to_codes(tl.div_rn(x, step), zero_point, ELEMENT)
    write_codes(target, target_type, codes, top, left, rows, columns, HEIGHT, WIDTH)


@triton.jit
def _patch_at(
    first_patch: tl.tensor,
    tile: tl.tuple,
    tile_type: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    patch: tl.constexpr,
) -> tl.tensor:
    """Reads a patch of a region, unless the region has only its first, which is in registers already."""
    return first_patch if patch.fits else read_blocks(tile, tile_type, top, left, bottom, columns, patch)


@triton.jit
def _block_maxima(bits: tl.tensor, patch: tl.constexpr) -> tl.tensor:
    maxima = tl.max(bits, 2, keep_dims=True)
    if patch.tall:
        maxima = tl.max(maxima, 0, keep_dims=True)
    return maxima


@triton.jit(do_not_specialize=["rows"])
def choose_scales(
    source: tl.tuple,
    target: tl.tuple,
    amax: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    region_rows: tl.tensor,
    region_columns: tl.tensor,
    source_type: tl.constexpr,
    target_type: tl.constexpr,
    scaling: tl.constexpr,
    patch: tl.constexpr,
    encodes: tl.constexpr,
) -> None:
    """Stores the scales and zero points that fit each block's extremes, and with `encodes` the codes too.

    A program owns a region of whole blocks. If that is one patch, it is read once and stays in registers.
    A larger region, such as a very long row, is read again for each pass.
    """
    ELEMENT: tl.constexpr = target_type.element
    SCALE_FORMAT: tl.constexpr = target_type.scale_format
    HEIGHT: tl.constexpr = patch.rows
    WIDTH: tl.constexpr = patch.columns
    BLOCKS_DOWN: tl.constexpr = 1 if patch.tall else HEIGHT
    rows_to_visit = region_rows
    columns_to_visit = region_columns
    if patch.fits:  # as constants, these make every loop over patches disappear
        rows_to_visit = HEIGHT
        columns_to_visit = WIDTH
    top, left = corner(columns, region_rows, columns_to_visit)
    bottom = tl.minimum(top + region_rows, rows)
    first_patch = read_blocks(source, source_type, top, left, bottom, columns, patch)

    # Compared as integers, NaN and infinity outrank any number. Without a zero point, `high` is the magnitude.
    high = tl.full((BLOCKS_DOWN, patch.blocks, 1), 0, tl.int32)
    depth = high
    for down in range(0, rows_to_visit, HEIGHT):
        for along in range(0, columns_to_visit, WIDTH):
            x = _patch_at(first_patch, source, source_type, top + down, left + along, bottom, columns, patch)
            if target_type.zero_point:
                high = tl.maximum(high, _block_maxima(bits_of(x), patch))
                depth = tl.maximum(depth, _block_maxima(bits_of(x) ^ SIGN_MASK, patch))
            else:
                high = tl.maximum(high, _block_maxima(bits_of(x) & MAGNITUDE_MASK, patch))

    global_scale = tl.cast(target.global_scale, tl.float32)
    extent = from_bits(high) + from_bits(depth)
    if patch.uniform:
        extent = tl.broadcast_to(tl.cast(amax, tl.float32), (BLOCKS_DOWN, patch.blocks, 1))
    scale = scale_by_rule(extent, global_scale, target_type, scaling)
    zero_point = tl.full((BLOCKS_DOWN, patch.blocks, 1), ELEMENT.midpoint, tl.float32)
    if target_type.zero_point:
        steps_below_zero = tl.div_rn(from_bits(depth), scale)
        top_code = zero_point + zero_point - 1
        zero_point = (tl.minimum(steps_below_zero, top_code) + INTEGER_ROUNDER) - INTEGER_ROUNDER

    # A uniform scale is stored by the tile's first value alone.
    limits = (1, 1) if patch.uniform else (bottom, columns)
    offsets, inside = scale_offsets(target_type, top, left, limits[0], limits[1], BLOCKS_DOWN, patch.blocks, patch.span)
    tl.store(target.scales + offsets, tl.ravel(narrow(scale, SCALE_FORMAT)), inside)
    if target_type.zero_point:
        tl.store(target.zeros + offsets, tl.ravel(zero_point.to(tl.int32).to(tl.uint8)), inside)

    if encodes:
        step = combine(scale, global_scale, target_type.global_divides, target_type.moderate)
        for down in range(0, rows_to_visit, HEIGHT):
            for along in range(0, columns_to_visit, WIDTH):
                x = _patch_at(first_patch, source, source_type, top + down, left + along, bottom, columns, patch)
                codes = tl.reshape(to_codes(divide(x, step), zero_point, ELEMENT), (HEIGHT, WIDTH))
                write_codes(target, target_type, codes, top + down, left + along, bottom, columns, HEIGHT, WIDTH)


@triton.jit
def _block_costs(error: tl.tensor, weights: tl.tensor, patch: tl.constexpr) -> tl.tensor:
    """Sums each block's weighted squared errors, as integers. `COST_CAP` lets sixteen be added in 32 bits."""
    weighted = error * error * tl.reshape(weights, (1, patch.blocks, patch.span))
    terms = tl.where(weighted < COST_CAP, weighted, COST_CAP).to(tl.int32)  # a NaN costs the cap too
    sums_of_sixteen = tl.sum(tl.reshape(terms, (patch.rows, patch.blocks, patch.span // 16, 16)), 3)
    cost = tl.sum(sums_of_sixteen.to(tl.int64), 2, keep_dims=True)
    if patch.tall:
        cost = tl.sum(cost, 0, keep_dims=True)
    return cost


@triton.jit(do_not_specialize=["rows", "block_size"])
def search_scales(
    source: tl.tuple,
    initial: tl.tuple,
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    region_rows: tl.tensor,
    region_columns: tl.tensor,
    block_size: tl.tensor,
    source_type: tl.constexpr,
    target_type: tl.constexpr,
    format: tl.constexpr,
    candidates: tl.constexpr,
    patch: tl.constexpr,
) -> None:
    """Stores, for each block, the cheapest of the candidates near its scale in `initial`.

    `table` holds the bits of each column's weight, and then the candidates' offsets. `reference.search_scales`
    explains the cost, and `choose_scales` the regions.
    """
    ELEMENT: tl.constexpr = target_type.element
    SCALE_FORMAT: tl.constexpr = target_type.scale_format
    BLOCKS_DOWN: tl.constexpr = 1 if patch.tall else patch.rows
    rows_to_visit = region_rows
    columns_to_visit = region_columns
    if patch.fits:
        rows_to_visit = patch.rows
        columns_to_visit = patch.columns
    top, left = corner(columns, region_rows, columns_to_visit)
    bottom = tl.minimum(top + region_rows, rows)
    first_patch = read_blocks(source, source_type, top, left, bottom, columns, patch)

    offsets, inside = scale_offsets(target_type, top, left, bottom, columns, BLOCKS_DOWN, patch.blocks, patch.span)
    initial_scale = widen(tl.load(initial.scales + offsets, inside, 0), SCALE_FORMAT)
    initial_scale = tl.reshape(initial_scale, (BLOCKS_DOWN, patch.blocks, 1))
    zero_point = tl.full((BLOCKS_DOWN, patch.blocks, 1), ELEMENT.midpoint, tl.float32)
    if target_type.zero_point:
        stored_zero_point = tl.load(initial.zeros + offsets, inside, 0)
        zero_point = tl.reshape(stored_zero_point.to(tl.float32), (BLOCKS_DOWN, patch.blocks, 1))

    global_scale = tl.cast(initial.global_scale, tl.float32)
    best_scale = initial_scale
    least_cost = tl.full((BLOCKS_DOWN, patch.blocks, 1), 1 << 62, tl.int64)
    for number in range(candidates):
        moved_bits = tl.minimum(bits_of(initial_scale) + tl.load(table + columns + number), LARGEST_FLOAT_BITS)
        scale = nearest_scale(from_bits(moved_bits), format)
        inverse_step = tl.div_rn(tl.full((), 1, tl.float32), combine(scale, global_scale, target_type.global_divides))
        ratio = tl.div_rn(scale, initial_scale)
        # Truncation hides less than 1 a term, so the initial scale starts with that much in hand.
        cost = tl.full((BLOCKS_DOWN, patch.blocks, 1), 0, tl.int64) - tl.where(number == 0, block_size, 0)
        for down in range(0, rows_to_visit, patch.rows):
            for along in range(0, columns_to_visit, patch.columns):
                x = _patch_at(first_patch, source, source_type, top + down, left + along, bottom, columns, patch)
                column = left + along + tl.arange(0, patch.columns)
                weights = from_bits(tl.load(table + column, column < columns, 0))
                scaled = x * inverse_step
                error = rounding_error(scaled, zero_point, ELEMENT)
                if ELEMENT.is_integer:  # what another scale clips counts twice
                    error += tl.where(number == 0, 0.0, scaled - clamp(scaled, zero_point, ELEMENT))
                cost += _block_costs(error * ratio, weights, patch)
        best_scale = tl.where(cost < least_cost, scale, best_scale)
        least_cost = tl.minimum(cost, least_cost)
    tl.store(out + offsets, tl.ravel(narrow(best_scale, format)), inside)
