"""The specification of the numerics, in plain torch. Every backend must give the same bytes.

All tensors here hold FP32 unless they are codes. A value is "scaled" when it has been divided by its block's scale,
and so can be compared with the element format's grid. `zeros` are zero points, or in an affine scheme biases.
`reference_backend.py` makes a backend of these functions, and GPTQ and `training.py` call them directly.
"""

from functools import cache

import torch
from torch import Tensor

from qconvert.backends.base import Array, FloatTile, QuantizedTile, Scales, carrier
from qconvert.schemes.formats import BF16, E4M3, E5M2, E8M0, F16, F32, Format
from qconvert.schemes.scaling import COST_CAP, ZERO_BLOCK_SCALE, Candidates, Scaling

Shape = tuple[int, int]

TORCH_DTYPES = {
    F32: torch.float32,
    F16: torch.float16,
    BF16: torch.bfloat16,
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E8M0: torch.float8_e8m0fnu,
}
EXPONENT_MASK = 0x7F800000  # of an FP32 number
LARGEST_FLOAT_BITS = 0x7F7FFFFF
WITHIN_BLOCK = (1, 3)  # the axes of what `_blocks` returns that run over one block


# Choosing scales.


def choose_scales(x: Tensor, scaling: Scaling, shared: float | None) -> tuple[Tensor, Tensor]:
    """Returns a matrix's scales and zeros, one of each a block. `shared` is as in `Backend.choose_scales`."""
    blocks = _blocks(x, scaling.scheme.block_shape(*x.shape))
    return scales_for_range(blocks.amin(WITHIN_BLOCK), blocks.amax(WITHIN_BLOCK), scaling, shared)


