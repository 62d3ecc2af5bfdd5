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
    NVFP4_SCALES,
    byte_codes,
    global_scale,
    has_input_scale,
    new_input_scale,
    new_part,
    swizzled_scales,
    swizzled_shape,
    with_scale,
)
from qconvert.layouts.common.config_section import bad_config, block_setting, setting, size_setting
from qconvert.layouts.common.input_rounding import Rounding, static_rounding
from qconvert.layouts.common.module_names import DENOISER_PREFIX
from qconvert.layouts.common.reader_and_writer import (
    EXPONENTS,
    FLOATS,
    FP8,
    Catalog,
    Description,
    Layers,
    Writer,
    misfit,
)
from qconvert.layouts.common.shape_arithmetic import round_up, shape_fits
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.modelopt.diffusers_export import header_config
from qconvert.schemes.formats import E4M3, E5M2, INT8, Format
from qconvert.schemes.scheme import MXFP8, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.packing import HIGH_FIRST, SIGNED, SWIZZLED, Packing, Part
from qconvert.weights.weight import Activations, Extra, Weight

NAME = "comfyui"
HEADER_KEY = "_quantization_metadata"
_MARKER = "comfy_quant"
_OLD_MARKER = "scaled_fp8"
_WRITTEN_FORMATS = {
    Scheme(E4M3, TENSOR): "float8_e4m3fn",
    Scheme(E5M2, TENSOR): "float8_e5m2",
    Scheme(INT8, ROW): "int8_tensorwise",
    NVFP4: "nvfp4",
    MXFP8: "mxfp8",
}
_SWIZZLED_FORMATS = {"nvfp4": NVFP4, "mxfp8": MXFP8}
_DTYPES_OF_PLAIN_FORMATS = {
    "float8_e4m3fn": FP8,
    "float8_e5m2": FP8,
    "float8_e4m3fn_rowwise": FP8,
    "float8_e4m3fn_blockwise": FP8,
    "int8_tensorwise": ("I8",),
    "int8_blockwise": ("I8",),
}
_DEFAULT_BLOCK_SIDES = {"float8_e4m3fn_blockwise": 64, "int8_blockwise": 128}


