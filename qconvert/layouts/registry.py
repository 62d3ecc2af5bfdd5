"""The layouts that we know. A new ecosystem is one file, and its entries here."""

from qconvert.layouts.base import Reader, Writer
from qconvert.layouts.compressed_tensors import CompressedTensorsReader, CompressedTensorsWriter
from qconvert.layouts.fp8 import Fp8Reader, Fp8Writer

# The first that recognises a checkpoint reads it.
READERS: tuple[type[Reader], ...] = (CompressedTensorsReader, Fp8Reader)
WRITERS: dict[str, type[Writer]] = {writer.name: writer for writer in (CompressedTensorsWriter, Fp8Writer)}
DENSE = "dense"


def describes_encoding(metadata_key: str, weight_names: "set[str] | frozenset[str]") -> bool:
    """Whether an entry of header metadata is about how the weights are stored, and so false of any other form."""
    return metadata_key in ("qconvert", "_quantization_metadata", "tensor_names") or metadata_key in weight_names
