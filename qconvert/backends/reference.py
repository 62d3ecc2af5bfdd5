"""The specification of the numerics, in plain torch. The other backends must give the same bytes."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.base import (
    Array,
    Backend,
    ErrorSums,
    FloatTile,
    NonFiniteError,
    QuantizedTile,
    Tile,
    carrier,
    step_grid,
)
from qconvert.schemes.formats import BF16, E4M3, E5M2, E8M0, F16, F32, Format
from qconvert.schemes.scaling import COST_CAP, ZERO_BLOCK_SCALE, Scaling

TORCH_DTYPES = {
    F32: torch.float32,
    F16: torch.float16,
    BF16: torch.bfloat16,
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E8M0: torch.float8_e8m0fnu,
}
Shape = tuple[int, int]


def quantize(x: Tensor, scaling: Scaling, importance: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """An FP32 matrix to its values on the element's grid, its scales and its zero points, all as FP32."""
    element, block = scaling.scheme.element, scaling.scheme.block_shape(*x.shape)
    blocks = _blocks(x, block)
    low, high = blocks.amin((1, 3)).clamp(max=0), blocks.amax((1, 3)).clamp(min=0)
    extent = high - low if scaling.scheme.zero_point else torch.maximum(high.abs(), low.abs())
    scales = choose_scales(extent if scaling.amax is None else torch.full_like(extent, scaling.amax), scaling)
    zeros = torch.full_like(scales, element.midpoint if element.is_integer else 0)
    if scaling.scheme.zero_point:
        zeros = (low.abs() / scales).round().clamp(max=element.top_code)
    if len(scaling.offsets) > 1:
        scales = _search(x, scales, zeros, scaling, x.new_ones(x.shape[1]) if importance is None else importance)
    steps = spread(combine(scales, scaling.global_scale, scaling.global_divides), block, x.shape)
    return to_grid(x / steps, element, spread(zeros, block, x.shape)), scales, zeros


def choose_scales(extent: Tensor, scaling: Scaling) -> Tensor:
    # Divisors are tensors throughout: on a GPU, torch turns division by a Python number into a multiplication.
    ideal = extent * scaling.boost / extent.new_tensor(scaling.divisor)
    ideal = combine(ideal, scaling.global_scale, not scaling.global_divides)
    ideal = torch.where(extent == 0, ZERO_BLOCK_SCALE, ideal).clamp(scaling.floor, scaling.scale_format.largest)
    if scaling.power_carry:
        ideal = ((ideal.view(torch.int32) + scaling.power_carry) & 0x7F800000).view(torch.float32)
    return narrow(ideal, scaling.scale_format)


def narrow(scales: Tensor, format: Format) -> Tensor:
    """The nearest positive, finite value of a scale format."""
    scales = scales.clamp(format.smallest, format.largest)
    stored = scales.to(TORCH_DTYPES[format]).float()
    if format == F16:  # its subnormals are coarse, and rounding far down would clip the block
        stored = torch.where(stored < scales * (1 - 2.0**-8), stored + format.smallest, stored)
    return stored


def combine(scales: Tensor, global_scale: float, divides: bool) -> Tensor:
    return scales / scales.new_tensor(global_scale) if divides else scales * global_scale


def limits(element: Format, zeros: Tensor) -> tuple[Tensor, Tensor]:
    if element.is_integer:
        return -zeros, element.top_code - zeros
    return zeros - element.largest, zeros + element.largest


def to_grid(t: Tensor, element: Format, zeros: Tensor) -> Tensor:
    """Clamp, then round to nearest even."""
    t = t.clamp(*limits(element, zeros))
    step = _step(t, element.mantissa_bits, element.min_exponent)
    return (t / step).round() * step


