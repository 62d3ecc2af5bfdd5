"""The converter's rounding on torch tensors, so that a model trains against what it will be exported as."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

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
    """value = (what the code stands for − zero point) × (scale / global scale)."""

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
    """The codes and scales that the converter would store. The options are `fake_quantize`'s."""
    x = _widen(tensor)
    if not x.numel() or not x.isfinite().all():
        problem = "holds a NaN or an infinity" if x.numel() else "is empty"
        raise InputError(f"A tensor of shape {list(x.shape)} {problem}, so it has no codes. fake_quantize accepts it.")
    rounder, shared = _rounder(x, scheme, scale_dtype or tensor.dtype, ScaleRule(scale_rule, margin), amax)
    chosen = rounder.scaling.scheme
    scales, zeros, global_scale = _choose_scales(x, rounder, shared)
    steps, offsets = (_spread(grid, chosen, x.shape) for grid in (reference.combine(scales, global_scale, True), zeros))
    return QuantizedTensor(
        scheme=chosen.name,
        codes=reference.to_codes(reference.to_grid(x / steps, chosen.element, offsets), chosen.element, offsets),
        scales=scales.to(TORCH_DTYPES[rounder.scaling.scale_format]),
        zero_points=zeros.byte() if chosen.zero_point else None,
        global_scale=global_scale,
        dtype=tensor.dtype,
    )


