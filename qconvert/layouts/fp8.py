"""`quant_method: fp8` and its kin: DeepSeek, Qwen, Mistral, MXFP8 and fbgemm."""

import math
from collections.abc import Collection, Iterable, Sequence

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import (
    FP4,
    as_stacked,
    byte_codes,
    narrow_codes,
    parts_of,
    with_nvfp4_scales,
    with_scale,
)
from qconvert.layouts.common.config_section import (
    bad_config,
    block_setting,
    config_fault,
    names_setting,
    setting,
    size_setting,
)
from qconvert.layouts.common.interfaces import EXPONENTS, FP8, Catalog, Description, Layers, Reader, Writer
from qconvert.layouts.common.patterns import SkipList
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import E4M3, E8M0, Format
from qconvert.schemes.scheme import MXFP4, MXFP8, ROW, TENSOR, Block, Scheme
from qconvert.weights.derived import oriented
from qconvert.weights.weight import Activations, Extra, Weight

NAME = "fp8"
DEFAULT_BLOCK = (128, 128)
SCALE_NAMES: Sequence[str] = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
STACK_SCALE_NAMES: Sequence[str] = ("scale_inv", "scale")
COMPANIONS = {
    **dict.fromkeys(("input_scale", "activation_scale", "qscale_act"), "input_scale"),
    "input_scale_ub": "other",
}
SKIP_KEYS = ("modules_to_not_convert", "ignored_layers")


def _mistral(config: Json) -> tuple[Block, str]:
    if (format := setting(config, "qformat_weight", str)) != "fp8_e4m3":
        raise unread("The config", f"has weights in Mistral's format {format}")
    activations = "static" if setting(config, "qscheme_act", str, "").upper() == "TENSOR" else "dynamic"
    if config.get("block_size_out") is None:
        return TENSOR, activations
    return (size_setting(config, "block_size_out"), size_setting(config, "block_size_in")), activations


class Fp8Reader(Reader):
    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        config = catalog.quantization
        # With no word on blocks, vLLM takes one scale a tensor and transformers 128 × 128: the scales' shape decides.
        self.block: Block | None = block_setting(config, "weight_block_size")
        activations = setting(config, "activation_scheme", str, "dynamic").lower()
        if "qformat_weight" in config:
            self.block, activations = _mistral(config)
        elif self.block is None and catalog.method != NAME:
            self.block = MXFP8.block if catalog.method == "mxfp8" else ROW
        if activations not in ("dynamic", "static"):
            raise bad_config(f"activation_scheme is {activations!r:.60}, where dynamic or static is needed")
        self.activations: Activations = activations
        # A table is looked up by row, so it may have the blocks' width and no height.
        self.likely_blocks = [(1, self.block[1])] if self.block else []
        self.skipped = SkipList(name for key in SKIP_KEYS for name in names_setting(config, key))
        self.skipped_in_vllm = SkipList(names_setting(config, SKIP_KEYS[1]) or names_setting(config, SKIP_KEYS[0]))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return catalog.method in (NAME, "mxfp8", "fbgemm_fp8") or "qformat_weight" in catalog.quantization

    def modules(self) -> Iterable[str]:
        # `scale` is also the name of some norms' gain, so alone it marks nothing.
        modules = self.catalog.modules_with(SCALE_NAMES[:-1], (*FP8, *FP4))
        tensors = self.catalog.tensors.values()
        return modules + [t.name for t in tensors if t.name.endswith("_proj") and t.dtype in (*FP8, *FP4)]

    def declares(self, module: str) -> bool | None:
        if module in self.skipped:
            return False
        # Given no list, each loader keeps heads, routers and the like dense by rules of its own.
        return None if not self.skipped.names and not module.endswith(("_proj", "_mqa", "w1", "w2", "w3")) else True

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        if module in catalog.tensors:  # stacked experts
            name, prefix, suffixes = module, f"{module}_", STACK_SCALE_NAMES
        else:
            name, prefix, suffixes = f"{module}.weight", f"{module}.", SCALE_NAMES
        scales = [prefix + suffix for suffix in suffixes]
        # If none is there, the fault names the one that this kind of config usually comes with.
        scale = catalog.first(*scales) or scales[self.block in (None, TENSOR, ROW)]
        if catalog.need(name, (*FP8, *FP4)).dtype in FP8:
            weight = byte_codes(catalog, name)
            is_fbgemm_stack = self.block == ROW and len(weight.shape) == 3  # its only stacks are Llama 4's
            weight = oriented(weight, True) if is_fbgemm_stack else as_stacked(catalog, weight)
            weight = with_scale(catalog, weight, scale, self.block or self._implied_block(weight, scale))
        elif f"{name}_scale_2" in catalog.tensors:  # experts that ModelOpt requantized under the vendor's config
            weight = with_nvfp4_scales(catalog, narrow_codes(catalog, name), scale, f"{name}_scale_2")
        else:
            weight = with_scale(catalog, narrow_codes(catalog, name), scale, MXFP4.block)
        return weight._replace(extras=catalog.extras(prefix, COMPANIONS), activations=self.activations)

    def _implied_block(self, weight: Weight, scale: str) -> Block:
        tensor = self.catalog.tensors.get(scale)
        per_tensor = tensor is None or math.prod(tensor.shape) in (1, weight.geometry[0])
        return TENSOR if per_tensor or "weight_block_size" in self.catalog.quantization else DEFAULT_BLOCK

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        config, method = self.catalog.quantization, self.catalog.method
        for key in {NAME: ["activation_scheme"], "fbgemm_fp8": ["activation_scale_ub"]}.get(method, ()):
            if weights and key not in config:
                yield config_fault(f"it lacks {key}", "vLLM refuses it", "Add the key")
        if self.block is None and any(weight.scheme and weight.scheme.block == DEFAULT_BLOCK for weight in weights):
            problem, effect = "it lacks weight_block_size, but the scales are in blocks", "vLLM fails to load them"
            yield config_fault(problem, effect, "Set it to [128, 128]")
        expert_dtype = config.get("expert_dtype", self.catalog.config.get("expert_dtype"))
        for weight in weights:
            assert weight.scheme
            assert weight.scale
            if expert_dtype == "fp8" and weight.scheme.element.bits == 4:
                problem, effect = "it holds FP4 pairs, but expert_dtype is fp8", "Loading fails"
                yield Finding(FindingCode.BAD_CONFIG, weight.name, problem, effect, 'Set expert_dtype to "fp4"')
                break
            if method == "mxfp8" and weight.scale.tensor.dtype not in EXPONENTS:
                problem = f"it is {weight.scale.tensor.dtype}, where MXFP8 calls for exponent bytes"
                effect, mend = "A loader casts it to bytes", 'Set quant_method to "fp8"'
                yield Finding(FindingCode.MISFIT_PART, weight.scale.tensor.name, problem, effect, mend)


