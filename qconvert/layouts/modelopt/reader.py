"""Reading ModelOpt's weights. Dtypes tell most schemes apart, so a layer that differs from its config still decodes."""

import copy
from collections.abc import Iterable, Sequence

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.cache_settings import declared_cache
from qconvert.layouts.common.codes_and_scales import (
    SCALES,
    byte_codes,
    global_scale,
    has_input_scale,
    is_per_matrix,
    narrow_codes,
    oriented_as_dense_stack,
    with_nvfp4_scales,
    with_scale,
)
from qconvert.layouts.common.config_section import names_setting, setting
from qconvert.layouts.common.module_names import DENOISER_PREFIX, ModuleNames
from qconvert.layouts.common.patterns import Globs
from qconvert.layouts.common.reader_and_writer import EXPONENTS, FP8, Catalog, Reader
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.modelopt.algorithms import (
    FP8_BLOCK,
    MIXED_PRECISION,
    NAME,
    SIDE_FILE,
    Algorithm,
    algorithm_name,
    parse_algorithm,
)
from qconvert.layouts.modelopt.diffusers_export import DiffusersExport, header_config
from qconvert.schemes.formats import E4M3
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.packing import TRANSPOSED, Part
from qconvert.weights.weight import Activations, Weight, with_input_bits

_CODE_DTYPES = (*FP8, "U8", "I8")
_COMPANIONS = {"input_scale": "input_scale", "output_scale": "other", "k_bias": "other", "v_bias": "other"}


