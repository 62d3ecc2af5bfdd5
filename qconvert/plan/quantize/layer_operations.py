"""The operations that store one layer in a layout, once its scheme has been decided."""

from dataclasses import dataclass

from qconvert.engines import demands
from qconvert.engines.interface import TORCHAO
from qconvert.errors import InputError
from qconvert.io.header import Tensor
from qconvert.layouts.common import conv1d, stacked_experts
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.common.reader_and_writer import Writer
from qconvert.layouts.registry import DENSE
from qconvert.models.model import Model
from qconvert.models.names import is_routed
from qconvert.models.roles import Role
from qconvert.models.stacks import SWITCH_STACK, experts_in_stack
from qconvert.plan import expert_views
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operation_choice import convert, keep, keeps_codes
from qconvert.plan.operations import Dequantize, Operation
from qconvert.plan.quantize.decisions import Decision, Layer
from qconvert.plan.quantize.projection_stacks import projection_stacks
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes import formats
from qconvert.schemes.formats import Format
from qconvert.schemes.scheme import Scheme
from qconvert.weights.derived import batched, oriented
from qconvert.weights.weight import Slice, View, Weight, dense, geometry_of, weights_in


def rows_as_outputs(model: Model, layer: Layer) -> Weight:
    """Returns a layer's weight, turned if need be so that its rows are its output channels."""
    if layer.role is Role.STACKED_EXPERTS:
        return expert_views.facing(model, layer.weight)
    if layer.role is Role.CONV1D:
        return oriented(layer.weight, True)
    return layer.weight


