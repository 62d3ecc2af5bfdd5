"""Reading the weights that are no plain matrices, Conv1D layers and stacks of experts, with any layout's own reader."""

import copy
from collections.abc import Callable

from qconvert.layouts.common import conv1d, stacked_experts
from qconvert.layouts.common.reader_and_writer import Catalog, Reader
from qconvert.models.roles import CONV1D
from qconvert.models.stacks import stack_held_by
from qconvert.weights.weight import Weight

WeightReader = Callable[[str], Weight]  # gives the weight of a module


def weight_reader(reader: Reader, modules: list[str]) -> WeightReader:
    """Returns a function like `reader.weight` that also reads those of `modules` that are Conv1D layers or stacks."""
    form = conv1d.form_in(reader.catalog.quantization)
    if form:
        conv1d_layers = {module for module in modules if CONV1D.search(module)}
        return _with_conv1d(reader, conv1d_layers, form)
    model_type = str(reader.catalog.config.get("model_type"))
    stack_names = {}
    for module in modules:
        stack_name = stack_held_by(module, model_type)
        if stack_name:
            stack_names[module] = stack_name
    expert_counts = stacked_experts.experts_by_module(reader.catalog, list(stack_names))
    if expert_counts:
        return _with_stacks(reader, stack_names, expert_counts)
    return reader.weight


def _with_conv1d(reader: Reader, layers: set[str], form: conv1d.Conv1dForm) -> WeightReader:
    """Returns a function that reads each of these Conv1D layers as a linear one, and then transposes it."""
    linear_reader = _with_catalog(reader, conv1d.as_linear_layers(reader.catalog, layers, form))

    def read(module: str) -> Weight:
        if module in layers:
            return conv1d.as_conv1d(linear_reader.weight(module), form)
        return reader.weight(module)

    return read


def _with_stacks(reader: Reader, stack_names: dict[str, str], expert_counts: dict[str, int]) -> WeightReader:
    """Returns a function that reads each module with a count of experts as a stack, under its dense stack's name."""
    matrix_reader = _with_catalog(reader, stacked_experts.as_matrices(reader.catalog, expert_counts))

    def read(module: str) -> Weight:
        if module not in expert_counts:
            return reader.weight(module)
        if not reader.reads_only_matrices:
            return reader.weight(module)._replace(name=stack_names[module])
        stack = stacked_experts.as_stack(matrix_reader.weight(module), expert_counts[module], stack_names[module])
        return stacked_experts.require_stored(reader.catalog, stack)

    return read


def _with_catalog(reader: Reader, catalog: Catalog) -> Reader:
    """Returns a copy of the reader that looks at other tensors, and does not parse the config again."""
    other = copy.copy(reader)
    other.catalog = catalog
    return other
