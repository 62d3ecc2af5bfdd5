"""Running one layer by itself: its arguments, and what it hands on to the next layer."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from qconvert.errors import InputError
from qconvert.io.json_documents import Json


class StopForward(Exception):
    """Ends a forward pass that has given what was wanted of it, and may carry that out as `result`."""

    def __init__(self, result: Any = None) -> None:
        super().__init__()
        self.result = result


class LayerOutput(NamedTuple):
    """What a layer leaves for the next, for one batch."""

    # What its `forward` returned: the hidden states, or a tuple that starts with them.
    returned: Any
    # The mappings among its arguments, in which some models pass keys and values from layer to layer.
    shared: Json

    @property
    def hidden(self) -> Tensor:
        return hidden_states_of(self.returned)


class LayerCall(NamedTuple):
    """A layer's arguments for one batch, as the model's own code makes them."""

    hidden: Tensor
    args: Sequence[Any]
    kwargs: Json

    def run(self, layer: Module) -> LayerOutput:
        """Calls the layer. It gets a copy of the hidden states, since some layers add to their input in place."""
        returned = layer(self.hidden.clone(), *self.args, **self.kwargs)
        shared = {key: dict(value) for key, value in self.kwargs.items() if isinstance(value, Mapping)}
        return LayerOutput(returned, shared)


def hidden_states_of(returned: Any) -> Tensor:
    """Returns the hidden states in what a layer's `forward` returned."""
    hidden: Tensor = returned if isinstance(returned, Tensor) else returned[0]
    return hidden


def require_finite(module: str, what: str, tensors: Iterable[Tensor]) -> None:
    """Raises if a tensor holds NaN or infinity. `what` says what they are to the module, such as "inputs"."""
    if not all(tensor.abs().amax().isfinite() for tensor in tensors):
        raise InputError(f"The {what} of {module} are not finite. Check the model with `qconvert verify`.")


@contextmanager
def forward_replaced(module: Module, forward: Callable[..., Any]) -> Generator[None]:
    """Has this one module call `forward` in place of its class's method. Its hooks still run."""
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if earlier:
            vars(module)["forward"] = earlier
