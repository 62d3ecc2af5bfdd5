"""ComfyUI: a marker for each layer, in a tensor or in the header, or the older `scaled_fp8` for a whole file."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json, parse_object
from qconvert.layouts.bare import COMPANIONS, BareReader
from qconvert.layouts.common.codes_and_scales import (
    byte_codes,
    global_scale,
    parts_of,
    swizzled_scales,
    swizzled_shape,
    with_scale,
)
from qconvert.layouts.common.config_section import bad_config, block_setting, setting, size_setting
from qconvert.layouts.common.interfaces import (
    EXPONENTS,
    FLOATS,
    FP8,
    Catalog,
    Description,
    Layers,
    Writer,
    fits,
    misfit,
)
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.modelopt_file import header_config
from qconvert.schemes.formats import E4M3, E5M2, INT8, Format
from qconvert.schemes.scheme import MXFP8, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.packing import HIGH_FIRST, SIGNED, SWIZZLED, Packing, Part
from qconvert.weights.weight import Activations, Extra, Weight

NAME = "comfyui"
HEADER_KEY = "_quantization_metadata"
MARKER = "comfy_quant"
OLD_MARKER = "scaled_fp8"
WRITTEN = {
    Scheme(E4M3, TENSOR): "float8_e4m3fn",
    Scheme(E5M2, TENSOR): "float8_e5m2",
    Scheme(INT8, ROW): "int8_tensorwise",
    NVFP4: "nvfp4",
    MXFP8: "mxfp8",
}
PLAIN_FORMATS = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise", "float8_e4m3fn_blockwise"), FP8),
    **dict.fromkeys(("int8_tensorwise", "int8_blockwise"), ("I8",)),
}


def _packing(scheme: Scheme, padded: bool) -> Packing:
    return Packing(order=HIGH_FIRST if scheme == NVFP4 else (), padded=padded)


class ComfyReader(BareReader):
    """Layers with no marker are bare pairs, as all of an old file's are."""

    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        listed: Json = {}
        for text in dict.fromkeys(held.get(HEADER_KEY) for held in (catalog.metadata, *catalog.shard_metadata)):
            if text is not None:
                listed |= setting(parse_object(text, f"The header's {HEADER_KEY}"), "layers", dict, {})
        # Some tools list layers without the prefix that the file gives them, or the reverse.
        prefix, self.listed = "model.diffusion_model.", {}
        self.misnamed = 0
        for layer, entry in listed.items():
            spellings = (layer, prefix + layer, layer.removeprefix(prefix))
            module = next((name for name in spellings if f"{name}.weight" in catalog.tensors), layer)
            self.listed[module] = {"format": entry} if isinstance(entry, str) else setting(listed, layer, dict, {})
            self.misnamed += module != layer and f"{module}.{MARKER}" not in catalog.tensors

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.quantization:
            return False
        # ModelOpt writes ComfyUI's list of layers beside its own config, but never these tensors.
        listed = HEADER_KEY in catalog.metadata and not header_config(catalog)
        return listed or not catalog.last_names.isdisjoint((MARKER, OLD_MARKER))

    @cached_property
    def marked(self) -> dict[str, None]:
        # A shard's header may list the layers of other shards too.
        tensors = self.catalog.tensors
        here = (m for m in self.listed if f"{m}.weight" in tensors or f"{m}.weight_scale" in tensors)
        return dict.fromkeys((*here, *self.catalog.modules_with((MARKER,))))

    @cached_property
    def old_markers(self) -> dict[str, Tensor]:
        """Each is carried by the first weight under its prefix, so that a file made like this one has it too."""
        carriers = {}
        for name, tensor in self.catalog.tensors.items() if OLD_MARKER in self.catalog.last_names else ():
            if name.rpartition(".")[2] == OLD_MARKER:
                prefix = name.removesuffix(OLD_MARKER)
                under = (codes for codes, scale in self.scales.items() if scale and codes.startswith(prefix))
                carriers[min(under, default="")] = tensor
        return carriers

    def modules(self) -> Iterable[str]:
        return dict.fromkeys((*self.marked, *super().modules()))

    def declares(self, module: str) -> bool | None:
        return True if module in self.marked else None

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        if module not in self.marked:
            weight = super().weight(module)
            if weight.global_scale:
                raise misfit(weight.name, "it has no marker, so the order of its codes and scales is unknown")
            old = self.old_markers.get(weight.name)
            return weight._replace(extras=(*weight.extras, self._constant(old))) if old else weight
        extras, entry = catalog.extras(f"{module}.", COMPANIONS), self.listed.get(module)
        static = any(extra.kind == "input_scale" for extra in extras)
        if f"{module}.{MARKER}" in catalog.tensors:
            marker = self._constant(catalog.need(f"{module}.{MARKER}", ("U8",)))
            extras, entry = (*extras, marker), entry or catalog.parse(marker.content or b"", marker.tensor.name)
        entry = {**setting(entry or {}, "params", dict, {}), **(entry or {})}
        format = setting(entry, "format", str)
        if format is None:
            raise misfit(f"{module}.weight", "its marker names no format")
        if entry.get("convrot"):
            raise unread(module, "is rotated (convrot)")
        if format in ("nvfp4", "mxfp8"):
            if header_config(catalog):
                problem = "the file has ComfyUI's markers and ModelOpt's config, which order codes and scales apart"
                raise misfit(f"{module}.weight", problem)
            weight = self._swizzled(module, NVFP4 if format == "nvfp4" else MXFP8, entry)
        elif format in PLAIN_FORMATS:
            weight = self._plain(module, format, entry)
        else:
            raise unread(module, f"is in ComfyUI's format {format}")
        activations: Activations = "static" if static else "dynamic"
        return weight._replace(
            extras=extras, activations="none" if entry.get("full_precision_matrix_mult") else activations
        )

    def _constant(self, tensor: Tensor) -> Extra:
        return Extra(tensor, "constant", self.catalog.read(tensor.name) if tensor.nbytes else b"")

    def _plain(self, module: str, format: str, entry: Json) -> Weight:
        catalog = self.catalog
        weight = byte_codes(catalog, f"{module}.weight", PLAIN_FORMATS[format])
        name = catalog.first(f"{module}.weight_scale", f"{module}.scale_weight")
        if name is None and weight.data.tensor.dtype in FP8:
            return self.pair(weight.name, None)
        scale, (_, rows, columns) = catalog.need(name or f"{module}.weight_scale", FLOATS), weight.geometry
        block: Block = ROW
        if math.prod(scale.shape) == 1:
            block = TENSOR
        elif format.endswith("blockwise"):
            block = (size_setting(entry, "group_size", 128 if format == "int8_blockwise" else 64),) * 2
        elif len(scale.shape) == 3 and 1 < scale.shape[1] <= columns and not fits(scale.shape, (rows,)):
            block = 1, columns // scale.shape[1]
        return with_scale(catalog, weight, scale.name, block, FLOATS)

    def _swizzled(self, module: str, scheme: Scheme, entry: Json) -> Weight:
        catalog, width = self.catalog, scheme.block_shape(1, 1)[1]
        data = catalog.need(f"{module}.weight", ("U8",) if scheme == NVFP4 else ("F8_E4M3",), 2)
        stored = data.shape[0], data.shape[1] * 8 // scheme.element.bits
        shape = block_setting(entry, "orig_shape") or stored
        if size_setting(entry, "group_size", width) != width:
            raise bad_config(f"{module} has a group_size that {scheme.name} does not")
        if stored not in (shape, tuple(size + -size % width for size in shape)):
            raise misfit(data.name, f"it holds {list(stored)} codes, but its marker's orig_shape is {list(shape)}")
        weight = Weight(data.name, shape, Part(data, _packing(scheme, stored != shape)), scheme)
        dtypes = ("F8_E4M3", "U8") if scheme == NVFP4 else EXPONENTS
        return weight._replace(
            scale=swizzled_scales(catalog, weight, f"{module}.weight_scale", dtypes),
            global_scale=global_scale(catalog, weight, f"{module}.weight_scale_2") if scheme == NVFP4 else None,
        )

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        effect = "ComfyUI casts the codes with no scale"
        if self.misnamed:
            problem = f"{self.misnamed} layers are listed under another prefix than their tensors have"
            unless = f"{effect}, unless its loader strips the prefix"
            yield Finding(FindingCode.BAD_CONFIG, HEADER_KEY, problem, unless, "List their full names", "warning")
        for weight in weights:
            old = weight.scale and weight.scale.tensor.name.endswith("scale_weight") and self.old_markers
            if weight.scale and weight.module not in self.marked and not (old and not self.listed):
                yield Finding(
                    FindingCode.BAD_CONFIG, weight.name, "it has a scale, but no marker", effect, "Add its marker"
                )