@dataclass(frozen=True)
class LayerPlanner:
    """Makes the operations of each layer for one layout."""

    source: StoredModel
    request: Request
    layout: str
    writer: Writer
    conv1d_form: Conv1dForm | None
    splits_stacks: bool  # stacked experts are taken apart when they are quantized
    splits_unquantized_stacks: bool  # and also when they are not

    def operations(self, layer: Layer, decision: Decision) -> Operation | Operations:
        """Returns what takes a layer's place in the output: one operation, one for each expert, or none."""
        if self.writer.loader and layer.role is Role.TIED_HEAD:
            return Operations.of([])  # such a loader drops it
        if decision.scheme is None:
            return self._unquantized(layer, decision.reason)
        return self._quantized(layer, decision.scheme, decision.reason)

    def _unquantized(self, layer: Layer, reason: str) -> Operation | Operations:
        model = self.source.model
        must_split = self.splits_unquantized_stacks and layer.role is Role.STACKED_EXPERTS
        if not (must_split and expert_views.has_names_apart(model, layer.weight.name)):
            return keep(self.source, layer.weight, reason)
        stack = rows_as_outputs(model, layer)
        new_stacks = self._projection_stacks(stack)
        if new_stacks:
            return Operations.of([self._dense_part(name, view, reason) for name, view in new_stacks.items()])
        return self._split(stack, None, reason)

    def _quantized(self, layer: Layer, scheme: Scheme, reason: str) -> Operation | Operations:
        model = self.source.model
        weight = rows_as_outputs(model, layer)
        new_stacks = self._projection_stacks(weight)
        if new_stacks is not None:
            operations = [self._in_scheme(name, weight, view, scheme, reason) for name, view in new_stacks.items()]
            return Operations.of(operations)
        if not (self.splits_stacks and layer.role is Role.STACKED_EXPERTS):
            return self._in_scheme(weight.name, weight, weight, scheme, reason)
        stack_name = demands.quantized_stack_name(model, weight.name, self.layout)
        if stack_name:
            return Operations.of([self._whole_stack(stack_name, weight, scheme, reason)])
        return self._split(weight, scheme, reason)

    def _projection_stacks(self, weight: Weight) -> dict[str, View] | None:
        """Returns the stacks that take a weight's place, if the layout's loader gathers experts by projection."""
        loader = self.writer.loader
        if loader is None:
            return None
        return projection_stacks(self.source, weight, loader.stack_module(self.source.model))

    def _whole_stack(self, name: str, stack: Weight, scheme: Scheme, reason: str) -> Operation:
        """Returns the operation for a stack whose experts are quantized where they lie."""
        scale_format = self._scale_format(stack, stack, scheme)
        count, rows, columns = stack.geometry
        matrix = self.writer.weight(name.removesuffix(".weight"), (rows, columns), scheme, scale_format)
        target = stacked_experts.as_stack(matrix, count, name)
        if self.layout == TORCHAO:
            target = stacked_experts.as_parameter(target)
        return convert(self.source, stack, target, reason, scheme, scale_format, self.request.rule)

    def _split(self, stack: Weight, scheme: Scheme | None, reason: str) -> Operations:
        """Returns the operations that write a stack's experts one by one. With no scheme, they stay unquantized."""
        model = self.source.model
        slices = expert_views.slices_of(model, stack, expert_views.is_numbered(model))
        are_alike = is_routed(experts_in_stack(stack.name))  # then the first expert stands for the others
        kinds: dict[str, Operation] = {}
        like = []
        for name, view in slices.items():
            key = name.rsplit(".", 2)[1] if are_alike else name  # the projection, of a name that ends in `.weight`
            if key not in kinds:
                if scheme:
                    kinds[key] = self._in_scheme(name, stack, view, scheme, reason)
                else:
                    kinds[key] = self._dense_part(name, view, reason)
            like.append(kinds[key])
        return Operations(list(slices), list(slices.values()), like)

    def _dense_part(self, name: str, view: View, reason: str) -> Operation:
        """Returns the operation that writes a part of a stack as a dense tensor of its own."""
        stack = weights_in(view)[0]
        dense_format = self.source.dense_format(stack) or self.source.model_format(stack)
        shape = geometry_of(view)[1:] if isinstance(view, Slice) else geometry_of(view)
        target = dense(Tensor(name, str(dense_format.dtype), shape))
        return Dequantize(view, target, reason, stack.scheme)

    def _in_scheme(self, name: str, weight: Weight, view: View, scheme: Scheme, reason: str) -> Operation:
        """Returns the operation that stores a view of a weight in a scheme, under the given name."""
        scale_format = self._scale_format(weight, view, scheme)
        if self.layout == DENSE:
            target = self._rounded_in_place(name, weight)
        else:
            target = self._stored_weight(name, weight, view, scheme, scale_format)
        return convert(self.source, view, target, reason, scheme, scale_format, self.request.rule)

    def _rounded_in_place(self, name: str, weight: Weight) -> Weight:
        """Returns the dense tensor that holds a weight's rounded values."""
        if weight.shape != self.source.model.shapes[weight.name]:
            raise InputError(
                f"--layout dense cannot round {name} in place. Quantize it with another layout, then dequantize."
            )
        dense_format = self.source.dense_format(weight)
        dtype = dense_format.dtype if dense_format else None
        return dense(Tensor(name, str(dtype), weight.shape), weight.transposed)

    def _stored_weight(self, name: str, weight: Weight, view: View, scheme: Scheme, scale_format: Format) -> Weight:
        """Returns the tensors in which the layout holds a view's codes and scales."""
        count, rows, columns = geometry_of(view)
        target = self.writer.weight(name.removesuffix(".weight"), (rows, columns), scheme, scale_format)
        if self.writer.loader and SWITCH_STACK.fullmatch(name):
            target = batched(target, count)
        if self.conv1d_form and self.source.model.role(weight.name) is Role.CONV1D:
            demands.check_conv1d(self.conv1d_form, scheme, name)
            target = conv1d.as_conv1d(target, self.conv1d_form)
        return target

    def _scale_format(self, weight: Weight, view: View, scheme: Scheme) -> Format:
        """Returns the format of the scales: the scheme's, or the user's, or else the layout's choice."""
        fixed = scheme.scale_format or self.request.scale_format
        if fixed:
            return fixed
        if self.request.fresh or not keeps_codes(view, scheme):
            return self.writer.scale_format(self.source.model_format(weight))
        # Codes that are kept need their very scales, so these are never narrowed.
        present = weight.scale_format
        if present and present.name in formats.DENSE and self.writer.scale_format(present) == present:
            return present
        return formats.F32
