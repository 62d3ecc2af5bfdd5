"""The one way in which a model is run: all its inputs pass through a layer before any enters the next.

Each input goes through the model's own `forward`, in a coroutine that pauses whenever it enters a layer. Whoever owns
the stream loads that layer, computes its outputs and hands them back. So masks, positions and all that happens between
layers are the model's own, whatever the architecture, and each layer is read once.
"""

import inspect
from collections.abc import Callable, Generator, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.nn import Module

from qconvert.errors import InputError
from qconvert.inference.attention import keep_nothing
from qconvert.inference.layer_calls import LayerCall, LayerOutput, StopForward, forward_replaced
from qconvert.inference.layered_model import LayeredModel

_WRITE_TO_PLACEHOLDER = "written-to tensor refers to a single memory location"  # in torch's error


class _Coroutine(greenlet):
    """One call of the model. `layer` and `call` say where it waits, and are None once it has ended."""

    layer: int | None = None
    call: LayerCall | None = None
    result: Any = None

    def resume(self, *value: Any) -> None:
        """Runs on to the next layer or to the end."""
        self.layer = None
        self.call = None
        try:
            self.result = self.switch(*value)
        except StopForward as stop:
            self.result = stop.result


@dataclass(frozen=True)
class Stream:
    """Several calls of one model, which wait at the entry of a layer. `streaming` makes one."""

    coroutines: Sequence[_Coroutine]
    # Called with a call's number before it goes on, for a hook that has to know whose tensors it sees.
    on_resume: Callable[[int], None] | None = field(default=None)

    @property
    def layer(self) -> int | None:
        """The number of the layer that runs next, or None once every call has ended."""
        return next((coroutine.layer for coroutine in self.coroutines if coroutine.layer is not None), None)

    @property
    def waiting(self) -> list[int]:
        """The numbers of the calls that wait at `layer`. That is all of them, unless their paths depend on the data."""
        layer = self.layer
        return [number for number, coroutine in enumerate(self.coroutines) if coroutine.layer == layer]

    @property
    def calls(self) -> list[LayerCall]:
        """The layer's arguments, for each of `waiting`."""
        layer = self.layer
        return [coroutine.call for coroutine in self.coroutines if coroutine.call and coroutine.layer == layer]

    @property
    def results(self) -> list[Any]:
        """What each call returned, once all have ended."""
        return [coroutine.result for coroutine in self.coroutines]

    def layers(self) -> Iterator[int]:
        """Yields `layer` until every call has ended. The caller must `advance` each time."""
        while self.layer is not None:
            yield self.layer

    def advance(self, outputs: Sequence[LayerOutput]) -> None:
        """Hands each waiting call the layer's output, and lets it run on to its next layer."""
        for number, output in zip(self.waiting, outputs, strict=True):
            self.resume(number, output.returned)

    def resume(self, number: int, *value: Any) -> None:
        if self.on_resume:
            self.on_resume(number)
        self.coroutines[number].resume(*value)

    def skip(self, layer_count: int, outputs: Sequence[LayerOutput]) -> None:
        """Passes the first layers without running them, given what the last of them gave in an earlier run."""
        for _ in range(layer_count):
            self.advance(outputs)
        for call, output in zip(self.calls, outputs, strict=False):
            for key, entries in output.shared.items():
                if isinstance(call.kwargs.get(key), MutableMapping):
                    call.kwargs[key].update(entries)


@contextmanager
def streaming(
    model: LayeredModel, runs: Sequence[Callable[[], Any]], on_resume: Callable[[int], None] | None = None
) -> Generator[Stream]:
    """Starts functions that each call the model once. What lies outside its layers must be in memory.

    A function's result is what it returns, or what a `StopForward` carries out of it. Streams may be nested.
    """
    stream = Stream([_Coroutine(run) for run in runs], on_resume)
    with ExitStack() as stack:
        for number, layer in enumerate(model.layers):
            if "forward" not in vars(layer):
                stack.enter_context(forward_replaced(layer, partial(_pause, number, layer.forward)))
        for number, coroutine in enumerate(stream.coroutines):
            stack.callback(coroutine.throw)  # this ends one that still waits
            stream.resume(number)
        yield stream


def _pause(number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a layer's `forward`. In a coroutine it waits for the output, and elsewhere it computes it."""
    coroutine = getcurrent()
    if not isinstance(coroutine, _Coroutine):
        return forward(*args, **kwargs)
    hidden = args[0] if args else kwargs.pop(next(iter(inspect.signature(forward).parameters)))
    keep_nothing([*args, *kwargs.values()])
    coroutine.layer = number
    coroutine.call = LayerCall(hidden, args[1:], kwargs)
    assert coroutine.parent is not None
    return coroutine.parent.switch()


def text_runs(model: LayeredModel, batches: Sequence[Tensor], use_cache: bool = False) -> list[Callable[[], Any]]:
    """Returns a function for each batch of token ids that calls a decoder on it, as `streaming` takes them."""
    return [partial(model.model, input_ids=ids.to(model.device), use_cache=use_cache) for ids in batches]


def require_streamable(model: LayeredModel) -> None:
    """Raises if a decoder changes its layers' weights before it calls them, as RWKV does. It reads no weight.

    The model is started with its placeholders, to which torch refuses to write. Any other failure may be due to
    those, and is left for the real run to show.
    """
    try:
        with streaming(model, text_runs(model, [torch.zeros(1, 2, dtype=torch.long)])):
            return
    except Exception as error:
        if _WRITE_TO_PLACEHOLDER in str(error):
            label = model.source.checkpoint.label
            raise InputError(
                f"{label} rewrites its weights as it starts, so it cannot be run a layer at a time."
            ) from None


@contextmanager
def stopping_at(module: Module) -> Generator[None]:
    """Ends each call of the model as it enters a module, such as the head, with that module's input as its result."""

    def stop(_module: Module, args: Sequence[Any]) -> None:
        raise StopForward(args[0])

    with module.register_forward_pre_hook(stop):
        yield
