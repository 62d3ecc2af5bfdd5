"""bitsandbytes: NF4 and FP4 in blocks of the flattened weight, whose scales may be codes too; and LLM.int8."""

import math
from collections.abc import Iterable

from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import as_conv1d_layer, byte_codes, constant_zeros, scheme_of
from qconvert.layouts.common.config_section import names_setting, setting, size_setting
from qconvert.layouts.common.input_rounding import Rounding
from qconvert.layouts.common.patterns import SkipList
from qconvert.layouts.common.reader_and_writer import FLOATS, Catalog, Reader, misfit
from qconvert.layouts.common.shape_arithmetic import are_positive_integers, ceil_div
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import FP4, INT8, NF4
from qconvert.schemes.scheme import ROW
from qconvert.weights.packing import Part
from qconvert.weights.weight import Extra, Lookup, Weight

_ELEMENTS = {NF4.name: NF4, FP4.name: FP4}
_STATE_INFIX = ".weight.quant_state.bitsandbytes__"  # between a module's name and its element's
_PART_ENDINGS = (
    ".weight.absmax",
    ".weight.quant_map",
    ".weight.nested_absmax",
    ".weight.nested_quant_map",
    _STATE_INFIX + NF4.name,
    _STATE_INFIX + FP4.name,
    ".SCB",
    ".weight_format",
)
_SMALLEST_BLOCK = 16
_LARGEST_BLOCK = 4096
_CODE_LEVELS = 16
_SCALE_LEVELS = 256  # of scales that are codes themselves
_OUTLIER_THRESHOLD = 6.0  # transformers' default
_LARGEST_INT8 = 127  # LLM.int8 stores each row's largest magnitude, which this code stands for


