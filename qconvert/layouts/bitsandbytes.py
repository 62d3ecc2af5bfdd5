"""bitsandbytes: NF4 and FP4 in blocks of the flattened weight, whose scales may be codes too; and LLM.int8."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from qconvert.layouts.common.codes_and_scales import byte_codes, scheme_of, zeros
from qconvert.layouts.common.config_section import names_setting, setting, size_setting
from qconvert.layouts.common.interfaces import FLOATS, Catalog, Reader, misfit
from qconvert.layouts.common.patterns import SkipList
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import FP4, INT8, NF4
from qconvert.schemes.scheme import ROW
from qconvert.weights.packing import Part
from qconvert.weights.weight import Extra, Lookup, Weight

if TYPE_CHECKING:
    from qconvert.models.model import Model

STATE = ".weight.quant_state.bitsandbytes__"
ELEMENTS = {element.name: element for element in (NF4, FP4)}
FOUR_BIT = tuple(f".weight.{last}" for last in ("absmax", "quant_map", "nested_absmax", "nested_quant_map"))
ENDINGS = (*FOUR_BIT, *(STATE + name for name in ELEMENTS), ".SCB", ".weight_format")


class BitsAndBytesReader(Reader):
    """Each weight describes itself, so a lone shard is read like a folder."""

    name, is_fused, signs = "bitsandbytes", False, ("absmax", "SCB")

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.skipped = SkipList(names_setting(catalog.quantization, "llm_int8_skip_modules"))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.quantization:  # the oldest configs name no method
            flags = (catalog.quantization.get(key) for key in ("load_in_4bit", "load_in_8bit"))
            return catalog.method == "bitsandbytes" or (not catalog.method and any(flags))
        return not catalog.last_names.isdisjoint(("SCB", "quant_map"))

    def modules(self) -> Iterable[str]:
        named = (name.removesuffix(end) for name in self.catalog.tensors for end in ENDINGS if name.endswith(end))
        return dict.fromkeys((*named, *self.catalog.modules_with((), ("I8", "U8"))))

    def declares(self, module: str) -> bool | None:
        if module in self.skipped:
            return False
        # transformers also keeps heads, and some layers of some models, unquantized by rules of its own.
        return True if self.catalog.quantization and module.endswith("_proj") and "experts" not in module else None

    def weight(self, module: str) -> Weight:
        data = self.catalog.tensors.get(f"{module}.weight")
        is_int8 = f"{module}.SCB" in self.catalog.tensors or (data is not None and data.dtype == "I8")
        weight = self._int8(module) if is_int8 else self._four_bit(module)
        if len(weight.shape) == 2 and self._model.is_conv1d(module):  # it became a linear layer as it was quantized
            return weight._replace(shape=weight.shape[::-1], transposed=True)
        return weight

    @cached_property
    def _model(self) -> "Model":
        from qconvert.models.model import Model  # `inspect` has to start quickly

        return Model(self.catalog.config, {})

    def _int8(self, module: str) -> Weight:
        catalog = self.catalog
        weight = byte_codes(catalog, catalog.need(f"{module}.weight", ("I8",), 2).name, ("I8",))
        order = catalog.tensors.get(f"{module}.weight_format")
        if order and any(catalog.read(order.name)):
            raise unread(module, "is LLM.int8 in the tiles of one GPU generation")
        return weight._replace(
            scheme=scheme_of(INT8, ROW),
            scale=catalog.part(f"{module}.SCB", ("F32",), weight.shape[:1]),
            extras=(zeros(order),) if order else (),
            lookup=Lookup(max(weight.shape[1], 1), gain=1 / 127),
        )

    def _four_bit(self, module: str) -> Weight:
        catalog, name = self.catalog, f"{module}.weight"
        marker = catalog.need(catalog.first(module + STATE + FP4.name) or module + STATE + NF4.name, ("U8",))
        state = catalog.parse(text := catalog.read(marker.name), marker.name)
        kind, shape = setting(state, "quant_type", str), tuple(setting(state, "shape", list, []))
        if kind not in ELEMENTS:
            raise unread(module, f"is in bitsandbytes' type {kind}")
        if len(shape) < 2 or not all(type(size) is int and size > 0 for size in shape):
            raise misfit(marker.name, f"its shape is {list(shape)!r:.60}, which is not a matrix's")
        # FSDP has the bytes stored under a float dtype.
        data, block, count = (
            catalog.need(name, ("U8", "I8", *FLOATS)),
            size_setting(state, "blocksize"),
            math.prod(shape),
        )
        if block.bit_count() != 1 or not 16 <= block <= 4096:
            raise misfit(marker.name, f"its blocksize is {block}, which bitsandbytes does not have")
        if data.nbytes != -(-count // 2):
            raise misfit(name, f"it has {data.nbytes:,} bytes, where {list(shape)} calls for {-(-count // 2):,}")
        blocks, lookup, tables = -(-count // block), Lookup(block), {"quant_map": 16}
        if "nested_blocksize" in state:
            outer, offset = size_setting(state, "nested_blocksize"), setting(state, "nested_offset", int | float)
            if offset is None:
                raise misfit(marker.name, "it has no nested_offset")
            lookup = Lookup(block, nested_block=outer, nested_offset=offset)
            tables |= {"nested_quant_map": 256, "nested_absmax": -(-blocks // outer)}
        extras = [Extra(catalog.part(f"{name}.{last}", ("F32",), (n,)).tensor, "table") for last, n in tables.items()]
        scale = catalog.part(f"{name}.absmax", ("U8",) if lookup.nested_block else ("F32",), (blocks,))
        scheme, described = scheme_of(ELEMENTS[kind], (1, block)), Extra(marker, "constant", text)
        return Weight(name, shape, Part(data), scheme, scale, extras=(*extras, described), lookup=lookup)
