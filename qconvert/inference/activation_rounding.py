"""Rounding activations, keys and values to the nearest value of a scheme, as an engine does at run time.

Plain scales, and the values divided by them, are held in BF16 if the tensor is, as compressed-tensors holds them. A
kernel that keeps them in FP32 rounds a few values the other way, with much the same error.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from qconvert.backends import reference
from qconvert.inference.grid_rounding import to_grid
from qconvert.rounding.nearest import scaling_for
from qconvert.schemes.formats import E4M3, F32
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import TENSOR, Scheme

# On a CPU, so many values are rounded at a time, to keep them in a core's cache.
_CHUNK_VALUES = 1 << 18


@dataclass(frozen=True)
class ActivationRounder:
    """One way of rounding a tensor whose last axis runs over channels. Calling it returns the rounded values."""

    scheme: Scheme  # its block is the whole tensor, one token's row, or a group within that
    # The fixed scale that multiplies codes or, for NVFP4, the blocks' scales. None takes it from the tensor.
    scale: float | None = None
    zero_point: float = 0.0  # signed, beside a fixed scale
    powers_of_two: bool = False  # scales that are taken from the tensor are rounded up to one
    limit: float | None = None  # on the magnitude from which such a scale is taken
    outlier_threshold: float | None = None  # a channel in which some value reaches it is left as it is

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return tensor
        rows = tensor.reshape(-1, tensor.shape[-1])
        if self.outlier_threshold:
            has_outlier = rows.abs().amax(0) >= self.outlier_threshold
            others = replace(self, outlier_threshold=None)(tensor.masked_fill(has_outlier, 0))
            return torch.where(has_outlier, tensor, others)
        rounder = self._with_scale_of(rows)
        chunk_rows = max(_CHUNK_VALUES // rows.shape[1], 1) if rows.is_cpu else len(rows)
        rounded = torch.empty_like(rows)
        for chunk, rounded_chunk in zip(rows.split(chunk_rows), rounded.split(chunk_rows), strict=True):
            rounded_chunk.copy_(rounder._round_rows(chunk))
        return rounded.view(tensor.shape)

    def _with_scale_of(self, rows: Tensor) -> "ActivationRounder":
        """Returns this rounder with a fixed scale, if it takes one scale from the whole of a tensor."""
        scheme = self.scheme
        if self.scale is not None or not scheme.shares_scale:
            return self
        extremes = torch.stack(rows.aminmax()).float()[None]
        if scheme.global_scale:
            scale = extremes.abs().max().item() / (scheme.element.largest * E4M3.largest)
            return ActivationRounder(scheme, max(scale, F32.smallest))
        step, zero_point = self._block_scales(extremes)
        return ActivationRounder(scheme, step.item(), zero_point.item() - self._midpoint)

    @property
    def _midpoint(self) -> int:
        """The code that stands for zero where there is no zero point, as `to_grid` takes it."""
        element = self.scheme.element
        return element.midpoint if element.is_integer else 0

    def _round_rows(self, rows: Tensor) -> Tensor:
        scheme = self.scheme
        columns = rows.shape[1]
        width = scheme.block[1] or columns
        padded = functional.pad(rows, (0, -columns % width)) if columns % width else rows
        blocks = padded.reshape(-1, width).float()
        if scheme.block == TENSOR:
            steps = blocks.new_tensor(self.scale)
            zero_points = blocks.new_tensor(self._midpoint + self.zero_point)
        else:
            steps, zero_points = self._block_scales(blocks)
        if scheme.scale_format is None and rows.dtype == torch.bfloat16:
            steps = steps.bfloat16().float()
            scaled = (blocks / steps).bfloat16().float()
        else:  # a block whose scale is too small to store is flushed to zero
            scaled = blocks / steps.clamp(min=F32.smallest)
        rounded = to_grid(scaled, scheme, zero_points).mul_(steps)
        return rounded.view(len(rows), -1)[:, :columns]

    def _block_scales(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each block's step and zero point, as columns, given a block in each row."""
        scheme = self.scheme
        rule = ScaleRule("pow2" if self.powers_of_two else "max")
        scaling = scaling_for(scheme, scheme.scale_format or F32, rule, global_divides=False)
        if scheme.zero_point:
            depth = -blocks.amin(1, keepdim=True).clamp(max=0)
            steps = reference.scale_by_rule(blocks.amax(1, keepdim=True).clamp(min=0) + depth, scaling)
            return steps, (depth / steps).round().clamp(max=scheme.element.top_code)

        extent = blocks.abs().amax(1, keepdim=True)
        if self.limit is not None:
            extent.clamp_(max=self.limit)
        zero_point = blocks.new_tensor(self._midpoint)
        if scheme.scale_format != E4M3:
            return reference.scale_by_rule(extent, scaling), zero_point
        global_scale = self.scale or 1.0
        ideal = extent / (scheme.element.largest * global_scale)
        stored = to_grid(ideal, Scheme(E4M3, TENSOR), zero_point)
        return stored * global_scale, zero_point
