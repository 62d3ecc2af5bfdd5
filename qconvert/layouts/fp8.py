"""`quant_method: fp8`, as DeepSeek and Qwen release it, and its variants: Mistral's, MXFP8 and fbgemm."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import (
    FP4,
    byte_codes,
    is_per_matrix,
    narrow_codes,
    new_input_scale,
    new_part,
    oriented_as_dense_stack,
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
from qconvert.layouts.common.input_rounding import Rounding, inexpressible, static_rounding, usual_rounding
from qconvert.layouts.common.patterns import SkipList
from qconvert.layouts.common.reader_and_writer import EXPONENTS, FP8, Catalog, Description, Layers, Reader, Writer
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import E4M3, E8M0, Format
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.derived import oriented
from qconvert.weights.weight import Activations, Weight, with_input_bits

NAME = "fp8"
_DEFAULT_BLOCK = (128, 128)
_FBGEMM_LIMIT = 1200.0  # transformers' default for activation_scale_ub
_CODE_DTYPES = (*FP8, *FP4)
_WEIGHT_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "qscale_weight")
_SCALE_NAMES = (*_WEIGHT_SCALE_NAMES, "scale")
_STACK_SCALE_SUFFIXES = ("scale_inv", "scale")
_COMPANIONS = {
    "input_scale": "input_scale",
    "activation_scale": "input_scale",
    "qscale_act": "input_scale",
    "input_scale_ub": "other",
}
_PROJECTION_ENDINGS = ("_proj", "_mqa", "w1", "w2", "w3")  # of the layers that every loader quantizes
_KEY_THAT_VLLM_NEEDS = {NAME: "activation_scheme", "fbgemm_fp8": "activation_scale_ub"}  # by quant_method


def _block_and_activations(catalog: Catalog) -> tuple[Block | None, Activations]:
    """Returns the block that the config states or implies, or None if it leaves that open, and its activations."""
    config = catalog.quantization
    block: Block | None = block_setting(config, "weight_block_size")
    activations = setting(config, "activation_scheme", str, "dynamic").lower()
    if "qformat_weight" in config:
        return _mistral_block_and_activations(config)
    if activations not in ("dynamic", "static"):
        raise bad_config(f"activation_scheme is {activations!r:.60}, where dynamic or static is needed")
    if block is None and catalog.method != NAME:
        block = MXFP8.block if catalog.method == "mxfp8" else ROW
    return block, activations


def _mistral_block_and_activations(config: Json) -> tuple[Block, Activations]:
    weight_format = setting(config, "qformat_weight", str)
    if weight_format != "fp8_e4m3":
        raise unread("The config", f"has weights in Mistral's format {weight_format}")
    is_static = setting(config, "qscheme_act", str, "").upper() == "TENSOR"
    activations: Activations = "static" if is_static else "dynamic"
    if config.get("block_size_out") is None:
        return TENSOR, activations
    block = (size_setting(config, "block_size_out"), size_setting(config, "block_size_in"))
    return block, activations


class Fp8Reader(Reader):
    """Reads FP8 layers under one config, and the FP4 experts that some models keep among them."""

    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.block, self.activations = _block_and_activations(catalog)
        # A table is looked up by row, so it may have the blocks' width and no height.
        self.likely_blocks = [(1, self.block[1])] if self.block else []
        transformers_list = names_setting(catalog.quantization, "modules_to_not_convert")
        vllm_list = names_setting(catalog.quantization, "ignored_layers")
        self.skipped = SkipList(transformers_list + vllm_list)
        self.skipped_in_vllm = SkipList(vllm_list or transformers_list)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return catalog.method in (NAME, "mxfp8", "fbgemm_fp8") or "qformat_weight" in catalog.quantization

    def modules(self) -> Iterable[str]:
        # `scale` is also the name of some norms' gain, so alone it marks nothing.
        layers = self.catalog.modules_with(_WEIGHT_SCALE_NAMES, weight_dtypes=_CODE_DTYPES)
        return layers + self.catalog.stacks_with(_CODE_DTYPES)

    def declares(self, module: str) -> bool | None:
        if module in self.skipped:
            return False
        if self.skipped.names or module.endswith(_PROJECTION_ENDINGS):
            return True
        # Given no list, each loader keeps heads, routers and the like dense by rules of its own.
        return None

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        is_stack = module in catalog.tensors
        name = module if is_stack else f"{module}.weight"
        prefix = f"{module}_" if is_stack else f"{module}."
        scale_name = self._scale_name(prefix, _STACK_SCALE_SUFFIXES if is_stack else _SCALE_NAMES)
        codes = catalog.need(name, _CODE_DTYPES)
        if codes.dtype in FP8:
            weight = self._fp8_weight(name, scale_name)
        elif f"{name}_scale_2" in catalog.tensors:  # experts that ModelOpt requantized under the vendor's config
            weight = with_nvfp4_scales(catalog, narrow_codes(catalog, name), scale_name, f"{name}_scale_2")
        else:
            weight = with_scale(catalog, narrow_codes(catalog, name), scale_name, MXFP4.block)
            weight = with_input_bits(weight, E4M3.bits)
        return weight._replace(extras=catalog.extras(prefix, _COMPANIONS), activations=self.activations)

    def _scale_name(self, prefix: str, suffixes: Sequence[str]) -> str:
        """Returns the name of a weight's scale. If it has none, that is the usual name under this kind of config."""
        names = [prefix + suffix for suffix in suffixes]
        usual_name = names[1] if self.block in (None, TENSOR, ROW) else names[0]  # only blocks have `scale_inv`
        return self.catalog.first(*names) or usual_name

    def _fp8_weight(self, name: str, scale_name: str) -> Weight:
        weight = byte_codes(self.catalog, name)
        if self.block == ROW and len(weight.shape) == 3:  # fbgemm's only stacks are Llama 4's
            weight = oriented(weight, transposed=True)
        else:
            weight = oriented_as_dense_stack(self.catalog, weight)
        block = self.block or self._implied_block(weight, scale_name)
        return with_scale(self.catalog, weight, scale_name, block)

    def _implied_block(self, weight: Weight, scale_name: str) -> Block:
        """Returns the block under a config that states none.

        vLLM then takes one scale a tensor and transformers 128 × 128, so the scales' shape decides.
        """
        scale = self.catalog.tensors.get(scale_name)
        if scale is None or is_per_matrix(scale, weight) or "weight_block_size" in self.catalog.quantization:
            return TENSOR
        return _DEFAULT_BLOCK

    def input_rounding(self, weight: Weight) -> Rounding | None:
        if weight.scheme == NVFP4:  # ModelOpt's experts, whatever the vendor's config says of the other layers
            return static_rounding(weight, NVFP4)
        rounding = usual_rounding(weight)
        if rounding is None or rounding.is_static:
            return rounding
        config = self.catalog.quantization
        if weight.scheme == MXFP4:  # DeepSeek's FP4 experts take the same FP8 inputs as its other layers
            width = (self.block or _DEFAULT_BLOCK)[1]
            rounding = Rounding(Scheme(E4M3, (1, width)), is_static=False)
        if self.catalog.method == "fbgemm_fp8":
            return rounding._replace(limit=float(setting(config, "activation_scale_ub", int | float, _FBGEMM_LIMIT)))
        scale_format = config.get("scale_fmt")
        if scale_format not in (None, "float", "ue8m0"):
            raise inexpressible(weight.module, f"the scale_fmt {scale_format!r:.60}")
        return rounding._replace(powers_of_two=scale_format == "ue8m0" and self.catalog.method != "mxfp8")

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        needed_key = _KEY_THAT_VLLM_NEEDS.get(self.catalog.method)
        if weights and needed_key and needed_key not in self.catalog.quantization:
            yield config_fault(f"it lacks {needed_key}", "vLLM refuses it", "Add the key")
        if self.block is None and any(weight.scheme and weight.scheme.block == _DEFAULT_BLOCK for weight in weights):
            yield config_fault(
                problem="it lacks weight_block_size, but the scales are in blocks",
                effect="vLLM fails to load them",
                mend="Set it to [128, 128]",
            )
        yield from self._dtype_findings(weights)

    def _dtype_findings(self, weights: Sequence[Weight]) -> Iterator[Finding]:
        """Yields a finding for codes or scales of another type than the config makes a loader expect."""
        catalog = self.catalog
        is_mxfp8 = catalog.method == "mxfp8"
        expert_dtype = catalog.quantization.get("expert_dtype", catalog.config.get("expert_dtype"))
        for weight in weights:
            assert weight.scheme
            assert weight.scale
            if expert_dtype == "fp8" and weight.scheme.element.bits == 4:
                yield Finding(
                    FindingCode.BAD_CONFIG,
                    weight.name,
                    problem="it holds FP4 pairs, but expert_dtype is fp8",
                    effect="Loading fails",
                    mend='Set expert_dtype to "fp4"',
                )
                return
            scale = weight.scale.tensor
            if is_mxfp8 and scale.dtype not in EXPONENTS:
                yield Finding(
                    FindingCode.MISFIT_PART,
                    scale.name,
                    problem=f"it is {scale.dtype}, where MXFP8 calls for exponent bytes",
                    effect="A loader casts it to bytes",
                    mend='Set quant_method to "fp8"',
                )


