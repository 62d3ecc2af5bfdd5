"""gpt-oss: stacked MXFP4 experts, as blocks of 16 bytes with an exponent each."""

from collections.abc import Collection, Iterable, Sequence

from qconvert.errors import Finding, InputError
from qconvert.io.header import Tensor
from qconvert.layouts.common.config_section import config_fault, names_setting
from qconvert.layouts.common.patterns import SkipList
from qconvert.layouts.common.reader_and_writer import EXPONENTS, Catalog, Description, Layers, Reader, Writer, misfit
from qconvert.schemes.formats import Format
from qconvert.schemes.scheme import MXFP4, Scheme
from qconvert.weights.packing import Part
from qconvert.weights.weight import Weight

NAME = "gpt-oss"
_BLOCK_CODES = 32
_BLOCK_BYTES = 16
# transformers' names, and those of OpenAI's own release.
_ENDINGS = ("_proj_blocks", "_proj_scales", "_weight.blocks", "_weight.scales")
_DENSE_MODULES = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


def _stack_names(catalog: Catalog) -> list[str]:
    """Returns the dense name of each stack of experts that has blocks or scales."""
    suffix_length = len("_blocks")  # and that of `_scales`, `.blocks` and `.scales`
    names = [name[:-suffix_length] for name in catalog.tensors if name.endswith(_ENDINGS)]
    return list(dict.fromkeys(names))


class GptOssReader(Reader):
    """Reads gpt-oss's experts, under transformers' names or OpenAI's."""

    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.skipped = SkipList(names_setting(catalog.quantization, "modules_to_not_convert"))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.quantization:
            return catalog.method in ("mxfp4", "gpt_oss_mxfp4")
        return bool(_stack_names(catalog))

    def modules(self) -> Iterable[str]:
        return _stack_names(self.catalog)

    def declares(self, module: str) -> bool | None:
        if not self.catalog.quantization:
            return None
        # Loaders quantize the experts alone, whatever the list leaves out.
        return ".experts." in module and module not in self.skipped

    def is_skipped(self, module: str) -> bool:
        return False  # `declares` is False for all but the experts, whatever the list has

    def weight(self, module: str) -> Weight:
        # Only transformers holds dense experts as [experts, inputs, outputs].
        transposed = module.endswith("_proj")
        prefix = f"{module}_" if transposed else f"{module}."
        blocks = self.catalog.need(f"{prefix}blocks", ("U8",), rank=4)
        experts, rows, blocks_in_row, block_bytes = blocks.shape
        if block_bytes != _BLOCK_BYTES:
            raise misfit(blocks.name, f"its blocks have {block_bytes} bytes, where MXFP4's have {_BLOCK_BYTES}")
        columns = blocks_in_row * _BLOCK_CODES
        shape = (experts, columns, rows) if transposed else (experts, rows, columns)
        scale = self.catalog.part(f"{prefix}scales", EXPONENTS, (experts, rows, blocks_in_row))
        return Weight(module, shape, Part(blocks), MXFP4, scale, transposed=transposed)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and self.catalog.config.get("model_type") and not self.catalog.quantization:
            yield config_fault(
                problem="it is missing, though the experts are MXFP4",
                effect="transformers leaves them uninitialised",
                mend='Add it, with quant_method "mxfp4"',
            )


class GptOssWriter(Writer):
    """Writes gpt-oss's experts under transformers' names, and leaves every other layer dense."""

    name = NAME
    only_stacks = True

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        return None if set(schemes) == {MXFP4} else "it holds only mxfp4"

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        if columns % _BLOCK_CODES:
            return f"mxfp4 needs rows that divide by {_BLOCK_CODES}, and these hold {columns}"
        return None

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        model = self.options.model
        if model.type != "gpt_oss":
            raise InputError("--layout gpt-oss is only for that architecture, since loaders take it for no other.")
        stack_shape = model.shapes[module]
        rows, columns = shape
        grid = (stack_shape[0], rows, columns // _BLOCK_CODES)
        blocks = Tensor(f"{module}_blocks", "U8", (*grid, _BLOCK_BYTES))
        scales = Tensor(f"{module}_scales", "U8", grid)
        return Weight(module, stack_shape, Part(blocks), MXFP4, Part(scales), transposed=True)

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        return Description({"quant_method": "mxfp4", "modules_to_not_convert": list(_DENSE_MODULES)})
