"""The values of ModelOpt's `quant_algo`, and what each means for a layer's weights and activations."""

from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import scheme_of
from qconvert.layouts.common.config_section import bad_config, setting, size_setting
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import E4M3, INT8
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Scheme
from qconvert.weights.weight import Activations

NAME = "modelopt"
SIDE_FILE = "hf_quant_config.json"
MIXED_PRECISION = "MIXED_PRECISION"  # the quant_algo of a config that gives each layer its own
FP8_BLOCK = Scheme(E4M3, (128, 128))


class Algorithm(NamedTuple):
    """What a `quant_algo` stands for."""

    scheme: Scheme
    activations: Activations


# Where a scheme has two, the first is the one that is written by default.
WRITTEN_ALGORITHMS = {
    "FP8": Algorithm(Scheme(E4M3, TENSOR), "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Algorithm(Scheme(E4M3, ROW), "dynamic"),
    "FP8_PB_WO": Algorithm(FP8_BLOCK, "none"),
    "W4A16_NVFP4": Algorithm(NVFP4, "none"),
    "NVFP4": Algorithm(NVFP4, "static"),
    "MXFP8": Algorithm(MXFP8, "dynamic"),
    "W4A16_MXFP4": Algorithm(MXFP4, "none"),
    "MXFP4": Algorithm(MXFP4, "dynamic"),
}
_READ_ALGORITHMS = {
    **WRITTEN_ALGORITHMS,
    "NVFP4_AWQ": Algorithm(NVFP4, "static"),  # readable where its pre_quant_scale was folded into the layer before
    "FP8_BLOCK_SCALES": Algorithm(FP8_BLOCK, "dynamic"),
    "INT8_PB_WO": Algorithm(Scheme(INT8, (1, 128)), "none"),
    "W4A8_MXFP4_FP8": Algorithm(MXFP4, "static"),
    "W8A16": Algorithm(Scheme(INT8, ROW), "none"),
    "W8A8_SQ_PER_CHANNEL": Algorithm(Scheme(INT8, ROW), "static"),
}


def algorithm_name(section: Json) -> str:
    """Returns a section's `quant_algo` in capitals, or "" if it has none."""
    name: str = setting(section, "quant_algo", str, "")
    return name.upper()


def parse_algorithm(section: Json) -> Algorithm:
    """Returns the algorithm of a whole config, or of one layer's entry, with the `group_size` that it states."""
    name = algorithm_name(section)
    if not name:
        raise bad_config("a layer's quant_algo is missing")
    if name not in _READ_ALGORITHMS:
        raise unread("The config", f"has weights in ModelOpt's {name}")
    scheme, activations = _READ_ALGORITHMS[name]
    usual_width = scheme.block[1]
    if scheme == FP8_BLOCK:
        side = size_setting(section, "group_size", usual_width)
        scheme = scheme_of(E4M3, (side, side))
    elif name == "INT8_PB_WO":
        scheme = scheme_of(INT8, (1, size_setting(section, "group_size")))
    elif usual_width:
        width = size_setting(section, "group_size", usual_width)
        if width != usual_width:
            raise unread("The config", f"has {name} in groups of {width}")
    return Algorithm(scheme, activations)
