"""Watching what each matrix of a running model is multiplied with, and changing it."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode

from qconvert.io.json_documents import Json

_PRODUCTS = (functional.linear, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)


class MatrixKey(NamedTuple):
    """One matrix of a running model."""

    parameter: str  # its name in the model, which may differ from that in the files
    expert: int | None = None  # its place in the parameter, if that is a stack of experts


# It takes a matrix's inputs, whose last axis meets the matrix's columns. What it returns, if anything, replaces them.
OnInputs = Callable[[MatrixKey, Tensor], Tensor | None]


def has_matrix(module: Module) -> bool:
    """Whether the module has a two-dimensional `weight`, as a linear layer or an embedding has."""
    weight = getattr(module, "weight", None)
    return getattr(weight, "ndim", 0) == 2


def routed_rows(rows: Tensor) -> Tensor:
    """Drops the rows that are all zero. Llama 4 gives every expert every token, zeroed if it is not routed there."""
    return rows[rows.ne(0).any(1)]


class _Watcher(TorchFunctionMode):
    """Reports the inputs of each matrix.

    A linear layer's are seen as its module is entered. A stack of experts is one parameter with no module for each
    expert, and some models multiply by a layer's weight without calling it, so those products are caught as
    they happen.
    """

    def __init__(self, on_inputs: OnInputs) -> None:
        super().__init__()
        self._on_inputs = on_inputs
        self.parameters: dict[int, tuple[str, Tensor]] = {}  # with their names, by the address of their values
        self._in_linear_layer = False

    def enter(self, name: str, _module: Module, args: Sequence[Any]) -> tuple[Any, ...] | None:
        # An embedding has a matrix too, but takes token ids.
        if not args or not isinstance(args[0], Tensor) or not torch.is_floating_point(args[0]):
            return None
        inputs = self._replaced(MatrixKey(f"{name}.weight"), args[0])
        self._in_linear_layer = True
        return (inputs, *args[1:])

    def leave(self, *_: object) -> None:
        self._in_linear_layer = False

    def _replaced(self, key: MatrixKey, inputs: Tensor) -> Tensor:
        replacement = self._on_inputs(key, inputs)
        return inputs if replacement is None else replacement

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        if func in _PRODUCTS and len(args) > 1 and not self._in_linear_layer:
            left, right, *others = args
            if _address(right) in self.parameters:
                args = (self._inputs_to(right, left), right, *others)
            elif _address(left) in self.parameters and right.ndim > 1:
                args = (left, self._inputs_to(left, right.mT).mT, *others)
        return func(*args, **(kwargs or {}))

    def _inputs_to(self, factor: Tensor, inputs: Tensor) -> Tensor:
        """Reports the inputs of a factor that is a whole matrix, one expert of a stack, or all its experts."""
        name, parameter = self.parameters[_address(factor)]
        if factor.ndim == 3:
            if inputs.ndim != 3 or len(inputs) != len(parameter):
                return inputs
            return torch.stack([self._replaced(MatrixKey(name, expert), rows) for expert, rows in enumerate(inputs)])
        if parameter.ndim == 2 and factor.numel() == parameter.numel():
            return self._replaced(MatrixKey(name), inputs)
        expert_stride = parameter.stride(0) if parameter.ndim == 3 else factor.numel()
        offset = int(factor.storage_offset() - parameter.storage_offset())
        return self._replaced(MatrixKey(name, offset // expert_stride), inputs)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextmanager
def watching_inputs(
    root: Module, on_inputs: OnInputs, prefix: str = "", skipped: Collection[Module] = ()
) -> Generator[None]:
    """Has `on_inputs` called with the inputs of each matrix of `root` that runs, but for those in `skipped` modules.

    `prefix` names `root` within the whole model. Its parameters must be in memory, and stay the same meanwhile.
    """
    watcher = _Watcher(on_inputs)
    with ExitStack() as stack:
        for name, module in root.named_modules(memo=set(skipped), prefix=prefix):
            if has_matrix(module):
                stack.enter_context(module.register_forward_pre_hook(partial(watcher.enter, name)))
                stack.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
            for parameter_name, parameter in module.named_parameters(name, recurse=False):
                if parameter.ndim in (2, 3):
                    watcher.parameters[_address(parameter)] = (parameter_name, parameter)
        with watcher:
            yield
