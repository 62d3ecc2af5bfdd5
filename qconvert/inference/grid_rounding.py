"""Rounding FP32 tensors to a scheme's grid in place, for the weights that a method fits and for activations."""

import torch
from torch import Tensor

from qconvert.schemes.scheme import Scheme

_FP32_EXPONENT_MASK = 0x7F800000
_FP32_MANTISSA_BITS = 23


def to_grid(scaled: Tensor, scheme: Scheme, zero_points: Tensor) -> Tensor:
    """Rounds values that have been divided by their steps, as `reference.to_grid` does, but in place and sooner.

    An affine scheme's bias acts as a zero point that need not be whole.
    """
    element = scheme.element
    if scheme.affine:
        return scaled.add_(zero_points).clamp_(0, element.top_code).round_().sub_(zero_points)
    if element.is_integer:
        return scaled.clamp_(-zero_points, element.top_code - zero_points).round_()

    scaled.clamp_(-element.largest, element.largest)
    # Each value's power of two, which sets the spacing of the float format there.
    power = (scaled.view(torch.int32) & _FP32_EXPONENT_MASK).view(torch.float32)
    power.clamp_(min=2.0**element.min_exponent)
    # Adding and taking away 1.5 × 2^23 spacings makes FP32's own rounding leave a whole number of them.
    magic = 1.5 * 2.0 ** (_FP32_MANTISSA_BITS - element.mantissa_bits)
    return scaled.add_(power, alpha=magic).sub_(power, alpha=magic)
