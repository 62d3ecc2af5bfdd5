"""ModelOpt's post-processed diffusers exports, which have its config in their header.

On request the exporter pads NVFP4 layers and swizzles their scales, and it records neither.
"""

from collections.abc import Iterator
from functools import cached_property

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import Finding
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import global_scale, swizzled_shape
from qconvert.layouts.common.reader_and_writer import Catalog, ScaleOrder, misfit, open_question
from qconvert.layouts.common.shape_arithmetic import round_up
from qconvert.schemes.scheme import NVFP4
from qconvert.weights.packing import Packing, Part
from qconvert.weights.weight import Weight

CONFIG_KEY = "quantization_config"
_PADDING = 16  # the exporter pads a layer's rows, and its scales' columns, to a multiple of this


def header_config(catalog: Catalog) -> Json:
    """Returns ModelOpt's config from the header, or an empty one. Tools that dequantize a file may leave it behind."""
    text = catalog.metadata.get(CONFIG_KEY, "")
    if "quant_algo" not in text or "weight_scale" not in catalog.last_names:
        return {}
    return catalog.parse(text, f"The header's {CONFIG_KEY}")


def split_layers(catalog: Catalog, checkpoint: Checkpoint) -> Iterator[Finding]:
    """Yields a fault for each layer with parts in two shards, which the exporter passes over as it swizzles a shard."""
    if catalog.hints.scale_order == "rows" or not header_config(catalog):
        return
    for module in catalog.modules_with(("weight_scale_2",)):
        names = (f"{module}.weight", f"{module}.weight_scale", f"{module}.weight_scale_2")
        files = {checkpoint.shard_of[name].file for name in names if name in catalog.tensors}
        if len(files) > 1:
            problem = "its layer lies in two shards, so ModelOpt cannot have swizzled it along with the others"
            mend = "Pass --scale-order rows if no scales are swizzled, or else export the model as one shard"
            yield open_question(f"{module}.weight_scale", problem, mend).finding


def _possible_orders(codes: Tensor, scales: Tensor) -> set[ScaleOrder]:
    """Returns the orders in which one layer's scales could lie, going by their shape."""
    rows, blocks_in_row = NVFP4.grid(codes.shape[0], 2 * codes.shape[1])
    orders: set[ScaleOrder] = set()
    for grid in ((rows, blocks_in_row), (rows, round_up(blocks_in_row, _PADDING))):
        if scales.shape == grid:
            orders.add("rows")
        if scales.shape == swizzled_shape(grid):
            orders.add("swizzled")
    return orders


class DiffusersExport:
    """Works out from the shapes, and the user's hint, how the exporter rearranged a file's NVFP4 layers."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    @cached_property
    def _orders_of_file(self) -> set[ScaleOrder]:
        """The orders that fit all layers. The exporter treats them alike, so one with ragged tiles tells for all."""
        possible: set[ScaleOrder] = {"rows", "swizzled"}
        for module in self.catalog.modules_with(("weight_scale_2",)):
            codes = self.catalog.tensors.get(f"{module}.weight")
            scales = self.catalog.tensors.get(f"{module}.weight_scale")
            if not codes or not scales or len(codes.shape) != 2:
                continue
            orders = _possible_orders(codes, scales)
            if orders:  # a layer that fits neither is damaged, and says nothing of the others
                possible &= orders
        return possible

    def with_nvfp4_scales(self, weight: Weight, scale_name: str) -> Weight:
        """Returns FP4 codes with their scales, in the order and with the padding that the exporter gave them."""
        codes = weight.data.tensor
        scales = self.catalog.need(scale_name, ("F8_E4M3",))
        is_swizzled = self._order(codes, scales) == "swizzled"
        stored_rows, columns = weight.shape
        rows = self._unpadded_rows(weight)
        scale_packing = Packing(padded=scales.shape != NVFP4.grid(rows, columns), swizzled=is_swizzled)
        return weight._replace(
            shape=(rows, columns),
            data=Part(codes, Packing(padded=rows != stored_rows)),
            scheme=NVFP4,
            scale=Part(scales, scale_packing),
            global_scale=global_scale(self.catalog, weight, f"{scale_name}_2"),
        )

    def _order(self, codes: Tensor, scales: Tensor) -> ScaleOrder:
        """Returns the order of a layer's scales, and raises if the shapes leave it open or contradict the user."""
        stated = self.catalog.hints.scale_order
        orders = self._orders_of_file & _possible_orders(codes, scales)
        if len(orders) > 1 and stated is None:
            problem = "ModelOpt does not record whether it swizzled these scales, and their shape fits either order"
            mend = (
                "Pass --scale-order swizzled if it was exported with enable_swizzle_layout, or else --scale-order rows"
            )
            raise open_question(scales.name, problem, mend)
        if not orders or (stated and stated not in orders):
            wanted = f"--scale-order {stated}" if orders else "the weight, or the order of the other layers' scales"
            raise misfit(scales.name, f"its shape is {list(scales.shape)}, and the file's shapes do not fit {wanted}")
        return stated or orders.pop()

    def _unpadded_rows(self, weight: Weight) -> int:
        """Returns how many rows a layer had before any padding, which only its bias still tells."""
        stored_rows = weight.shape[0]
        bias = self.catalog.tensors.get(f"{weight.module}.bias")
        if bias and len(bias.shape) == 1 and round_up(bias.shape[0], _PADDING) == stored_rows:
            return bias.shape[0]
        return stored_rows
