"""The functions of `reference.py` as a backend. `--device reference` chooses it, and tests hold the others to it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qconvert.backends.base import Array, Backend, ErrorSums, FloatTile, QuantizedTile, Scales, Tally, Tile, step_grid
from qconvert.backends.reference import (
    TORCH_DTYPES,
    Shape,
    as_float_tile,
    as_scales,
    choose_scales,
    clamp,
    combine,
    from_codes,
    grid_step,
    pack_codes,
    search_scales,
    spread,
    to_codes,
    to_grid,
)
from qconvert.schemes.formats import F32, Format
from qconvert.schemes.scaling import Candidates, Scaling


class ReferenceBackend(Backend):
    """Computes in plain torch on the CPU, slowly. It sums its statistics in FP64."""

    def __init__(self) -> None:
        super().__init__()
        self._tally = Tally()

    def collect(self) -> Tally:
        tally = self._tally
        self._tally = Tally()
        return tally

    def measure(self, tile: Tile) -> None:
        magnitudes = _values(tile).abs().nan_to_num(nan=math.inf, posinf=math.inf)
        self._tally += Tally(peak=magnitudes.max().item())

    def choose_scales(self, x: Tile, scaling: Scaling, shared: Array | None) -> Scales:
        scheme = scaling.scheme
        scales, zeros = choose_scales(_values(x), scaling, None if shared is None else shared.item())
        stored = as_scales(scheme.block_shape(*x.shape), scales, zeros, scaling)
        global_scale = shared if scheme.global_scale else None
        return replace(stored, global_scale=global_scale, global_divides=scaling.global_divides)

    def search_scales(
        self, x: Tile, scales: Scales, scaling: Scaling, candidates: Candidates, importance: Array | None
    ) -> Scales:
        zeros = _zero_points(scales, scaling.scheme.element) if scales.biases is None else _widen(scales.biases)
        weights = None if importance is None else torch.tensor(importance)
        best_scales, best_zeros = search_scales(
            _values(x), _widen(scales.values), zeros, _global_scale(scales), scaling, candidates, weights
        )
        best = as_scales(scales.block, best_scales, best_zeros, scaling)
        return replace(scales, values=best.values, biases=best.biases)

    def encode(self, x: Tile, scales: Scales, element: Format, compare: bool = True) -> QuantizedTile:
        steps, zero_points = _spread_scales(scales, element, x.shape)
        scaled = _without_biases(_values(x), scales) / steps
        codes = to_codes(to_grid(scaled, element, zero_points), element, zero_points)
        encoded = QuantizedTile(element, x.shape[1], pack_codes(codes, element), scales)
        if compare:
            self.compare(x, encoded)
        return encoded

    def decode(self, tile: Tile, format: Format, compare: bool = True) -> FloatTile:
        self.measure(tile)
        decoded = as_float_tile(_values(tile), format)
        if compare:
            self.compare(tile, decoded)
        return decoded

    def compare(self, reference: Tile, candidate: Tile, gain: float = 1.0) -> None:
        x = _values(reference)
        decoded = _values(candidate)
        most_steps, clipped = _errors_on_grid(x, candidate)
        gained = x.double() * gain
        error = (decoded.double() - x.double()) * gain
        errors = ErrorSums(
            count=x.numel(),
            xx=(gained * gained).sum().item(),
            xe=(gained * error).sum().item(),
            ee=(error * error).sum().item(),
            largest=(decoded * gain - x * gain).abs().max().item(),
            steps=most_steps,
            clipped=clipped,
            flushed=int(((x != 0) & (decoded == 0)).sum()),
        )
        self._tally += Tally(errors)


def _errors_on_grid(x: Tensor, candidate: Tile) -> tuple[float, int]:
    """Returns the `steps` and the `clipped` of `ErrorSums`, for a candidate that stands for the values x."""
    if isinstance(candidate, QuantizedTile):
        stored, steps, zero_points = _factors(candidate)
        nonzero_steps = steps.abs().clamp(min=F32.smallest).copysign(steps)  # another tool's scale may be zero
        scaled = _without_biases(x, candidate.scales) / nonzero_steps
        wanted = clamp(scaled, candidate.element, zero_points)
        grid = step_grid(candidate.element, quantized=True)
    else:
        stored = _widen(candidate)
        scaled = x
        wanted = x
        grid = step_grid(candidate.format, quantized=False)
    lesser_magnitude = torch.minimum(wanted.abs(), stored.abs())
    steps_from_wanted = (wanted - stored).abs() / grid_step(lesser_magnitude, *grid)
    steps_beyond_range = (scaled - wanted).abs() / grid_step(wanted, *grid)
    return steps_from_wanted.max().item(), int((steps_beyond_range > 0.5).sum())


class _Factors(NamedTuple):
    """What each value of a quantized tile is made of, but for its bias."""

    on_grid: Tensor  # with the zero point taken off
    steps: Tensor  # the scales, with the global scale folded in
    zero_points: Tensor


def _values(tile: Tile) -> Tensor:
    """Returns a tile's values in FP32."""
    if isinstance(tile, FloatTile):
        return _widen(tile)
    factors = _factors(tile)
    values = factors.on_grid * factors.steps
    if tile.scales.biases is None:
        return values
    return values + spread(_widen(tile.scales.biases), tile.scales.block, tile.shape)


def _factors(tile: QuantizedTile) -> _Factors:
    codes = torch.from_numpy(tile.codes.copy())
    if tile.element.bits == 4:
        nibbles = torch.stack((codes & 0xF, codes >> 4), -1).flatten(1)
        codes = nibbles[:, : tile.columns]
    steps, zero_points = _spread_scales(tile.scales, tile.element, tile.shape)
    return _Factors(from_codes(codes, tile.element, zero_points), steps, zero_points)


def _spread_scales(scales: Scales, element: Format, shape: Shape) -> tuple[Tensor, Tensor]:
    """Returns each value's scale, with the global scale folded in, and its zero point."""
    steps = combine(_widen(scales.values), _global_scale(scales), scales.global_divides)
    zero_points = _zero_points(scales, element)
    return spread(steps, scales.block, shape), spread(zero_points, scales.block, shape)


def _without_biases(x: Tensor, scales: Scales) -> Tensor:
    if scales.biases is None:
        return x
    return x - spread(_widen(scales.biases), scales.block, x.shape)


def _zero_points(scales: Scales, element: Format) -> Tensor:
    """Returns each block's zero point, whether it is stored or implied."""
    if scales.zeros is not None:
        return torch.from_numpy(scales.zeros.astype(np.float32))
    is_centred = element.is_integer and scales.biases is None
    return torch.full(scales.values.shape, element.midpoint if is_centred else 0, dtype=torch.float32)


def _global_scale(scales: Scales) -> float:
    return 1.0 if scales.global_scale is None else float(scales.global_scale.item())


def _widen(tile: FloatTile) -> Tensor:
    return torch.from_numpy(tile.bits.copy()).view(TORCH_DTYPES[tile.format]).float()
