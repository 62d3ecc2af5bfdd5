"""GPTQModel's FP8 export. It has the `fp8` layout's method and names, but its scales divide."""

from collections.abc import Iterable

from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import as_conv1d_layer, byte_codes, with_scale
from qconvert.layouts.common.config_section import bad_config, block_setting, setting
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.reader_and_writer import FLOATS, FP8, Catalog, Reader
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.gptq_awq import GptqReader, Overrides
from qconvert.schemes.scheme import ROW, TENSOR, Block
from qconvert.weights.weight import Weight

_DISTINCTIVE_KEYS = ("weight_scale_semantics", "weight_scale_method")  # no other `fp8` config has either


class GptqModelFp8Reader(Reader):
    """Reads FP8 layers whose block the config states, for the whole model or by pattern."""

    name = "gptqmodel-fp8"
    admits_others = False  # a scale that does not fit the config might multiply or divide

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.blocks = Overrides(_config(catalog), _parse_block, ModuleNames(catalog.config))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        config = _config(catalog)
        is_fp8 = str(config.get("quant_method")).lower() == "fp8"
        return is_fp8 and any(config.get(key) is not None for key in _DISTINCTIVE_KEYS)

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("weight_scale_inv",), weight_dtypes=FP8)

    def declares(self, module: str) -> bool | None:
        return False if self.blocks.of(module) is None else None

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        codes = catalog.need(f"{module}.weight", FP8, rank=2)
        block = self.blocks.of(module) or self.blocks.default
        weight = with_scale(catalog, byte_codes(catalog, codes.name), f"{codes.name}_scale_inv", block, FLOATS)
        weight = weight._replace(scale_divides=True)
        return as_conv1d_layer(weight) if self.model.is_conv1d(module) else weight


def _config(catalog: Catalog) -> Json:
    """Returns the quantization config, which GPTQModel also keeps in GPTQ's side file."""
    if not catalog.quantization and "weight_scale_inv" in catalog.last_names:
        return catalog.document(GptqReader.side_file) or {}
    return catalog.quantization


def _parse_block(config: Json) -> Block:
    semantics = setting(config, "weight_scale_semantics", str, "inverse").strip().lower()
    if semantics != "inverse":
        raise unread("The config", f"has the weight_scale_semantics {semantics!r}")
    block = block_setting(config, "weight_block_size")
    default_method = "block" if block else "row"
    method = setting(config, "weight_scale_method", str, default_method).strip().lower()
    if method == "tensor":
        return TENSOR
    if method == "row":
        return ROW
    if method != "block":
        raise unread("The config", f"has the weight_scale_method {method!r}")
    if block is None:
        raise bad_config("weight_scale_method is block, but weight_block_size is missing")
    return block
