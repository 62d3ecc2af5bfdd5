"""Taking a model's 16-bit matrix products through FP32 when it runs on a CPU."""

from collections.abc import Callable, Sequence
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
)
_NARROW_DTYPES = (torch.bfloat16, torch.half)


class WideProducts(TorchFunctionMode):
    """While it is active, 16-bit products on a CPU are computed in FP32 and then rounded back.

    They accumulate in FP32 anyway, and most CPUs are far faster this way.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not _has_narrow_factors(args):
            return func(*args, **kwargs)
        dtype = args[0].dtype
        wide_args = [_widened(value, dtype) for value in args]
        wide_kwargs = {key: _widened(value, dtype) for key, value in kwargs.items()}
        product = func(*wide_args, **wide_kwargs)
        del wide_args, wide_kwargs  # an FP32 copy of a weight is large
        return product.to(dtype)


def _has_narrow_factors(args: Sequence[Any]) -> bool:
    """Whether a product's first two arguments are on the CPU and in one 16-bit dtype."""
    if not args or not args[0].is_cpu or args[0].dtype not in _NARROW_DTYPES:
        return False
    # Mixed dtypes are the model's fault, and torch is left to say so in its own terms.
    return len(args) == 1 or args[1].dtype == args[0].dtype


def _widened(value: Any, dtype: torch.dtype) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value
