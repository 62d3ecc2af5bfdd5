"""Writing compressed-tensors' weights, and the config groups that describe them."""

from collections.abc import Collection, Sequence

from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import new_part, signed_bytes
from qconvert.layouts.common.reader_and_writer import Description, Layers, Writer
from qconvert.layouts.common.shape_arithmetic import word_count
from qconvert.layouts.compressed_tensors import packed_integers
from qconvert.layouts.compressed_tensors.config_groups import NAME, format_of, type_settings
from qconvert.schemes.formats import E2M1, E4M3, E5M2, E8M0, Format
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Scheme
from qconvert.weights.packing import SIGNED, Part
from qconvert.weights.weight import Activations, Extra, Weight

_FP8_CACHE_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


class CompressedTensorsWriter(Writer):
    """Writes any mix of schemes, with one config group for each."""

    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            if not _has_format(scheme):
                return f"it has no format for {scheme.name}"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        # Ragged FP8 groups can be spelled as blocks; no other group may be short.
        if scheme.is_ragged(columns) and (scheme.element.is_integer or scheme.scale_format):
            return f"{scheme.name} needs rows that divide by {scheme.block[1]}, and these hold {columns}"
        return None

    def scale_format(self, model_format: Format) -> Format:
        return model_format

    def cache_scales(self, attention: str) -> tuple[Tensor, Tensor]:
        return Tensor(f"{attention}.k_scale", "F32", (1,)), Tensor(f"{attention}.v_scale", "F32", (1,))

    def _activations(self, scheme: Scheme) -> Activations:
        """Returns what the config will declare of the inputs of layers in this scheme: the request, if engines can."""
        requested = self.options.activations_for(scheme)
        element = scheme.element
        is_fp8 = element.bits == 8 and not element.is_integer and scheme != MXFP8
        is_int8 = element.bits == 8 and element.is_integer and scheme.block == ROW and not scheme.zero_point
        has_groups = scheme.block[1] is not None
        if requested == "static" and (scheme == NVFP4 or is_int8 or (is_fp8 and not has_groups)):
            return "static"
        if has_groups and self.options.ragged:  # transformers cannot round activations in groups that leave a rest
            return "none"
        if requested in ("dynamic", "static"):
            return "dynamic" if is_fp8 or is_int8 or scheme.scale_format == E8M0 else "none"
        # vLLM takes FP8 blocks and FP8 experts only with activations.
        if requested is None and is_fp8 and scheme.block != (1, 128):
            return "dynamic"
        return "none"

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        activations = self._activations(scheme)
        grid = scheme.grid(*shape)
        codes = _codes(module, shape, scheme, activations)
        extras = []
        if activations == "static":
            extras.append(_input_scale(module, scheme, scale_format))
        zero = None
        if codes.tensor.dtype == "I32":
            extras.append(packed_integers.shape_extra(Tensor(f"{module}.weight_shape", "I64", (2,)), shape))
            zero = _zero_points(module, scheme, grid)
        scale_dtype = "U8" if scale_format == E8M0 else scale_format.dtype
        scale_shape = (1,) if scheme.block == TENSOR else grid
        return Weight(
            f"{module}.weight",
            shape,
            data=codes,
            scheme=scheme,
            scale=new_part(module, "weight_scale", scale_dtype, scale_shape),
            zero=zero,
            global_scale=new_part(module, "weight_global_scale", "F32", (1,)) if scheme.global_scale else None,
            global_divides=scheme.global_scale,
            extras=tuple(extras),
            activations=activations,
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        model = self.options.model
        groups = self._config_groups(kinds, quantized)
        formats = {group["format"] for group in groups.values()}
        config: Json = {
            "quant_method": NAME,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": model.loader_names(kept),
        }
        if self.options.kv_cache:
            config["kv_cache_scheme"] = _FP8_CACHE_SCHEME
        if model.dequantizes_on_load({weight.scheme for weight in kinds if weight.scheme}):
            config["dequantize"] = True
        return Description(config)

    def _config_groups(self, kinds: Sequence[Weight], quantized: Layers) -> dict[str, Json]:
        """Returns a group for each scheme. The commonest takes every linear layer that is not ignored or in another."""
        examples: dict[Scheme | None, Weight] = {}
        for weight in kinds:
            examples.setdefault(weight.scheme, weight)
        modules: dict[Scheme | None, list[str]] = {scheme: [] for scheme in examples}
        if len(examples) > 1:  # a single group lists no layers, so they need not be gone through
            for module, weight in quantized:
                modules[weight.scheme].append(module)
        commonest_first = sorted(modules, key=lambda scheme: -len(modules[scheme]))
        groups = {}
        for number, scheme in enumerate(commonest_first):
            targets = self.options.model.loader_names(modules[scheme]) if number else ["Linear"]
            groups[f"group_{number}"] = self._config_group(examples[scheme], targets)
        return groups

    def _config_group(self, weight: Weight, targets: Sequence[str]) -> Json:
        """Returns the group for layers that are stored like this weight."""
        scheme = weight.scheme
        assert scheme
        number_type = type_settings(scheme.element)
        strategy = self._weight_strategy(scheme)
        input_activations = None
        if weight.activations != "none":
            input_strategy = self._input_strategy(scheme, weight.activations)
            input_activations = {**number_type, **input_strategy, "symmetric": True}
        return {
            "targets": targets,
            "format": format_of(weight),
            "weights": {**number_type, **strategy, "symmetric": not scheme.zero_point, "dynamic": False},
            "input_activations": input_activations,
        }

    def _weight_strategy(self, scheme: Scheme) -> Json:
        """Returns the keys by which a group states which weights share a scale."""
        height, width = scheme.block
        if width is None:
            return {"strategy": "channel" if height else "tensor"}
        if scheme.scale_format:
            return {
                "strategy": "tensor_group" if scheme.global_scale else "group",
                "group_size": width,
                "scale_dtype": "torch.uint8" if scheme.scale_format == E8M0 else "torch.float8_e4m3fn",
            }
        if height == 1 and (scheme.element.is_integer or not self.options.ragged):
            return {"strategy": "group", "group_size": width}
        return {"strategy": "block", "block_structure": [height, width]}

    def _input_strategy(self, scheme: Scheme, activations: Activations) -> Json:
        """Returns the keys by which a group states which activations share a scale, and when it is measured."""
        height, width = scheme.block
        if activations == "static" and scheme.global_scale:
            return {**self._weight_strategy(scheme), "dynamic": "local"}
        if activations == "static":
            return {"strategy": "tensor", "dynamic": False}
        if width and scheme.scale_format:
            return {**self._weight_strategy(scheme), "dynamic": True}
        if width:
            return {"strategy": "group", "group_size": width, "dynamic": True}
        # vLLM's experts pair per-tensor weights with per-tensor activations only.
        is_per_tensor = height is None and self.options.experts
        return {"strategy": "tensor" if is_per_tensor else "token", "dynamic": True}


def _has_format(scheme: Scheme) -> bool:
    """Returns whether the library has a format that stores this scheme."""
    if scheme.scale_format is None and (scheme.element.is_integer or scheme.element in (E4M3, E5M2)):
        return scheme.block == TENSOR or scheme.block[0] is not None
    return scheme in (NVFP4, MXFP4, MXFP8)


def _codes(module: str, shape: tuple[int, int], scheme: Scheme, activations: Activations) -> Part:
    """Returns the part for a weight's codes. Integers are packed into words, unless their inputs are rounded too."""
    rows, columns = shape
    element = scheme.element
    if element == E2M1:
        return new_part(module, "weight_packed", "U8", (rows, columns // 2))
    if not element.is_integer:
        return new_part(module, "weight", element.dtype, shape)
    if activations != "none":
        return new_part(module, "weight", "I8", shape, SIGNED)
    return new_part(module, "weight_packed", "I32", (rows, word_count(columns, element.bits)))


def _zero_points(module: str, scheme: Scheme, grid: tuple[int, int]) -> Part | None:
    """Returns the part for the zero points of packed integers, if the scheme has any."""
    if not scheme.zero_point:
        return None
    if scheme.block == TENSOR:
        return new_part(module, "weight_zero_point", "I8", (1,), signed_bytes(scheme.element))
    shape = packed_integers.zero_point_shape(grid, scheme.element.bits)
    return new_part(module, "weight_zero_point", "I32", shape, packed_integers.ZERO_POINT_PACKING)


def _input_scale(module: str, scheme: Scheme, scale_format: Format) -> Extra:
    """Returns the calibrated scale of a layer's inputs. NVFP4 stores its inverse."""
    if scheme.global_scale:
        return Extra(new_part(module, "input_global_scale", "F32", (1,)).tensor, "input_scale_inverse")
    return Extra(new_part(module, "input_scale", scale_format.dtype, (1,)).tensor, "input_scale")
