"""Watching the keys and values that each attention module caches or reads, and changing them.

Keys are taken after any rotary embedding. They are seen where they enter the cache or, in a run with no cache, where
they enter transformers' attention function.
"""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from qconvert.inference.layered_model import LayeredModel

# It takes an attention module's name in the running model, its keys and its values, and returns those to attend to.
OnKeysAndValues = Callable[[str, Tensor, Tensor], tuple[Tensor, Tensor]]
OnQueries = Callable[[str, Tensor], Tensor]


def needs_cache(model: LayeredModel) -> bool:
    """Whether the model must run with `use_cache` for what it caches to be seen.

    That is so if it has attention code of its own, or if it caches latent vectors in place of keys and values.
    """
    return (
        bool(model.source.model.count("kv_lora_rank")) or not model.model.get_decoder()._can_set_attn_implementation()
    )


def keep_nothing(arguments: Iterable[Any]) -> None:
    """Has any cache among a layer's arguments drop what it is given, which a single pass never reads again."""
    for cache in _caches_among(arguments):
        cache.update = _pass_through


def _caches_among(arguments: Iterable[Any]) -> list[Any]:
    return [argument for argument in arguments if hasattr(type(argument), "get_seq_length")]


def _pass_through(keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
    return keys, values


@dataclass
class _AttentionWatcher:
    """The hooks that see each attention module's keys and values, once for each of its runs."""

    names: Mapping[Module, str]
    on_keys_and_values: OnKeysAndValues
    on_queries: OnQueries | None
    # The modules that have put keys and values into a cache.
    writers: set[str] = field(default_factory=set)

    def on_enter(self, module: Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        for cache in _caches_among([*args, *kwargs.values()]):
            cache.update = partial(self._update, self.names[module])

    def on_leave(self, _module: Module, args: Any, kwargs: Mapping[str, Any], _output: Any) -> None:
        keep_nothing([*args, *kwargs.values()])

    def _update(self, name: str, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        self.writers.add(name)
        return self.on_keys_and_values(name, keys, values)

    def attend(self, attention_function: Callable[..., Any], module: Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 3 or module not in self.names:
            return attention_function(module, *args, **kwargs)
        name = self.names[module]
        queries, keys, values, *others = args
        if name not in self.writers:
            keys, values = self.on_keys_and_values(name, keys, values)
        if self.on_queries:
            queries = self.on_queries(name, queries)
        return attention_function(module, queries, keys, values, *others, **kwargs)


@contextmanager
def watching_attention(
    layer: Module, prefix: str, on_keys_and_values: OnKeysAndValues, on_queries: OnQueries | None = None
) -> Generator[None]:
    """Has `on_keys_and_values` called for each attention module of a layer, which the model names `prefix`.

    A module that shares another's cache is called with what it attends to.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    names = {module: name for name, module in layer.named_modules(prefix=prefix)}
    watcher = _AttentionWatcher(names, on_keys_and_values, on_queries)
    get_interface = ALL_ATTENTION_FUNCTIONS.get_interface

    def get_watched_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return partial(watcher.attend, get_interface(*args, **kwargs))

    with ExitStack() as stack:
        # The layer and its parts may get the cache too. The attention module is entered last, and so takes over.
        for module in names:
            if next(module.children(), None) is not None:
                stack.enter_context(module.register_forward_pre_hook(watcher.on_enter, with_kwargs=True))
        stack.enter_context(layer.register_forward_hook(watcher.on_leave, with_kwargs=True, always_call=True))
        vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = get_watched_interface
        stack.callback(vars(ALL_ATTENTION_FUNCTIONS).update, get_interface=get_interface)
        yield


def stored_attention_names(model: LayeredModel) -> dict[str, str]:
    """Returns the name in the files of each module that holds a layer with a weight, by its name in the model."""
    return {_grandparent(parameter): _grandparent(name) for name, parameter in model.parameter_of.items()}


def _grandparent(name: str) -> str:
    """Returns the module that holds a weight's layer, as `self_attn` for `self_attn.k_proj.weight`."""
    return name.rsplit(".", 2)[0]
