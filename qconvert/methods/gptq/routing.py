"""Having the quantized stream send its tokens to the experts that the source chose.

An expert is then given the same tokens in both streams, and so can be fitted to the source's outputs like any other
weight. Only the runs that collect its inputs do this. The run that feeds the next layer routes as it will be served.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qconvert.io.json_documents import Json

_TOP_K = (torch.topk, Tensor.topk)

# What each `topk` of one run chose, in order, by the shapes of its scores and of its choice.
Routes = dict[tuple[torch.Size, torch.Size], list[Tensor]]


class RecordingRoutes(TorchFunctionMode):
    """Notes the choices of a layer's routers while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.routes: Routes = defaultdict(list)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _TOP_K and args:
            self.routes[args[0].shape, result.indices.shape].append(result.indices.clone())
        return result


class FollowingRoutes(TorchFunctionMode):
    """Has a layer's routers repeat recorded choices, with their own scores. `on_route` is called at each."""

    def __init__(self, routes: Routes, on_route: Callable[[], None]) -> None:
        super().__init__()
        self._remaining = {shapes: list(choices) for shapes, choices in routes.items()}
        self._on_route = on_route
        self._outcomes: list[bool] = []

    @property
    def has_followed(self) -> bool:
        """Whether there was a router, and every choice was the recorded one."""
        return bool(self._outcomes) and all(self._outcomes)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in _TOP_K or not args:
            return result
        self._on_route()
        scores = args[0]
        choices = self._remaining.get((scores.shape, result.indices.shape))
        self._outcomes.append(bool(choices))
        if not choices:
            return result
        indices = choices.pop(0).clone()
        axis = args[2] if len(args) > 2 else kwargs.get("dim", -1)
        return type(result)((scores.gather(axis, indices), indices))
