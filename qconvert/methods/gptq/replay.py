"""Running a layer again and again, a little further each time, without computing anything twice."""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

from torch.nn import Module

from qconvert.inference.layer_calls import LayerCall, LayerOutput, forward_replaced


class Replay:
    """Caches the outputs of a layer's modules, by batch. They stay true until a weight that they depend on changes."""

    def __init__(self, layer: Module) -> None:
        self.layer = layer
        self._is_caching = False
        self._cacheable: list[Module] = []
        self._outputs: dict[tuple[Module, int], Any] = {}

    @contextmanager
    def learning(self, batch_count: int) -> Generator[None]:
        """Surrounds a first run of every batch, to learn which modules can be cached.

        Those are the ones that hold a matrix and run once a batch, and so have one output to keep.
        """
        modules = [module for module in self.layer.modules() if module is not self.layer and _holds_matrix(module)]
        runs: Counter[Module] = Counter()

        def count_run(module: Module, _args: object) -> None:
            runs[module] += 1

        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(count_run))
            yield
        self._cacheable = [module for module in modules if runs[module] == batch_count]

    def run(self, call: LayerCall, batch_number: int, cache: bool) -> LayerOutput:
        """Runs the layer with the cached outputs. With `cache` it keeps new ones too, until `stop_caching`."""
        self._is_caching = cache
        with ExitStack() as stack:
            for module in self._cacheable:
                forward = partial(self._cached_forward, module, module.forward, batch_number)
                stack.enter_context(forward_replaced(module, forward))
            return call.run(self.layer)

    def stop_caching(self) -> None:
        """Must be called once a run reaches a weight that is still to change, since all that follows depends on it."""
        self._is_caching = False

    def _cached_forward(
        self, module: Module, forward: Callable[..., Any], batch_number: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        key = (module, batch_number)
        if key not in self._outputs:
            output = forward(*args, **kwargs)
            if not self._is_caching:
                return output
            # The modules inside this one will not run again, so their outputs can go.
            for inner in module.modules():
                self._outputs.pop((inner, batch_number), None)
            self._outputs[key] = output
        return deepcopy(self._outputs[key])  # the caller may change it in place


def _holds_matrix(module: Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())