class Fp8Writer(Writer):
    """Writes E4M3 with one scale a tensor or a block, or MXFP8, in one scheme for the whole model."""

    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            is_plain_e4m3 = scheme.element == E4M3 and scheme.scale_format is None
            is_per_tensor_or_block = scheme.block == TENSOR or None not in scheme.block
            if scheme != MXFP8 and not (is_plain_e4m3 and is_per_tensor_or_block):
                return f"it holds E4M3 with one scale a tensor or a block, and {scheme.name} is not that"
        if len(set(schemes)) > 1:
            return "its config gives one scheme to all the quantized layers"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme == MXFP8 and scheme.is_ragged(columns):
            return f"mxfp8 needs rows that divide by 32, and these hold {columns}"
        return None

    @property
    def settings(self) -> Json:
        # Loaders take the experts of DeepSeek-V4 and its successors for FP4 unless the config says otherwise.
        model = self.options.model
        if model.type.startswith("deepseek_v4") or "expert_dtype" in model.config:
            return {"expert_dtype": "fp8"}
        return {}

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        is_per_tensor = scheme.block == TENSOR
        is_static = is_per_tensor and self.options.activations == "static"
        scale_dtype = "U8" if scheme == MXFP8 else scale_format.dtype
        scale_shape = () if is_per_tensor else scheme.grid(*shape)
        # No name for a per-tensor scale suits both engines. vLLM refuses this one; transformers would drop the other.
        scale = new_part(module, "weight_scale_inv", scale_dtype, scale_shape)
        return Weight(
            f"{module}.weight",
            shape,
            data=new_part(module, "weight", E4M3.dtype, shape),
            scheme=scheme,
            scale=scale,
            extras=(new_input_scale(module, "activation_scale"),) if is_static else (),
            activations="static" if is_static else "dynamic",
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        weight = kinds[0]
        assert weight.scheme
        is_per_tensor = weight.scheme.block == TENSOR
        config: Json = {
            "quant_method": "mxfp8" if weight.scheme == MXFP8 else NAME,
            "fmt": "e4m3",
            "activation_scheme": weight.activations,
            "weight_block_size": None if is_per_tensor else list(weight.scheme.block),
            "modules_to_not_convert": list(kept),  # for transformers
            "ignored_layers": list(kept),  # for vLLM
        }
        if weight.scale_format == E8M0 or (self.options.powers_of_two and not is_per_tensor):
            config["scale_fmt"] = "ue8m0"
        return Description(config)
