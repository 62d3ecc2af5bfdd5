"""compressed-tensors: what llm-compressor writes, and transformers and vLLM load."""

from qconvert.layouts.compressed_tensors.config_groups import NAMED_FORMATS, Group
from qconvert.layouts.compressed_tensors.reader import CompressedTensorsReader
from qconvert.layouts.compressed_tensors.writer import CompressedTensorsWriter

__all__ = ["NAMED_FORMATS", "CompressedTensorsReader", "CompressedTensorsWriter", "Group"]