def dequantize_tensor(quantized: QuantizedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """Exact in FP32, then rounded once to `dtype`, by default the original tensor's."""
    scheme, codes = scheme_named(quantized.scheme), quantized.codes
    steps = reference.combine(quantized.scales.float(), quantized.global_scale, True)
    zeros = torch.full_like(steps, scheme.element.midpoint) if quantized.zero_points is None else quantized.zero_points
    values = reference.from_codes(codes, scheme.element, _spread(zeros, scheme, codes.shape))
    return (values * _spread(steps, scheme, codes.shape)).to(dtype or quantized.dtype)


def fake_quantize(
    tensor: Tensor,
    scheme: str,
    *,
    scale_dtype: torch.dtype | None = None,
    scale_rule: RuleName = "max",
    margin: int = 0,
    amax: float | None = None,
) -> Tensor:
    """Quantize and dequantize. The gradient passes straight through, except where values were clipped.

    Scales are rounded to `scale_dtype`, by default the tensor's own. `amax` is the largest magnitude of all the
    layers that share one scale, such as q, k and v. NaN and infinity pass unchanged, for a loss scaler to see.
    """

    def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
        rounder, shared = _rounder(x, scheme, scale_dtype or tensor.dtype, ScaleRule(scale_rule, margin), amax)
        if not x.numel():
            return x, x.bool()
        chosen = rounder.scaling.scheme
        scales, zeros, global_scale = _choose_scales(x, rounder, shared)
        steps = reference.combine(scales, global_scale, True)
        return _round(x, chosen.element, _spread(steps, chosen, x.shape), _spread(zeros, chosen, x.shape))

    return _straight_through(tensor, rounded, None)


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
        return _straight_through(
            tensor,
            lambda x: self._step(x, E4M3, self.amax_history),
            lambda gradient: self._step(gradient, E5M2, self.gradient_amax_history),
        )

    def _step(self, x: Tensor, element: Format, history: Tensor) -> tuple[Tensor, Tensor]:
        """`x` comes with its non-finite values unchanged. Nothing here makes the host wait for the device."""
        sizes = torch.cat((x.abs().flatten(), x.new_zeros(1)))  # the zero serves an empty tensor
        amax, known = sizes.max(), history.max()
        extent = torch.where(known > 0, known, _finite(sizes).max())
        scale = reference.scale_by_rule(extent, rounder_for(Scheme(element, TENSOR), F32, self._rule).scaling)
        if self.training:
            history.copy_(torch.where((amax > 0) & amax.isfinite(), torch.cat((amax[None], history[:-1])), history))
        return _round(x, element, scale, torch.zeros_like(scale))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to a device, but not to a narrower dtype: FP16 cannot hold a small gradient's maximum."""

        def keep_dtype(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call]
        return self


Rounding = Callable[[Tensor], tuple[Tensor, Tensor]]  # FP32 values to their rounded selves, and which were clipped


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Rounding, backward: Rounding | None) -> Tensor:
        rounded, clipped = forward(_widen(tensor))
        context.save_for_backward(clipped)
        context.rounding = backward
        return rounded.to(tensor.dtype, copy=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.rounding:
            gradient = context.rounding(_widen(gradient))[0].to(gradient.dtype)
        return gradient.masked_fill(context.saved_tensors[0], 0), None, None


_straight_through: Callable[[Tensor, Rounding, Rounding | None], Tensor] = _StraightThrough.apply


def _round(x: Tensor, element: Format, steps: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """As in the converter's report, a value is clipped when it lies more than half a step outside the grid."""
    t = _finite(x) / steps
    values = reference.to_grid(t, element, zeros)
    if element.is_integer:
        values = values + 0.0  # integers have no negative zero
    top_step = element.largest - element.value(element.top_code - 1)
    return torch.where(x.isfinite(), values * steps, x), (t - values).abs() > top_step / 2


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _widen(tensor: Tensor) -> Tensor:
    _format(tensor.dtype, "The tensor's dtype")
    if not tensor.dim():
        raise InputError("The tensor is a scalar. Give it at least one axis.")
    return tensor.detach().float()


def _format(dtype: torch.dtype, what: str) -> Format:
    try:
        return DENSE[str(dtype).removeprefix("torch.")]
    except KeyError:
        raise InputError(f"{what} is {dtype}. Use one of {', '.join(DENSE)}.") from None


def _rounder(
    x: Tensor, name: str, scale_dtype: torch.dtype, rule: ScaleRule, amax: float | None
) -> tuple[RoundToNearest, float | None]:
    """With its `shared` number."""
    scheme, scale_format = scheme_named(name, SCHEMES), _format(scale_dtype, "scale_dtype")
    if amax is not None and not scheme.shares_scale:
        raise InputError(f"{scheme.name} shares no scale between layers. Leave amax out.")
    if amax is not None and not 0 <= amax < math.inf:
        raise InputError(f"amax is {amax}. Give a finite number that is not negative.")
    if amax is None and scheme.shares_scale:
        amax = _finite(x).abs().max().item() if x.numel() else 0.0
    rounder = rounder_for(scheme, scheme.scale_format or scale_format, rule, True)
    return rounder, None if amax is None else rounder.shared(float(amax))


def _matrices(tensor: Tensor, scheme: Scheme) -> Tensor:
    """As a stack of matrices that no block spans. It is one tall matrix unless blocks have a height of their own."""
    apart = scheme.block[0] not in (1, None) and tensor.dim() > 2
    return tensor.flatten(0, -3) if apart else tensor.reshape(1, -1, tensor.shape[-1])


def _choose_scales(x: Tensor, rounder: RoundToNearest, shared: float | None) -> tuple[Tensor, Tensor, float]:
    """Scales, zero points and the global scale. They keep the leading axes, of length 1 under one tensor scale."""
    scheme, parts = rounder.scaling.scheme, []
    global_scale = shared if shared is not None and scheme.global_scale else 1.0
    for matrix in _matrices(_finite(x), scheme):
        scales, zeros = reference.choose_scales(matrix, rounder.scaling, shared)
        if isinstance(rounder, Search):
            scales, _ = reference.search_scales(
                matrix, scales, zeros, global_scale, rounder.scaling, rounder.candidates
            )
        parts.append((scales, zeros))
    scales, zeros = map(torch.stack, zip(*parts, strict=True))
    grid = [1] * x.dim() if scheme.block == TENSOR else [*x.shape[:-2], -1, scales.shape[-1]][-x.dim() :]
    return scales.reshape(grid), zeros.reshape(grid), global_scale


def _spread(grid: Tensor, scheme: Scheme, shape: torch.Size) -> Tensor:
    """One entry a block, to a tensor that broadcasts to one entry a value."""
    for axis, side in zip((-1, -2), reversed(scheme.block), strict=True):
        if side not in (1, None) and len(shape) >= -axis:
            grid = grid.index_select(axis, torch.arange(shape[axis], device=grid.device) // side)
    return grid
