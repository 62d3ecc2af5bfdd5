"""A selection of layers, narrowed or widened to those that one layout and its loaders take quantized."""

from dataclasses import replace

from qconvert.engines import demands
from qconvert.engines.interface import TORCHAO
from qconvert.layouts.common.loader import Loader
from qconvert.layouts.common.reader_and_writer import FLOATS, Writer
from qconvert.layouts.registry import DENSE
from qconvert.models.model import Model
from qconvert.models.names import experts_of
from qconvert.models.roles import Role
from qconvert.plan.quantize.decisions import Layer, Selection


def for_writer(selection: Selection, model: Model, writer: type[Writer]) -> Selection:
    """Returns the selection as this layout can store it."""
    if writer.only_stacks:
        layers = [_if_stacked(layer, writer.name) for layer in selection.layers]
        selection = replace(selection, layers=layers)
    if writer.loader:
        layers = [_for_loader(layer, model, writer.loader) for layer in selection.layers]
        selection = replace(selection, layers=layers, stored=writer.stored)
    return selection


def runnable_in(selection: Selection, layout: str) -> Selection:
    """Returns the selection without the layers that this layout's loaders do not run quantized."""
    layers = []
    for layer in selection.layers:
        obstacle = layer.obstacle or _why_unrunnable(layer, layout)
        layers.append(layer._replace(obstacle=obstacle))
    return replace(selection, layers=layers)


def _if_stacked(layer: Layer, layout: str) -> Layer:
    if layer.obstacle or layer.role is Role.STACKED_EXPERTS:
        return layer
    return layer._replace(obstacle=f"the {layout} layout quantizes only stacked experts")


def _for_loader(layer: Layer, model: Model, loader: Loader) -> Layer:
    name = layer.weight.name
    if layer.role is Role.STACKED_EXPERTS or experts_of(name):
        return layer
    layer = layer._replace(fused=layer.module)  # such a loader fuses nothing but experts
    obstacle = loader.cannot_quantize(model, name)
    if obstacle:
        return layer._replace(obstacle=layer.obstacle or obstacle)
    has_values = layer.source_scheme or layer.weight.data.tensor.dtype in FLOATS
    if has_values and loader.quantizes_by_default(model, name):
        return layer._replace(obstacle=None, is_usual=True)
    return layer


def _why_unrunnable(layer: Layer, layout: str) -> str | None:
    if layer.role is Role.CONV1D and layout != DENSE and not demands.runs_conv1d(layout):
        return f"Conv1D layer, which loaders do not run in the {layout} layout; use --layout compressed-tensors"
    if layer.role is Role.STACKED_EXPERTS and layout == TORCHAO and layer.fused.endswith("shared_experts"):
        return f"stacked shared experts, which loaders do not run in the {layout} layout"
    return None
