"""The two halves of a decoder: the backbone, which gives the last hidden states, and what makes logits of those.

A run is known by its last hidden states, which are small. Logits are made from them a few rows at a time, by the
model's own code, so that any scaling or capping after the head is as in a whole run.
"""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qconvert.errors import InputError
from qconvert.inference.layer_calls import StopForward, forward_replaced, hidden_states_of
from qconvert.inference.layered_model import LayeredModel


class _BackboneOutput:
    """Stands in for whichever class a backbone returns. It has the last hidden states, and None for any other field."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _name: str) -> None:
        return None


def backbone_of(model: LayeredModel) -> Module:
    """Returns the outermost module that the model calls, and that holds its layers but not its head."""
    head = model.model.get_output_embeddings()
    words = model.name_of(model.layers[0]).split(".")
    ancestors = [model.model.get_submodule(".".join(words[:end])) for end in range(1, len(words))]

    def stop(module: Module, _args: object) -> None:
        raise StopForward(module)

    with ExitStack() as stack:
        for module in ancestors:
            if head not in module.modules():
                stack.enter_context(module.register_forward_pre_hook(stop))
        stack.enter_context(model.layers[0].register_forward_pre_hook(stop))
        try:
            model.model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=model.device), use_cache=False)
        except StopForward as stopped:
            if stopped.result in ancestors:
                backbone: Module = stopped.result
                return backbone
    raise InputError(f"{model.source.checkpoint.label} has no module that gives its last hidden states, to measure.")


@contextmanager
def stopping_after(backbone: Module) -> Generator[None]:
    """Ends each call of the model as its backbone returns, with the last hidden states as its result."""

    def stop(_module: Module, _args: object, returned: Any) -> None:
        raise StopForward(hidden_states_of(returned))

    with backbone.register_forward_hook(stop):
        yield


def head_parameters(model: LayeredModel, backbone: Module) -> list[str]:
    """Returns the parameters that `logits_of` needs in memory."""
    prefix = f"{model.name_of(backbone)}."
    return [name for name in model.outside_parameters(with_head=True) if not name.startswith(prefix)]


def logits_of(model: LayeredModel, backbone: Module, last_hidden: Tensor) -> Tensor:
    """Returns a row of FP32 logits for each token's last hidden state."""
    output = _BackboneOutput(last_hidden[None].to(model.device))
    ids = torch.zeros((1, len(last_hidden)), dtype=torch.long, device=model.device)
    with forward_replaced(backbone, lambda *_args, **_kwargs: output):
        logits: Tensor = model.model(input_ids=ids, use_cache=False).logits
    return logits[0].float()
