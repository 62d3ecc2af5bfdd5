"""How an engine rounds a layer's inputs at run time: the record, and what holds where a config says no more."""

import math
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.io.header import Tensor
from qconvert.schemes.formats import E4M3, INT8
from qconvert.schemes.scheme import MXFP4, ROW, TENSOR, Scheme
from qconvert.weights.weight import Weight

_INVERSE_SCALE = "input_global_scale"
# How the layouts end the names of a layer's stored input scale, and of its zero point.
_SCALE_ENDINGS = (
    _INVERSE_SCALE,
    "input_scale",
    "input_scale_2",
    "scale_input",
    "activation_scale",
    "qscale_act",
    "act_per_tensor_scale",
    "act_quant_scale",
)
_ZERO_ENDINGS = ("input_zero_point", "act_quant_zero_point")


class Rounding(NamedTuple):
    """How an engine rounds activations, whose rows are tokens.

    A stored scale holds one number, one for each expert of a stack, or in a KV cache one for each head.
    """

    scheme: Scheme  # its block is TENSOR, ROW for a scale per token, or (1, group size)
    is_static: bool  # the scale is fixed; in a scheme with a global scale, only that one is
    scale: Tensor | None = None  # the stored static scale; a static rounding with none has a scale of 1
    scale_divides: bool = False  # the stored number is the inverse of the scale
    zero: Tensor | None = None  # the stored zero point, which is signed
    powers_of_two: bool = False  # dynamic scales are rounded up to a power of two
    limit: float | None = None  # caps the magnitude from which a dynamic scale is taken
    outlier_threshold: float | None = None  # columns in which some input reaches this magnitude stay unrounded


def inexpressible(name: str, setting: str) -> InputError:
    """Returns the error for a layer whose config has an engine round in a way that we cannot reproduce."""
    return InputError(f"{name} cannot be run as an engine would run it, since qconvert does not simulate {setting}.")


def usual_input_scheme(weight: Weight) -> Scheme | None:
    """Returns the scheme that engines pair with a weight's for its inputs, or None if those are not rounded."""
    scheme = weight.scheme
    if scheme is None or weight.activations == "none":
        return None
    is_static = weight.activations == "static"
    if scheme == MXFP4 and is_static:  # MX has no static scale, so this is W4A8
        return Scheme(E4M3, TENSOR)
    if scheme.scale_format:
        return scheme
    element = INT8 if scheme.element.is_integer else E4M3
    if is_static:
        return Scheme(element, TENSOR)
    width = scheme.block[1]
    return Scheme(element, (1, width) if width else ROW)


def usual_rounding(weight: Weight) -> Rounding | None:
    """Returns the rounding of a weight's inputs in the usual scheme, or None if they are not rounded."""
    scheme = usual_input_scheme(weight)
    if scheme is None:
        return None
    if weight.activations == "static" and scheme.shares_scale:
        return static_rounding(weight, scheme)
    return Rounding(scheme, is_static=False)


def static_rounding(weight: Weight, scheme: Scheme) -> Rounding:
    """Returns the rounding of a weight's inputs by the scale, and any zero point, among its companions."""
    if not scheme.shares_scale:
        raise inexpressible(weight.module, f"static input scales in {scheme.name}")
    scale = _companion(weight, _SCALE_ENDINGS, "scale")
    zero = _companion(weight, _ZERO_ENDINGS, "zero point") if scheme.zero_point else None
    return Rounding(scheme, is_static=True, scale=scale, scale_divides=scale.name.endswith(_INVERSE_SCALE), zero=zero)


def has_stored_scale(weight: Weight) -> bool:
    """Returns whether a weight's companions include an input scale, of one number or of one for each expert."""
    return any(extra.tensor.name.endswith(_SCALE_ENDINGS) for extra in weight.extras)


def has_stored_zero(weight: Weight) -> bool:
    """Returns whether a weight's companions include a zero point for its inputs."""
    return any(extra.tensor.name.endswith(_ZERO_ENDINGS) for extra in weight.extras)


def stored_module(weight: Weight) -> str:
    """Returns the module that holds a weight's codes. A stack's may differ from the one in its dense name."""
    return weight.data.tensor.name.rpartition(".")[0]


def _companion(weight: Weight, endings: tuple[str, ...], noun: str) -> Tensor:
    """Returns the companion whose name has one of these endings, which must have one number for each matrix at most."""
    for extra in weight.extras:
        tensor = extra.tensor
        if not tensor.name.endswith(endings):
            continue
        if math.prod(tensor.shape) not in (1, weight.geometry[0]):
            raise inexpressible(weight.module, f"an input {noun} of shape {list(tensor.shape)}")
        return tensor
    raise InputError(f"{weight.module} cannot be run: the config gives its inputs a static {noun}, but none is stored.")
