"""NVIDIA ModelOpt: described in config.json, in hf_quant_config.json, or in a file's own header."""

import copy
import math
from collections.abc import Collection, Iterable, Sequence

from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import (
    as_stacked,
    byte_codes,
    global_scale,
    narrow_codes,
    parts_of,
    scheme_of,
    with_nvfp4_scales,
    with_scale,
)
from qconvert.layouts.common.config_section import bad_config, names_setting, setting, size_setting
from qconvert.layouts.common.interfaces import EXPONENTS, FLOATS, FP8, Catalog, Description, Layers, Reader, Writer
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.patterns import Globs
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.modelopt_file import Rearranged, header_config
from qconvert.schemes.formats import E2M1, E4M3, E8M0, INT8, Format
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.packing import TRANSPOSED, Part
from qconvert.weights.weight import Activations, Extra, Weight

NAME = "modelopt"
SIDE_FILE = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"
FP8_TENSOR, FP8_BLOCK = Scheme(E4M3, TENSOR), Scheme(E4M3, (128, 128))
Algorithm = tuple[Scheme, Activations]
WRITTEN: dict[str, Algorithm] = {
    "FP8": (FP8_TENSOR, "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": (Scheme(E4M3, ROW), "dynamic"),
    "FP8_PB_WO": (FP8_BLOCK, "none"),
    "W4A16_NVFP4": (NVFP4, "none"),
    "NVFP4": (NVFP4, "static"),
    "MXFP8": (MXFP8, "dynamic"),
    "W4A16_MXFP4": (MXFP4, "none"),
    "MXFP4": (MXFP4, "dynamic"),
}
ALGORITHMS: dict[str, Algorithm] = {
    **WRITTEN,
    "NVFP4_AWQ": (NVFP4, "static"),  # readable where its pre_quant_scale was folded into the layer before
    "FP8_BLOCK_SCALES": (FP8_BLOCK, "dynamic"),
    "INT8_PB_WO": (Scheme(INT8, (1, 128)), "none"),
    "W4A8_MXFP4_FP8": (MXFP4, "static"),
    "W8A16": (Scheme(INT8, ROW), "none"),
    "W8A8_SQ_PER_CHANNEL": (Scheme(INT8, ROW), "static"),
}
COMPANIONS = {"input_scale": "input_scale", "output_scale": "other", "k_bias": "other", "v_bias": "other"}


def _algorithm(section: Json) -> Algorithm:
    name = setting(section, "quant_algo", str, "").upper()
    if not name:
        raise bad_config("a layer's quant_algo is missing")
    if name not in ALGORITHMS:
        raise unread("The config", f"has weights in ModelOpt's {name}")
    scheme, activations = ALGORITHMS[name]
    if scheme == FP8_BLOCK:
        return scheme_of(E4M3, (size_setting(section, "group_size", 128),) * 2), activations
    if name == "INT8_PB_WO":
        return scheme_of(INT8, (1, size_setting(section, "group_size"))), activations
    if scheme.block[1] and (size := size_setting(section, "group_size", scheme.block[1])) != scheme.block[1]:
        raise unread("The config", f"has {name} in groups of {size}")
    return scheme, activations


class ModelOptReader(Reader):
    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        # As in vLLM, the side file counts only when the config has nothing to say.
        header = header_config(catalog)
        config = catalog.quantization or header or catalog.document(SIDE_FILE) or {}
        self.rearranged = Rearranged(catalog) if header else None
        self.admits_others = not header
        self.section: Json = setting(config, "quantization", dict, config)
        if self.section.get("weight_scale_encoding"):
            raise unread("The config", "has compressed scales (weight_scale_encoding)")
        layers = setting(self.section, "quantized_layers", dict, {})
        self.layers = {layer: _algorithm(setting(layers, layer, dict, {})) for layer in layers}
        name = setting(self.section, "quant_algo", str, "").upper()
        # With only the key-value cache quantized, there is no algorithm.
        self.default = _algorithm(self.section) if name not in ("", MIXED) else None
        self.excluded = Globs(
            name for key in ("ignore", "exclude_modules") for name in names_setting(self.section, key)
        )
        self.names = ModuleNames(catalog.config)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.quantization:
            return catalog.method.startswith(NAME) or (not catalog.method and "quant_algo" in catalog.quantization)
        return bool(header_config(catalog)) or catalog.document(SIDE_FILE) is not None

    def modules(self) -> Iterable[str]:
        codes = (*FP8, "U8", "I8")
        stacks = [t.name for t in self.catalog.tensors.values() if t.name.endswith("_proj") and t.dtype in codes]
        return self.catalog.modules_with(("weight_scale", "weight_scale_2"), codes) + stacks

    def by_side_file(self) -> "ModelOptReader | None":
        """This reader with the side file's exclusions, if there is one beside the config and it has others."""
        side = self.catalog.document(SIDE_FILE) if self.catalog.quantization else None
        section = side.get("quantization") if side else None
        if not isinstance(section, dict) or not isinstance(section.get("exclude_modules"), list):
            return None
        other = copy.copy(self)
        other.excluded = Globs(map(str, section["exclude_modules"]))
        return None if other.excluded.names == self.excluded.names else other

    def _declared(self, module: str) -> Algorithm | None:
        if not self.layers:
            return self.default
        if found := self._listed(module):
            return found
        return next(filter(None, map(self._listed, self.names.of(module)[1:])), self.default)

    def _listed(self, module: str) -> Algorithm | None:
        """A mixed config may name a layer's experts all at once."""
        while module:
            # A denoiser that was merged into one file with the rest of its pipeline has gained a prefix.
            if found := self.layers.get(module) or self.layers.get(module.removeprefix("model.diffusion_model.")):
                return found
            module = module.rpartition(".")[0]
        return None

    def declares(self, module: str) -> bool | None:
        if self.rearranged and not self.catalog.quantization:  # the header speaks of one part of what a file may hold
            return None
        return self._declared(module) is not None and module not in self.excluded

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        stacked = module in catalog.tensors
        name, stem = (module, f"{module}_weight") if stacked else (f"{module}.weight",) * 2
        tensor = catalog.need(name, (*FP8, "U8", "I8"))
        declared, activations = self._declared(module) or (None, "none")
        names = [f"{stem}_scale"]
        if declared and declared.element == E4M3 and None not in declared.block:  # DeepSeek's layers, as they were
            names += [f"{name}_scale_inv", f"{module}.scale"]
        scale = catalog.need(catalog.first(*names) or names[0], (*FLOATS, *EXPONENTS, "F8_E4M3"))
        # Dtypes tell most schemes apart, so a layer that differs from its config is still decoded, and reported.
        if tensor.dtype != "U8":
            weight = as_stacked(catalog, byte_codes(catalog, name, (*FP8, "I8")))
            weight = with_scale(catalog, weight, scale.name, self._block(weight, scale, declared))
        elif scale.dtype in EXPONENTS and f"{stem}_scale_2" not in catalog.tensors and declared != NVFP4:
            weight = with_scale(catalog, narrow_codes(catalog, name), scale.name, MXFP4.block)
        elif stacked and len(tensor.shape) == 3 and scale.shape[-1:] == tensor.shape[-1:]:
            weight = self._turned_nvfp4(tensor, stem)
        elif self.rearranged and len(tensor.shape) == 2:
            weight = self.rearranged.nvfp4(narrow_codes(catalog, name), scale.name)
        else:
            weight = with_nvfp4_scales(catalog, narrow_codes(catalog, name), scale.name, f"{stem}_scale_2")
        extras = catalog.extras(f"{module}_" if stacked else f"{module}.", COMPANIONS)
        if weight.scheme != declared:  # the config's word on activations is for other layers
            activations = "static" if any(extra.kind == "input_scale" for extra in extras) else "none"
        return weight._replace(extras=extras, activations=activations)

    def _block(self, weight: Weight, scale: Tensor, declared: Scheme | None) -> Block:
        stated = declared.block if declared and declared.element.bits == 8 and not declared.scale_format else None
        if scale.dtype in EXPONENTS:
            return stated if stated and None not in stated else MXFP8.block
        if stated:
            return stated
        if len(scale.shape) == 4:
            return FP8_BLOCK.block
        return TENSOR if math.prod(scale.shape) in (1, weight.geometry[0]) else ROW

    def _turned_nvfp4(self, tensor: Tensor, stem: str) -> Weight:
        """Llama 4's experts: codes and scales are both turned back to [experts, inputs, outputs] after packing."""
        count, pairs, rows = tensor.shape
        weight = Weight(tensor.name, (count, 2 * pairs, rows), Part(tensor, TRANSPOSED), NVFP4, transposed=True)
        return weight._replace(
            scale=self.catalog.part(f"{stem}_scale", ("F8_E4M3",), (count, -(-pairs // 8), rows), TRANSPOSED),
            global_scale=global_scale(self.catalog, weight, f"{stem}_scale_2"),
        )

    def contradiction(self, weight: Weight) -> Finding | None:
        declared, mend = self._declared(weight.module), f"List each layer under {MIXED}"
        if declared is None:
            problem, effect = "it is quantized, but the config ignores it", "A loader drops its scales"
            return Finding(FindingCode.NOT_DECLARED, weight.name, problem, effect, mend)
        if declared[0] == weight.scheme:
            return None
        problem = f"it is stored as {weight.scheme_name}, but the config says {declared[0].name}"
        return Finding(FindingCode.BAD_CONFIG, weight.name, problem, "Loading fails", mend)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        side = self.catalog.document(SIDE_FILE) if self.catalog.quantization else None
        section = side.get("quantization") if side else None
        theirs, ours = section.get("quant_algo") if isinstance(section, dict) else None, self.section.get("quant_algo")
        if theirs and ours and str(theirs).upper() != ours.upper():
            problem = f"its quant_algo is {theirs!s:.60}, but config.json's is {ours}"
            yield Finding(
                FindingCode.BAD_CONFIG, SIDE_FILE, problem, "Engines differ in which they read", "Make them agree"
            )


class ModelOptWriter(Writer):
    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        held = dict.fromkeys(scheme for scheme, _ in WRITTEN.values())
        for scheme in schemes:
            if scheme not in held:
                return f"it has no algorithm for {scheme.name}, only for {', '.join(s.name for s in held)}"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme.is_ragged(columns):
            return f"ModelOpt's {scheme.name} needs rows that divide by {scheme.block[1]}, and these hold {columns}"
        return None

    def cache_scales(self, attention: str) -> tuple[Tensor, Tensor]:
        return Tensor(f"{attention}.k_proj.k_scale", "F32", ()), Tensor(f"{attention}.v_proj.v_scale", "F32", ())

    def _activations(self, scheme: Scheme) -> Activations:
        asked, offered = self.options.activations, [kind for held, kind in WRITTEN.values() if held == scheme]
        if asked in offered:
            return asked or offered[0]
        if offered[0] == "static":
            raise InputError(
                "ModelOpt's per-tensor FP8 needs calibrated input scales. Pass --activations static with "
                "--calibration, or use --scheme fp8-token, which needs none."
            )
        return offered[0]

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        part = parts_of(module)
        (rows, columns), grid, activations = shape, scheme.grid(*shape), self._activations(scheme)
        shapes: dict[Block, tuple[int, ...]] = {TENSOR: (), ROW: (rows,), FP8_BLOCK.block: (grid[0], 1, grid[1], 1)}
        scale_dtype = "U8" if scheme.scale_format == E8M0 else scale_format.dtype
        return Weight(
            f"{module}.weight",
            shape,
            part("weight", "U8", rows, columns // 2) if scheme.element == E2M1 else part("weight", E4M3.dtype, *shape),
            scheme,
            part("weight_scale", scale_dtype, *shapes.get(scheme.block, grid)),
            global_scale=part("weight_scale_2", "F32") if scheme.global_scale else None,
            extras=(Extra(part("input_scale", "F32").tensor, "input_scale"),) if activations == "static" else (),
            activations=activations,
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        entries: dict[tuple[Scheme | None, Activations], Json] = {
            (scheme, kind): {"quant_algo": name, **({"group_size": scheme.block[1]} if scheme.block[1] else {})}
            for name, (scheme, kind) in WRITTEN.items()
        }
        section, *others = (entries[weight.scheme, weight.activations] for weight in kinds)
        if any(entry != section for entry in others):
            layers = {module: entries[weight.scheme, weight.activations] for module, weight in quantized}
            section = {"quant_algo": MIXED, "quantized_layers": layers}
        producer, has_cache = {"name": "qconvert"}, self.options.kv_cache
        cache = {"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}} if has_cache else {}
        side = {**section, "kv_cache_quant_algo": "FP8" if has_cache else None, "exclude_modules": list(kept)}
        return Description(
            {"quant_method": NAME, **section, "ignore": list(kept), **cache, "producer": producer},
            {SIDE_FILE: {"producer": producer, "quantization": side}},
        )
