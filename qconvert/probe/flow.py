"""Follows a checkpoint's tensors through an engine's loading code, with or without their values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
# What loaders ask of values, with the answer for a tensor that has none. A scale of 1 passes their checks.
_ANSWERS = {_aten._local_scalar_dense.default: 1, _aten.equal.default: True, _aten.allclose.default: True}


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class Flow(TorchDispatchMode):
    """While it is active, it notes for each storage which of the checkpoint's tensors have reached it, and where."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.weights = weights
        self._offsets: dict[int, dict[str, int]] = defaultdict(dict)  # by storage, and then by the tensor's name
        for name, tensor in weights.items():
            self._offsets[_storage_of(tensor)][name] = 0
        self._read: set[str] = set()
        self._last_number: list[str] = []  # the tensors that it came from
        self._results: list[Any] = []  # kept alive, so that no later storage is taken for one of theirs

    def reaching(self, tensor: Tensor) -> list[str]:
        """Returns the names of the checkpoint's tensors that have gone into this one, in the order of their places."""
        offsets = self._offsets.get(_storage_of(tensor), {})
        return sorted(offsets, key=offsets.__getitem__)

    def unread(self, model: torch.nn.Module) -> set[str]:
        """Returns the names of the checkpoint's tensors that the model has neither computed with nor taken over."""
        held = [*model.parameters(), *model.buffers()]
        taken = {name for tensor in held for name in self.reaching(tensor)}
        return self.weights.keys() - self._read - taken

    def __torch_dispatch__(self, operator: Any, kinds: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if operator.is_view:
            return operator(*arguments, **keywords or {})
        inputs = list(_tensors_in(arguments))
        is_hollow = any(tensor.is_meta for tensor in inputs)
        result = (
            _without_values(operator, arguments, keywords or {})
            if is_hollow
            else operator(*arguments, **keywords or {})
        )
        names = [name for tensor in inputs for name in self.reaching(tensor)]
        self._read.update(names)
        # A single number may be taken out of its tensor, and then put into a parameter by the next operator.
        if operator is _aten.fill_.Scalar:
            names = self._last_number
        self._last_number = names if operator is _aten._local_scalar_dense.default else []
        for output in _tensors_in([result]) if names else ():
            offsets = self._offsets[_storage_of(output)]
            for name in names:
                offsets.setdefault(name, int(output.storage_offset()))
            self._results.append(output.untyped_storage())
        return result


def _without_values(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Runs an operator some of whose inputs have only a shape."""
    if operator in _ANSWERS:
        return _ANSWERS[operator]
    if operator is _aten.copy_.default:
        destination, source = arguments[:2]
        source.expand(destination.shape)  # raises where a real copy would
        return destination
    if operator is _aten._to_copy.default:
        keywords = keywords | {"device": torch.device("meta")}
    elif not operator._schema.is_mutable:
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), arguments)
    elif not arguments[0].is_meta:  # a real tensor would be changed by values that there are not
        return arguments[0]
    return operator(*arguments, **keywords)
