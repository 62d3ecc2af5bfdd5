"""GPTQ and AWQ: integers packed into 32-bit words, stored [inputs, outputs], with a zero point for each group."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Generic, NamedTuple, TypeVar

from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import as_conv1d_layer, scheme_of
from qconvert.layouts.common.config_section import bad_config, config_fault, is_size, names_setting, setting
from qconvert.layouts.common.expressions import Pattern
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.patterns import Globs
from qconvert.layouts.common.reader_and_writer import FLOATS, Catalog, Reader, misfit
from qconvert.layouts.common.shape_arithmetic import INT4_IN_A_WORD, WORD_BITS, word_count
from qconvert.layouts.common.unread_encodings import unread
from qconvert.models.names import BLOCK
from qconvert.schemes.formats import integer
from qconvert.schemes.scheme import Scheme
from qconvert.weights.packing import AWQ_ORDER, TRANSPOSED, Packing, Part
from qconvert.weights.weight import Extra, Weight

Settings = TypeVar("Settings")
WHOLE_ROW = -1  # as a group_size
_AWQ_PACKING = Packing(transposed=True, across=True, order=AWQ_ORDER)


def integer_scheme(
    method: str, bits: int | None, group_size: int, readable_bits: Sequence[int], zero_point: bool
) -> Scheme:
    """Returns the scheme for a config's `bits` and `group_size`. An error names the config's `method`."""
    if bits is None or not (group_size == WHOLE_ROW or is_size(group_size)):
        raise bad_config(f"{method} needs bits, and a group_size that is positive or -1")
    if bits not in readable_bits:
        raise unread("The config", f"has {bits}-bit {method} weights")
    width = None if group_size == WHOLE_ROW else group_size
    return scheme_of(integer(bits), (1, width), zero_point=zero_point)


@lru_cache(maxsize=64)
def _groups_in_order(columns: int, group_size: int) -> bytes:
    """Returns the content of a `g_idx` whose columns have not been reordered."""
    groups = [column // group_size for column in range(columns)]
    return struct.pack(f"<{columns}i", *groups)


@lru_cache(maxsize=64)
def _equal_fields(value: int, bits: int, fields_in_line: int, lines: int) -> bytes:
    """Returns the content of a packed tensor that has the same value in every field. Each line fills whole words."""
    all_bits_set = (1 << bits * fields_in_line) - 1
    one_in_each_field = all_bits_set // ((1 << bits) - 1)
    line_bytes = word_count(fields_in_line, bits) * WORD_BITS // 8
    return (value * one_in_each_field).to_bytes(line_bytes, "little") * lines


class Overrides(Generic[Settings]):
    """GPTQModel's `dynamic`. The first pattern that matches decides; one that starts with "-:" keeps layers dense."""

    def __init__(self, config: Json, parse: Callable[[Json], Settings], names: ModuleNames) -> None:
        self.names = names
        self.default = parse(config)
        self.patterns: list[tuple[Pattern, Settings | None]] = []
        entries = setting(config, "dynamic", dict, {})
        for key in entries:
            pattern = Pattern(key.removeprefix("-:").removeprefix("+:"))
            settings = None if key.startswith("-:") else parse(config | setting(entries, key, dict, {}))
            self.patterns.append((pattern, settings))

    def of(self, module: str) -> Settings | None:
        """Returns a module's settings, or None if it is kept dense."""
        if not self.patterns:
            return self.default
        names = self.names.of(module)
        for pattern, settings in self.patterns:
            if any(map(pattern.match, names)):
                return settings
        return self.default


