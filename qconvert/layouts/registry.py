"""The layouts that we know. A new one is a file like `gpt_oss.py`, and its entries here."""

from collections.abc import Container

from qconvert.layouts.auto_round import AutoRoundReader
from qconvert.layouts.bare import BareReader
from qconvert.layouts.bitsandbytes import BitsAndBytesReader
from qconvert.layouts.comfyui import HEADER_KEY, ComfyReader, ComfyWriter
from qconvert.layouts.common.reader_and_writer import Reader, Writer
from qconvert.layouts.compressed_tensors import CompressedTensorsReader, CompressedTensorsWriter
from qconvert.layouts.fp8 import Fp8Reader, Fp8Writer
from qconvert.layouts.gpt_oss import GptOssReader, GptOssWriter
from qconvert.layouts.gptq_awq import AwqReader, GptqReader
from qconvert.layouts.gptqmodel_fp8 import GptqModelFp8Reader
from qconvert.layouts.mlx.layout import MlxReader, MlxWriter
from qconvert.layouts.modelopt import ModelOptReader, ModelOptWriter
from qconvert.layouts.modelopt.diffusers_export import CONFIG_KEY
from qconvert.layouts.quark import QuarkReader
from qconvert.layouts.stamp import KEY as STAMP_KEY
from qconvert.layouts.torchao import NAMES_KEY, TorchaoReader, TorchaoWriter
from qconvert.schemes.scheme import Scheme

# The first that recognises a checkpoint reads it. ComfyUI's markers outrank a side file, since its NVFP4 has
# ModelOpt's names and another order.
READERS: tuple[type[Reader], ...] = (
    MlxReader,
    BitsAndBytesReader,
    CompressedTensorsReader,
    GptqModelFp8Reader,
    Fp8Reader,
    QuarkReader,
    ComfyReader,
    ModelOptReader,
    GptqReader,
    AwqReader,
    AutoRoundReader,
    GptOssReader,
    TorchaoReader,
    BareReader,
)
_WRITER_CLASSES: tuple[type[Writer], ...] = (
    CompressedTensorsWriter,
    Fp8Writer,
    ModelOptWriter,
    ComfyWriter,
    GptOssWriter,
    MlxWriter,
    TorchaoWriter,
)
WRITERS: dict[str, type[Writer]] = {writer.name: writer for writer in _WRITER_CLASSES}
DENSE = "dense"  # stands for the layout of a checkpoint with no quantized weights
# The entries of header metadata in which layouts describe their weights.
_ENCODING_METADATA_KEYS = (STAMP_KEY, HEADER_KEY, CONFIG_KEY, NAMES_KEY)


def only_writer_of(scheme: Scheme) -> type[Writer] | None:
    """Returns the one layout that holds a scheme, or None if the scheme belongs to no single layout."""
    return next((writer for writer in _WRITER_CLASSES if scheme in writer.exclusive_schemes), None)


def describes_encoding(key: str, value: str, weight_names: Container[str]) -> bool:
    """Returns whether an entry of header metadata says how the weights are stored, and so is false of other forms."""
    is_torchao_entry = key in weight_names or (key.endswith(".weight") and value.startswith('{"_type"'))
    return is_torchao_entry or key in _ENCODING_METADATA_KEYS
