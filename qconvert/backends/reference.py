"""The specification of the numerics, in plain torch. The other backends must give the same bytes."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.base import (
    Array,
    Backend,
    ErrorSums,
    FloatTile,
    QuantizedTile,
    Scales,
    Tally,
    Tile,
    carrier,
    step_grid,
)
from qconvert.schemes.formats import BF16, E4M3, E5M2, E8M0, F16, F32, Format
from qconvert.schemes.scaling import COST_CAP, ZERO_BLOCK_SCALE, Candidates, Scaling

TORCH_DTYPES = {
    F32: torch.float32,
    F16: torch.float16,
    BF16: torch.bfloat16,
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E8M0: torch.float8_e8m0fnu,
}
Shape = tuple[int, int]


def choose_scales(x: Tensor, scaling: Scaling, shared: float | None) -> tuple[Tensor, Tensor]:
    """An FP32 matrix's scales, and its zero points or biases, as FP32. `shared` is as in `Backend.choose_scales`."""
    scheme, element = scaling.scheme, scaling.scheme.element
    blocks = _blocks(x, scheme.block_shape(*x.shape))
    low, high = blocks.amin((1, 3)).clamp(max=0), blocks.amax((1, 3)).clamp(min=0)
    extent = high - low if scheme.is_asymmetric else torch.maximum(high.abs(), low.abs())
    if shared is not None and not scheme.global_scale and not scheme.zero_point:
        extent = torch.full_like(extent, shared)
    if scheme.affine:  # zero lies on the grid, and so does the end of the range that is further from it
        points = (low.abs() / extent.clamp(min=F32.smallest) * element.top_code).round()
        below, above = low.abs() / points.clamp(min=1), high / (element.top_code - points).clamp(min=1)
        scales = scale_by_rule(torch.where(low.abs() < high, above, below) * element.top_code, scaling)
        return scales, bias_below(points * scales, scaling.scale_format)
    scales = scale_by_rule(extent, scaling, shared if shared is not None and scheme.global_scale else 1.0)
    if scheme.zero_point:
        return scales, (low.abs() / scales).round().clamp(max=element.top_code)
    return scales, torch.full_like(scales, element.midpoint if element.is_integer else 0)


def scale_by_rule(extent: Tensor, scaling: Scaling, global_scale: float = 1.0) -> Tensor:
    # Divisors are tensors throughout: on a GPU, torch turns division by a Python number into a multiplication.
    ideal = extent * scaling.boost / extent.new_tensor(scaling.divisor)
    ideal = combine(ideal, global_scale, not scaling.global_divides)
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


def bias_below(depth: Tensor, format: Format) -> Tensor:
    """The stored bias that lies so far below zero. None lies above it."""
    return torch.where(depth > 0, -narrow(depth, format), 0.0)


def candidate_of(scales: Tensor, offset: Tensor | int, format: Format) -> Tensor:
    return narrow((scales.view(torch.int32) + offset).clamp(0, 0x7F7FFFFF).view(torch.float32), format)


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


