"""Reading the weights that are no plain matrices, Conv1D layers and stacks of experts, with any layout's own reader."""

import copy
from collections.abc import Callable

from qconvert.layouts.common import conv1d, stacked_experts
from qconvert.layouts.common.interfaces import Catalog, Reader
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.models.roles import CONV1D
from qconvert.models.stacks import stack_held_by
from qconvert.weights.weight import Weight


def weight_reader(reader: Reader, modules: list[str]) -> Callable[[str], Weight]:
    """`reader.weight`, extended to those of its `modules` that are Conv1D layers or stacks."""
    if form := conv1d.form_in(reader.catalog.quantization):
        return _with_conv1d(reader, set(filter(CONV1D.search, modules)), form)
    model_type = str(reader.catalog.config.get("model_type"))
    names = {module: name for module in modules if (name := stack_held_by(module, model_type))}
    experts = stacked_experts.experts_by_module(reader.catalog, list(names))
    return _with_stacks(reader, names, experts) if experts else reader.weight


def _with_conv1d(reader: Reader, layers: set[str], form: conv1d.Conv1dForm) -> Callable[[str], Weight]:
    linear = _reading(reader, conv1d.as_linear_layers(reader.catalog, layers, form))

    def read(module: str) -> Weight:
        return conv1d.as_conv1d(linear.weight(module), form) if module in layers else reader.weight(module)

    return read


def _with_stacks(reader: Reader, names: dict[str, str], experts: dict[str, int]) -> Callable[[str], Weight]:
    matrices = _reading(reader, stacked_experts.as_matrices(reader.catalog, experts))

    def read(module: str) -> Weight:
        if module not in experts:
            return reader.weight(module)
        if not isinstance(reader, CompressedTensorsReader):  # the others read a tensor of any rank
            return reader.weight(module)._replace(name=names[module])
        stack = stacked_experts.as_stack(matrices.weight(module), experts[module], names[module])
        return stacked_experts.require_stored(reader.catalog, stack)

    return read


def _reading(reader: Reader, catalog: Catalog) -> Reader:
    other = copy.copy(reader)
    other.catalog = catalog
    return other
