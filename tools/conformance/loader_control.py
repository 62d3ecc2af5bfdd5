"""Loads checkpoints with a serving engine's own loader, and holds what it then has to the unquantized source."""

from functools import cached_property
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from qconvert.probe import loading
from qconvert.probe.loader import Launch, NotLoadedError
from tools.conformance.decoding import cropped, decode, error_of

POISON = 0xFF  # NaN in every float format
SGLANG_EXPERTS = "sglang.srt.layers.moe.fused_moe_triton.layer"


class OtherValuesError(NotLoadedError):
    """A parameter is filled, but not with the source's values."""


def launch_of(folder, ranks=1, with_draft=False):
    """A small source's only code is the config class that the conformance run gave it."""
    has_code = "auto_map" in Launch(str(folder)).config
    return Launch(str(folder), ranks, with_draft, trust_remote_code=has_code)


def _loaded_models(server, launch):
    stored = {}
    for file in sorted(Path(launch.folder).glob("*.safetensors")):
        stored |= load_file(file)
    models = []
    for model, is_draft in loading.built_models(server, launch, is_hollow=False):
        for name, parameter in model.named_parameters():
            if not loading.HAS_DEFAULT.search(name):
                parameter.untyped_storage().fill_(POISON)
        weights = {name: tensor.clone() for name, tensor in stored.items()}
        models.append(loading.load(server, model, weights, is_draft))
    return models


def _modules_warned_of(models):
    return {name.rpartition(".")[0] for loaded in models for name in loaded.warned_of}


def _require_filled(loaded, rounds_inputs):
    missing = loading.unfilled(loaded, rounds_inputs)
    if missing:
        raise NotLoadedError(f"{'draft ' * loaded.is_draft}{missing[0]} is left unfilled")


def _filled_parameters(loaded):
    filled = (pair for pair in loaded.model.named_parameters() if loaded.flow.reaching(pair[1]))
    return {name: parameter.data.clone() for name, parameter in filled}


class Control:
    """The unquantized source as an engine holds it."""

    def __init__(self, loader, folder, ranks, with_draft=False):
        self.loader = loader
        self.parameters = []  # of each model
        self.launch = launch_of(folder, ranks, with_draft)
        with loader.serving(self.launch) as server:
            models = _loaded_models(server, self.launch)
            self.unread = loading.unread_by_all(models)
            self.warned_of = _modules_warned_of(models)
            for loaded in models:
                _require_filled(loaded, rounds_inputs=False)
                self.parameters.append(_filled_parameters(loaded))
                server.finish(loaded.model)

    @cached_property
    def unpadded_parameters(self):
        """The source's parameters as SGLang would hold them if it padded no experts."""
        no_padding = mock.patch(f"{SGLANG_EXPERTS}.round_up", lambda size, multiple: size)
        with no_padding, self.loader.serving(self.launch) as server:
            return [_filled_parameters(loaded) for loaded in _loaded_models(server, self.launch)]

    def check(self, folder, limit, static):
        """Raises unless the engine holds the source's weights, to within the relative error `limit`.

        Some of SGLang's backends pad experts before they cut them, which gives a rank other rows. The source and the
        output may have different backends, so either cut is right.
        """
        try:
            self._check(folder, limit, static, self.parameters)
        except OtherValuesError:
            if self.loader.name != "sglang":
                raise
            self._check(folder, limit, static, self.unpadded_parameters)

    def _check(self, folder, limit, static, parameters):
        launch = launch_of(folder, self.launch.ranks, self.launch.with_draft)
        with self.loader.serving(launch) as server:
            models = _loaded_models(server, launch)
            unbuilt = {name.removesuffix(".weight") for name in self.unread}
            for name in sorted(loading.unread_by_all(models) - self.unread):
                is_optional = name.endswith("weight_shape") or (loading.INPUT_SCALE.search(name) and not static)
                if name.rpartition(".")[0] not in unbuilt and not is_optional:
                    raise NotLoadedError(f"{name} is not read")
            for module in sorted(_modules_warned_of(models) - self.warned_of):
                raise NotLoadedError(f"a tensor of {module} is skipped with a warning")
            for loaded, expected in zip(models, parameters, strict=True):
                _require_filled(loaded, static)
                held = {name: parameter.data for name, parameter in loaded.model.named_parameters()}
                for name, parameter in expected.items():
                    _compare(loaded.model, held, name, parameter, limit)
                server.finish(loaded.model)


def _compare(model, held, name, expected, limit):
    if f"{name}_scale" in held or f"{name}_scale_inv" in held:
        layer = model.get_submodule(name.rpartition(".")[0])
        if not any(error <= limit for error in _errors_of_decoded(layer, held, name, expected.nan_to_num())):
            raise OtherValuesError(f"{name} decodes to other values than the source's")
    elif name in held and not loading.HAS_DEFAULT.search(name):
        found = held[name]
        if found.shape == expected.shape and torch.equal(_bytes_of(found), _bytes_of(expected)):
            return
        if found.ndim == 3 == expected.ndim:  # a shared expert may lie among the others in only one of them
            found, expected = found[: len(expected)], expected[: len(found)]
        orders = [found, found.roll(found.shape[1] // 2, 1)] if name.endswith("w13_weight") else [found]
        # Some models decode a layer as they load it.
        is_matrix = found.shape == expected.shape and found.ndim > 1
        if not is_matrix or not any(error_of(each, expected) <= limit for each in orders):
            raise OtherValuesError(f"{name} holds other values than the source's")


def _bytes_of(tensor):
    return tensor.flatten().view(torch.uint8)


def _errors_of_decoded(layer, held, name, expected):
    """Yields the error of a quantized layer. Gated experts have one for each order of their halves, as kernels do."""
    has_halves = name.endswith("w13_weight") and _is_gated(layer)
    parts = getattr(layer, "output_partition_sizes", None) or 1 + has_halves
    found = decode(held, name, parts, expected.shape[-1])
    if found.ndim == 3:
        found, expected = found[: len(expected)], expected[: len(found)]
    if not has_halves:
        yield _error_where_held(found, expected)
        return
    found, expected = (each.unflatten(-2, (2, -1)) for each in (found, expected))  # each may be padded
    yield _error_where_held(found, expected)
    yield _error_where_held(found.flip(-3), expected)


def _is_gated(experts):
    if hasattr(experts, "moe_config"):
        return experts.moe_config.is_act_and_mul
    return experts.moe_runner_config.is_gated


def _error_where_held(found, expected):
    """Rows and columns that only pad a layer have no scales."""
    found, expected = cropped(found, expected)
    is_held = expected.any(-1, keepdim=True) & expected.any(-2, keepdim=True)
    return error_of(found.where(is_held, 0), expected)
