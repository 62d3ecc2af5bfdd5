"""GPTQ and AWQ: integers packed into 32-bit words, stored [inputs, outputs], with a zero point for each group."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import scheme_of
from qconvert.layouts.common.config_section import bad_config, config_fault, names_setting, setting
from qconvert.layouts.common.expressions import Pattern
from qconvert.layouts.common.interfaces import FLOATS, Catalog, Reader, misfit, words
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.patterns import Globs
from qconvert.layouts.common.unread_encodings import unread
from qconvert.models.names import BLOCK
from qconvert.schemes.formats import integer
from qconvert.schemes.scheme import Scheme
from qconvert.weights.packing import AWQ_ORDER, TRANSPOSED, Packing, Part
from qconvert.weights.weight import Extra, Weight

T = TypeVar("T")
AWQ_PACKING = Packing(transposed=True, across=True, order=AWQ_ORDER)


def integer_scheme(method: str, bits: int | None, size: int, widths: Sequence[int], zero_point: bool) -> Scheme:
    if bits is None or not (size == -1 or 0 < size < 1 << 31):
        raise bad_config(f"{method} needs bits, and a group_size that is positive or -1")
    if bits not in widths:
        raise unread("The config", f"has {bits}-bit {method} weights")
    return scheme_of(integer(bits), (1, None if size == -1 else size), zero_point=zero_point)


@lru_cache(maxsize=64)
def _groups_in_order(columns: int, size: int) -> bytes:
    return struct.pack(f"<{columns}i", *(column // size for column in range(columns)))


@lru_cache(maxsize=64)
def _equal_fields(value: int, bits: int, count: int, lines: int) -> bytes:
    line = value * ((1 << bits * count) - 1) // ((1 << bits) - 1)
    return line.to_bytes(4 * words(count, bits), "little") * lines


class Overrides(Generic[T]):
    """GPTQModel's `dynamic`. The first pattern that matches decides; one that starts with "-:" keeps layers dense."""

    def __init__(self, config: Json, parse: Callable[[Json], T], names: ModuleNames) -> None:
        self.names = names
        self.default, entries = parse(config), setting(config, "dynamic", dict, {})
        self.patterns = [
            (
                Pattern(key.removeprefix("-:").removeprefix("+:")),
                None if key.startswith("-:") else parse(config | setting(entries, key, dict, {})),
            )
            for key in entries
        ]

    def of(self, module: str) -> T | None:
        names = self.names.of(module) if self.patterns else []
        return next((settings for pattern, settings in self.patterns if any(map(pattern.match, names))), self.default)


class WordReader(Reader):
    side_file: str  # where the oldest releases keep their config

    def __init__(self, catalog: Catalog) -> None:
        from qconvert.models.model import Model  # rarely needed, and `inspect` has to start quickly

        super().__init__(catalog)
        self.config: Json = catalog.quantization or catalog.document(self.side_file) or {}
        self.model = Model(catalog.config, {})
        self.names = ModuleNames(catalog.config)

    @classmethod
    def recognises(cls, catalog: Catalog) -> bool:
        if catalog.quantization:
            return catalog.method == cls.name
        return "qweight" in catalog.last_names and catalog.document(cls.side_file) is not None

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("qweight", "qzeros", "g_idx"))

    @cached_property
    def stacks(self) -> set[str]:
        return {BLOCK.split(module)[0] for module in self.modules()}

    @cached_property
    def first_module(self) -> str | None:
        return min(self.modules(), default=None)

    def in_quantized_stack(self, module: str) -> bool | None:
        """Loaders replace the linear layers of the decoder's blocks, and go by the tensors elsewhere."""
        start, *rest = BLOCK.split(module)
        return True if rest and start in self.stacks and not module.endswith(("gate", "router")) else None

    def _weight(self, module: str, shape: tuple[int, int], data: Part, scheme: Scheme, zeros: Packing) -> Weight:
        rows, groups = scheme.grid(*shape)
        scale = self.catalog.part(f"{module}.scales", FLOATS, (groups, rows), TRANSPOSED)
        zero = self.catalog.part(f"{module}.qzeros", ("I32",), (groups, words(rows, scheme.element.bits)), zeros)
        # A Conv1D layer is packed like a linear one, though its dense weight lies the other way round.
        turned, name = self.model.is_conv1d(module), f"{module}.weight"
        weight = Weight(name, shape[::-1] if turned else shape, data, scheme, scale, zero, transposed=turned)
        if scheme.zero_point:
            return weight
        # Some kernels take the config's word for it, so the stored zero points must be just what it implies.
        content = _equal_fields(scheme.element.midpoint - zeros.offset, scheme.element.bits, rows, groups)
        return weight._replace(zero=None, extras=(Extra(zero.tensor, "constant", content),))

    def _checked(self, module: str, weight: Weight, keys: str) -> Weight:
        """A wrong config is wrong for every layer, so reading one layer's constants is enough to notice."""
        for tensor, _, expected in weight.extras if module == self.first_module else ():
            if self.catalog.read(tensor.name) != expected:
                raise misfit(tensor.name, f"its content contradicts the config's {keys}")
        return weight

    def gptq_weight(self, module: str, scheme: Scheme, offset: int, reordered: bool) -> Weight:
        """`offset` is how much less than each zero point is stored."""
        catalog, bits = self.catalog, scheme.element.bits
        data = catalog.need(f"{module}.qweight", ("I32",), 2)
        order = catalog.need(f"{module}.g_idx", ("I32",), 1) if f"{module}.g_idx" in catalog.tensors else None
        rows, columns = data.shape[1], order.shape[0] if order else data.shape[0] * 32 // bits
        if words(columns, bits) != data.shape[0] or not rows * columns:
            raise misfit(data.name, f"its shape is {list(data.shape)}, which is not {columns} columns of {bits} bits")
        zeros = Packing(transposed=True, across=True, offset=offset)
        weight = self._weight(module, (rows, columns), Part(data, TRANSPOSED), scheme, zeros)
        if order and reordered and scheme.block[1]:
            weight = weight._replace(groups=Part(order))
        elif order:
            content = _groups_in_order(columns, scheme.block[1] or columns)
            weight = weight._replace(extras=(Extra(order, "constant", content), *weight.extras))
        return self._checked(module, weight, "sym, desc_act or checkpoint_format")

    def awq_weight(self, module: str, scheme: Scheme) -> Weight:
        data = self.catalog.need(f"{module}.qweight", ("I32",), 2)
        weight = self._weight(module, (data.shape[1] * 8, data.shape[0]), Part(data, AWQ_PACKING), scheme, AWQ_PACKING)
        return self._checked(module, weight, "zero_point or sym")


