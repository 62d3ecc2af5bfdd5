"""Running a layer again and again, a little further each time, without computing anything twice."""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

from torch.nn import Module

from qconvert.inference.layered_model import Call, Carried, replaced


class Replay:
    """Keeps the outputs of a layer's modules, by batch. They stay true until a weight that they depend on changes."""

    def __init__(self, layer: Module) -> None:
        self.layer, self.is_keeping = layer, False
        self._modules = [m for m in layer.modules() if m is not layer and any(p.ndim > 1 for p in m.parameters())]
        self._kept: dict[tuple[Module, int], Any] = {}

    @contextmanager
    def learning(self, batches: int) -> Generator[None]:
        """Around a first run of every batch. Only a module that runs once a batch has one output to keep."""
        runs = Counter[Module]()
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(module.register_forward_pre_hook(lambda module, _: runs.update([module])))
            yield
        self._modules = [module for module in self._modules if runs[module] == batches]

    def run(self, call: Call, place: int, keep: bool) -> Carried:
        """The caller clears `is_keeping` once the run reaches a weight that is still to change."""
        self.is_keeping = keep
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(replaced(module, partial(self._forward, module, module.forward, place)))
            return call.run(self.layer)

    def _forward(self, module: Module, forward: Callable[..., Any], place: int, /, *args: Any, **kwargs: Any) -> Any:
        if (module, place) not in self._kept:
            output = forward(*args, **kwargs)
            if not self.is_keeping:
                return output
            for inner in module.modules():
                self._kept.pop((inner, place), None)
            self._kept[module, place] = output
        return deepcopy(self._kept[module, place])  # the caller may change it in place
