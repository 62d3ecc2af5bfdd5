"""Writing ModelOpt's weights, and its description of them in both config.json and the side file."""

from collections.abc import Collection, Sequence

from qconvert.errors import InputError
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import new_input_scale, new_part
from qconvert.layouts.common.reader_and_writer import Description, Layers, Writer
from qconvert.layouts.modelopt.algorithms import FP8_BLOCK, MIXED_PRECISION, NAME, SIDE_FILE, WRITTEN_ALGORITHMS
from qconvert.schemes.formats import E2M1, E4M3, E8M0, Format
from qconvert.schemes.scheme import ROW, TENSOR, Scheme
from qconvert.weights.weight import Activations, Weight


class ModelOptWriter(Writer):
    """Writes the schemes that ModelOpt has an algorithm for, in any mix."""

    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        supported = dict.fromkeys(algorithm.scheme for algorithm in WRITTEN_ALGORITHMS.values())
        for scheme in schemes:
            if scheme not in supported:
                names = ", ".join(other.name for other in supported)
                return f"it has no algorithm for {scheme.name}, only for {names}"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme.is_ragged(columns):
            return f"ModelOpt's {scheme.name} needs rows that divide by {scheme.block[1]}, and these hold {columns}"
        return None

    def cache_scales(self, attention: str) -> tuple[Tensor, Tensor]:
        return Tensor(f"{attention}.k_proj.k_scale", "F32", ()), Tensor(f"{attention}.v_proj.v_scale", "F32", ())

    def _activations(self, scheme: Scheme) -> Activations:
        """Returns the requested activations if an algorithm pairs them with this scheme, or else the scheme's usual."""
        requested = self.options.activations
        offered = [algorithm.activations for algorithm in WRITTEN_ALGORITHMS.values() if algorithm.scheme == scheme]
        if requested is not None and requested in offered:
            return requested
        if offered[0] == "static":
            raise InputError(
                "ModelOpt's per-tensor FP8 needs calibrated input scales. Pass --activations static with "
                "--calibration, or use --scheme fp8-token, which needs none."
            )
        return offered[0]

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        activations = self._activations(scheme)
        rows, columns = shape
        if scheme.element == E2M1:
            codes = new_part(module, "weight", "U8", (rows, columns // 2))
        else:
            codes = new_part(module, "weight", E4M3.dtype, shape)
        scale_dtype = "U8" if scheme.scale_format == E8M0 else scale_format.dtype
        return Weight(
            f"{module}.weight",
            shape,
            data=codes,
            scheme=scheme,
            scale=new_part(module, "weight_scale", scale_dtype, _scale_shape(scheme, rows, columns)),
            global_scale=new_part(module, "weight_scale_2", "F32") if scheme.global_scale else None,
            extras=(new_input_scale(module),) if activations == "static" else (),
            activations=activations,
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        section = _algorithm_section(kinds, quantized)
        has_cache = self.options.kv_cache
        producer = {"name": "qconvert"}
        config = {"quant_method": NAME, **section, "ignore": list(kept)}
        if has_cache:
            config["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "dynamic": False}
        config["producer"] = producer
        side_section = {**section, "kv_cache_quant_algo": "FP8" if has_cache else None, "exclude_modules": list(kept)}
        return Description(config, documents={SIDE_FILE: {"producer": producer, "quantization": side_section}})


def _scale_shape(scheme: Scheme, rows: int, columns: int) -> tuple[int, ...]:
    """Returns the shape in which ModelOpt stores a weight's scales."""
    grid_rows, grid_columns = scheme.grid(rows, columns)
    if scheme.block == TENSOR:
        return ()
    if scheme.block == ROW:
        return (rows,)
    if scheme.block == FP8_BLOCK.block:
        return grid_rows, 1, grid_columns, 1
    return grid_rows, grid_columns


def _algorithm_section(kinds: Sequence[Weight], quantized: Layers) -> Json:
    """Returns the keys that name the model's one algorithm, or each layer's if they differ."""
    entries: dict[tuple[Scheme | None, Activations], Json] = {}
    for name, algorithm in WRITTEN_ALGORITHMS.items():
        entry: Json = {"quant_algo": name}
        if algorithm.scheme.block[1]:
            entry["group_size"] = algorithm.scheme.block[1]
        entries[algorithm] = entry
    used = {(weight.scheme, weight.activations) for weight in kinds}
    if len(used) == 1:
        return entries[used.pop()]
    layers = {module: entries[weight.scheme, weight.activations] for module, weight in quantized}
    return {"quant_algo": MIXED_PRECISION, "quantized_layers": layers}
