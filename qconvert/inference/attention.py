"""The largest keys and values that each attention layer caches or reads. Keys are taken after any rotary embedding."""

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from qconvert.inference.parameter_names import parameter_namer
from qconvert.plan.source import StoredModel

# By attention module: the largest magnitude of its keys in each sequence, and the same of its values.
CacheMaxima = dict[str, tuple[list[float], list[float]]]


@dataclass
class _CacheWatcher:
    """The hooks that note each attention module's keys and values."""

    names: Mapping[Module, str]
    maxima: CacheMaxima = field(default_factory=dict)
    # The modules that put keys and values into the cache.
    writers: set[str] = field(default_factory=set)

    def on_enter(self, module: Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        """Intercepts the next `update` of any cache among a module's arguments."""
        for argument in (*args, *kwargs.values()):
            if hasattr(type(argument), "get_seq_length"):
                argument.update = partial(self._update, self.names[module], argument)

    def on_attention(self, module: Module, keys: Tensor, values: Tensor) -> None:
        """Notes what a module attends to, if it shares another's cache and so has put nothing into it."""
        if module in self.names and self.names[module] not in self.writers:
            self._note(self.names[module], keys, values)

    def _update(self, name: str, cache: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        # This brings back the class's own method. Left in place, the interception would keep the cache alive.
        del cache.update
        self.writers.add(name)
        self._note(name, keys, values)
        return cache.update(keys, values, *args, **kwargs)

    def _note(self, name: str, keys: Tensor, values: Tensor) -> None:
        key_maxima, value_maxima = self.maxima.setdefault(name, ([], []))
        key_maxima.append(keys.abs().amax().item())
        value_maxima.append(values.abs().amax().item())


@contextmanager
def watching_caches(model: Module) -> Generator[CacheMaxima]:
    """Yields maxima that fill as the model runs, by its own names for its modules. It must run with a cache.

    A layer that shares another's cache gets the maxima of what it attends to.
    """
    names = {module: name for name, module in model.named_modules() if hasattr(module, "layer_idx")}
    watcher = _CacheWatcher(names)
    with _watching_attention(watcher.on_attention), ExitStack() as stack:
        # A decoder layer may have a `layer_idx` too. Its attention module is entered later, and so takes over.
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(watcher.on_enter, with_kwargs=True))
        yield watcher.maxima


@contextmanager
def _watching_attention(on_attention: Callable[[Module, Tensor, Tensor], None]) -> Generator[None]:
    """Has `on_attention` called with each module, its keys and its values, as it calls transformers' attention."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    get_interface = ALL_ATTENTION_FUNCTIONS.get_interface

    def attend(attention_function: Callable[..., Any], module: Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) >= 3:
            _queries, keys, values = args[:3]
            on_attention(module, keys, values)
        return attention_function(module, *args, **kwargs)

    def get_watched_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return partial(attend, get_interface(*args, **kwargs))

    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = get_watched_interface
    try:
        yield
    finally:
        del vars(ALL_ATTENTION_FUNCTIONS)["get_interface"]


def under_stored_names(source: StoredModel, model: Module, maxima: CacheMaxima) -> CacheMaxima:
    """Returns the maxima under the names that the attention modules have in the files."""
    parameter_name = parameter_namer(model)
    stored: CacheMaxima = {}
    for name in source.reading.weights:
        module = _grandparent(parameter_name(name))
        if module in maxima:
            stored[_grandparent(name)] = maxima[module]
    return stored


def _grandparent(name: str) -> str:
    """Returns the module that holds a weight's layer, as `self_attn` for `self_attn.k_proj.weight`."""
    return name.rsplit(".", 2)[0]