class ComfyWriter(Writer):
    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            if scheme not in WRITTEN:
                return f"ComfyUI has no format for {scheme.name}, only for {', '.join(s.name for s in WRITTEN)}"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        # The format would pad them, but ComfyUI tells models apart by their tensors' shapes.
        if (width := scheme.block[1]) and (rows % width or columns % width):
            return f"ComfyUI's {scheme.name} needs both sides to divide by {width}, and these are {rows} and {columns}"
        return None

    def _activations(self, scheme: Scheme) -> Activations:
        asked = self.options.activations_for(scheme)
        if asked == "static" and scheme.shares_scale:
            return "static"
        # With no input scale, ComfyUI would cast an FP8 layer's inputs unscaled.
        return "none" if asked == "none" or scheme.block == TENSOR else "dynamic"

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        part, activations, grid = parts_of(module), self._activations(scheme), scheme.grid(*shape)
        entry: Json = {"format": WRITTEN[scheme]}
        if activations == "none":
            entry["full_precision_matrix_mult"] = True
        if scheme == NVFP4:
            data = part("weight", "U8", shape[0], shape[1] // 2, packing=_packing(scheme, False))
        elif scheme.element == INT8:
            data = part("weight", "I8", *shape, packing=SIGNED)
        else:
            data = part("weight", scheme.element.dtype, *shape)
        if scheme.scale_format:
            dtype = "U8" if scheme == MXFP8 else E4M3.dtype
            scale = part("weight_scale", dtype, *swizzled_shape(grid), packing=SWIZZLED)
        else:
            scale = part("weight_scale", scale_format.dtype, *(() if scheme.block == TENSOR else grid))
        text = json.dumps(entry).encode()
        inputs = (Extra(part("input_scale", "F32").tensor, "input_scale"),) if activations == "static" else ()
        return Weight(
            f"{module}.weight",
            shape,
            data,
            scheme,
            scale,
            global_scale=part("weight_scale_2", "F32") if scheme.global_scale else None,
            extras=(*inputs, Extra(part(MARKER, "U8", len(text)).tensor, "constant", text)),
            activations=activations,
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        layers = {module: json.loads(weight.extras[-1].content or b"") for module, weight in quantized}
        return Description(metadata={HEADER_KEY: json.dumps({"format_version": "1.0", "layers": layers})})
