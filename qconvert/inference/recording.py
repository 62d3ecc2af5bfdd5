"""Watching what each matrix of a running model is multiplied with."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode

from qconvert.inference.sequences import logits_of
from qconvert.io.json_documents import Json

_PRODUCTS = (functional.linear, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)


class MatrixKey(NamedTuple):
    """One matrix of a running model."""

    parameter: str  # its name in the model, which may differ from that in the files
    expert: int | None = None  # its place in the parameter, if that is a stack of experts


OnInputs = Callable[[MatrixKey, Tensor], None]


@dataclass
class InputSums:
    """What one matrix has been given so far."""

    squares: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))  # summed, by column
    tokens: int = 0
    maxima: dict[int, float] = field(default_factory=dict)  # the largest magnitude, by the sequence's number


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
    expert, so its products are caught as they happen.
    """

    def __init__(self, on_inputs: OnInputs) -> None:
        super().__init__()
        self._on_inputs = on_inputs
        self._running: list[tuple[str, Module]] = []

    def enter(self, name: str, module: Module, args: Sequence[Any]) -> None:
        self._running.append((name, module))
        # An embedding has a matrix too, but takes token ids.
        if has_matrix(module) and args and torch.is_floating_point(args[0]):
            self._on_inputs(MatrixKey(f"{name}.weight"), args[0])

    def leave(self, *_: object) -> None:
        self._running.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        if func in _PRODUCTS and len(args) > 1 and self._running:
            self._report_product(inputs=args[0], factor=args[1])
        return func(*args, **(kwargs or {}))

    def _report_product(self, inputs: Tensor, factor: Tensor) -> None:
        """Reports the inputs if the factor lies in a stack of the running module: one expert of it, or all."""
        name, module = self._running[-1]
        # The parameters are looked up now, since an offloaded one is in memory only while its module runs.
        for leaf, stack in module.named_parameters(recurse=False):
            offset = factor.data_ptr() - stack.data_ptr()
            if stack.ndim != 3 or not 0 <= offset < stack.nbytes:
                continue
            parameter = f"{name}.{leaf}"
            if factor.ndim == 2:
                expert_bytes = stack.stride(0) * stack.itemsize
                self._on_inputs(MatrixKey(parameter, offset // expert_bytes), inputs)
            elif inputs.ndim == 3 and len(inputs) == len(stack):
                for expert, rows in enumerate(inputs):
                    self._on_inputs(MatrixKey(parameter, expert), rows)


@contextmanager
def watching_inputs(model: Module, on_inputs: OnInputs, prefix: str = "") -> Generator[None]:
    """Has `on_inputs` called with the inputs of each matrix that runs. `prefix` names `model` within the whole."""
    watcher = _Watcher(on_inputs)
    with ExitStack() as stack:
        for name, module in model.named_modules(prefix=prefix):
            if any(parameter.ndim in (2, 3) for parameter in module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_pre_hook(partial(watcher.enter, name)))
                stack.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        # Catching products slows every torch call, so it is done only for a model that has stacks.
        if any(parameter.ndim == 3 for parameter in model.parameters()):
            stack.enter_context(watcher)
        yield


def record_inputs(
    model: Any, sequences: Sequence[Tensor], advance: Callable[[int], None] | None
) -> dict[MatrixKey, InputSums]:
    """Runs the model on each sequence, and returns the sums of each matrix's inputs. `advance` counts tokens."""
    sums_by_matrix: dict[MatrixKey, InputSums] = defaultdict(InputSums)
    sequence_number = 0

    def add(key: MatrixKey, inputs: Tensor) -> None:
        rows = routed_rows(inputs.reshape(-1, inputs.shape[-1]).float())
        if not len(rows):
            return
        sums = sums_by_matrix[key]
        sums.squares = sums.squares + rows.double().square().sum(0).cpu()
        sums.tokens += len(rows)
        largest_so_far = sums.maxima.get(sequence_number, 0.0)
        sums.maxima[sequence_number] = max(largest_so_far, rows.abs().max().item())

    with watching_inputs(model, add):
        for sequence in sequences:
            logits_of(model, sequence, use_cache=True)  # with a cache, so that keys and values can be watched too
            sequence_number += 1
            if advance:
                advance(len(sequence))
    return dict(sums_by_matrix)
