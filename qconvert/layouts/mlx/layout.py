"""MLX: codes in 32-bit words, beside `scales` and, in its affine mode, real-valued `biases`."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import new_part, scheme_of
from qconvert.layouts.common.config_section import bad_config, config_fault, setting, size_setting, without_quantization
from qconvert.layouts.common.input_rounding import Rounding, inexpressible
from qconvert.layouts.common.lazy_model import model_of
from qconvert.layouts.common.reader_and_writer import FLOATS, Catalog, Description, Layers, Reader, Writer, misfit
from qconvert.layouts.common.shape_arithmetic import WORD_BITS
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.mlx.loader import MlxLoader
from qconvert.layouts.mlx.names import loaded_module
from qconvert.models.roles import Role
from qconvert.schemes.formats import Format, integer
from qconvert.schemes.scheme import FP4_GROUP16, MLX_SCHEMES, MXFP4, MXFP8, NVFP4, Scheme
from qconvert.weights.packing import Part
from qconvert.weights.weight import Weight

NAME = "mlx"
_SECTION_KEY = "quantization"
_AFFINE_MODE = "affine"
_AFFINE_BITS = (1, 2, 3, 4, 5, 6, 8)
_AFFINE_GROUP_SIZES = (32, 64, 128)
_FLOAT_MODES = {"mxfp4": MXFP4, "mxfp8": MXFP8, "nvfp4": FP4_GROUP16}
_MODE_BY_SCHEME = {scheme: mode for mode, scheme in _FLOAT_MODES.items()}


def _section(catalog: Catalog) -> Json:
    """Returns MLX's section of the config, or an empty one.

    mlx-lm reads `quantization` alone, and a `quantization_config` may be left from the model that it converted.
    """
    section = catalog.config.get(_SECTION_KEY)
    if isinstance(section, dict) and "bits" in section:
        return section
    return {} if catalog.method else catalog.quantization


class MlxReader(Reader):
    """Reads each layer by its own entry in the config's section, or else by the section's settings for all."""

    name = NAME
    is_fused = False
    takes_embeddings = True
    signs = ("scales",)

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.section = _section(catalog)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if not catalog.quantization:
            has_mlx_tensors = "scales" in catalog.last_names and "U32" in catalog.dtypes
            return has_mlx_tensors and "qweight" not in catalog.last_names
        section = _section(catalog)
        return "bits" in section and "group_size" in section and "qweight" not in catalog.last_names

    def modules(self) -> Iterable[str]:
        tensors = self.catalog.tensors
        modules = []
        for module in self.catalog.modules_with(("scales",), weight_dtypes=("U32",)):
            # Some models have a vector of their own that is called `scales`.
            if f"{module}.weight" in tensors or len(tensors[f"{module}.scales"].shape) > 1:
                modules.append(module)
        return modules

    def declares(self, module: str) -> bool | None:
        entry = self.section.get(module)
        return None if entry is None else bool(entry)

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        codes = catalog.need(f"{module}.weight", ("U32",))
        scales = catalog.need(f"{module}.scales", (*FLOATS, "U8"))
        if f"{module}.global_scale" in catalog.tensors:
            raise unread(module, "is in MLX's nvfp4 with a global scale")
        scheme = self._scheme(module)
        bits = scheme.element.bits
        _, group_size = scheme.block_shape(1, 1)
        if len(codes.shape) not in (2, 3) or codes.shape[-1] * WORD_BITS % (bits * group_size):
            raise misfit(codes.name, f"its shape is {list(codes.shape)}, which is not rows of {scheme.name}")
        leading_axes = codes.shape[:-1]
        columns = codes.shape[-1] * WORD_BITS // bits
        scale_dtypes = FLOATS if scheme.affine else ("U8",)
        scale = catalog.part(scales.name, scale_dtypes, (*leading_axes, columns // group_size))
        bias = catalog.part(f"{module}.biases", (scales.dtype,), scales.shape) if scheme.affine else None
        weight = Weight(codes.name, (*leading_axes, columns), data=Part(codes), scheme=scheme, scale=scale, bias=bias)
        return weight._replace(input_bits=bits) if self._rounds_inputs(weight) else weight

    def _rounds_inputs(self, weight: Weight) -> bool:
        """Returns whether `quantize_activations` covers a quantized weight, as it does every plain linear layer."""
        config = self.catalog.config
        if not config.get("quantize_activations") or len(weight.shape) != 2:
            return False
        return model_of(config, {weight.name: weight.shape}).role(weight.name) is not Role.EMBEDDING

    def input_rounding(self, weight: Weight) -> Rounding | None:
        if weight.scheme is None or weight.input_bits is None:
            return None
        if weight.scheme not in (FP4_GROUP16, MXFP8):  # mlx-lm refuses any other
            raise inexpressible(weight.module, f"quantize_activations with {weight.scheme_name}")
        return Rounding(weight.scheme, is_static=False)

    def _scheme(self, module: str) -> Scheme:
        """Returns a layer's scheme, which only the config can tell."""
        if not self.section:  # 4 bits in groups of 64 have the same shapes as 8 bits in groups of 32
            raise _missing_config(module)
        entry = self.section.get(module)
        if not isinstance(entry, dict):
            entry = self.section
        mode = setting(entry, "mode", str, _AFFINE_MODE)
        if mode in _FLOAT_MODES:
            return _FLOAT_MODES[mode]
        if mode != _AFFINE_MODE:
            raise unread(module, f"is in MLX's mode {mode}")
        bits = size_setting(entry, "bits", 4)
        group_size = size_setting(entry, "group_size", 64)
        if bits not in _AFFINE_BITS or group_size not in _AFFINE_GROUP_SIZES:
            raise bad_config(f"{module} has {bits} bits in groups of {group_size}, which MLX does not have")
        return scheme_of(integer(bits), (1, group_size), affine=True)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and self.catalog.config and _SECTION_KEY not in self.catalog.config:
            yield config_fault(
                problem=f'the config has no "{_SECTION_KEY}", which is the key that mlx-lm reads',
                effect="Loading fails",
                mend="Repeat this section under that key",
            )


