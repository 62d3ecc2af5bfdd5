"""Encodings that we do not read, by the tensors that give them away. None of them may pass as dense."""

from collections.abc import Container

from qconvert.errors import InputError
from qconvert.layouts.common.interfaces import Catalog

# A tensor's last name, the last name of a sibling that must be there too, and what the two mean.
SIGNS = (
    ("absmax", "quant_map", "is quantized by bitsandbytes, under another method's config"),
    ("SCB", None, "is quantized by bitsandbytes (LLM.int8), under another method's config"),
    ("scales", "biases", "is quantized by MLX, under another method's config"),
    ("q_weight", "q_scale", "is quantized by ExLlamaV2 (EXL2)"),
    ("trellis", None, "is quantized by ExLlamaV3 (EXL3) or QTIP"),
    ("W_q", None, "is quantized by HQQ"),
    ("B", "s", "is packed for Marlin"),
    ("B_24", "B_meta", "is packed for sparse Marlin"),
    ("scale_packed", None, "is packed for sparse Marlin"),
    ("codes", "codebooks", "is quantized by AQLM"),
    ("Qidxs", None, "is quantized by QuIP#"),
    ("_data", "_scale", "is quantized by optimum-quanto"),
    ("wscales", None, "is quantized by SVDQuant (Nunchaku)"),
    ("weight_scales", None, "is quantized by EETQ"),
    ("bitmask", "compressed", "is stored as a sparse bitmask"),
    ("pre_quant_scale", None, "has inputs that are rescaled by a pre_quant_scale"),
    ("_weight_act_pre_scale", None, "has inputs that are rescaled by an act_pre_scale"),
    ("svdquant_lora_a", None, "has a low-rank part (SVDQuant)"),
    ("input_rotation", None, "is rotated"),
    ("forward_hadamard_matrix", None, "is rotated (FP-Quant)"),
)


def unread(subject: str, what: str) -> InputError:
    return InputError(
        f"{subject} {what:.200}, which qconvert does not read. "
        "Start from the original model, or dequantize this one with the tool that made it."
    )


def refuse_unread(catalog: Catalog, read: Container[str] = ()) -> None:
    """`read` are the last names that the checkpoint's own reader takes."""
    signs = {last: (sibling, what) for last, sibling, what in SIGNS if last in catalog.last_names and last not in read}
    for name in catalog.tensors if signs else ():
        module, dot, last = name.rpartition(".")
        if last in signs:
            sibling, what = signs[last]
            if sibling is None or module + dot + sibling in catalog.tensors:
                raise unread(module or name, what)