class Fp8Writer(Writer):
    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            blocks = scheme.block == TENSOR or None not in scheme.block
            if scheme != MXFP8 and not (scheme.element == E4M3 and scheme.scale_format is None and blocks):
                return f"it holds E4M3 with one scale a tensor or a block, and {scheme.name} is not that"
        return "its config gives one scheme to all the quantized layers" if len(set(schemes)) > 1 else None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme == MXFP8 and scheme.is_ragged(columns):
            return f"mxfp8 needs rows that divide by 32, and these hold {columns}"
        return None

    @property
    def settings(self) -> Json:
        # Loaders take the experts of DeepSeek-V4 and its successors for FP4 unless the config says otherwise.
        model = self.options.model
        return {"expert_dtype": "fp8"} if model.type.startswith("deepseek_v4") or "expert_dtype" in model.config else {}

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        # No name for a per-tensor scale suits both engines. vLLM refuses this one; transformers would drop the other.
        part, grid = parts_of(module), () if scheme.block == TENSOR else scheme.grid(*shape)
        static = self.options.activations == "static" and scheme.block == TENSOR
        return Weight(
            f"{module}.weight",
            shape,
            part("weight", E4M3.dtype, *shape),
            scheme,
            part("weight_scale_inv", "U8" if scheme == MXFP8 else scale_format.dtype, *grid),
            extras=(Extra(part("activation_scale", "F32").tensor, "input_scale"),) if static else (),
            activations="static" if static else "dynamic",
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        weight = kinds[0]
        assert weight.scheme
        config: Json = {
            "quant_method": "mxfp8" if weight.scheme == MXFP8 else NAME,
            "fmt": "e4m3",
            "activation_scheme": weight.activations,
            "weight_block_size": None if weight.scheme.block == TENSOR else list(weight.scheme.block),
            # transformers reads the first list and vLLM the second.
            **{key: list(kept) for key in SKIP_KEYS},
        }
        if weight.scale_format == E8M0 or (self.options.powers_of_two and weight.scheme.block != TENSOR):
            config["scale_fmt"] = "ue8m0"
        return Description(config)
