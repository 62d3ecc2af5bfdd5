"""Quantize, dequantize and verify safetensors checkpoints. The names in `__all__` are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qconvert.errors import InputError, QconvertError, ResourceError

if TYPE_CHECKING:
    from qconvert.api.calibrate import calibrate
    from qconvert.api.compare import compare
    from qconvert.api.convert import convert, dequantize
    from qconvert.api.inspect import devices, inspect
    from qconvert.api.quantize import quantize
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

# The module of each verb. The other names in `__all__`, but for the errors, are in `qconvert.training`.
_VERB_MODULES = {
    "calibrate": "qconvert.api.calibrate",
    "compare": "qconvert.api.compare",
    "convert": "qconvert.api.convert",
    "dequantize": "qconvert.api.convert",
    "devices": "qconvert.api.inspect",
    "inspect": "qconvert.api.inspect",
    "quantize": "qconvert.api.quantize",
    "verify": "qconvert.api.verify",
}


def __getattr__(name: str) -> Any:
    """Loads a public name on first use, so that importing the package costs nothing and only training needs torch."""
    if name not in __all__:
        raise AttributeError(f"module 'qconvert' has no attribute {name!r}")
    if name not in _VERB_MODULES:
        return getattr(import_module("qconvert.training"), name)
    from qconvert.io import system

    problem = system.unsupported()
    if problem:
        raise ResourceError(problem)
    return getattr(import_module(_VERB_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
