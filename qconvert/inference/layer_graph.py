"""One run of a layer with its graph kept, to learn the gradient at the outputs of each of its matrices."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from qconvert.inference.layer_calls import LayerCall, LayerOutput
from qconvert.inference.recording import MatrixKey, watching_inputs
from qconvert.io.json_documents import Json

_PRODUCTS = (functional.linear, torch.addmm, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)


class MatrixGradients(NamedTuple):
    """One use of a matrix. Both tensors have a row for each token that it was given."""

    key: MatrixKey
    inputs: Tensor
    gradients: Tensor  # at its outputs, in the order of the running model's channels


class LayerGradients(NamedTuple):
    """What one backward pass through a layer gives."""

    at_input: Tensor | None  # None if no gradient reaches the layer's input
    matrices: list[MatrixGradients]  # in the order of use, but for those that no gradient reaches


class _Product(NamedTuple):
    """The matrices that one product multiplied by, with their inputs: one, or all the experts of a stack."""

    uses: Sequence[tuple[MatrixKey, Tensor]]
    is_transposed: bool  # the matrix was the left factor, so each token has a column of the result


@dataclass
class _Tape:
    """What the taps of one graph share."""

    products: list[_Product] = field(default_factory=list)
    gradients: dict[int, Tensor] = field(default_factory=dict)  # by the product's number
    stops_at_products: bool = False


class _Tap(torch.autograd.Function):
    """Passes on a product's result, and notes the gradient that comes back to it."""

    @staticmethod
    def forward(context: Any, result: Tensor, tape: _Tape, number: int) -> Tensor:
        context.set_materialize_grads(False)
        context.tape = tape
        context.number = number
        return result.clone()  # the model may change it in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None, None]:
        (gradient,) = gradients
        tape = context.tape
        if gradient is not None and tape.products[context.number].uses:
            tape.gradients[context.number] = gradient
        return None if tape.stops_at_products else gradient, None, None


class _Tapping(TorchFunctionMode):
    """Puts a tap on every product. `watching_inputs` tells it beforehand whose product comes next."""

    def __init__(self, layer: Module, prefix: str, on_inputs: Callable[[MatrixKey, Tensor], None] | None) -> None:
        super().__init__()
        self.tape = _Tape()
        self._on_inputs = on_inputs
        self._addresses = {name: _address(parameter) for name, parameter in layer.named_parameters(prefix)}
        self._announced: list[tuple[MatrixKey, Tensor]] = []

    def announce(self, key: MatrixKey, inputs: Tensor) -> None:
        if self._on_inputs:
            with torch.no_grad():
                self._on_inputs(key, inputs)
        if self._announced and self._announced[-1][0].parameter != key.parameter:
            self._announced = []
        self._announced.append((key, inputs.detach()))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _PRODUCTS or not result.requires_grad:
            return result
        uses, self._announced = self._announced, []
        address = self._addresses.get(uses[0][0].parameter) if uses else None
        is_factor = [isinstance(factor, Tensor) and _address(factor) == address for factor in args]
        self.tape.products.append(_Product(uses if any(is_factor) else (), is_transposed=any(is_factor[:1])))
        return _Tap.apply(result, self.tape, len(self.tape.products) - 1)  # type: ignore[no-untyped-call]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass(frozen=True)
class LayerGraph:
    """A layer's run on one batch. `record_layer` makes one."""

    output: LayerOutput  # free of the graph
    _input: Tensor
    _hidden: Tensor
    _tape: _Tape

    def backward(self, at_output: Tensor, stop_at_products: bool = False) -> LayerGradients:
        """Returns the gradients that follow from one at the layer's output. It may be called more than once.

        With `stop_at_products`, only the paths count that pass through no further matrix.
        """
        tape = self._tape
        tape.stops_at_products = stop_at_products
        tape.gradients = {}
        at_output = at_output.to(self._hidden).view_as(self._hidden)
        (at_input,) = torch.autograd.grad(self._hidden, self._input, at_output, retain_graph=True, allow_unused=True)
        matrices = []
        for number, gradient in sorted(tape.gradients.items()):
            uses, is_transposed = tape.products[number]
            by_token = gradient.mT if is_transposed else gradient
            rows_by_use = by_token.reshape(len(uses), -1, by_token.shape[-1])
            for (key, inputs), rows in zip(uses, rows_by_use, strict=True):
                matrices.append(MatrixGradients(key, inputs.reshape(-1, inputs.shape[-1]), rows))
        tape.gradients = {}
        return LayerGradients(at_input, matrices)


def record_layer(
    layer: Module, prefix: str, call: LayerCall, on_inputs: Callable[[MatrixKey, Tensor], None] | None = None
) -> LayerGraph:
    """Runs a layer, which the model names `prefix`. `on_inputs` sees each matrix's inputs, but cannot replace them."""
    tapping = _Tapping(layer, prefix, on_inputs)
    layer_input = call.hidden.detach().requires_grad_()
    # The mode that is entered last is called first, so a product is announced before it is tapped.
    with torch.enable_grad(), tapping, watching_inputs(layer, tapping.announce, prefix):
        output = call._replace(hidden=layer_input).run(layer)

    returned, shared = tree_map_only(Tensor, Tensor.detach, tuple(output))
    for key, entries in shared.items():
        if isinstance(call.kwargs[key], MutableMapping):
            call.kwargs[key].update(entries)
    return LayerGraph(LayerOutput(returned, shared), layer_input, output.hidden, tapping.tape)
