"""The kernels. `backends/reference.py` is their specification, and `launch.py` prepares their arguments.

A program works on patches of R × C values, C being a power of two from 32 up. Each writes its own maxima and sums to
its own place in `partial`, so there are no atomics, nothing to clear first, and the same result on every run.
"""

import triton
import triton.language as tl

from qconvert.backends.cuda.elements import (
    EXPONENT,
    MAGNITUDE,
    SIGN,
    WHOLE,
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
from qconvert.schemes import scaling

COST_CAP = tl.constexpr(scaling.COST_CAP)


@triton.jit
def _corner(columns: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The grid has one axis, because CUDA allows the other two only 65,535 programs."""
    across = (columns + width - 1) // width
    return tl.program_id(0) // across * height, tl.program_id(0) % across * width


@triton.jit
def _places(
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    stride: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    RUN: tl.constexpr = 8,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and their mask. A thread takes `RUN` items at a time: eight values, which are 16 bytes of BF16.

    Left to itself Triton gives a thread 16 bytes of codes too, and must then shuffle values through shared memory.
    """
    row = top + tl.arange(0, R)[:, None]
    column = tl.max_contiguous(tl.multiple_of(left + tl.arange(0, C), RUN), RUN)[None, :]
    return row.to(tl.int64) * stride + column, (row < bottom) & (column < stride)


@triton.jit
def _block_places(
    kind: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the scales of runs of `SPAN` values lie, and a mask. Flat, each falls to the thread that holds its run."""
    run = tl.arange(0, DOWN * ACROSS)
    row, column = top + run // ACROSS, left + run % ACROSS * SPAN
    at = (row.to(tl.uint32) // kind.height if kind.height else row * 0).to(tl.int64)
    if kind.width:
        at = at * ((columns + (kind.width - 1)) // kind.width) + column.to(tl.uint32) // kind.width
    return tl.max_contiguous(at, 1), (row < bottom) & (column < columns)


@triton.jit
def _spread(each: tl.tensor, R: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(each[:, None], (each.numel, R * C // each.numel)), (R, C))


@triton.jit
def _read_scales(
    tile: tl.tuple,
    kind: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The combined scale and the zero point of each value in a patch."""
    SCALE: tl.constexpr = kind.scale_format  # Triton 3.6 can pass a record on only under a constexpr name
    # One load serves a whole row of the patch, or else the eight values that a thread holds together.
    SPAN: tl.constexpr = 8 if kind.width != 0 and kind.width < C else C
    block, present = _block_places(kind, top, left, bottom, columns, R, C // SPAN, SPAN)
    scale = widen(tl.load(tile.scales + block, present, 0), SCALE)
    scale = _spread(combine(scale, tl.cast(tile.global_scale, tl.float32), kind.divides), R, C)
    zero = tl.full((R, C), kind.element.midpoint if kind.element.is_integer else 0, tl.float32)
    if kind.zero_point:
        zero = _spread(tl.load(tile.zeros + block, present, 0).to(tl.float32), R, C)
    return scale, zero


@triton.jit
def _read(
    tile: tl.tuple,
    kind: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A patch's values, then their factors: grid values, scales and zero points. Past the edges it reads zeros."""
    ELEMENT: tl.constexpr = kind.element
    at, inside = _places(top, left, bottom, columns, R, C)
    if ELEMENT.bits == 4:
        pairs_at, pairs_inside = _places(top, left // 2, bottom, tile.stride, R, C // 2, 4)
        pairs = tl.load(tile.data + pairs_at, pairs_inside, 0)
        code = tl.reshape(tl.join(pairs & 15, pairs >> 4), (R, C))
    else:
        code = tl.load(tile.data + at, inside, 0)
    if kind.coded:
        scale, zero = _read_scales(tile, kind, top, left, bottom, columns, R, C)
        held = code.to(tl.float32) - zero if ELEMENT.is_integer else widen(code, ELEMENT)
        if ELEMENT.is_integer or (ELEMENT.bits == 4 and kind.odd):
            held = tl.where(inside, held, 0.0)
        x = held * scale
    else:
        x = widen(code, ELEMENT)
        held, scale, zero = x, tl.full((R, C), 1, tl.float32), tl.full((R, C), 0, tl.float32)
    return x, held, scale, zero


@triton.jit(do_not_specialize=["rows"])
def decode(
    tile: tl.tuple,
    out: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    kind: tl.constexpr,
    format: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`partial` gets the bits of the largest magnitude, where NaN outranks any number. With no format, that is all."""
    top, left = _corner(columns, R, C)
    x, _, _, _ = _read(tile, kind, top, left, rows, columns, R, C)
    if format is not None:
        at, inside = _places(top, left, rows, columns, R, C)
        tl.store(out + at, narrow(x, format), inside)
    tl.store(partial + tl.program_id(0), tl.max(bits_of(x) & MAGNITUDE))


@triton.jit(do_not_specialize=["rows"])
def compare(
    reference: tl.tuple,
    candidate: tl.tuple,
    partial: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    reference_kind: tl.constexpr,
    kind: tl.constexpr,
    mantissa_bits: tl.constexpr,
    min_exponent: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`partial` gets the fields of `ErrorSums` after its count, as FP32, which holds a patch's counts exactly."""
    ELEMENT: tl.constexpr = kind.element
    top, left = _corner(columns, R, C)
    x, _, _, _ = _read(reference, reference_kind, top, left, rows, columns, R, C)
    y, held, scale, zero = _read(candidate, kind, top, left, rows, columns, R, C)
    t, wanted = x, x
    if kind.coded:
        t = tl.div_rn(x, from_bits(tl.maximum(bits_of(scale) & MAGNITUDE, 1 << 23) | (bits_of(scale) & SIGN)))
        wanted = clamp(t, zero, ELEMENT)
    exponent = tl.minimum(bits_of(wanted) & EXPONENT, bits_of(held) & EXPONENT) >> 23
    inverse_step = from_bits(((254 + mantissa_bits) - tl.maximum(exponent, 127 + min_exponent)) << 23)
    scaled = x * gain
    error = y * gain - scaled
    out, field = partial + tl.program_id(0), tl.num_programs(0).to(tl.int64)
    tl.store(out, bits_of(tl.sum(scaled * scaled)))
    tl.store(out + field, bits_of(tl.sum(scaled * error)))
    tl.store(out + 2 * field, bits_of(tl.sum(error * error)))
    tl.store(out + 3 * field, bits_of(tl.max(tl.abs(error))))
    tl.store(out + 4 * field, bits_of(tl.max(tl.abs(wanted - held) * inverse_step)))
    tl.store(out + 5 * field, bits_of(tl.sum(tl.where(tl.abs(t - wanted) > ELEMENT.top_step / 2, 1.0, 0.0))))
    tl.store(out + 6 * field, bits_of(tl.sum(tl.where((x != 0) & (y == 0), 1.0, 0.0))))


@triton.jit(do_not_specialize=["rows"])
def encode(
    tile: tl.tuple,
    target: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    source_kind: tl.constexpr,
    kind: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Under the scales that `target` holds. They may be of any size, which `divide` does not allow."""
    ELEMENT: tl.constexpr = kind.element
    top, left = _corner(columns, R, C)
    x, _, _, _ = _read(tile, source_kind, top, left, rows, columns, R, C)
    scale, zero = _read_scales(target, kind, top, left, rows, columns, R, C)
    _write(target, kind, to_codes(tl.div_rn(x, scale), zero, ELEMENT), top, left, rows, columns, R, C)


@triton.jit
def _patch(
    tile: tl.tuple,
    kind: tl.constexpr,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    cut: tl.constexpr,
) -> tl.tensor:
    """Values as (row, block, place in the block)."""
    x, _, _, _ = _read(tile, kind, top, left, bottom, columns, cut.rows, cut.columns)
    return tl.reshape(x, (cut.rows, cut.blocks, cut.span))


@triton.jit
def _block_maxima(bits: tl.tensor, cut: tl.constexpr) -> tl.tensor:
    most = tl.max(bits, 2, keep_dims=True)
    if cut.tall:
        most = tl.max(most, 0, keep_dims=True)
    return most


@triton.jit
def _block_costs(error: tl.tensor, weights: tl.tensor, cut: tl.constexpr) -> tl.tensor:
    weighted = error * error * tl.reshape(weights, (1, cut.blocks, cut.span))
    terms = tl.where(weighted < COST_CAP, weighted, COST_CAP).to(tl.int32)  # a NaN costs the cap too
    sixteens = tl.sum(tl.reshape(terms, (cut.rows, cut.blocks, cut.span // 16, 16)), 3)
    cost = tl.sum(sixteens.to(tl.int64), 2, keep_dims=True)
    if cut.tall:
        cost = tl.sum(cost, 0, keep_dims=True)
    return cost


@triton.jit(do_not_specialize=["rows"])
def choose_scales(
    tile: tl.tuple,
    target: tl.tuple,
    amax: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    region_rows: tl.tensor,
    region_columns: tl.tensor,
    source_kind: tl.constexpr,
    kind: tl.constexpr,
    rule: tl.constexpr,
    cut: tl.constexpr,
    encodes: tl.constexpr,
) -> None:
    """A program owns a region of whole blocks. If that is one patch, it is read once and stays in registers.

    A larger region, such as a very long row, is read again for each pass.
    """
    ELEMENT: tl.constexpr = kind.element
    SCALE: tl.constexpr = kind.scale_format
    R: tl.constexpr = cut.rows
    C: tl.constexpr = cut.columns
    DOWN: tl.constexpr = 1 if cut.tall else R
    height, width = region_rows, region_columns
    if cut.fits:  # as constants, these make every loop over patches disappear
        height, width = R, C
    top, left = _corner(columns, region_rows, width)
    bottom = tl.minimum(top + region_rows, rows)
    x = _patch(tile, source_kind, top, left, bottom, columns, cut)

    # Compared as integers, NaN and infinity outrank any number. Without a zero point, `above` is the magnitude.
    above = tl.full((DOWN, cut.blocks, 1), 0, tl.int32)
    below = above
    for down in range(0, height, R):
        for along in range(0, width, C):
            part = x if cut.fits else _patch(tile, source_kind, top + down, left + along, bottom, columns, cut)
            if kind.zero_point:
                above = tl.maximum(above, _block_maxima(bits_of(part), cut))
                below = tl.maximum(below, _block_maxima(bits_of(part) ^ SIGN, cut))
            else:
                above = tl.maximum(above, _block_maxima(bits_of(part) & MAGNITUDE, cut))

    global_scale = tl.cast(target.global_scale, tl.float32)
    extent = from_bits(above) + from_bits(below)
    if cut.uniform:
        extent = tl.broadcast_to(tl.cast(amax, tl.float32), (DOWN, cut.blocks, 1))
    scale = scale_by_rule(extent, global_scale, kind, rule)
    zero = tl.full((DOWN, cut.blocks, 1), ELEMENT.midpoint, tl.float32)
    if kind.zero_point:
        zero = (tl.minimum(tl.div_rn(from_bits(below), scale), zero + zero - 1) + WHOLE) - WHOLE

    # A uniform scale is stored by the tile's first value alone.
    limits = (1, 1) if cut.uniform else (bottom, columns)
    block, owned = _block_places(kind, top, left, limits[0], limits[1], DOWN, cut.blocks, cut.span)
    tl.store(target.scales + block, tl.ravel(narrow(scale, SCALE)), owned)
    if kind.zero_point:
        tl.store(target.zeros + block, tl.ravel(zero.to(tl.int32).to(tl.uint8)), owned)

    if encodes:
        step = combine(scale, global_scale, kind.divides, kind.moderate)
        for down in range(0, height, R):
            for along in range(0, width, C):
                part = x if cut.fits else _patch(tile, source_kind, top + down, left + along, bottom, columns, cut)
                codes = tl.reshape(to_codes(divide(part, step), zero, ELEMENT), (R, C))
                _write(target, kind, codes, top + down, left + along, bottom, columns, R, C)


@triton.jit(do_not_specialize=["rows", "block_size"])
def search_scales(
    tile: tl.tuple,
    given: tl.tuple,
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    region_rows: tl.tensor,
    region_columns: tl.tensor,
    block_size: tl.tensor,
    source_kind: tl.constexpr,
    kind: tl.constexpr,
    format: tl.constexpr,
    candidates: tl.constexpr,
    cut: tl.constexpr,
) -> None:
    """Regions are as in `choose_scales`."""
    ELEMENT: tl.constexpr = kind.element
    SCALE: tl.constexpr = kind.scale_format
    DOWN: tl.constexpr = 1 if cut.tall else cut.rows
    height, width = region_rows, region_columns
    if cut.fits:
        height, width = cut.rows, cut.columns
    top, left = _corner(columns, region_rows, width)
    bottom = tl.minimum(top + region_rows, rows)
    x = _patch(tile, source_kind, top, left, bottom, columns, cut)

    block, owned = _block_places(kind, top, left, bottom, columns, DOWN, cut.blocks, cut.span)
    own = tl.reshape(widen(tl.load(given.scales + block, owned, 0), SCALE), (DOWN, cut.blocks, 1))
    zero = tl.full((DOWN, cut.blocks, 1), ELEMENT.midpoint, tl.float32)
    if kind.zero_point:
        zero = tl.reshape(tl.load(given.zeros + block, owned, 0).to(tl.float32), (DOWN, cut.blocks, 1))

    global_scale = tl.cast(given.global_scale, tl.float32)
    best, least = own, tl.full((DOWN, cut.blocks, 1), 1 << 62, tl.int64)
    for index in range(candidates):
        moved = tl.minimum(bits_of(own) + tl.load(table + columns + index), 0x7F7FFFFF)
        candidate = nearest_scale(from_bits(moved), format)
        inverse = tl.div_rn(tl.full((), 1, tl.float32), combine(candidate, global_scale, kind.divides))
        ratio = tl.div_rn(candidate, own)
        cost = tl.full((DOWN, cut.blocks, 1), 0, tl.int64) - tl.where(index == 0, block_size, 0)
        for down in range(0, height, cut.rows):
            for along in range(0, width, cut.columns):
                part = x if cut.fits else _patch(tile, source_kind, top + down, left + along, bottom, columns, cut)
                weighed = left + along + tl.arange(0, cut.columns)
                weights = from_bits(tl.load(table + weighed, weighed < columns, 0))
                t = part * inverse
                error = rounding_error(t, zero, ELEMENT)
                if ELEMENT.is_integer:
                    error += tl.where(index == 0, 0.0, t - clamp(t, zero, ELEMENT))
                cost += _block_costs(error * ratio, weights, cut)
        best = tl.where(cost < least, candidate, best)
        least = tl.minimum(cost, least)
    tl.store(out + block, tl.ravel(narrow(best, format)), owned)


@triton.jit
def _write(
    target: tl.tuple,
    kind: tl.constexpr,
    codes: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    bottom: tl.tensor,
    columns: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    if kind.element.bits == 4:
        if kind.odd:  # such a row ends in a zero nibble
            codes = tl.where(left + tl.arange(0, C)[None, :] < columns, codes, 0)
        even, odd = tl.split(tl.reshape(codes, (R, C // 2, 2)))
        at, inside = _places(top, left // 2, bottom, target.stride, R, C // 2, 4)
        tl.store(target.data + at, even | (odd << 4), inside)
    else:
        at, inside = _places(top, left, bottom, columns, R, C)
        tl.store(target.data + at, codes, inside)
