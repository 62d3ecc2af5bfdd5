"""How vLLM names and builds draft (MTP) layers. transformers builds none, so vLLM's reading of a config decides."""

from collections.abc import Sequence

from qconvert.layouts.common.reader_and_writer import Reader
from qconvert.layouts.fp8 import Fp8Reader
from qconvert.layouts.gptq_awq import AwqReader, GptqReader
from qconvert.layouts.modelopt import ModelOptReader
from qconvert.models.model import Model
from qconvert.models.names import layer_in

_STORED_PREFIXES = ("model.mtp_layers.", "model.mtp_block.")  # MiMo's and ERNIE's
_MOST_DIGITS = 9  # in a layer's number
# A draft layer's projection of its two inputs. vLLM 0.35's source builds it unquantized, except in these model types.
_INPUT_PROJECTIONS = ("eh_proj", "input_proj", "mtp_linear_proj")
_QUANTIZE_INPUT_PROJECTIONS = ("nemotron_h", "longcat_flash")


def draft_names(model: Model, module: str) -> list[str]:
    """Returns what vLLM calls a module of a draft layer, where that is not its name in the files.

    It numbers MiMo's and ERNIE's draft layers on from the model's own, and puts Step's inside an `mtp_block`.
    """
    if model.depth is None:
        return []
    for prefix in _STORED_PREFIXES:
        number, _, inner = module.removeprefix(prefix).partition(".")
        if module.startswith(prefix) and number.isdecimal() and len(number) <= _MOST_DIGITS:
            return [f"model.layers.{model.depth + int(number)}.{inner}"]
    layer = layer_in(module)
    if layer and layer.number >= model.depth and model.type.startswith("step3"):
        return [f"{layer.prefix}mtp_block.{layer.inner}"]
    return []


def declares_draft(reader: Reader, module: str, names: Sequence[str], declared: bool | None) -> bool | None:
    """Whether the config has vLLM expect a draft layer's module quantized. None if it goes by the tensors.

    `names` are all that the module has, and `declared` is the answer for an ordinary layer of these names.
    """
    if isinstance(reader, Fp8Reader):
        skipped = reader.skipped_in_vllm
        if not skipped.names:  # with no list, it quantizes every linear layer
            return True
        return not any(name in skipped for name in names)
    if isinstance(reader, AwqReader):  # with no list, it goes by the tensors
        return bool(reader.skipped) and not any(map(reader.is_skipped, names))
    if isinstance(reader, GptqReader):
        return module.endswith(reader.listed) and declared is not False
    return declared


def builds_draft_as_declared(reader: Reader, model: Model, module: str) -> bool:
    """Whether vLLM builds this module of a draft layer as the config says, and not always unquantized."""
    if any(word in _INPUT_PROJECTIONS for word in module.split(".")):
        return model.type in _QUANTIZE_INPUT_PROJECTIONS
    if module.endswith("mtp.fc") and isinstance(reader, ModelOptReader):
        # NVIDIA's NVFP4 releases of Qwen forget this one, and vLLM makes up for it.
        return str(reader.section.get("quant_algo")).upper() != "NVFP4"
    return True
