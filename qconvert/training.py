"""The converter's rounding on torch tensors, so that a model trains against what it will be exported as."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from qconvert.backends import reference
from qconvert.backends.reference import TORCH_DTYPES
from qconvert.errors import InputError
from qconvert.rounding import rounder_for
from qconvert.rounding.nearest import RoundToNearest
from qconvert.rounding.search import Search
from qconvert.schemes.formats import DENSE, E4M3, E5M2, F32, Format
from qconvert.schemes.presets import scheme_named
from qconvert.schemes.scaling import RuleName, ScaleRule
from qconvert.schemes.scheme import SCHEMES, TENSOR, Scheme


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A tensor's codes and scales.

    value = (what the code stands for − zero point) × (scale / global scale).
    """

    scheme: str
    codes: Tensor  # uint8, one a value: a float format's bit pattern, or an integer in offset binary
    scales: Tensor  # in their stored dtype; the last two axes are the grid of blocks
    zero_points: Tensor | None  # uint8, one a scale. Without them an integer's zero is 2^(bits − 1)
    global_scale: float
    dtype: torch.dtype  # of the tensor that was quantized


def quantize_tensor(
    tensor: Tensor,
    scheme: str,
    *,
    scale_dtype: torch.dtype | None = None,
    scale_rule: RuleName = "max",
    margin: int = 0,
    amax: float | None = None,
) -> QuantizedTensor:
    """Returns the codes and scales that the converter would store. The options are those of `fake_quantize`."""
    x = _widen(tensor)
    if not x.numel() or not x.isfinite().all():
        problem = "holds a NaN or an infinity" if x.numel() else "is empty"
        raise InputError(f"A tensor of shape {list(x.shape)} {problem}, so it has no codes. fake_quantize accepts it.")
    rounder = _rounder(scheme, scale_dtype or tensor.dtype, ScaleRule(scale_rule, margin), amax)
    scaling = rounder.scaling
    element = scaling.scheme.element
    chosen = _choose_scales(x, rounder, amax)
    steps, zero_points = _spread_scales(chosen, scaling.scheme, x.shape)
    on_grid = reference.to_grid(x / steps, element, zero_points)
    return QuantizedTensor(
        scheme=scaling.scheme.name,
        codes=reference.to_codes(on_grid, element, zero_points),
        scales=chosen.scales.to(TORCH_DTYPES[scaling.scale_format]),
        zero_points=chosen.zero_points.byte() if scaling.scheme.zero_point else None,
        global_scale=chosen.global_scale,
        dtype=tensor.dtype,
    )