def search_scales(
    x: Tensor,
    scales: Tensor,
    zeros: Tensor,
    global_scale: float,
    scaling: Scaling,
    candidates: Candidates,
    importance: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The candidate of least weighted squared error, block by block. It takes and gives what `choose_scales` gives.

    Terms are truncated to integers, whose sum is the same in any order and so on any device. That hides less than 1
    a term, so the rule's own scale starts with that much in hand and is never given up for a worse one.

    With integers that have no bias, what another scale clips is added to its error once more. Clipping shrinks the
    largest weights, all in one direction, and in a model with outliers that harms more than its squared error says.
    """
    block, affine, format = scaling.scheme.block_shape(*x.shape), scaling.scheme.affine, scaling.scale_format
    points = torch.zeros_like(x) if affine else spread(zeros, block, x.shape)
    weights = (x.new_ones(x.shape[1]) if importance is None else importance) * candidates.cost_gain

    element = scaling.scheme.element

    def cost(candidate: Tensor, bias: Tensor, penalises_clipping: bool) -> Tensor:
        inverse = torch.ones_like(candidate) / combine(candidate, global_scale, scaling.global_divides)
        t = (x - spread(bias, block, x.shape) if affine else x) * spread(inverse, block, x.shape)
        error = t - to_grid(t, element, points)
        if penalises_clipping:
            error = error + (t - t.clamp(*limits(element, points)))
        error = error * spread(candidate / scales, block, x.shape)
        return _blocks((error * error * weights).nan_to_num(COST_CAP).clamp(max=COST_CAP).long(), block).sum((1, 3))

    best, chosen, least = scales, zeros, cost(scales, zeros, False) - block[0] * block[1]
    for number, offset in list(enumerate(candidates.offsets))[1:]:
        candidate = candidate_of(scales, offset, format)
        bias = bias_below((candidate - scales) * candidates.shifts[number] - zeros, format) if affine else zeros
        price = cost(candidate, bias, element.is_integer and not affine)
        best, chosen = torch.where(price < least, candidate, best), torch.where(price < least, bias, chosen)
        least = torch.minimum(price, least)
    return best, chosen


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


def _packed(codes: Tensor, element: Format) -> Array:
    if element.bits == 4:
        codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))  # an odd row ends in a zero nibble
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return codes.contiguous().cpu().numpy()


def as_tile(grid: Tensor, scales: Tensor, zeros: Tensor, scaling: Scaling) -> QuantizedTile:
    """From grid values, and what `choose_scales` gives. A global scale is left for the caller to add."""
    scheme, block = scaling.scheme, scaling.scheme.block_shape(*grid.shape)
    if scheme.affine:
        codes = (grid - spread(zeros / scales, block, grid.shape)).round().byte()
    else:
        codes = to_codes(grid, scheme.element, spread(zeros, block, grid.shape))
    held = _scales(block, scales.cpu(), zeros.cpu(), scaling)
    return QuantizedTile(scheme.element, grid.shape[1], _packed(codes, scheme.element), held)


def _scales(block: Shape, scales: Tensor, zeros: Tensor, scaling: Scaling) -> Scales:
    scheme, format = scaling.scheme, scaling.scale_format
    points = zeros.byte().contiguous().numpy() if scheme.zero_point else None
    return Scales(block, _store(scales, format), points, biases=_store(zeros, format) if scheme.affine else None)


def _global_scale(scales: Scales) -> float:
    return 1.0 if scales.global_scale is None else float(scales.global_scale.item())


def _zeros(scales: Scales, element: Format) -> Tensor:
    if scales.zeros is None:
        is_centred = element.is_integer and scales.biases is None
        return torch.full(scales.values.shape, element.midpoint * is_centred, dtype=torch.float32)
    return torch.from_numpy(scales.zeros.astype(np.float32))


def _spread_scales(scales: Scales, element: Format, shape: Shape) -> tuple[Tensor, Tensor]:
    """Combined scales and zero points, one of each an element."""
    steps = combine(_widen(scales.values), _global_scale(scales), scales.global_divides)
    return spread(steps, scales.block, shape), spread(_zeros(scales, element), scales.block, shape)


def _less_biases(x: Tensor, scales: Scales, sign: int = 1) -> Tensor:
    return x if scales.biases is None else x - sign * spread(_widen(scales.biases), scales.block, x.shape)


def _factors(tile: QuantizedTile) -> tuple[Tensor, Tensor, Tensor]:
    """Grid values, combined scales and zero points, one of each an element."""
    codes = torch.from_numpy(tile.codes.copy())
    if tile.element.bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)[:, : tile.columns]
    steps, zeros = _spread_scales(tile.scales, tile.element, tile.shape)
    return from_codes(codes, tile.element, zeros), steps, zeros


def _values(tile: Tile) -> Tensor:
    if isinstance(tile, FloatTile):
        return _widen(tile)
    values, scales, _ = _factors(tile)
    return _less_biases(values * scales, tile.scales, -1)


class ReferenceBackend(Backend):
    def __init__(self) -> None:
        super().__init__()
        self._tally = Tally()

    def collect(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        return tally

    def measure(self, tile: Tile) -> None:
        self._tally += Tally(peak=_values(tile).abs().nan_to_num(math.inf, math.inf).max().item())

    def choose_scales(self, x: Tile, scaling: Scaling, shared: Array | None) -> Scales:
        scheme = scaling.scheme
        scales, zeros = choose_scales(_values(x), scaling, None if shared is None else shared.item())
        held = _scales(scheme.block_shape(*x.shape), scales, zeros, scaling)
        return replace(
            held, global_scale=shared if scheme.global_scale else None, global_divides=scaling.global_divides
        )

    def search_scales(
        self, x: Tile, scales: Scales, scaling: Scaling, candidates: Candidates, importance: Array | None
    ) -> Scales:
        zeros = _widen(scales.biases) if scales.biases else _zeros(scales, scaling.scheme.element)
        weights = None if importance is None else torch.tensor(importance)
        own = _widen(scales.values), zeros, _global_scale(scales)
        best = _scales(scales.block, *search_scales(_values(x), *own, scaling, candidates, weights), scaling)
        return replace(scales, values=best.values, biases=best.biases)

    def encode(self, x: Tile, scales: Scales, element: Format, compare: bool = True) -> QuantizedTile:
        steps, zeros = _spread_scales(scales, element, x.shape)
        codes = to_codes(to_grid(_less_biases(_values(x), scales) / steps, element, zeros), element, zeros)
        encoded = QuantizedTile(element, x.shape[1], _packed(codes, element), scales)
        if compare:
            self.compare(x, encoded)
        return encoded

    def decode(self, tile: Tile, format: Format, compare: bool = True) -> FloatTile:
        self.measure(tile)
        decoded = _store(_values(tile), format)
        if compare:
            self.compare(tile, decoded)
        return decoded

    def compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        x, y = _values(reference), _values(candidate)
        if isinstance(candidate, QuantizedTile):
            held, scales, zeros = _factors(candidate)
            t = _less_biases(x, candidate.scales) / scales.abs().clamp(min=F32.smallest).copysign(scales)
            wanted, grid = t.clamp(*limits(candidate.element, zeros)), step_grid(candidate.element, True)
        else:
            t, wanted, held, grid = x, x, y, step_grid(candidate.format, False)
        scaled, error = x.double() * gain, (y.double() - x.double()) * gain
        errors = ErrorSums(
            count=x.numel(),
            xx=(scaled * scaled).sum().item(),
            xe=(scaled * error).sum().item(),
            ee=(error * error).sum().item(),
            largest=(y * gain - x * gain).abs().max().item(),
            steps=((wanted - held).abs() / _step(torch.minimum(wanted.abs(), held.abs()), *grid)).max().item(),
            clipped=int(((t - wanted).abs() / _step(wanted, *grid) > 0.5).sum()),
            flushed=int(((x != 0) & (y == 0)).sum()),
        )
        self._tally += Tally(errors)