class GptqReader(WordReader):
    name = "gptq"
    side_file = "quantize_config.json"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        config = self.config
        method = setting(config, "quant_method", str, "gptq").lower()
        format = setting(config, "checkpoint_format", str, setting(config, "format", str, "gptq")).lower()
        if method != "gptq" or format not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            what = "Marlin" if config.get("is_marlin_format") else format if method == "gptq" else method
            raise unread("The config", f"has weights packed for {what}")
        if config.get("rotation") or config.get("adapter"):
            raise unread("The config", "has GPTQ weights that are rotated, or that need an adapter")
        self.offset = int(format == "gptq")  # version 1 stores each zero point less one
        self.settings = Overrides(config, self._settings, self.names)
        listed = setting(config, "modules_in_block_to_quantize", list, [])
        names = [name for entry in listed for name in (entry if isinstance(entry, list) else [entry])]
        self.listed = tuple(names_setting({"modules_in_block_to_quantize": names}, "modules_in_block_to_quantize"))

    @staticmethod
    def _settings(config: Json) -> tuple[Scheme, bool]:
        bits, size = setting(config, "bits", int), setting(config, "group_size", int, -1)
        scheme = integer_scheme("GPTQ", bits, size, (2, 3, 4, 8), not setting(config, "sym", bool, False))
        return scheme, setting(config, "desc_act", bool, True)

    def declares(self, module: str) -> bool | None:
        if module == "lm_head":
            return bool(self.config.get("lm_head"))
        if self.settings.of(module) is None or (self.listed and not module.endswith(self.listed)):
            return False
        return self.in_quantized_stack(module)

    def weight(self, module: str) -> Weight:
        scheme, reordered = self.settings.of(module) or self.settings.default
        if self.config.get("desc_act") and reordered and scheme.block[1]:
            self.catalog.need(f"{module}.g_idx", ("I32",))
        return self.gptq_weight(module, scheme, self.offset, reordered)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and self.catalog.config and not self.catalog.quantization:
            problem, effect = f"it is only in {self.side_file}", "transformers takes the model for an unquantized one"
            yield config_fault(problem, effect, "Copy it into config.json", "warning")


class AwqReader(WordReader):
    name = "awq"
    side_file = "quant_config.json"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        config = self.config
        for key in ("version", "format", "checkpoint_format"):
            if (version := setting(config, key, str, "gemm").lower()) != "gemm":
                raise unread("The config", f"has AWQ weights packed for {version}")
        if setting(config, "backend", str, "").lower() == "llm-awq":
            raise unread("The config", "has AWQ weights packed for llm-awq")
        bits = setting(config, "bits", int, setting(config, "w_bit", int, 4))
        size = setting(config, "group_size", int, setting(config, "q_group_size", int, 128))
        self.scheme = integer_scheme("AWQ", bits, size, (4,), setting(config, "zero_point", bool, True))
        self.skipped = names_setting(config, "modules_to_not_convert")
        self.skipped_exactly = frozenset(self.skipped)
        self.skipped_words = Globs(name.strip(".") for name in self.skipped)

    def is_skipped(self, module: str) -> bool:
        """Whether an entry is this module's name, a run of its words, or a glob for it."""
        return module in self.skipped_words

    def declares(self, module: str) -> bool | None:
        if module in self.skipped_exactly:
            return False
        if any(name in module for name in self.skipped):
            # Loaders differ on whether "gate" also covers gate_proj.
            return None if f"{module}.qweight" in self.catalog.tensors else False
        return self.in_quantized_stack(module)

    def weight(self, module: str) -> Weight:
        return self.awq_weight(module, self.scheme)