class ComfyReader(BareReader):
    """Reads each layer as its marker says. Layers with no marker are bare pairs, as all of an old file's are."""

    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self._header_entries: dict[str, Json] = {}  # by the module's name in the file
        self._misnamed_count = 0
        layers = _layers_in_headers(catalog)
        for layer, entry in layers.items():
            module = _module_in_file(catalog, layer)
            if isinstance(entry, str):
                self._header_entries[module] = {"format": entry}
            else:
                self._header_entries[module] = setting(layers, layer, dict, {})
            if module != layer and f"{module}.{_MARKER}" not in catalog.tensors:
                self._misnamed_count += 1

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.quantization:
            return False
        # ModelOpt writes ComfyUI's list of layers beside its own config, but never these tensors.
        has_list = HEADER_KEY in catalog.metadata and not header_config(catalog)
        return has_list or not catalog.last_names.isdisjoint((_MARKER, _OLD_MARKER))

    @cached_property
    def _marked(self) -> dict[str, None]:
        """The modules that have a marker of either kind, in order. A header may list other shards' layers too."""
        tensors = self.catalog.tensors
        modules = []
        for module in self._header_entries:
            if f"{module}.weight" in tensors or f"{module}.weight_scale" in tensors:
                modules.append(module)
        return dict.fromkeys(modules + self.catalog.modules_with((_MARKER,)))

    @cached_property
    def _old_markers(self) -> dict[str, Tensor]:
        """Each old marker, by the first weight under its prefix, which carries it into any file made like this one."""
        if _OLD_MARKER not in self.catalog.last_names:
            return {}
        markers = {}
        for name, tensor in self.catalog.tensors.items():
            if name.rpartition(".")[2] == _OLD_MARKER:
                prefix = name.removesuffix(_OLD_MARKER)
                covered = [codes for codes, scale in self.scale_names.items() if scale and codes.startswith(prefix)]
                markers[min(covered, default="")] = tensor
        return markers

    def modules(self) -> Iterable[str]:
        return dict.fromkeys([*self._marked, *super().modules()])

    def declares(self, module: str) -> bool | None:
        return True if module in self._marked else None

    def weight(self, module: str) -> Weight:
        if module not in self._marked:
            return self._unmarked_weight(module)
        catalog = self.catalog
        extras = catalog.extras(f"{module}.", COMPANIONS)
        entry = self._header_entries.get(module, {})
        if f"{module}.{_MARKER}" in catalog.tensors:
            marker = self._constant(catalog.need(f"{module}.{_MARKER}", ("U8",)))
            extras += (marker,)
            entry = entry or catalog.parse(marker.content or b"", marker.tensor.name)
        entry = setting(entry, "params", dict, {}) | entry
        weight = self._marked_weight(module, entry)
        activations: Activations = "static" if has_input_scale(extras) else "dynamic"
        if entry.get("full_precision_matrix_mult"):
            activations = "none"
        return weight._replace(extras=extras, activations=activations)

    def input_rounding(self, weight: Weight) -> Rounding | None:
        scheme = weight.scheme
        if scheme is None or weight.activations == "none" or scheme.block != TENSOR or scheme.element.is_integer:
            return super().input_rounding(weight)
        # ComfyUI casts inputs to the weight's own FP8, unscaled if no scale is stored.
        return static_rounding(weight, scheme) if weight.activations == "static" else Rounding(scheme, is_static=True)

    def _unmarked_weight(self, module: str) -> Weight:
        weight = super().weight(module)
        if weight.global_scale:
            raise misfit(weight.name, "it has no marker, so the order of its codes and scales is unknown")
        old_marker = self._old_markers.get(weight.name)
        if old_marker:
            return weight._replace(extras=(*weight.extras, self._constant(old_marker)))
        return weight

    def _constant(self, tensor: Tensor) -> Extra:
        """Returns a marker tensor with the content that it has in the file."""
        content = self.catalog.read(tensor.name) if tensor.nbytes else b""
        return Extra(tensor, "constant", content)

    def _marked_weight(self, module: str, entry: Json) -> Weight:
        """Returns the codes and scales of a layer, in the format that its marker's entry names."""
        format_name = setting(entry, "format", str)
        if format_name is None:
            raise misfit(f"{module}.weight", "its marker names no format")
        if entry.get("convrot"):
            raise unread(module, "is rotated (convrot)")
        if format_name in _DTYPES_OF_PLAIN_FORMATS:
            return self._plain_weight(module, format_name, entry)
        if format_name not in _SWIZZLED_FORMATS:
            raise unread(module, f"is in ComfyUI's format {format_name}")
        if header_config(self.catalog):
            problem = "the file has ComfyUI's markers and ModelOpt's config, which order codes and scales apart"
            raise misfit(f"{module}.weight", problem)
        return self._swizzled_weight(module, _SWIZZLED_FORMATS[format_name], entry)

    def _plain_weight(self, module: str, format_name: str, entry: Json) -> Weight:
        """Returns FP8 or int8 codes with scales that lie row after row."""
        catalog = self.catalog
        weight = byte_codes(catalog, f"{module}.weight", _DTYPES_OF_PLAIN_FORMATS[format_name])
        scale_name = catalog.first(f"{module}.weight_scale", f"{module}.scale_weight")
        if scale_name is None and weight.data.tensor.dtype in FP8:
            return self.read_pair(weight.name, scale_name=None)
        scale = catalog.need(scale_name or f"{module}.weight_scale", FLOATS)
        return with_scale(catalog, weight, scale.name, _plain_block(weight, scale, format_name, entry), FLOATS)

    def _swizzled_weight(self, module: str, scheme: Scheme, entry: Json) -> Weight:
        """Returns NVFP4 or MXFP8 codes, which may be padded to whole blocks on both sides, with swizzled scales."""
        catalog = self.catalog
        is_nvfp4 = scheme == NVFP4
        _, width = scheme.block_shape(1, 1)
        codes = catalog.need(f"{module}.weight", ("U8",) if is_nvfp4 else ("F8_E4M3",), rank=2)
        stored_shape = (codes.shape[0], codes.shape[1] * 8 // scheme.element.bits)
        shape = block_setting(entry, "orig_shape") or stored_shape
        if size_setting(entry, "group_size", width) != width:
            raise bad_config(f"{module} has a group_size that {scheme.name} does not")
        padded_shape = (round_up(shape[0], width), round_up(shape[1], width))
        if stored_shape not in (shape, padded_shape):
            problem = f"it holds {list(stored_shape)} codes, but its marker's orig_shape is {list(shape)}"
            raise misfit(codes.name, problem)
        packing = Packing(order=HIGH_FIRST if is_nvfp4 else (), padded=stored_shape != shape)
        weight = Weight(codes.name, shape, Part(codes, packing), scheme)
        return weight._replace(
            scale=swizzled_scales(catalog, weight, f"{module}.weight_scale", NVFP4_SCALES if is_nvfp4 else EXPONENTS),
            global_scale=global_scale(catalog, weight, f"{module}.weight_scale_2") if is_nvfp4 else None,
        )

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        effect = "ComfyUI casts the codes with no scale"
        if self._misnamed_count:
            yield Finding(
                FindingCode.BAD_CONFIG,
                HEADER_KEY,
                problem=f"{self._misnamed_count} layers are listed under another prefix than their tensors have",
                effect=f"{effect}, unless its loader strips the prefix",
                mend="List their full names",
                severity="warning",
            )
        for weight in weights:
            if weight.scale and weight.module not in self._marked and not self._has_old_marker(weight.scale.tensor):
                problem = "it has a scale, but no marker"
                yield Finding(FindingCode.BAD_CONFIG, weight.name, problem, effect, "Add its marker")

    def _has_old_marker(self, scale: Tensor) -> bool:
        """Returns whether ComfyUI applies this scale for the old marker's sake, which a header's list overrides."""
        return scale.name.endswith("scale_weight") and bool(self._old_markers) and not self._header_entries


def _layers_in_headers(catalog: Catalog) -> Json:
    """Returns the layers that the shards' headers list, each with its entry or just its format's name."""
    texts = [metadata.get(HEADER_KEY) for metadata in (catalog.metadata, *catalog.shard_metadata)]
    layers: Json = {}
    for text in dict.fromkeys(texts):
        if text is not None:
            layers |= setting(parse_object(text, f"The header's {HEADER_KEY}"), "layers", dict, {})
    return layers


def _module_in_file(catalog: Catalog, layer: str) -> str:
    """Returns a listed layer's name in the file. Some tools list it without the file's prefix, or the reverse."""
    for module in (layer, DENOISER_PREFIX + layer, layer.removeprefix(DENOISER_PREFIX)):
        if f"{module}.weight" in catalog.tensors:
            return module
    return layer


def _plain_block(weight: Weight, scale: Tensor, format_name: str, entry: Json) -> Block:
    """Returns the block of FP8 or int8 codes. Only the blockwise formats state it; the scales' shape shows the rest."""
    _, rows, columns = weight.geometry
    if math.prod(scale.shape) == 1:
        return TENSOR
    if format_name in _DEFAULT_BLOCK_SIDES:
        side = size_setting(entry, "group_size", _DEFAULT_BLOCK_SIDES[format_name])
        return side, side
    if len(scale.shape) == 3 and 1 < scale.shape[1] <= columns and not shape_fits(scale.shape, (rows,)):
        return 1, columns // scale.shape[1]
    return ROW


class ComfyWriter(Writer):
    """Writes each layer with a marker tensor, and lists the same markers in the header."""

    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            if scheme not in _WRITTEN_FORMATS:
                names = ", ".join(other.name for other in _WRITTEN_FORMATS)
                return f"ComfyUI has no format for {scheme.name}, only for {names}"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        # The format would pad them, but ComfyUI tells models apart by their tensors' shapes.
        width = scheme.block[1]
        if width and (rows % width or columns % width):
            return f"ComfyUI's {scheme.name} needs both sides to divide by {width}, and these are {rows} and {columns}"
        return None

    def _activations(self, scheme: Scheme) -> Activations:
        requested = self.options.activations_for(scheme)
        if requested == "static" and scheme.shares_scale:
            return "static"
        # With no input scale, ComfyUI would cast an FP8 layer's inputs unscaled.
        if requested == "none" or scheme.block == TENSOR:
            return "none"
        return "dynamic"

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        activations = self._activations(scheme)
        marker = _new_marker(module, scheme, activations)
        return Weight(
            f"{module}.weight",
            shape,
            data=_new_codes(module, shape, scheme),
            scheme=scheme,
            scale=_new_scale(module, shape, scheme, scale_format),
            global_scale=new_part(module, "weight_scale_2", "F32") if scheme.global_scale else None,
            extras=(new_input_scale(module), marker) if activations == "static" else (marker,),
            activations=activations,
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        layers = {}
        for module, weight in quantized:
            marker = weight.extras[-1]
            layers[module] = json.loads(marker.content or b"")
        return Description(metadata={HEADER_KEY: json.dumps({"format_version": "1.0", "layers": layers})})


def _new_codes(module: str, shape: tuple[int, int], scheme: Scheme) -> Part:
    if scheme == NVFP4:
        return new_part(module, "weight", "U8", (shape[0], shape[1] // 2), Packing(order=HIGH_FIRST))
    if scheme.element == INT8:
        return new_part(module, "weight", "I8", shape, SIGNED)
    return new_part(module, "weight", scheme.element.dtype, shape)


def _new_scale(module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Part:
    grid = scheme.grid(*shape)
    if scheme.scale_format:
        dtype = "U8" if scheme == MXFP8 else E4M3.dtype
        return new_part(module, "weight_scale", dtype, swizzled_shape(grid), SWIZZLED)
    return new_part(module, "weight_scale", scale_format.dtype, () if scheme.block == TENSOR else grid)


def _new_marker(module: str, scheme: Scheme, activations: Activations) -> Extra:
    """Returns a layer's marker: a tensor of bytes that spell its entry in JSON."""
    entry: Json = {"format": _WRITTEN_FORMATS[scheme]}
    if activations == "none":
        entry["full_precision_matrix_mult"] = True
    text = json.dumps(entry).encode()
    return Extra(Tensor(f"{module}.{_MARKER}", "U8", (len(text),)), "constant", text)
