"""Loads a checkpoint in an engine's loader, and holds the result to what a server needs: all filled, and all read."""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from qconvert.probe.eagle_target import eagle_method
from qconvert.probe.flow import Flow
from qconvert.probe.loader import Launch, Loader, Server

Outline = Mapping[str, Any]  # each tensor's dtype, by its name in safetensors, and its shape

DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
}
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_MOST_REAL_VALUES = 1 << 20
HAS_DEFAULT = re.compile(r"\.(?:q|k|v|prob)_(?:scale|zero_point)$|input_scale_ub$|g_idx\w*$|weight_shape$")
_NEEDS_VALUES = re.compile(r"\bmeta\b|set_data|data-dependent", re.IGNORECASE)
_CACHE_SCALE = re.compile(r"\.[kv]_scale$")
INPUT_SCALE = re.compile(r"input(?:_global)?_scale$")
_OF_QUANTIZATION = re.compile(r"(?:weight|input)\w*_(?:scale|packed|zero_point)|\.[kv]_scale$")
# A draft model takes these from its target where the checkpoint has none for it.
_SHARED_WITH_TARGET = re.compile(r"embed|lm_head|shared_head\.head|(?:^|\.)head\.")


class Loaded(NamedTuple):
    """A model with a checkpoint's tensors in it, and where each of those went."""

    model: Module
    flow: Flow
    is_draft: bool
    warned_of: list[str]  # the tensors that the engine has skipped with a warning


def hollow_tensors(outline: Outline) -> dict[str, Tensor]:
    """Returns tensors that have a checkpoint's shapes and dtypes, and no values."""
    tensors = {}
    for name, (dtype, shape) in outline.items():
        tensors[name] = torch.empty(shape, dtype=getattr(torch, DTYPES[dtype]), device="meta")
    return tensors


def is_eagle_head(launch: Launch) -> bool:
    """Whether the checkpoint is a draft model and nothing else."""
    return eagle_method(launch.config) is not None


class _Weightless(TorchFunctionMode):
    """Makes parameters and large buffers without memory. What a model computes from its config stays real."""

    def __torch_function__(self, function: Any, kinds: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _FACTORIES:
            hollow = function(*arguments, **keywords | {"device": "meta"})
            if function is torch.empty or hollow.numel() > _MOST_REAL_VALUES:
                return hollow
        if function is Tensor.to and arguments[0].is_meta:  # it can change its dtype, but not move
            _, dtype, *_ = torch._C._nn._parse_to(*arguments[1:], **keywords)
            return arguments[0].to(dtype=dtype)
        return function(*arguments, **keywords)


def built_models(server: Server, launch: Launch, is_hollow: bool) -> Iterator[tuple[Module, bool]]:
    """Yields each model that takes the checkpoint's tensors, and whether it is a draft model."""
    is_head = is_eagle_head(launch)
    with _Weightless() if is_hollow or is_head else nullcontext():
        model = server.build()
    if not is_head:
        yield model, False
    if launch.with_draft:
        with _Weightless() if is_hollow else nullcontext():
            draft = server.build_draft()
        yield draft, True


def load(server: Server, model: Module, weights: Mapping[str, Tensor], is_draft: bool) -> Loaded:
    """Gives a model these tensors, and follows them."""
    with Flow(weights) as flow:
        warned_of = server.load(model, weights.items())
    return Loaded(model, flow, is_draft, warned_of)


def unread_by_all(models: list[Loaded]) -> set[str]:
    """Returns the names of the checkpoint's tensors that none of these models has read."""
    return set.intersection(*(loaded.flow.unread(loaded.model) for loaded in models))


def unfilled(loaded: Loaded, rounds_inputs: bool) -> list[str]:
    """Returns the names of the matrices and the scales that the model needs, and that no tensor has reached.

    `rounds_inputs` says whether the config has static scales for inputs. Without it, engines make room for some and
    then drop them. Other parameters, such as biases, may have a default.
    """
    has_cache_scales = any(map(_CACHE_SCALE.search, loaded.flow.weights)) and not loaded.is_draft
    names = []
    for name, parameter in loaded.model.named_parameters():
        if not parameter.numel() or loaded.flow.reaching(parameter):
            continue
        if _CACHE_SCALE.search(name):
            is_needed = has_cache_scales  # a layer that gets none uses 1.0
        elif INPUT_SCALE.search(name):
            is_needed = rounds_inputs
        elif HAS_DEFAULT.search(name) or (loaded.is_draft and _SHARED_WITH_TARGET.search(name)):
            is_needed = False
        else:
            is_needed = bool(_OF_QUANTIZATION.search(name)) or (name.endswith("weight") and parameter.ndim > 1)
        if is_needed:
            names.append(name)
    return names


def skipped_parts(unread: set[str], weights: Mapping[str, Tensor]) -> list[str]:
    """Returns those of the unread tensors that quantization made, and whose layer has read another of its tensors."""
    read_modules = {name.rpartition(".")[0] for name in weights.keys() - unread}
    return sorted(name for name in unread if _OF_QUANTIZATION.search(name) and name.rpartition(".")[0] in read_modules)


def load_hollow(loader: Loader, launch: Launch, outline: Outline) -> dict[str, Any]:
    """Loads a checkpoint's names and shapes, in no memory. Returns what a runner's `run` does, less outputs."""
    with loader.serving(launch) as server:
        models = []
        for model, is_draft in built_models(server, launch, is_hollow=True):
            models.append(load(server, model, hollow_tensors(outline), is_draft))
        rounds_inputs = any(map(INPUT_SCALE.search, outline))
        unread = unread_by_all(models)
        result = {
            "model": " and ".join(type(loaded.model).__name__ for loaded in models),
            "missing": [name for loaded in models for name in unfilled(loaded, rounds_inputs)],
            "unused": sorted(unread),
            "ignored": skipped_parts(unread, outline) + models[0].warned_of,
        }
        for loaded in models:
            with loaded.flow, until_values_are_needed():
                server.finish(loaded.model)
        return result


@contextmanager
def until_values_are_needed() -> Generator[None, None, None]:
    """Ends the block without an error where it cannot go on with tensors that have only a shape."""
    try:
        yield
    except Exception as error:
        if not _NEEDS_VALUES.search(str(error)):
            raise