class WordReader(Reader):
    """What the readers of `qweight`, `qzeros` and `scales` share: GPTQ's, AWQ's and auto-round's."""

    side_file: str  # where the oldest releases keep their config

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.config: Json = catalog.quantization or catalog.document(self.side_file) or {}
        self.names = ModuleNames(catalog.config)

    @classmethod
    def recognises(cls, catalog: Catalog) -> bool:
        if catalog.quantization:
            return catalog.method == cls.name
        return "qweight" in catalog.last_names and catalog.document(cls.side_file) is not None

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("qweight", "qzeros", "g_idx"))

    @cached_property
    def _quantized_stacks(self) -> set[str]:
        """What comes before the block's number in the names of the quantized modules."""
        return {BLOCK.split(module)[0] for module in self.modules()}

    @cached_property
    def _first_module(self) -> str | None:
        return min(self.modules(), default=None)

    def in_quantized_stack(self, module: str) -> bool | None:
        """Returns True for a linear layer of the decoder's blocks, which loaders replace, and None for any other."""
        stack, *after_number = BLOCK.split(module)
        if after_number and stack in self._quantized_stacks and not module.endswith(("gate", "router")):
            return True
        return None

    def gptq_weight(self, module: str, scheme: Scheme, zero_offset: int, is_reordered: bool) -> Weight:
        """Returns a weight whose inputs are packed into words. Each zero point is stored less `zero_offset`."""
        catalog = self.catalog
        bits = scheme.element.bits
        group_size = scheme.block[1]
        codes = catalog.need(f"{module}.qweight", ("I32",), rank=2)
        words_in_row, rows = codes.shape
        g_idx = None
        columns = words_in_row * WORD_BITS // bits
        if f"{module}.g_idx" in catalog.tensors:
            g_idx = catalog.need(f"{module}.g_idx", ("I32",), rank=1)
            columns = g_idx.shape[0]
        if word_count(columns, bits) != words_in_row or rows == 0 or columns == 0:
            raise misfit(codes.name, f"its shape is {list(codes.shape)}, which is not {columns} columns of {bits} bits")
        zero_packing = Packing(transposed=True, across=True, offset=zero_offset)
        weight = self._with_scales(module, (rows, columns), Part(codes, TRANSPOSED), scheme, zero_packing)
        if g_idx and is_reordered and group_size:
            weight = weight._replace(groups=Part(g_idx))
        elif g_idx:
            in_order = Extra(g_idx, "constant", _groups_in_order(columns, group_size or columns))
            weight = weight._replace(extras=(in_order, *weight.extras))
        self._check_constants(module, weight, config_keys="sym, desc_act or checkpoint_format")
        return weight

    def awq_weight(self, module: str, scheme: Scheme) -> Weight:
        """Returns a weight whose outputs are packed into words, in AWQ's order."""
        codes = self.catalog.need(f"{module}.qweight", ("I32",), rank=2)
        columns, words_in_column = codes.shape
        shape = (words_in_column * INT4_IN_A_WORD, columns)
        weight = self._with_scales(module, shape, Part(codes, _AWQ_PACKING), scheme, _AWQ_PACKING)
        self._check_constants(module, weight, config_keys="zero_point or sym")
        return weight

    def _with_scales(
        self, module: str, shape: tuple[int, int], codes: Part, scheme: Scheme, zero_packing: Packing
    ) -> Weight:
        """Returns the weight with these codes and the module's scales and zero points."""
        bits = scheme.element.bits
        rows, groups = scheme.grid(*shape)
        scale = self.catalog.part(f"{module}.scales", FLOATS, (groups, rows), TRANSPOSED)
        zero = self.catalog.part(f"{module}.qzeros", ("I32",), (groups, word_count(rows, bits)), zero_packing)
        weight = Weight(f"{module}.weight", shape, data=codes, scheme=scheme, scale=scale, zero=zero)
        if self.model.is_conv1d(module):
            weight = as_conv1d_layer(weight)
        if scheme.zero_point:
            return weight
        # Some kernels take the config's word for it, so the stored zero points must be just what it implies.
        content = _equal_fields(scheme.element.midpoint - zero_packing.offset, bits, rows, groups)
        return weight._replace(zero=None, extras=(Extra(zero.tensor, "constant", content),))

    def _check_constants(self, module: str, weight: Weight, config_keys: str) -> None:
        """Raises if the first layer's constants differ from what the config implies.

        A wrong config is wrong for every layer, so reading one layer's is enough to notice.
        """
        if module != self._first_module:
            return
        for extra in weight.extras:
            if self.catalog.read(extra.tensor.name) != extra.content:
                raise misfit(extra.tensor.name, f"its content contradicts the config's {config_keys}")


class GptqSettings(NamedTuple):
    """What GPTQ's config says of one layer."""

    scheme: Scheme
    is_reordered: bool  # its columns may be in the order of their activations (desc_act)


