"""compressed-tensors' settings for activations, in which other layouts describe a KV cache too."""

from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import is_size
from qconvert.layouts.common.input_rounding import inexpressible
from qconvert.schemes.formats import E2M1, E2M3, E4M3, E8M0, Format, integer
from qconvert.schemes.scheme import MXFP4, NVFP4, ROW, TENSOR, Block, Scheme

_FLOATS_BY_BITS = {8: E4M3, 6: E2M3, 4: E2M1}
_EXPONENT_DTYPES = ("torch.uint8", "uint8")


class ActivationFormat(NamedTuple):
    """The scheme of some activations, and whether their scale is stored."""

    scheme: Scheme
    is_static: bool


def parse_activations(settings: Json, name: str, key: str, is_mx: bool = False) -> ActivationFormat:
    """Returns what the settings under `key` say of the activations of the module `name`.

    `is_mx` says that groups of 32 have MX's scales, for the releases that state no `scale_dtype`.
    """
    element = _element(settings)
    strategy = _strategy(settings)
    block = _block(settings, strategy)
    dynamic = settings.get("dynamic") or False
    is_symmetric = settings.get("symmetric") is not False
    if element is None or block is None or not (is_symmetric or element.is_integer):
        raise inexpressible(name, _describe(settings, key))
    if strategy == "tensor_group":
        if (element, block) != (NVFP4.element, NVFP4.block) or dynamic != "local":
            raise inexpressible(name, _describe(settings, key))
        return ActivationFormat(NVFP4, is_static=True)
    is_static = dynamic is False and block == TENSOR
    is_dynamic = dynamic is True and strategy != "attn_head"
    if not (is_static or is_dynamic):
        raise inexpressible(name, _describe(settings, key))
    has_exponents = is_mx or element.bits < 8 or settings.get("scale_dtype") in _EXPONENT_DTYPES
    if block == MXFP4.block and has_exponents and not element.is_integer:
        return ActivationFormat(Scheme(element, block, E8M0), is_static=False)
    return ActivationFormat(Scheme(element, block, zero_point=not is_symmetric), is_static)


def _element(settings: Json) -> Format | None:
    number_type = str(settings.get("type") or "int").lower()
    bits = settings.get("num_bits") or 8
    if not is_size(bits):
        return None
    if number_type == "int" and 2 <= bits <= 8:
        return integer(bits)
    return _FLOATS_BY_BITS.get(bits) if number_type == "float" else None


def _strategy(settings: Json) -> str:
    default = "tensor" if settings.get("group_size") is None else "group"
    return str(settings.get("strategy") or default).lower()


def _block(settings: Json, strategy: str) -> Block | None:
    if strategy in ("tensor", "attn_head"):  # the stored scale shows whether there is one for each head
        return TENSOR
    if strategy == "token":
        return ROW
    if strategy in ("group", "tensor_group") and is_size(settings.get("group_size")):
        return 1, settings["group_size"]
    return None


def _describe(settings: Json, key: str) -> str:
    """Spells the settings that decide a rounding, for an error message."""
    names = ("type", "num_bits", "strategy", "group_size", "dynamic", "symmetric")
    stated = [f"{name} {settings[name]!r:.30}" for name in names if settings.get(name) is not None]
    return f"{key} with {', '.join(stated)}"