class ModelOptReader(Reader):
    """Reads a model with one algorithm for all its layers, or with one for each."""

    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        config_in_header = header_config(catalog)
        self._export = DiffusersExport(catalog) if config_in_header else None
        self.admits_others = not config_in_header
        # As in vLLM, the side file counts only when the config has nothing to say.
        config = catalog.quantization or config_in_header or catalog.document(SIDE_FILE) or {}
        self.section: Json = setting(config, "quantization", dict, config)
        if self.section.get("weight_scale_encoding"):
            raise unread("The config", "has compressed scales (weight_scale_encoding)")
        entries = setting(self.section, "quantized_layers", dict, {})
        self.layers = {layer: parse_algorithm(setting(entries, layer, dict, {})) for layer in entries}
        # With only the key-value cache quantized, there is no algorithm.
        has_default = algorithm_name(self.section) not in ("", MIXED_PRECISION)
        self.default = parse_algorithm(self.section) if has_default else None
        self.excluded = Globs(names_setting(self.section, "ignore") + names_setting(self.section, "exclude_modules"))
        self.names = ModuleNames(catalog.config)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if not catalog.quantization:
            return bool(header_config(catalog)) or catalog.document(SIDE_FILE) is not None
        if catalog.method:
            return catalog.method.startswith(NAME)
        return "quant_algo" in catalog.quantization

    def modules(self) -> Iterable[str]:
        layers = self.catalog.modules_with(("weight_scale", "weight_scale_2"), weight_dtypes=_CODE_DTYPES)
        return layers + self.catalog.stacks_with(_CODE_DTYPES)

    def _side_section(self) -> Json:
        """Returns the side file's section if config.json has one too, so that the two may disagree."""
        if not self.catalog.quantization:
            return {}
        side_file = self.catalog.document(SIDE_FILE) or {}
        section = side_file.get("quantization")
        return section if isinstance(section, dict) else {}

    def by_side_file(self) -> "ModelOptReader | None":
        """Returns this reader with the side file's exclusions, if there is one beside the config and it has others."""
        exclusions = self._side_section().get("exclude_modules")
        if not isinstance(exclusions, list):
            return None
        other = copy.copy(self)
        other.excluded = Globs(map(str, exclusions))
        return None if other.excluded.names == self.excluded.names else other

    def _declared(self, module: str) -> Algorithm | None:
        """Returns the algorithm that the config gives a module under any of its names, even if it is excluded."""
        if not self.layers:
            return self.default
        algorithm = self._listed(module)
        if algorithm:
            return algorithm
        for loader_name in self.names.of(module)[1:]:
            algorithm = self._listed(loader_name)
            if algorithm:
                return algorithm
        return self.default

    def _listed(self, module: str) -> Algorithm | None:
        """Returns a mixed config's entry for a module or its nearest parent, such as all of a layer's experts."""
        while module:
            algorithm = self.layers.get(module) or self.layers.get(module.removeprefix(DENOISER_PREFIX))
            if algorithm:
                return algorithm
            module = module.rpartition(".")[0]
        return None

    def declares(self, module: str) -> bool | None:
        if self._export and not self.catalog.quantization:  # the header speaks of one part of what a file may hold
            return None
        return self._declared(module) is not None and not self.is_skipped(module)

    def is_skipped(self, module: str) -> bool:
        return module in self.excluded

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        is_stack = module in catalog.tensors
        prefix = f"{module}_" if is_stack else f"{module}."
        codes = catalog.need(module if is_stack else f"{module}.weight", _CODE_DTYPES)
        algorithm = self._declared(module)
        declared_scheme = algorithm.scheme if algorithm else None
        scale = self._scale(module, codes, prefix, declared_scheme)
        if codes.dtype == "U8":
            weight = self._fp4_weight(codes, scale, prefix, declared_scheme, is_stack)
        else:
            weight = oriented_as_dense_stack(catalog, byte_codes(catalog, codes.name, (*FP8, "I8")))
            weight = with_scale(catalog, weight, scale.name, _block_of_bytes(weight, scale, declared_scheme))
        extras = catalog.extras(prefix, _COMPANIONS)
        activations: Activations
        if algorithm and weight.scheme == declared_scheme:
            activations = algorithm.activations
        else:  # the config's word on activations is for other layers
            activations = "static" if has_input_scale(extras) else "none"
        if weight.scheme == MXFP4 and activations == "static":  # W4A8_MXFP4_FP8
            weight = with_input_bits(weight, E4M3.bits)
        return weight._replace(extras=extras, activations=activations)

    def _scale(self, module: str, codes: Tensor, prefix: str, declared: Scheme | None) -> Tensor:
        """Returns a weight's scales. DeepSeek's FP8 layers may be left as they were, under its own names."""
        names = [f"{prefix}weight_scale"]
        if declared and declared.element == E4M3 and None not in declared.block:
            names += [f"{codes.name}_scale_inv", f"{module}.scale"]
        return self.catalog.need(self.catalog.first(*names) or names[0], (*SCALES, "F8_E4M3"))

    def _fp4_weight(self, codes: Tensor, scale: Tensor, prefix: str, declared: Scheme | None, is_stack: bool) -> Weight:
        """Returns a weight in MXFP4, or in any of the arrangements of NVFP4."""
        catalog = self.catalog
        global_name = f"{prefix}weight_scale_2"
        if scale.dtype in EXPONENTS and global_name not in catalog.tensors and declared != NVFP4:
            return with_scale(catalog, narrow_codes(catalog, codes.name), scale.name, MXFP4.block)
        if is_stack and len(codes.shape) == 3 and scale.shape[-1:] == codes.shape[-1:]:
            return self._transposed_nvfp4_stack(codes, prefix)
        weight = narrow_codes(catalog, codes.name)
        if self._export and len(codes.shape) == 2:
            return self._export.with_nvfp4_scales(weight, scale.name)
        return with_nvfp4_scales(catalog, weight, scale.name, global_name)

    def _transposed_nvfp4_stack(self, codes: Tensor, prefix: str) -> Weight:
        """Returns Llama 4's experts, whose codes and scales are packed, then turned to [experts, inputs, outputs]."""
        experts, bytes_in_row, rows = codes.shape
        columns = 2 * bytes_in_row
        _, blocks_in_row = NVFP4.grid(rows, columns)
        weight = Weight(codes.name, (experts, columns, rows), Part(codes, TRANSPOSED), NVFP4, transposed=True)
        return weight._replace(
            scale=self.catalog.part(f"{prefix}weight_scale", ("F8_E4M3",), (experts, blocks_in_row, rows), TRANSPOSED),
            global_scale=global_scale(self.catalog, weight, f"{prefix}weight_scale_2"),
        )

    def cache_settings(self) -> Json | str | None:
        return declared_cache(self.section) or declared_cache(self._side_section())

    def contradiction(self, weight: Weight) -> Finding | None:
        algorithm = self._declared(weight.module)
        if algorithm and algorithm.scheme == weight.scheme:
            return None
        mend = f"List each layer under {MIXED_PRECISION}"
        if algorithm is None:
            problem = "it is quantized, but the config ignores it"
            return Finding(FindingCode.NOT_DECLARED, weight.name, problem, "A loader drops its scales", mend)
        problem = f"it is stored as {weight.scheme_name}, but the config says {algorithm.scheme.name}"
        return Finding(FindingCode.BAD_CONFIG, weight.name, problem, "Loading fails", mend)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        in_side_file = self._side_section().get("quant_algo")
        in_config = self.section.get("quant_algo")
        if in_side_file and in_config and str(in_side_file).upper() != in_config.upper():
            yield Finding(
                FindingCode.BAD_CONFIG,
                SIDE_FILE,
                problem=f"its quant_algo is {in_side_file!s:.60}, but config.json's is {in_config}",
                effect="Engines differ in which they read",
                mend="Make them agree",
            )


def _block_of_bytes(weight: Weight, scale: Tensor, declared: Scheme | None) -> Block:
    """Returns the block of 8-bit codes: the config's if it can be meant for them, or else what the scales show."""
    stated = None
    if declared and declared.element.bits == 8 and not declared.scale_format:
        stated = declared.block
    if scale.dtype in EXPONENTS:
        return stated if stated and None not in stated else MXFP8.block
    if stated:
        return stated
    if len(scale.shape) == 4:  # ModelOpt stores the scales of blocks as [rows, 1, columns, 1]
        return FP8_BLOCK.block
    return TENSOR if is_per_matrix(scale, weight) else ROW
