"""Watching what each matrix of a running model is multiplied with."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode

from qconvert.inference.tokens import logits_of
from qconvert.io.json_documents import Json

Key = tuple[str, int | None]  # a parameter's name in the model and, for a stack, an expert's number
_PRODUCTS = (functional.linear, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)


@dataclass
class Inputs:
    squares: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))  # summed, by column
    tokens: int = 0
    maxima: dict[int, float] = field(default_factory=dict)  # by sequence


class _Watcher(TorchFunctionMode):
    """A stack of experts is one parameter with no module for each expert, so its products are caught as they happen."""

    def __init__(self, see: Callable[[Key, Tensor], None]) -> None:
        super().__init__()
        self.see = see
        self.running: list[tuple[str, Module]] = []

    def enter(self, name: str, module: Module, args: Sequence[Any]) -> None:
        self.running.append((name, module))
        if getattr(getattr(module, "weight", None), "ndim", 0) == 2 and args and torch.is_floating_point(args[0]):
            self.see((f"{name}.weight", None), args[0])

    def leave(self, *_: object) -> None:
        self.running.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        if func in _PRODUCTS and len(args) > 1 and self.running:
            (name, module), (x, matrix) = self.running[-1], args[:2]
            # Looked up now, since an offloaded parameter is in memory only while its module runs.
            for leaf, stack in module.named_parameters(recurse=False):
                offset = matrix.data_ptr() - stack.data_ptr()
                if stack.ndim != 3 or not 0 <= offset < stack.nbytes:
                    continue
                if matrix.ndim == 2:
                    self.see((f"{name}.{leaf}", offset // (stack.stride(0) * stack.itemsize)), x)
                elif x.ndim == 3 and len(x) == len(stack):
                    for expert, rows in enumerate(x):
                        self.see((f"{name}.{leaf}", expert), rows)
        return func(*args, **(kwargs or {}))


@contextmanager
def watching(model: Module, see: Callable[[Key, Tensor], None], prefix: str = "") -> Generator[None]:
    """`see` is given the inputs of each matrix. `prefix` is the name of `model` within the whole."""
    watcher = _Watcher(see)
    with ExitStack() as stack:
        for name, module in model.named_modules(prefix=prefix):
            if any(parameter.ndim in (2, 3) for parameter in module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_pre_hook(partial(watcher.enter, name)))
                stack.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        if any(parameter.ndim == 3 for parameter in model.parameters()):
            stack.enter_context(watcher)
        yield


def record(model: Any, sequences: Sequence[Tensor], advance: Callable[[int], None] | None) -> dict[Key, Inputs]:
    seen: dict[Key, Inputs] = defaultdict(Inputs)

    def add(key: Key, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        rows = rows[rows.ne(0).any(1)]  # Llama 4 gives every expert every token, zeroed if it is not routed there
        if len(rows):
            inputs = seen[key]
            inputs.squares = inputs.squares + rows.double().square().sum(0).cpu()
            inputs.tokens += len(rows)
            inputs.maxima[number] = max(inputs.maxima.get(number, 0.0), rows.abs().max().item())

    with watching(model, add):
        for number, sequence in enumerate(sequences):  # noqa: B007
            logits_of(model, sequence, use_cache=True)  # so that keys and values can be watched too
            if advance:
                advance(len(sequence))
    return dict(seen)
