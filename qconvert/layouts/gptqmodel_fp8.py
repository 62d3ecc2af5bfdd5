"""GPTQModel's FP8 export. It has the `fp8` layout's method and names, but its scales divide."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import byte_codes, with_scale
from qconvert.layouts.common.config_section import bad_config, block_setting, setting
from qconvert.layouts.common.interfaces import FLOATS, FP8, Catalog, Reader
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.gptq_awq import Overrides
from qconvert.schemes.scheme import ROW, TENSOR, Block
from qconvert.weights.weight import Weight

if TYPE_CHECKING:
    from qconvert.models.model import Model

SIDE_FILE = "quantize_config.json"
KEYS = ("weight_scale_semantics", "weight_scale_method")


def _config(catalog: Catalog) -> Json:
    beside = not catalog.quantization and "weight_scale_inv" in catalog.last_names
    return (catalog.document(SIDE_FILE) if beside else catalog.quantization) or {}


def _block(config: Json) -> Block:
    if (semantics := setting(config, "weight_scale_semantics", str, "inverse").strip().lower()) != "inverse":
        raise unread("The config", f"has the weight_scale_semantics {semantics!r}")
    block = block_setting(config, "weight_block_size")
    method = setting(config, "weight_scale_method", str, "block" if block else "row").strip().lower()
    blocks: dict[str, Block | None] = {"tensor": TENSOR, "row": ROW, "block": block}
    if method not in blocks:
        raise unread("The config", f"has the weight_scale_method {method!r}")
    if (chosen := blocks[method]) is None:
        raise bad_config("weight_scale_method is block, but weight_block_size is missing")
    return chosen


class GptqModelFp8Reader(Reader):
    name = "gptqmodel-fp8"
    admits_others = False  # a scale that does not fit the config might multiply or divide

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.blocks = Overrides(_config(catalog), _block, ModuleNames(catalog.config))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        config = _config(catalog)
        return str(config.get("quant_method")).lower() == "fp8" and any(config.get(key) is not None for key in KEYS)

    @cached_property
    def model(self) -> "Model":
        from qconvert.models.model import Model  # rarely needed, and `inspect` has to start quickly

        return Model(self.catalog.config, {})

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("weight_scale_inv",), FP8)

    def declares(self, module: str) -> bool | None:
        return False if self.blocks.of(module) is None else None

    def weight(self, module: str) -> Weight:
        catalog, name = self.catalog, f"{module}.weight"
        catalog.need(name, FP8, 2)
        block = self.blocks.of(module) or self.blocks.default
        weight = with_scale(catalog, byte_codes(catalog, name), f"{name}_scale_inv", block, FLOATS)
        # A Conv1D layer is stored like a linear one, though its dense weight lies the other way round.
        turned = self.model.is_conv1d(module)
        shape = weight.shape[::-1] if turned else weight.shape
        return weight._replace(shape=shape, transposed=turned, scale_divides=True)