def spread(grid: Tensor, block: Shape, shape: tuple[int, ...]) -> Tensor:
    """One entry a block, to one entry an element."""
    rows, columns = (torch.arange(size, device=grid.device) // side for size, side in zip(shape, block, strict=True))
    return grid[rows][:, columns]


def _step(t: Tensor, mantissa_bits: int, min_exponent: int) -> Tensor:
    exponent = ((t.view(torch.int32) >> 23) & 0xFF).clamp(min=min_exponent + 127)
    return ((exponent - mantissa_bits) << 23).view(torch.float32)


def _blocks(x: Tensor, block: Shape) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % block[1], 0, -x.shape[0] % block[0]))
    return padded.reshape(-1, block[0], padded.shape[1] // block[1], block[1])


def _search(x: Tensor, scales: Tensor, zeros: Tensor, scaling: Scaling, importance: Tensor) -> Tensor:
    """The candidate of least weighted squared error, block by block.

    Terms are truncated to integers, whose sum is the same in any order and so on any device. That hides less than 1
    a term, so the rule's own scale starts with that much in hand and is never given up for a worse one.
    """
    block = scaling.scheme.block_shape(*x.shape)
    zeros, weights = spread(zeros, block, x.shape), importance * scaling.cost_gain

    def cost(candidate: Tensor) -> Tensor:
        inverse = torch.ones_like(candidate) / combine(candidate, scaling.global_scale, scaling.global_divides)
        t = x * spread(inverse, block, x.shape)
        error = (t - to_grid(t, scaling.scheme.element, zeros)) * spread(candidate / scales, block, x.shape)
        return _blocks((error * error * weights).nan_to_num(COST_CAP).clamp(max=COST_CAP).long(), block).sum((1, 3))

    best, least = scales, cost(scales) - block[0] * block[1]
    for offset in scaling.offsets[1:]:
        bits = (scales.view(torch.int32) + offset).clamp(max=0x7F7FFFFF)
        candidate = narrow(bits.view(torch.float32), scaling.scale_format)
        price = cost(candidate)
        best, least = torch.where(price < least, candidate, best), torch.minimum(price, least)
    return best


@cache
def _table(element: Format) -> Tensor:
    return torch.tensor([element.value(code) for code in range(1 << element.bits)], dtype=torch.float32)


def to_codes(values: Tensor, element: Format, zeros: Tensor) -> Tensor:
    if element.is_integer:
        return (values + zeros).to(torch.uint8)
    magnitudes = _table(element)[: element.top_code + 1].to(values.device)
    return (torch.searchsorted(magnitudes, values.abs().contiguous()) + values.signbit() * element.midpoint).byte()


def from_codes(codes: Tensor, element: Format, zeros: Tensor) -> Tensor:
    return codes.float() - zeros if element.is_integer else _table(element).to(codes.device)[codes.long()]


def _widen(tile: FloatTile) -> Tensor:
    return torch.from_numpy(tile.bits.copy()).view(TORCH_DTYPES[tile.format]).float()


def _store(values: Tensor, format: Format) -> FloatTile:
    raw = values.to(TORCH_DTYPES[format]).flatten().view(torch.uint8).numpy()
    return FloatTile(raw.view(carrier(format)).reshape(values.shape), format)


def _factors(tile: QuantizedTile) -> tuple[Tensor, Tensor, Tensor]:
    """Grid values, combined scales and zero points, one of each an element."""
    codes = torch.from_numpy(tile.codes.copy())
    if tile.element.bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)[:, : tile.columns]
    scales = combine(_widen(tile.scales), tile.global_scale, tile.global_divides)
    zeros = torch.full_like(scales, tile.element.midpoint if tile.element.is_integer else 0)
    if tile.zeros is not None:
        zeros = torch.from_numpy(tile.zeros.astype(np.float32))
    zeros = spread(zeros, tile.block, tile.shape)
    return from_codes(codes, tile.element, zeros), spread(scales, tile.block, tile.shape), zeros


def _values(tile: Tile) -> Tensor:
    if isinstance(tile, FloatTile):
        return _widen(tile)
    values, scales, _ = _factors(tile)
    return values * scales


class ReferenceBackend(Backend):
    def amax(self, tile: Tile) -> float:
        return _values(tile).abs().max().item()

    def encode(self, tile: Tile, scaling: Scaling, importance: Array | None = None) -> QuantizedTile:
        x, scheme = _values(tile), scaling.scheme
        if not x.isfinite().all():
            raise NonFiniteError
        block = scheme.block_shape(*tile.shape)
        values, scales, zeros = quantize(x, scaling, None if importance is None else torch.tensor(importance))
        codes = to_codes(values, scheme.element, spread(zeros, block, x.shape))
        if scheme.element.bits == 4:
            codes = torch.nn.functional.pad(codes, (0, x.shape[1] % 2))  # an odd row ends in a zero nibble
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        return QuantizedTile(
            scheme.element,
            x.shape[1],
            codes.contiguous().numpy(),
            block,
            _store(scales, scaling.scale_format),
            zeros.byte().contiguous().numpy() if scheme.zero_point else None,
            scaling.global_scale,
            scaling.global_divides,
        )

    def decode(self, tile: Tile, format: Format) -> FloatTile:
        decoded = _store(_values(tile), format)
        if not _widen(decoded).isfinite().all():
            raise NonFiniteError
        return decoded

    def _compare(self, reference: Tile, candidate: Tile, gain: float) -> ErrorSums:
        x, y = _values(reference), _values(candidate)
        wanted, held, outside = x, y, torch.zeros_like(x)
        if isinstance(candidate, QuantizedTile):
            held, scales, zeros = _factors(candidate)
            t = x / scales.abs().clamp(min=F32.smallest).copysign(scales)
            wanted = t.clamp(*limits(candidate.element, zeros))
            outside = (t - wanted).abs()
        step = _step(torch.minimum(wanted.abs(), held.abs()), *step_grid(candidate))
        scaled, error = x.double() * gain, (y.double() - x.double()) * gain
        return ErrorSums(
            count=x.numel(),
            xx=(scaled * scaled).sum().item(),
            xe=(scaled * error).sum().item(),
            ee=(error * error).sum().item(),
            largest=(y - x).abs().max().item(),
            steps=((wanted - held).abs() / step).max().item(),
            clipped=int((outside / _step(wanted, *step_grid(candidate)) > 0.5).sum()),
            flushed=int(((x != 0) & (y == 0)).sum()),
        )