class BitsAndBytesReader(Reader):
    """Reads bitsandbytes' weights. Each describes itself, so a single shard is read like a folder."""

    name = "bitsandbytes"
    is_fused = False
    signs = ("absmax", "SCB")

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.skipped = SkipList(names_setting(catalog.quantization, "llm_int8_skip_modules"))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        config = catalog.quantization
        if not config:
            return not catalog.last_names.isdisjoint(("SCB", "quant_map"))
        if not catalog.method:  # the oldest configs name none
            return bool(config.get("load_in_4bit") or config.get("load_in_8bit"))
        return catalog.method == "bitsandbytes"

    def modules(self) -> Iterable[str]:
        modules = []
        for name in self.catalog.tensors:
            modules += [name.removesuffix(ending) for ending in _PART_ENDINGS if name.endswith(ending)]
        modules += self.catalog.modules_with((), weight_dtypes=("I8", "U8"))
        return dict.fromkeys(modules)

    def declares(self, module: str) -> bool | None:
        if module in self.skipped:
            return False
        if self.catalog.quantization and module.endswith("_proj") and "experts" not in module:
            return True
        # transformers also keeps heads, and some layers of some models, unquantized by rules of its own.
        return None

    def weight(self, module: str) -> Weight:
        codes = self.catalog.tensors.get(f"{module}.weight")
        is_int8 = f"{module}.SCB" in self.catalog.tensors or (codes is not None and codes.dtype == "I8")
        weight = self._int8_weight(module) if is_int8 else self._four_bit_weight(module)
        if len(weight.shape) == 2 and self.model.is_conv1d(module):  # it became a linear layer as it was quantized
            return as_conv1d_layer(weight)
        return weight

    def input_rounding(self, weight: Weight) -> Rounding | None:
        if weight.format != INT8:
            return None
        threshold = setting(self.catalog.quantization, "llm_int8_threshold", int | float, _OUTLIER_THRESHOLD)
        return Rounding(scheme_of(INT8, ROW), is_static=False, outlier_threshold=float(threshold) or None)

    def _int8_weight(self, module: str) -> Weight:
        """Returns a weight in LLM.int8, whose `weight_format` must say that its codes lie row after row."""
        catalog = self.catalog
        codes = catalog.need(f"{module}.weight", ("I8",), rank=2)
        rows, columns = codes.shape
        tiling = catalog.tensors.get(f"{module}.weight_format")
        if tiling and any(catalog.read(tiling.name)):
            raise unread(module, "is LLM.int8 in the tiles of one GPU generation")
        return byte_codes(catalog, codes.name, ("I8",))._replace(
            scheme=scheme_of(INT8, ROW),
            scale=catalog.part(f"{module}.SCB", ("F32",), (rows,)),
            extras=(constant_zeros(tiling),) if tiling else (),
            lookup=Lookup(block=max(columns, 1), gain=1 / _LARGEST_INT8),
            input_bits=INT8.bits,
        )

    def _four_bit_weight(self, module: str) -> Weight:
        """Returns a weight in NF4 or FP4, as the JSON in its marker tensor describes it."""
        catalog = self.catalog
        name = f"{module}.weight"
        marker_name = catalog.first(module + _STATE_INFIX + FP4.name) or module + _STATE_INFIX + NF4.name
        marker = catalog.need(marker_name, ("U8",))
        state_text = catalog.read(marker.name)
        state = catalog.parse(state_text, marker.name)
        quant_type = setting(state, "quant_type", str)
        shape = tuple(setting(state, "shape", list, []))
        if quant_type not in _ELEMENTS:
            raise unread(module, f"is in bitsandbytes' type {quant_type}")
        if len(shape) < 2 or not are_positive_integers(shape):
            raise misfit(marker.name, f"its shape is {list(shape)!r:.60}, which is not a matrix's")

        codes = catalog.need(name, ("U8", "I8", *FLOATS))  # FSDP has the bytes stored under a float dtype
        block_size = _block_size(state, marker)
        code_count = math.prod(shape)
        wanted_bytes = ceil_div(code_count, 2)
        if codes.nbytes != wanted_bytes:
            raise misfit(name, f"it has {codes.nbytes:,} bytes, where {list(shape)} calls for {wanted_bytes:,}")

        block_count = ceil_div(code_count, block_size)
        lookup = _lookup(state, marker, block_size)
        tables = self._tables(name, lookup, block_count)
        scale_dtype = "U8" if lookup.nested_block else "F32"
        return Weight(
            name,
            shape,
            data=Part(codes),
            scheme=scheme_of(_ELEMENTS[quant_type], (1, block_size)),
            scale=catalog.part(f"{name}.absmax", (scale_dtype,), (block_count,)),
            extras=(*tables, Extra(marker, "constant", state_text)),
            lookup=lookup,
        )

    def _tables(self, name: str, lookup: Lookup, block_count: int) -> list[Extra]:
        """Returns the tables of a 4-bit weight, in the order in which a `Lookup` takes them."""
        lengths = {"quant_map": _CODE_LEVELS}
        if lookup.nested_block:
            lengths["nested_quant_map"] = _SCALE_LEVELS
            lengths["nested_absmax"] = ceil_div(block_count, lookup.nested_block)
        tables = []
        for last_name, length in lengths.items():
            table = self.catalog.part(f"{name}.{last_name}", ("F32",), (length,))
            tables.append(Extra(table.tensor, "table"))
        return tables


def _block_size(state: Json, marker: Tensor) -> int:
    """Returns how many codes share a scale."""
    size = size_setting(state, "blocksize")
    if size.bit_count() != 1 or not _SMALLEST_BLOCK <= size <= _LARGEST_BLOCK:
        raise misfit(marker.name, f"its blocksize is {size}, which bitsandbytes does not have")
    return size


def _lookup(state: Json, marker: Tensor, block_size: int) -> Lookup:
    """Returns how a 4-bit weight decodes. With double quantization, its scales are codes in blocks of their own."""
    if "nested_blocksize" not in state:
        return Lookup(block_size)
    nested_block = size_setting(state, "nested_blocksize")
    nested_offset = setting(state, "nested_offset", int | float)
    if nested_offset is None:
        raise misfit(marker.name, "it has no nested_offset")
    return Lookup(block_size, nested_block=nested_block, nested_offset=nested_offset)
