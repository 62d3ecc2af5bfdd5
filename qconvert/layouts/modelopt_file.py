"""ModelOpt's post-processed diffusers exports, which have its config in their header.

On request the exporter pads NVFP4 layers and swizzles their scales, and it records neither.
"""

from collections.abc import Iterator
from functools import cached_property

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import global_scale, swizzled_shape
from qconvert.layouts.common.interfaces import Catalog, misfit, open_question
from qconvert.schemes.scheme import NVFP4
from qconvert.weights.packing import Packing, Part
from qconvert.weights.weight import Weight

CONFIG_KEY = "quantization_config"
PADDING = 16


def header_config(catalog: Catalog) -> Json:
    """Empty unless it is ModelOpt's. Tools that dequantize a file may leave it behind."""
    text = catalog.metadata.get(CONFIG_KEY, "")
    if "quant_algo" not in text or "weight_scale" not in catalog.last_names:
        return {}
    return catalog.parse(text, f"The header's {CONFIG_KEY}")


def split_layers(catalog: Catalog, checkpoint: Checkpoint) -> Iterator[Finding]:
    """The exporter swizzles shard by shard, and passes over a layer whose parts lie in two."""
    if catalog.hints.scale_order == "rows" or not header_config(catalog):
        return
    for module in catalog.modules_with(("weight_scale_2",)):
        names = (f"{module}.weight{ending}" for ending in ("", "_scale", "_scale_2"))
        if len({checkpoint.shard_of[name].file for name in names if name in catalog.tensors}) > 1:
            problem = "its layer lies in two shards, so ModelOpt cannot have swizzled it along with the others"
            mend = "Pass --scale-order rows if no scales are swizzled, or else export the model as one shard"
            yield open_question(f"{module}.weight_scale", problem, mend).finding


def _orders(codes: tuple[int, ...], scales: tuple[int, ...]) -> set[str]:
    """Those in which scales of this shape could lie."""
    rows, groups = NVFP4.grid(codes[0], 2 * codes[1])
    grids = (rows, groups), (rows, groups + -groups % PADDING)
    shapes = {"rows": grids, "swizzled": tuple(map(swizzled_shape, grids))}
    return {order for order, possible in shapes.items() if scales in possible}


class Rearranged:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    @cached_property
    def orders(self) -> set[str]:
        """The exporter treats all layers alike, so one whose scales do not fill whole tiles tells for all."""
        tensors, possible = self.catalog.tensors, {"rows", "swizzled"}
        for module in self.catalog.modules_with(("weight_scale_2",)):
            codes, scales = tensors.get(f"{module}.weight"), tensors.get(f"{module}.weight_scale")
            if codes and scales and len(codes.shape) == 2:
                possible &= _orders(codes.shape, scales.shape) or possible
        return possible

    def nvfp4(self, codes: Weight, name: str) -> Weight:
        catalog, (rows, columns) = self.catalog, codes.shape
        scales, stated = catalog.need(name, ("F8_E4M3",)), catalog.hints.scale_order
        orders = self.orders & _orders(codes.data.tensor.shape, scales.shape)
        if len(orders) > 1 and stated is None:
            problem = "ModelOpt does not record whether it swizzled these scales, and their shape fits either order"
            mend = (
                "Pass --scale-order swizzled if it was exported with enable_swizzle_layout, or else --scale-order rows"
            )
            raise open_question(name, problem, mend)
        if not orders or (stated and stated not in orders):
            wanted = f"--scale-order {stated}" if orders else "the weight, or the order of the other layers' scales"
            raise misfit(name, f"its shape is {list(scales.shape)}, and the file's shapes do not fit {wanted}")
        # Only a bias still tells how many rows a padded layer had.
        bias = catalog.tensors.get(f"{codes.module}.bias")
        if bias and len(bias.shape) == 1 and bias.shape[0] + -bias.shape[0] % PADDING == rows:
            rows = bias.shape[0]
        swizzled = (stated or min(orders)) == "swizzled"
        return codes._replace(
            shape=(rows, columns),
            data=Part(codes.data.tensor, Packing(padded=rows != codes.shape[0])),
            scheme=NVFP4,
            scale=Part(scales, Packing(padded=scales.shape != NVFP4.grid(rows, columns), swizzled=swizzled)),
            global_scale=global_scale(catalog, codes, f"{name}_2"),
        )
