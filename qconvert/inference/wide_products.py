"""Taking a model's 16-bit matrix products through FP32 when it runs on a CPU."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qconvert.io.json_documents import Json

_PRODUCTS = (
    functional.linear,
    functional.scaled_dot_product_attention,
    torch.addmm,
    torch.bmm,
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
)
# A linear layer's weight is widened in bands of so many values, since a whole FP32 copy of a head is large.
_BAND_VALUES = 1 << 22


@cache
def has_quick_bf16() -> bool:
    """Whether this CPU has instructions for BF16 products."""
    return bool(torch.cpu._is_avx512_bf16_supported())


class WideProducts(TorchFunctionMode):
    """While it is active, 16-bit products on a CPU are computed in FP32 and then rounded back.

    They accumulate in FP32 anyway, and a CPU with no instructions for them is far faster this way.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not _has_narrow_factors(args):
            return func(*args, **kwargs)
        if func is functional.linear:
            return _linear_in_bands(*args, **kwargs)
        dtype = args[0].dtype
        wide_args = [_widened(value, dtype) for value in args]
        wide_kwargs = {key: _widened(value, dtype) for key, value in kwargs.items()}
        return func(*wide_args, **wide_kwargs).to(dtype)


def _linear_in_bands(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide_inputs = inputs.float()
    band_rows = max(_BAND_VALUES // max(weight.shape[-1], 1), 1)
    outputs = inputs.new_empty((*inputs.shape[:-1], len(weight)))
    for start in range(0, len(weight), band_rows):
        band = slice(start, start + band_rows)
        wide_bias = None if bias is None else bias[band].float()
        outputs[..., band] = functional.linear(wide_inputs, weight[band].float(), wide_bias)
    return outputs


def _has_narrow_factors(args: Sequence[Any]) -> bool:
    """Whether a product's first two arguments are on the CPU and in one 16-bit dtype that is slow there."""
    if not args or not args[0].is_cpu:
        return False
    is_slow = args[0].dtype == torch.half or (args[0].dtype == torch.bfloat16 and not has_quick_bf16())
    if not is_slow:
        return False
    # Mixed dtypes are the model's fault, and torch is left to say so in its own terms.
    return len(args) == 1 or args[1].dtype == args[0].dtype


def _widened(value: Any, dtype: torch.dtype) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value
