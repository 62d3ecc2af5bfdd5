"""Quantize, dequantize and verify safetensors checkpoints. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qconvert.errors import InputError, QconvertError, ResourceError

if TYPE_CHECKING:
    from qconvert.api.calibrate import calibrate
    from qconvert.api.compare import compare
    from qconvert.api.convert import convert, dequantize, quantize
    from qconvert.api.inspect import devices, inspect
    from qconvert.api.verify import verify
    from qconvert.training import DelayedScalingFP8, QuantizedTensor, dequantize_tensor, fake_quantize, quantize_tensor

__all__ = [
    "DelayedScalingFP8",
    "InputError",
    "QconvertError",
    "QuantizedTensor",
    "ResourceError",
    "calibrate",
    "compare",
    "convert",
    "dequantize",
    "dequantize_tensor",
    "devices",
    "fake_quantize",
    "inspect",
    "quantize",
    "quantize_tensor",
    "verify",
]

# Names load on first use, so that importing the package costs nothing and only training imports torch.
_HOMES = {
    "calibrate": "api.calibrate",
    "compare": "api.compare",
    "convert": "api.convert",
    "quantize": "api.convert",
    "dequantize": "api.convert",
    "inspect": "api.inspect",
    "devices": "api.inspect",
    "verify": "api.verify",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'qconvert' has no attribute {name!r}")
    if name in _HOMES and (problem := import_module("qconvert.io.system").unsupported()):
        raise ResourceError(problem)
    return getattr(import_module(f"qconvert.{_HOMES.get(name, 'training')}"), name)


def __dir__() -> list[str]:
    return __all__
