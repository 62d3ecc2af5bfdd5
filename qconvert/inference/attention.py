"""The largest keys and values that each attention layer caches or reads: keys after any rotary embedding."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from qconvert.inference.input_statistics import renamer
from qconvert.plan.source import StoredModel

Maxima = dict[str, tuple[list[float], list[float]]]  # of keys and of values, one for each sequence


@contextmanager
def watching_caches(model: Module) -> Generator[Maxima]:
    """By the model's name for each attention module. It must run with a cache.

    A layer that shares another's cache puts nothing into it, and gets the maxima of what it attends to.
    """
    seen: Maxima = defaultdict(lambda: ([], []))
    names = {module: name for name, module in model.named_modules() if hasattr(module, "layer_idx")}
    writers: set[str] = set()

    def note(name: str, keys: Tensor, values: Tensor) -> None:
        for maxima, held in zip(seen[name], (keys, values), strict=True):
            maxima.append(held.abs().amax().item())

    def enter(module: Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        for cache in (each for each in (*args, *kwargs.values()) if hasattr(type(each), "get_seq_length")):
            cache.update = partial(update, names[module], cache)

    def update(name: str, cache: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        del cache.update  # or it would keep itself alive
        writers.add(name)
        note(name, keys, values)
        return cache.update(keys, values, *args, **kwargs)

    def attended(module: Module, keys: Tensor, values: Tensor) -> None:
        if module in names and names[module] not in writers:
            note(names[module], keys, values)

    with _watching_attention(attended), ExitStack() as stack:
        for module in names:  # the innermost is entered last
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
        yield seen


@contextmanager
def _watching_attention(see: Callable[[Module, Tensor, Tensor], None]) -> Generator[None]:
    """`see` is given each attention module with its keys and values, as it calls transformers' attention function."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def attend(function: Callable[..., Any], module: Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) >= 3:  # queries, keys and values
            see(module, args[1], args[2])
        return function(module, *args, **kwargs)

    def get_watched(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return partial(attend, get_interface(*args, **kwargs))

    get_interface = ALL_ATTENTION_FUNCTIONS.get_interface
    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = get_watched
    try:
        yield
    finally:
        del vars(ALL_ATTENTION_FUNCTIONS)["get_interface"]


def as_stored(source: StoredModel, model: Module, seen: Maxima) -> Maxima:
    """Under the names that the modules have in the files."""
    rename, found = renamer(model), Maxima()
    for name in source.reading.weights:
        if (module := rename(name).rsplit(".", 2)[0]) in seen:
            found[name.rsplit(".", 2)[0]] = seen[module]
    return found