class GptqReader(WordReader):
    """Reads what AutoGPTQ and GPTQModel write, in either version of their format."""

    name = "gptq"
    side_file = "quantize_config.json"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        checkpoint_format = _gptq_format(self.config)
        self._zero_offset = 1 if checkpoint_format == "gptq" else 0  # version 1 stores each zero point less one
        self.settings = Overrides(self.config, _gptq_settings, self.names)
        self.listed = _modules_in_block(self.config)

    def declares(self, module: str) -> bool | None:
        if module == "lm_head":
            return bool(self.config.get("lm_head"))
        if self.settings.of(module) is None or (self.listed and not module.endswith(self.listed)):
            return False
        return self.in_quantized_stack(module)

    def is_skipped(self, module: str) -> bool:
        return self.settings.of(module) is None

    def weight(self, module: str) -> Weight:
        scheme, is_reordered = self.settings.of(module) or self.settings.default
        if self.config.get("desc_act") and is_reordered and scheme.block[1]:
            self.catalog.need(f"{module}.g_idx", ("I32",))
        return self.gptq_weight(module, scheme, self._zero_offset, is_reordered)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and self.catalog.config and not self.catalog.quantization:
            yield config_fault(
                problem=f"it is only in {self.side_file}",
                effect="transformers takes the model for an unquantized one",
                mend="Copy it into config.json",
                severity="warning",
            )


def _gptq_format(config: Json) -> str:
    """Returns "gptq" or "gptq_v2", and raises for a config whose weights we do not read."""
    method = setting(config, "quant_method", str, "gptq").lower()
    fallback_format = setting(config, "format", str, "gptq")
    checkpoint_format: str = setting(config, "checkpoint_format", str, fallback_format).lower()
    if config.get("is_marlin_format"):
        raise unread("The config", "has weights packed for Marlin")
    if method != "gptq":
        raise unread("The config", f"has weights packed for {method}")
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise unread("The config", f"has weights packed for {checkpoint_format}")
    if config.get("rotation") or config.get("adapter"):
        raise unread("The config", "has GPTQ weights that are rotated, or that need an adapter")
    return checkpoint_format


def _gptq_settings(config: Json) -> GptqSettings:
    bits = setting(config, "bits", int)
    group_size = setting(config, "group_size", int, WHOLE_ROW)
    is_symmetric = setting(config, "sym", bool, False)
    scheme = integer_scheme("GPTQ", bits, group_size, readable_bits=(2, 3, 4, 8), zero_point=not is_symmetric)
    return GptqSettings(scheme, is_reordered=setting(config, "desc_act", bool, True))


def _modules_in_block(config: Json) -> tuple[str, ...]:
    """Returns the names in `modules_in_block_to_quantize`, which lists them singly or in lists of their own."""
    key = "modules_in_block_to_quantize"
    names = []
    for entry in setting(config, key, list, []):
        names += entry if isinstance(entry, list) else [entry]
    return tuple(names_setting({key: names}, key))


class AwqReader(WordReader):
    """Reads AutoAWQ's GEMM packing."""

    name = "awq"
    side_file = "quant_config.json"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.scheme = _awq_scheme(self.config)
        self.skipped = names_setting(self.config, "modules_to_not_convert")
        self._skipped_exactly = frozenset(self.skipped)
        self._skipped_words = Globs(name.strip(".") for name in self.skipped)

    def is_skipped(self, module: str) -> bool:
        """Returns whether an entry is this module's name, a run of its words, or a glob for it."""
        return module in self._skipped_words

    def declares(self, module: str) -> bool | None:
        if module in self._skipped_exactly:
            return False
        if any(name in module for name in self.skipped):
            # Loaders differ on whether "gate" also covers gate_proj.
            return None if f"{module}.qweight" in self.catalog.tensors else False
        return self.in_quantized_stack(module)

    def weight(self, module: str) -> Weight:
        return self.awq_weight(module, self.scheme)


def _awq_scheme(config: Json) -> Scheme:
    """Returns the scheme under either generation of AWQ's keys, and raises for any packing but GEMM's."""
    for key in ("version", "format", "checkpoint_format"):
        packing = setting(config, key, str, "gemm").lower()
        if packing != "gemm":
            raise unread("The config", f"has AWQ weights packed for {packing}")
    if setting(config, "backend", str, "").lower() == "llm-awq":
        raise unread("The config", "has AWQ weights packed for llm-awq")
    bits = setting(config, "bits", int, default=setting(config, "w_bit", int, 4))
    group_size = setting(config, "group_size", int, default=setting(config, "q_group_size", int, 128))
    has_zero_point = setting(config, "zero_point", bool, True)
    return integer_scheme("AWQ", bits, group_size, readable_bits=(4,), zero_point=has_zero_point)
