"""Encodings that we do not read, by the tensors that give them away. None of them may pass as dense."""

from collections.abc import Container
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.layouts.common.reader_and_writer import Catalog


class _Sign(NamedTuple):
    """The tensors of a module that show an encoding."""

    last_name: str
    sibling: str | None  # the last name of a tensor that must be there too
    meaning: str  # the words that follow the module's name in the error


_SIGNS = (
    _Sign("absmax", "quant_map", "is quantized by bitsandbytes, under another method's config"),
    _Sign("SCB", None, "is quantized by bitsandbytes (LLM.int8), under another method's config"),
    _Sign("scales", "biases", "is quantized by MLX, under another method's config"),
    _Sign("q_weight", "q_scale", "is quantized by ExLlamaV2 (EXL2)"),
    _Sign("trellis", None, "is quantized by ExLlamaV3 (EXL3) or QTIP"),
    _Sign("W_q", None, "is quantized by HQQ"),
    _Sign("B", "s", "is packed for Marlin"),
    _Sign("B_24", "B_meta", "is packed for sparse Marlin"),
    _Sign("scale_packed", None, "is packed for sparse Marlin"),
    _Sign("codes", "codebooks", "is quantized by AQLM"),
    _Sign("Qidxs", None, "is quantized by QuIP#"),
    _Sign("_data", "_scale", "is quantized by optimum-quanto"),
    _Sign("wscales", None, "is quantized by SVDQuant (Nunchaku)"),
    _Sign("weight_scales", None, "is quantized by EETQ"),
    _Sign("bitmask", "compressed", "is stored as a sparse bitmask"),
    _Sign("pre_quant_scale", None, "has inputs that are rescaled by a pre_quant_scale"),
    _Sign("_weight_act_pre_scale", None, "has inputs that are rescaled by an act_pre_scale"),
    _Sign("svdquant_lora_a", None, "has a low-rank part (SVDQuant)"),
    _Sign("input_rotation", None, "is rotated"),
    _Sign("forward_hadamard_matrix", None, "is rotated (FP-Quant)"),
)


def unread(subject: str, what: str) -> InputError:
    """Returns the error for an encoding that we do not read. `subject` and `what` together make a clause."""
    return InputError(
        f"{subject} {what:.200}, which qconvert does not read. "
        "Start from the original model, or dequantize this one with the tool that made it."
    )


def refuse_unread(catalog: Catalog, readable: Container[str] = ()) -> None:
    """Raises if any tensor shows such an encoding. `readable` has the last names that the checkpoint's reader takes."""
    signs = {}
    for sign in _SIGNS:
        if sign.last_name in catalog.last_names and sign.last_name not in readable:
            signs[sign.last_name] = sign
    if not signs:
        return
    for name in catalog.tensors:
        module, dot, last_name = name.rpartition(".")
        if last_name not in signs:
            continue
        sign = signs[last_name]
        if sign.sibling is None or module + dot + sign.sibling in catalog.tensors:
            raise unread(module or name, sign.meaning)