def _missing_config(module: str) -> BrokenCheckpointError:
    finding = Finding(
        FindingCode.MISSING_FILE,
        f"{module}.weight",
        problem="it is packed by MLX, and only the model's config says in how many bits",
        effect="Loading fails",
        mend="Name the folder that has its config.json",
    )
    return BrokenCheckpointError(finding)


class MlxWriter(Writer):
    """Writes tensors under their original names, which mlx-lm changes as it does an unquantized checkpoint's."""

    name = NAME
    loader = MlxLoader()
    exclusive_schemes = frozenset(MLX_SCHEMES.values())

    @staticmethod
    def stored(scheme: Scheme) -> Scheme:
        # Every integer group has a bias here, so it may as well use it. Linear layers have no global scale.
        if scheme.element.is_integer and scheme.block[1]:
            return Scheme(scheme.element, scheme.block, affine=True)
        return FP4_GROUP16 if scheme == NVFP4 else scheme

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            stored = MlxWriter.stored(scheme)
            if stored not in MLX_SCHEMES.values() and stored not in _FLOAT_MODES.values():
                return f"MLX has no {scheme.name}; use int4-group64, int8-group64-affine, mxfp4 or mxfp8"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme.is_ragged(columns):
            return f"MLX needs rows that divide by {scheme.block[1]}, and these hold {columns}"
        return None

    @property
    def settings(self) -> Json:
        from qconvert.layouts.mlx.config_keys import additions  # `inspect` has to start quickly

        return without_quantization(additions(self.options.model))

    def scale_format(self, model_format: Format) -> Format:
        return model_format  # a layer's outputs take its scales' dtype

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        rows, columns = shape
        grid = scheme.grid(rows, columns)
        words_in_row = columns * scheme.element.bits // WORD_BITS
        return Weight(
            f"{module}.weight",
            shape,
            data=new_part(module, "weight", "U32", (rows, words_in_row)),
            scheme=scheme,
            scale=new_part(module, "scales", scale_format.dtype if scheme.affine else "U8", grid),
            bias=new_part(module, "biases", scale_format.dtype, grid) if scheme.affine else None,
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        """Returns the commonest scheme's settings, with each other layer under its name in the files and mlx-lm's."""
        schemes = {module: weight.scheme for module, weight in quantized if weight.scheme}
        commonest, _ = Counter(schemes.values()).most_common(1)[0]
        section = _config_entry(commonest)
        for module, scheme in schemes.items():
            if scheme != commonest:
                entry = _config_entry(scheme)
                section[module] = entry
                section[loaded_module(self.options.model, module)] = entry
        return Description(section, keys=(_SECTION_KEY, "quantization_config"))


def _config_entry(scheme: Scheme) -> Json:
    mode = _MODE_BY_SCHEME.get(scheme, _AFFINE_MODE)
    return {"group_size": scheme.block[1], "bits": scheme.element.bits, "mode": mode}
