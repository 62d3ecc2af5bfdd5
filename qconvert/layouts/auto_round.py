"""Intel's auto-round: GPTQ's or AWQ's words, or plain pairs of float codes and scales, under a config of its own."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.bare import BareReader
from qconvert.layouts.common.config_section import block_setting, setting, size_setting
from qconvert.layouts.common.expressions import Pattern
from qconvert.layouts.common.interfaces import FP8, Catalog, misfit
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.gptq_awq import WordReader, integer_scheme
from qconvert.schemes.formats import E4M3
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.weight import Activations, Weight

# Packings in GPTQ's words, by how much less than each zero point they store.
ZERO_OFFSETS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), 1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), 0),
}
AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")
FLOAT_PACKINGS = ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")
ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config")
_PATTERN_SIGNS = frozenset("*+?^$()[]{}|\\")


class Spec(NamedTuple):
    scheme: Scheme  # E4M3 stands for any FP8
    activations: Activations


def _float_scheme(kind: str, bits: int, config: Json) -> Scheme:
    if kind.startswith("mx_fp") and bits in (4, 8):
        return MXFP4 if bits == 4 else MXFP8
    if kind.startswith("nv_fp") and bits == 4:
        return NVFP4
    if not (kind == "fp" or kind.startswith("fp8")) or bits != 8:
        raise unread("The config", f"has auto-round's {bits}-bit {kind} weights")
    size = setting(config, "group_size", int | list, -1)
    whole: dict[int, Block] = {0: TENSOR, -1: ROW}
    block = block_setting(config, "group_size") if isinstance(size, list) else whole.get(size)
    return Scheme(E4M3, block or (1, size_setting(config, "group_size")))


class AutoRoundReader(WordReader):
    name = "auto-round"
    side_file = "quantization_config.json"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        config = self.config
        self.packing = setting(config, "packing_format", str) or self._early_packing()
        if self.packing not in (*ZERO_OFFSETS, *AWQ_PACKINGS, *FLOAT_PACKINGS):
            raise unread("The config", f"has weights packed for {self.packing}")
        self.default = self._spec(config)
        blocks = setting(config, "block_name_to_quantize", str | list, [])
        self.blocks = tuple(str(name).strip() for name in (blocks.split(",") if isinstance(blocks, str) else blocks))
        extra = setting(config, "extra_config", dict, {})
        self.named = {key: self._spec(config | self._stated(setting(extra, key, dict, {}))) for key in extra}
        self.patterns = [(Pattern(key), spec) for key, spec in self.named.items() if _PATTERN_SIGNS & set(key)]

    @classmethod
    def recognises(cls, catalog: Catalog) -> bool:
        return catalog.method in (cls.name, "auto_round", "intel/auto-round")

    def _early_packing(self) -> str:
        """Early releases name a backend instead. Symmetric zero points are checked, so GPTQ's is safe to try."""
        backend: str = setting(self.config, "backend", str, "auto")
        if "marlin" in backend or backend in ("auto_round:auto_gptq", "auto_round:gptq", *AWQ_PACKINGS):
            return backend
        if not setting(self.config, "sym", bool, True):
            raise unread(
                "The config", "has auto-round's zero points, with no packing_format to say how they are stored"
            )
        return "auto"

    @staticmethod
    def _stated(entry: Json) -> Json:
        return {key: value for key, value in entry.items() if value is not None}

    def _spec(self, config: Json) -> Spec | None:
        bits, kind = setting(config, "bits", int), setting(config, "data_type", str, "int").lower()
        if bits is None:
            raise unread("The config", "has auto-round weights of no stated width")
        if bits > 8:
            return None
        if any(config.get(key) for key in ROTATIONS):
            raise unread("The config", "has weights that are rotated")
        activations: Activations = "none"
        if setting(config, "act_bits", int, 16) <= 8:
            activations = "dynamic" if setting(config, "act_dynamic", bool, True) else "static"
        if kind not in ("int", "int_sym", "int_asym"):
            scheme = _float_scheme(kind, bits, config)
            # NVFP4's inputs have a static global scale, whatever their blocks have.
            return Spec(scheme, "static" if scheme == NVFP4 and activations != "none" else activations)
        if activations != "none" or self.packing in FLOAT_PACKINGS:
            raise unread("The config", f"has auto-round's {bits}-bit integers, packed for quantized activations")
        widths = (4,) if self.packing in AWQ_PACKINGS else range(2, 9)
        size, symmetric = setting(config, "group_size", int, -1), setting(config, "sym", bool, True)
        return Spec(integer_scheme("auto-round", bits, size, widths, not symmetric), activations)

    def listed(self, module: str) -> list[Spec | None]:
        """Its entries in `extra_config`, the best match first: one of its names or the end of one, then a pattern."""
        names = self.names.of(module) if self.named else []
        ends = [name.split(".", count)[-1] for name in names for count in range(name.count(".") + 1)]
        named = [self.named[end] for end in ends if end in self.named]
        return named or [spec for pattern, spec in self.patterns if any(map(pattern.search, names))]

    @cached_property
    def pairs(self) -> BareReader:
        return BareReader(self.catalog)

    def modules(self) -> Iterable[str]:
        if self.packing in FLOAT_PACKINGS or any(s and not s.scheme.element.is_integer for s in self.named.values()):
            return self.catalog.modules_with(("qweight", "qzeros", "weight_scale", "weight_packed"), FP8)
        return super().modules()

    def declares(self, module: str) -> bool | None:
        if listed := self.listed(module):
            return listed[0] is not None
        if self.blocks and not any(name.startswith(self.blocks) for name in self.names.of(module)):
            return None
        return self.in_quantized_stack(module) if self.default else False

    def weight(self, module: str) -> Weight:
        spec = next(iter(self.listed(module)), None) or self.default
        if spec is None:
            raise misfit(f"{module}.weight", "it is quantized, but the config gives it no scheme")
        if not spec.scheme.element.is_integer:
            return self._floats(module, spec.scheme)._replace(activations=spec.activations)
        if self.packing in AWQ_PACKINGS:
            return self.awq_weight(module, spec.scheme)
        return self.gptq_weight(module, spec.scheme, ZERO_OFFSETS[self.packing], reordered=False)

    def _floats(self, module: str, scheme: Scheme) -> Weight:
        catalog, narrow = self.catalog, scheme.element.bits == 4
        codes = catalog.need(f"{module}.weight{'_packed' if narrow else ''}", ("U8",) if narrow else FP8, 2)
        scale = catalog.first(f"{module}.weight_scale_inv") or f"{module}.weight_scale"
        return self.pairs.pair(codes.name, scale, block=scheme.block)
