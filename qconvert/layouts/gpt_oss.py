"""gpt-oss: stacked MXFP4 experts, as blocks of 16 bytes with an exponent each."""

from collections.abc import Collection, Iterable, Sequence

from qconvert.errors import Finding, InputError
from qconvert.io.header import Tensor
from qconvert.layouts.common.config_section import config_fault, names_setting
from qconvert.layouts.common.interfaces import EXPONENTS, Catalog, Description, Layers, Reader, Writer, misfit
from qconvert.layouts.common.patterns import SkipList
from qconvert.schemes.formats import Format
from qconvert.schemes.scheme import MXFP4, Scheme
from qconvert.weights.packing import Part
from qconvert.weights.weight import Weight

# transformers' names, and those of OpenAI's own release.
ENDINGS = ("_proj_blocks", "_proj_scales", "_weight.blocks", "_weight.scales")


def _stacks(catalog: Catalog) -> list[str]:
    return list(dict.fromkeys(name[: -len("_blocks")] for name in catalog.tensors if name.endswith(ENDINGS)))


class GptOssReader(Reader):
    name = "gpt-oss"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.skipped = SkipList(names_setting(catalog.quantization, "modules_to_not_convert"))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return catalog.method in ("mxfp4", "gpt_oss_mxfp4") if catalog.quantization else bool(_stacks(catalog))

    def modules(self) -> Iterable[str]:
        return _stacks(self.catalog)

    def declares(self, module: str) -> bool | None:
        """Loaders quantize the experts alone, whatever the list leaves out."""
        return ".experts." in module and module not in self.skipped if self.catalog.quantization else None

    def weight(self, module: str) -> Weight:
        # Only transformers holds dense experts as [experts, inputs, outputs].
        transposed = module.endswith("_proj")
        stem = module + ("_" if transposed else ".")
        blocks = self.catalog.need(f"{stem}blocks", ("U8",), 4)
        experts, rows, groups, size = blocks.shape
        if size != 16:
            raise misfit(blocks.name, f"its blocks have {size} bytes, where MXFP4's have 16")
        shape = (experts, groups * 32, rows) if transposed else (experts, rows, groups * 32)
        scale = self.catalog.part(f"{stem}scales", EXPONENTS, blocks.shape[:3])
        return Weight(module, shape, Part(blocks), MXFP4, scale, transposed=transposed)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        catalog = self.catalog
        if catalog.config.get("model_type") and not catalog.quantization and weights:
            problem, effect = "it is missing, though the experts are MXFP4", "transformers leaves them uninitialised"
            yield config_fault(problem, effect, 'Add it, with quant_method "mxfp4"')


class GptOssWriter(Writer):
    name, only_stacks = GptOssReader.name, True

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        return None if {*schemes} == {MXFP4} else "it holds only mxfp4"

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        return f"mxfp4 needs rows that divide by 32, and these hold {columns}" if columns % 32 else None

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        model = self.options.model
        if model.type != "gpt_oss":
            raise InputError("--layout gpt-oss is only for that architecture, since loaders take it for no other.")
        grid = model.shapes[module][0], shape[0], shape[1] // 32
        blocks, scales = Tensor(f"{module}_blocks", "U8", (*grid, 16)), Tensor(f"{module}_scales", "U8", grid)
        return Weight(module, model.shapes[module], Part(blocks), MXFP4, Part(scales), transposed=True)

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return Description({"quant_method": "mxfp4", "modules_to_not_convert": kept})