def scales_for_range(
    least: Tensor, greatest: Tensor, scaling: Scaling, shared: float | Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the scales and zeros of blocks with these extremes. A tensor gives blocks their own global scales."""
    scheme = scaling.scheme
    element = scheme.element
    low = least.clamp(max=0)
    high = greatest.clamp(min=0)
    depth = low.abs()
    extent = high - low if scheme.is_asymmetric else torch.maximum(high.abs(), depth)

    global_scale: float | Tensor = 1.0
    if shared is not None and scheme.global_scale:
        global_scale = shared
    elif shared is not None and not scheme.zero_point:
        extent = torch.full_like(extent, float(shared))

    if scheme.affine:
        return _affine_scales(high, depth, extent, scaling)
    scales = scale_by_rule(extent, scaling, global_scale)
    if scheme.zero_point:
        return scales, (depth / scales).round().clamp(max=element.top_code)
    return scales, torch.full_like(scales, element.midpoint if element.is_integer else 0)


def _affine_scales(high: Tensor, depth: Tensor, extent: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Returns scales and biases that put zero on the grid, and the end of the range that is further from it too."""
    top_code = scaling.scheme.element.top_code
    code_of_zero = (depth / extent.clamp(min=F32.smallest) * top_code).round()
    step_below = depth / code_of_zero.clamp(min=1)
    step_above = high / (top_code - code_of_zero).clamp(min=1)
    step = torch.where(depth < high, step_above, step_below)
    scales = scale_by_rule(step * top_code, scaling)
    return scales, bias_below(code_of_zero * scales, scaling.scale_format)


def scale_by_rule(extent: Tensor, scaling: Scaling, global_scale: float | Tensor = 1.0) -> Tensor:
    """Returns the stored scale of blocks of this extent: their largest magnitude, or if asymmetric their range."""
    # Divisors are tensors throughout: on a GPU, torch turns division by a Python number into a multiplication.
    ideal = extent * scaling.boost / extent.new_tensor(scaling.divisor)
    ideal = combine(ideal, global_scale, divides=not scaling.global_divides)
    ideal = torch.where(extent == 0, ZERO_BLOCK_SCALE, ideal)
    ideal = ideal.clamp(scaling.floor, scaling.scale_format.largest)
    if scaling.power_carry:
        power_bits = (ideal.view(torch.int32) + scaling.power_carry) & EXPONENT_MASK
        ideal = power_bits.view(torch.float32)
    return narrow(ideal, scaling.scale_format)


def narrow(scales: Tensor, format: Format) -> Tensor:
    """Returns the nearest positive, finite values of a scale format."""
    scales = scales.clamp(format.smallest, format.largest)
    stored = scales.to(TORCH_DTYPES[format]).float()
    if format == F16:  # its subnormals are coarse, and rounding far down would clip the block
        stored = torch.where(stored < scales * (1 - 2.0**-8), stored + format.smallest, stored)
    return stored


def bias_below(depth: Tensor, format: Format) -> Tensor:
    """Returns the storable bias that lies nearest to `depth` below zero. No bias lies above zero."""
    return torch.where(depth > 0, -narrow(depth, format), 0.0)


def combine(scales: Tensor, global_scale: float | Tensor, divides: bool) -> Tensor:
    """Returns the scales divided or multiplied by the global scale."""
    if divides:
        return scales / torch.as_tensor(global_scale, dtype=scales.dtype, device=scales.device)
    return scales * global_scale


# Searching for better scales.


def candidate_of(scales: Tensor, offset: Tensor | int, format: Format) -> Tensor:
    """Returns the storable scales that come of adding an offset to these scales' FP32 bits."""
    moved_bits = (scales.view(torch.int32) + offset).clamp(0, LARGEST_FLOAT_BITS)
    return narrow(moved_bits.view(torch.float32), format)


def search_scales(
    x: Tensor,
    scales: Tensor,
    zeros: Tensor,
    global_scale: float,
    scaling: Scaling,
    candidates: Candidates,
    importance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns each block's candidate of least weighted squared error. It takes and gives what `choose_scales` gives.

    Terms are truncated to integers, whose sum is the same in any order and so on any device. That hides less than 1
    a term, so the rule's own scale starts with that much in hand and is never given up for a worse one.

    With integers that have no bias, what another scale clips is added to its error once more. Clipping shrinks the
    largest weights, all in one direction, and in a model with outliers that harms more than its squared error says.
    """
    element = scaling.scheme.element
    is_affine = scaling.scheme.affine
    block = scaling.scheme.block_shape(*x.shape)
    zero_points = torch.zeros_like(x) if is_affine else spread(zeros, block, x.shape)
    if importance is None:
        importance = x.new_ones(x.shape[1])
    weights = importance * candidates.cost_gain

    def cost_of(candidate: Tensor, biases: Tensor, penalises_clipping: bool) -> Tensor:
        inverse_steps = torch.ones_like(candidate) / combine(candidate, global_scale, scaling.global_divides)
        unbiased = x - spread(biases, block, x.shape) if is_affine else x
        scaled = unbiased * spread(inverse_steps, block, x.shape)
        error = scaled - to_grid(scaled, element, zero_points)
        if penalises_clipping:
            error = error + (scaled - clamp(scaled, element, zero_points))
        error = error * spread(candidate / scales, block, x.shape)
        terms = (error * error * weights).nan_to_num(COST_CAP).clamp(max=COST_CAP).long()
        return _blocks(terms, block).sum(WITHIN_BLOCK)

    best_scales = scales
    best_zeros = zeros
    least_cost = cost_of(scales, zeros, penalises_clipping=False) - block[0] * block[1]
    for number in range(1, len(candidates.offsets)):
        candidate = candidate_of(scales, candidates.offsets[number], scaling.scale_format)
        candidate_zeros = zeros
        if is_affine:
            depth = (candidate - scales) * candidates.shifts[number] - zeros
            candidate_zeros = bias_below(depth, scaling.scale_format)
        cost = cost_of(candidate, candidate_zeros, penalises_clipping=element.is_integer and not is_affine)
        is_better = cost < least_cost
        best_scales = torch.where(is_better, candidate, best_scales)
        best_zeros = torch.where(is_better, candidate_zeros, best_zeros)
        least_cost = torch.minimum(cost, least_cost)
    return best_scales, best_zeros


# Rounding values.


def clamp(scaled: Tensor, element: Format, zeros: Tensor) -> Tensor:
    """Clamps into the range that the format's codes cover. A float format's zero points must be 0."""
    if element.is_integer:
        return scaled.clamp(-zeros, element.top_code - zeros)
    return scaled.clamp(zeros - element.largest, zeros + element.largest)


def to_grid(scaled: Tensor, element: Format, zeros: Tensor) -> Tensor:
    """Clamps, and then rounds to the nearest value of the format's grid, and a tie to the even one."""
    clamped = clamp(scaled, element, zeros)
    step = grid_step(clamped, element.mantissa_bits, element.min_exponent)
    return (clamped / step).round() * step


def grid_step(scaled: Tensor, mantissa_bits: int, min_exponent: int) -> Tensor:
    """Returns the step of a grid near each value. `Format.min_exponent` gives the formula."""
    biased_exponent = (scaled.view(torch.int32) & EXPONENT_MASK) >> F32.mantissa_bits
    biased_exponent = biased_exponent.clamp(min=min_exponent + F32.bias)
    return ((biased_exponent - mantissa_bits) << F32.mantissa_bits).view(torch.float32)


@cache
def _value_of_every_code(element: Format) -> Tensor:
    return torch.tensor([element.value(code) for code in range(1 << element.bits)], dtype=torch.float32)


def to_codes(values: Tensor, element: Format, zeros: Tensor) -> Tensor:
    """Returns the codes, one to a byte, of values that lie on the format's grid."""
    if element.is_integer:
        return (values + zeros).to(torch.uint8)
    magnitudes = _value_of_every_code(element)[: element.top_code + 1].to(values.device)
    unsigned_codes = torch.searchsorted(magnitudes, values.abs().contiguous())
    return (unsigned_codes + values.signbit() * element.midpoint).byte()


def from_codes(codes: Tensor, element: Format, zeros: Tensor) -> Tensor:
    """Returns the values on the format's grid that codes stand for."""
    if element.is_integer:
        return codes.float() - zeros
    return _value_of_every_code(element).to(codes.device)[codes.long()]


# Blocks.


def spread(grid: Tensor, block: Shape, shape: tuple[int, ...]) -> Tensor:
    """Repeats one entry for each block into one for each value of a matrix of this shape."""
    rows, columns = shape
    by_row = grid.repeat_interleave(block[0], 0)[:rows]
    return by_row.repeat_interleave(block[1], 1)[:, :columns]


def _blocks(x: Tensor, block: Shape) -> Tensor:
    """Pads a matrix with zeros to whole blocks, and splits each axis in two: the block, and the place in it."""
    block_rows, block_columns = block
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % block_columns, 0, -x.shape[0] % block_rows))
    return padded.reshape(-1, block_rows, padded.shape[1] // block_columns, block_columns)


# From tensors to tiles.


def as_tile(grid: Tensor, scales: Tensor, zeros: Tensor, scaling: Scaling) -> QuantizedTile:
    """Returns the tile of values on the grid, under what `choose_scales` gave. The caller adds any global scale."""
    scheme = scaling.scheme
    block = scheme.block_shape(*grid.shape)
    if scheme.affine:
        codes = (grid - spread(zeros / scales, block, grid.shape)).round().byte()
    else:
        codes = to_codes(grid, scheme.element, spread(zeros, block, grid.shape))
    stored_scales = as_scales(block, scales.cpu(), zeros.cpu(), scaling)
    return QuantizedTile(scheme.element, grid.shape[1], pack_codes(codes, scheme.element), stored_scales)


def as_scales(block: Shape, scales: Tensor, zeros: Tensor, scaling: Scaling) -> Scales:
    """Returns what `choose_scales` gave as a tile holds it, without a global scale."""
    scheme = scaling.scheme
    return Scales(
        block,
        values=as_float_tile(scales, scaling.scale_format),
        zeros=zeros.byte().contiguous().numpy() if scheme.zero_point else None,
        biases=as_float_tile(zeros, scaling.scale_format) if scheme.affine else None,
    )


def as_float_tile(values: Tensor, format: Format) -> FloatTile:
    """Rounds values to a format, and returns their bit patterns."""
    raw_bytes = values.to(TORCH_DTYPES[format]).flatten().view(torch.uint8).numpy()
    return FloatTile(raw_bytes.view(carrier(format)).reshape(values.shape), format)


def pack_codes(codes: Tensor, element: Format) -> Array:
    """Returns codes as a tile holds them: 4-bit ones two to a byte, with the even column's low."""
    if element.bits == 4:
        codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))  # an odd row ends in a zero nibble
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return codes.contiguous().cpu().numpy()
