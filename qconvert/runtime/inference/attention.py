"""The largest keys and values that each attention layer puts into its cache: keys after any rotary embedding."""

from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from qconvert.plan.source import StoredModel
from qconvert.runtime.inference.statistics import renamer

Maxima = dict[str, tuple[list[float], list[float]]]  # of keys and of values, one for each sequence


@contextmanager
def watching_caches(model: Module) -> Generator[Maxima]:
    """By the model's name for each attention module. It must run with a cache."""
    seen: Maxima = defaultdict(lambda: ([], []))

    def enter(name: str, _: Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        for cache in (each for each in (*args, *kwargs.values()) if hasattr(type(each), "get_seq_length")):
            cache.update = partial(update, name, cache)

    def update(name: str, cache: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        del cache.update  # or it would keep itself alive
        for maxima, held in zip(seen[name], (keys, values), strict=True):
            maxima.append(held.abs().amax().item())
        return cache.update(keys, values, *args, **kwargs)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if hasattr(module, "layer_idx"):  # the innermost is entered last
                stack.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
        yield seen


def as_stored(source: StoredModel, model: Module, seen: Maxima) -> Maxima:
    """Under the names that the modules have in the files."""
    rename, found = renamer(model), Maxima()
    for name in source.reading.weights:
        if (module := rename(name).rsplit(".", 2)[0]) in seen:
            found[name.rsplit(".", 2)[0]] = seen[module]
    return found
