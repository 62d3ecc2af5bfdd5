"""MLX: codes in 32-bit words, beside `scales` and, in its affine mode, real-valued `biases`."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import parts_of, scheme_of
from qconvert.layouts.common.config_section import bad_config, config_fault, setting, size_setting, without_quantization
from qconvert.layouts.common.interfaces import FLOATS, Catalog, Description, Layers, Reader, Writer, misfit
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.mlx.loader import MlxLoader
from qconvert.layouts.mlx.names import loaded_module
from qconvert.schemes.formats import Format, integer
from qconvert.schemes.scheme import FP4_GROUP16, MLX_SCHEMES, MXFP4, MXFP8, NVFP4, Scheme
from qconvert.weights.packing import Part
from qconvert.weights.weight import Weight

NAME = "mlx"
SECTION = "quantization"
AFFINE = "affine"
MODES = {"mxfp4": MXFP4, "mxfp8": MXFP8, "nvfp4": FP4_GROUP16}


def _section(catalog: Catalog) -> Json:
    """mlx-lm reads its own key alone, and the other may be left from the model that it converted."""
    own = catalog.config.get(SECTION)
    return own if isinstance(own, dict) and "bits" in own else {} if catalog.method else catalog.quantization


class MlxReader(Reader):
    name, is_fused, takes_embeddings, signs = NAME, False, True, ("scales",)

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.section = _section(catalog)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.quantization and not _section(catalog).keys() >= {"bits", "group_size"}:
            return False
        if "qweight" in catalog.last_names:
            return False
        return bool(catalog.quantization) or ("scales" in catalog.last_names and "U32" in catalog.dtypes)

    def modules(self) -> Iterable[str]:
        """Some models have a parameter of their own that is called `scales`."""
        tensors = self.catalog.tensors
        found = self.catalog.modules_with(("scales",), ("U32",))
        return [module for module in found if f"{module}.weight" in tensors or len(tensors[f"{module}.scales"][2]) > 1]

    def declares(self, module: str) -> bool | None:
        own = self.section.get(module)
        return None if own is None else bool(own)

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        data, scales = catalog.need(f"{module}.weight", ("U32",)), catalog.need(f"{module}.scales", (*FLOATS, "U8"))
        if f"{module}.global_scale" in catalog.tensors:
            raise unread(module, "is in MLX's nvfp4 with a global scale")
        scheme = self._scheme(module)
        bits, width = scheme.element.bits, scheme.block_shape(1, 1)[1]
        if len(data.shape) not in (2, 3) or data.shape[-1] * 32 % (bits * width):
            raise misfit(data.name, f"its shape is {list(data.shape)}, which is not rows of {scheme.name}")
        *rows, columns = shape = (*data.shape[:-1], data.shape[-1] * 32 // bits)
        scale = catalog.part(scales.name, FLOATS if scheme.affine else ("U8",), (*rows, columns // width))
        bias = catalog.part(f"{module}.biases", (scales.dtype,), scales.shape) if scheme.affine else None
        return Weight(data.name, shape, Part(data), scheme, scale, bias=bias)

    def _scheme(self, module: str) -> Scheme:
        if not self.section:  # 4 bits in groups of 64 have the same shapes as 8 bits in groups of 32
            problem, effect = "it is packed by MLX, and only the model's config says in how many bits", "Loading fails"
            fix = "Name the folder that has its config.json"
            raise BrokenCheckpointError(Finding(FindingCode.MISSING_FILE, f"{module}.weight", problem, effect, fix))
        own = self.section.get(module)
        entry = own if isinstance(own, dict) else self.section
        mode = setting(entry, "mode", str, AFFINE)
        if mode != AFFINE and mode not in MODES:
            raise unread(module, f"is in MLX's mode {mode}")
        if mode in MODES:
            return MODES[mode]
        bits, width = size_setting(entry, "bits", 4), size_setting(entry, "group_size", 64)
        if bits not in (1, 2, 3, 4, 5, 6, 8) or width not in (32, 64, 128):
            raise bad_config(f"{module} has {bits} bits in groups of {width}, which MLX does not have")
        return scheme_of(integer(bits), (1, width), affine=True)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and self.catalog.config and SECTION not in self.catalog.config:
            problem, effect = f'the config has no "{SECTION}", which is the key that mlx-lm reads', "Loading fails"
            yield config_fault(problem, effect, "Repeat this section under that key")


def _entry(scheme: Scheme) -> Json:
    mode = next((name for name, held in MODES.items() if held == scheme), AFFINE)
    return {"group_size": scheme.block[1], "bits": scheme.element.bits, "mode": mode}


class MlxWriter(Writer):
    """Tensors keep their names, which mlx-lm changes as it does an unquantized checkpoint's."""

    name = NAME
    loader = MlxLoader()
    exclusive_schemes = frozenset(MLX_SCHEMES.values())

    @staticmethod
    def stored(scheme: Scheme) -> Scheme:
        """Every integer group has a bias here, so it may as well use it. Linear layers have no global scale."""
        if scheme.element.is_integer and scheme.block[1]:
            return Scheme(scheme.element, scheme.block, affine=True)
        return FP4_GROUP16 if scheme == NVFP4 else scheme

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            if MlxWriter.stored(scheme) not in (*MLX_SCHEMES.values(), *MODES.values()):
                return f"MLX has no {scheme.name}; use int4-group64, int8-group64-affine, mxfp4 or mxfp8"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        width = scheme.block[1] or 1
        return f"MLX needs rows that divide by {width}, and these hold {columns}" if columns % width else None

    @property
    def settings(self) -> Json:
        from qconvert.layouts.mlx.config_keys import additions  # `inspect` has to start quickly

        return without_quantization(additions(self.options.model))

    def scale_format(self, model_format: Format) -> Format:
        """A layer's outputs take its scales' dtype."""
        return model_format

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        part, grid = parts_of(module), scheme.grid(*shape)
        data = part("weight", "U32", shape[0], shape[1] * scheme.element.bits // 32)
        scale = part("scales", scale_format.dtype if scheme.affine else "U8", *grid)
        bias = part("biases", scale_format.dtype, *grid) if scheme.affine else None
        return Weight(f"{module}.weight", shape, data, scheme, scale, bias=bias)

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        """A layer that differs from most is listed under its name in the files, and under mlx-lm's own."""
        schemes = {module: weight.scheme for module, weight in quantized if weight.scheme}
        ((usual, _),) = Counter(schemes.values()).most_common(1)
        section = _entry(usual)
        for module, scheme in schemes.items():
            if scheme != usual:
                section |= dict.fromkeys((module, loaded_module(self.options.model, module)), _entry(scheme))
        return Description(section, keys=(SECTION, "quantization_config"))
