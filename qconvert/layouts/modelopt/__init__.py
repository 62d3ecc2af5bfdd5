"""NVIDIA ModelOpt: described in config.json, in hf_quant_config.json, or in a file's own header."""

from qconvert.layouts.modelopt.algorithms import SIDE_FILE
from qconvert.layouts.modelopt.reader import ModelOptReader
from qconvert.layouts.modelopt.writer import ModelOptWriter

__all__ = ["SIDE_FILE", "ModelOptReader", "ModelOptWriter"]