def dequantize_tensor(quantized: QuantizedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the values, worked out in FP32 and then rounded once to `dtype`, by default the original tensor's."""
    scheme = scheme_named(quantized.scheme)
    scales = quantized.scales.float()
    zero_points = quantized.zero_points
    if zero_points is None:
        zero_points = torch.full_like(scales, scheme.element.midpoint)
    stored = _BlockScales(scales, zero_points, quantized.global_scale)
    steps, zero_points = _spread_scales(stored, scheme, quantized.codes.shape)
    on_grid = reference.from_codes(quantized.codes, scheme.element, zero_points)
    return (on_grid * steps).to(dtype or quantized.dtype)


def fake_quantize(
    tensor: Tensor,
    scheme: str,
    *,
    scale_dtype: torch.dtype | None = None,
    scale_rule: RuleName = "max",
    margin: int = 0,
    amax: float | None = None,
) -> Tensor:
    """Quantizes and dequantizes. The gradient passes straight through, except where values were clipped.

    Scales are rounded to `scale_dtype`, by default the tensor's own. `amax` is the largest magnitude of all the
    layers that share one scale, such as q, k and v. NaN and infinity pass unchanged, for a loss scaler to see.
    """

    def round_values(x: Tensor) -> _Rounded:
        rounder = _rounder(scheme, scale_dtype or tensor.dtype, ScaleRule(scale_rule, margin), amax)
        if not x.numel():
            return _Rounded(x, clipped=x.bool())
        scaling = rounder.scaling
        steps, zero_points = _spread_scales(_choose_scales(x, rounder, amax), scaling.scheme, x.shape)
        return _round(x, scaling.scheme.element, steps, zero_points)

    return _straight_through(tensor, round_values, None)


class DelayedScalingFP8(torch.nn.Module):
    """Rounds values to E4M3 going forward and gradients to E5M2 going back, each under a scale from earlier steps.

    A scale is 2^margin × the largest of the last `history` maxima, over the format's largest value. Maxima that are
    zero or not finite are not recorded, and none is in eval mode. Until one is, a tensor is scaled by its own.
    """

    amax_history: Tensor
    gradient_amax_history: Tensor

    def __init__(self, history: int = 16, margin: int = 0) -> None:
        super().__init__()
        if history < 1:
            raise InputError(f"history is {history}. Give a whole number from 1 up.")
        self._rule = ScaleRule("max", margin)
        self.register_buffer("amax_history", torch.zeros(history, dtype=torch.float32))
        self.register_buffer("gradient_amax_history", torch.zeros(history, dtype=torch.float32))

    def forward(self, tensor: Tensor) -> Tensor:
        return _straight_through(tensor, self._round_values, self._round_gradient)

    def _round_values(self, x: Tensor) -> "_Rounded":
        return self._round_and_record(x, E4M3, self.amax_history)

    def _round_gradient(self, gradient: Tensor) -> "_Rounded":
        return self._round_and_record(gradient, E5M2, self.gradient_amax_history)

    def _round_and_record(self, x: Tensor, element: Format, history: Tensor) -> "_Rounded":
        """Rounds under the history's scale, and records this step's maximum. The host never waits for the device."""
        magnitudes = torch.cat((x.abs().flatten(), x.new_zeros(1)))  # the zero serves an empty tensor
        recorded_amax = history.max()
        extent = torch.where(recorded_amax > 0, recorded_amax, _finite(magnitudes).max())
        scaling = rounder_for(Scheme(element, TENSOR), F32, self._rule).scaling
        scale = reference.scale_by_rule(extent, scaling)
        if self.training:
            amax = magnitudes.max()
            is_recorded = (amax > 0) & amax.isfinite()
            advanced = torch.cat((amax[None], history[:-1]))
            history.copy_(torch.where(is_recorded, advanced, history))
        return _round(x, element, scale, torch.zeros_like(scale))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows the model to a device, but not to a narrower dtype: FP16 cannot hold a small gradient's maximum."""

        def keep_dtype(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call]
        return self


class _Rounded(NamedTuple):
    """FP32 values after rounding, and a mask of those that were clipped."""

    values: Tensor
    clipped: Tensor


class _BlockScales(NamedTuple):
    """A tensor's scales and zero points, whose last two axes are the grid of blocks, and its global scale."""

    scales: Tensor
    zero_points: Tensor
    global_scale: float


Rounding = Callable[[Tensor], _Rounded]


class _StraightThrough(torch.autograd.Function):
    """Rounds going forward. Going back it passes the gradient on, rounded if asked, except to clipped values."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, round_values: Rounding, round_gradient: Rounding | None) -> Tensor:
        rounded = round_values(_widen(tensor))
        context.save_for_backward(rounded.clipped)
        context.round_gradient = round_gradient
        return rounded.values.to(tensor.dtype, copy=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.round_gradient is not None:
            gradient = context.round_gradient(_widen(gradient)).values.to(gradient.dtype)
        (clipped,) = context.saved_tensors
        return gradient.masked_fill(clipped, 0), None, None


_straight_through: Callable[[Tensor, Rounding, Rounding | None], Tensor] = _StraightThrough.apply


def _round(x: Tensor, element: Format, steps: Tensor, zero_points: Tensor) -> _Rounded:
    """Rounds the finite values, and leaves the others as they are.

    As in the converter's report, a value is clipped when it lies more than half a step outside the grid.
    """
    scaled = _finite(x) / steps
    on_grid = reference.to_grid(scaled, element, zero_points)
    if element.is_integer:
        on_grid = on_grid + 0.0  # integers have no negative zero
    values = torch.where(x.isfinite(), on_grid * steps, x)
    return _Rounded(values, clipped=(scaled - on_grid).abs() > element.top_step / 2)


def _finite(x: Tensor) -> Tensor:
    """Returns the values with zero in place of NaN and infinity."""
    return x.nan_to_num(nan=0, posinf=0, neginf=0)


def _widen(tensor: Tensor) -> Tensor:
    """Returns a tensor's values in FP32, outside the graph of gradients. It refuses what cannot be quantized."""
    _dense_format(tensor.dtype, "The tensor's dtype")
    if not tensor.dim():
        raise InputError("The tensor is a scalar. Give it at least one axis.")
    return tensor.detach().float()


def _dense_format(dtype: torch.dtype, what: str) -> Format:
    """Returns the format of BF16, FP16 or FP32. For any other dtype, the error begins with `what`."""
    try:
        return DENSE[str(dtype).removeprefix("torch.")]
    except KeyError:
        raise InputError(f"{what} is {dtype}. Use one of {', '.join(DENSE)}.") from None


def _rounder(scheme_name: str, scale_dtype: torch.dtype, rule: ScaleRule, amax: float | None) -> RoundToNearest:
    """Checks the caller's options, and returns the rounder that they ask for."""
    scheme = scheme_named(scheme_name, SCHEMES)
    scale_format = _dense_format(scale_dtype, "scale_dtype")
    if amax is not None and not scheme.shares_scale:
        raise InputError(f"{scheme.name} shares no scale between layers. Leave amax out.")
    if amax is not None and not 0 <= amax < math.inf:
        raise InputError(f"amax is {amax}. Give a finite number that is not negative.")
    return rounder_for(scheme, scheme.scale_format or scale_format, rule, global_divides=True)


def _choose_scales(x: Tensor, rounder: RoundToNearest, amax: float | None) -> _BlockScales:
    """Chooses the scales of a tensor that is not empty. They keep its leading axes, of length 1 under one scale."""
    scaling = rounder.scaling
    scheme = scaling.scheme
    finite = _finite(x)
    shared = None
    if scheme.shares_scale:
        shared = rounder.shared(finite.abs().max().item() if amax is None else float(amax))
    global_scale = shared if shared is not None and scheme.global_scale else 1.0

    all_scales = []
    all_zero_points = []
    for matrix in _matrices(finite, scheme):
        scales, zero_points = reference.choose_scales(matrix, scaling, shared)
        if isinstance(rounder, Search):
            scales, _ = reference.search_scales(matrix, scales, zero_points, global_scale, scaling, rounder.candidates)
        all_scales.append(scales)
        all_zero_points.append(zero_points)

    shape = _shape_of_scales(x.shape, scheme, blocks_across=all_scales[0].shape[-1])
    return _BlockScales(
        scales=torch.stack(all_scales).reshape(shape),
        zero_points=torch.stack(all_zero_points).reshape(shape),
        global_scale=global_scale,
    )


def _matrices(tensor: Tensor, scheme: Scheme) -> Tensor:
    """Returns a stack of matrices that no block spans: one tall matrix, unless blocks have a height of their own."""
    has_tall_blocks = scheme.block[0] not in (1, None)
    if has_tall_blocks and tensor.dim() > 2:
        return tensor.flatten(0, -3)
    return tensor.reshape(1, -1, tensor.shape[-1])


def _shape_of_scales(shape: torch.Size, scheme: Scheme, blocks_across: int) -> list[int]:
    """Returns the shape of a tensor's scales, for `reshape`. It has as many axes as the tensor."""
    if scheme.block == TENSOR:
        return [1] * len(shape)
    if len(shape) == 1:
        return [blocks_across]
    return [*shape[:-2], -1, blocks_across]


def _spread_scales(block_scales: _BlockScales, scheme: Scheme, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Returns the scales, with the global scale folded in, and the zero points. Both broadcast to `shape`."""
    steps = reference.combine(block_scales.scales, block_scales.global_scale, divides=True)
    return _spread(steps, scheme, shape), _spread(block_scales.zero_points, scheme, shape)


def _spread(grid: Tensor, scheme: Scheme, shape: torch.Size) -> Tensor:
    """Repeats one entry for each block along the axes where broadcasting would not give one for each value."""
    block_rows, block_columns = scheme.block
    for axis, side in ((-1, block_columns), (-2, block_rows)):
        has_axis = len(shape) >= -axis
        if has_axis and side not in (1, None):
            block_of_index = torch.arange(shape[axis], device=grid.device) // side
            grid = grid.index_select(axis, block_of_index)
    return grid
