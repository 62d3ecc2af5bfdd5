"""A language model of transformers' own modules, with only the decoder layers that are in use in memory."""

from collections.abc import Generator, Iterable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from qconvert.errors import InputError
from qconvert.inference.layer_calls import (
    LayerCall,
    LayerOutput,
    StopForward,
    forward_replaced,
    hidden_states_of,
    require_finite,
)
from qconvert.inference.loading import empty_model
from qconvert.inference.parameter_names import parameter_namer
from qconvert.inference.transformers_guard import misloaded
from qconvert.io.store import Store
from qconvert.models.names import BLOCK
from qconvert.plan.files.sharding import extents_of
from qconvert.plan.source import StoredModel
from qconvert.runtime import numpy_decoding, tiles
from qconvert.weights.weight import Weight

# The attribute that marks a parameter as a placeholder, whose values are not in memory.
_RELEASED = "released"


@dataclass(frozen=True, eq=False)
class LayeredModel:
    """A model whose parameters are filled from the source as they are needed. `build_layered_model` makes one."""

    source: StoredModel
    model: Any  # transformers' own
    device: torch.device
    dtype: torch.dtype
    scratch: Path  # a folder for what is downloaded, if the source is on the Hub
    layers: ModuleList  # the decoder layers
    module_names: Mapping[Module, str]
    # From each stored weight's name to the parameter that it becomes, or the first if it becomes several.
    parameter_of: Mapping[str, str]
    # The stored weights' names, by the number of their decoder layer. None is for those outside the layers.
    names_by_layer: Mapping[int | None, Sequence[str]]

    def name_of(self, module: Module) -> str:
        return self.module_names[module]

    def weights_of(self, number: int | None) -> list[Weight]:
        """Returns the stored weights of one decoder layer or, for None, those outside the layers."""
        return [self.source.reading.weights[name] for name in self.names_by_layer.get(number, ())]

    @contextmanager
    def store(self, weights: Iterable[Weight]) -> Generator[Store]:
        """Yields a store from which these weights can be read. For a source on the Hub, it downloads them."""
        checkpoint = self.source.checkpoint
        extents = extents_of(checkpoint, weights)
        with closing(checkpoint.origin.stream([extents], self.scratch)) as stores:
            yield next(stores)

    def read(self, store: Store, weights: Iterable[Weight]) -> dict[str, Tensor]:
        """Returns the weights' values on the model's device, by their stored names."""
        return {weight.name: _read_weight(store, weight).to(self.device) for weight in weights}

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Sets parameters from tensors under their stored names, by transformers' own conversions.

        A parameter that is made of several tensors, such as a stack of experts, must be given all of them.
        """
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        settings = LoadStateDictConfig(
            device_map={"": self.device},
            dtype=self.dtype,
            dtype_plan=self.model._get_dtype_plan(self.dtype),
            weight_mapping=get_model_conversion_mapping(self.model),
        )
        convert_and_load_state_dict_in_model(self.model, dict(tensors), settings)
        self.model.requires_grad_(False)

    def require(self, module: Module) -> None:
        """Raises if any parameter of the module has not been filled."""
        parameters = module.named_parameters(self.name_of(module))
        absent = [name for name, parameter in parameters if hasattr(parameter, _RELEASED)]
        if absent:
            raise misloaded(self.source.checkpoint, absent, "missing or misshapen")

    def release(self, module: Module) -> None:
        """Frees the memory of a module's parameters."""
        _release(module, self.device)

    def load_layer(self, number: int) -> None:
        """Reads one decoder layer into memory."""
        self._load(self.weights_of(number))
        self.require(self.layers[number])

    def load_outside_layers(self, with_head: bool) -> None:
        """Reads what text passes through before and after the decoder layers, such as the embedding."""
        head = self.model.get_output_embeddings()
        weights = self._text_weights_outside_layers()
        if head is not None:
            self.release(head)
            # A tied head costs no memory, and may be the only stored copy of the embedding.
            if not with_head and not self.model.all_tied_weights_keys:
                head_prefix = f"{self.name_of(head)}."
                weights = [weight for weight in weights if not self.parameter_of[weight.name].startswith(head_prefix)]
        self._load(weights)
        self._tie_weights()
        self.require(self.model.get_input_embeddings())
        if head is not None and with_head:
            self.require(head)

    def _load(self, weights: Sequence[Weight]) -> None:
        with self.store(weights) as store:
            self.fill(self.read(store, weights))

    def _text_weights_outside_layers(self) -> list[Weight]:
        """Returns the weights outside the decoder layers, but for the blocks of other towers, such as for vision."""
        decoder = self.name_of(self.model.get_decoder())
        weights = []
        for weight in self.weights_of(None):
            parameter = self.parameter_of[weight.name]
            if parameter.startswith(decoder) or not BLOCK.search(parameter):
                weights.append(weight)
        return weights

    def _tie_weights(self) -> None:
        """Makes each pair of tied parameters one. Either of the two may be the one that is stored."""
        for first, second in self.model.all_tied_weights_keys.items():
            self._alias_if_released(first, second)
            self._alias_if_released(second, first)

    def _alias_if_released(self, name: str, other_name: str) -> None:
        if hasattr(self.model.get_parameter(name), _RELEASED):
            parent, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(parent), leaf, self.model.get_parameter(other_name))

    @contextmanager
    def runnable(self, resident_layers: int) -> Generator[None]:
        """Lets `model` run from end to end. So many layers stay in memory, and each other is read whenever it runs."""
        self.load_outside_layers(with_head=True)
        with ExitStack() as stack:
            for number, layer in enumerate(self.layers):
                stack.callback(self.release, layer)
                stack.enter_context(layer.register_forward_hook(self._check_output))
                if number < resident_layers:
                    self.load_layer(number)
                else:
                    stack.enter_context(layer.register_forward_pre_hook(partial(self._load_before_run, number)))
                    stack.enter_context(layer.register_forward_hook(self._release_after_run))
            yield

    def _load_before_run(self, number: int, _layer: Module, _args: object) -> None:
        self.load_layer(number)

    def _release_after_run(self, layer: Module, _args: object, _returned: object) -> None:
        self.release(layer)

    def _check_output(self, layer: Module, _args: object, returned: Any) -> None:
        require_finite(self.name_of(layer), "outputs", [hidden_states_of(returned)])

    def calls(
        self, number: int, batches: Sequence[Tensor], previous_outputs: Sequence[LayerOutput] | None
    ) -> list[LayerCall]:
        """Returns a layer's arguments for each batch of tokens, given what the layer before it gave for each.

        The model's own code makes them, with its masks and positions. It runs up to this layer, while the earlier
        layers compute nothing and only hand over `previous_outputs`.
        """
        calls: list[LayerCall] = []
        for batch_number, ids in enumerate(batches):
            previous = previous_outputs[batch_number] if previous_outputs else None
            with ExitStack() as stack, suppress(StopForward):
                for layer_number, layer in enumerate(self.layers):
                    if layer_number < number:
                        stack.enter_context(forward_replaced(layer, partial(_hand_over, previous)))
                    else:
                        stack.enter_context(forward_replaced(layer, partial(_capture_call, calls, previous)))
                self.model(input_ids=ids.to(self.device), use_cache=False)
        return calls


def _hand_over(previous: LayerOutput | None, /, *_args: Any, **_kwargs: Any) -> Any:
    """Stands in for the `forward` of a layer that has been run already."""
    assert previous is not None
    return previous.returned


def _capture_call(calls: list[LayerCall], previous: LayerOutput | None, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for a layer's `forward`: adds its arguments to `calls`, and ends the model's run."""
    if previous is not None:
        for key, entries in previous.shared.items():
            if isinstance(kwargs.get(key), MutableMapping):
                kwargs[key].update(entries)
    hidden = args[0] if args else kwargs.pop("hidden_states")
    calls.append(LayerCall(hidden, args[1:], kwargs))
    raise StopForward


def build_layered_model(
    source: StoredModel, device: torch.device, trust_remote_code: bool, scratch: Path
) -> LayeredModel:
    """Builds the source's architecture on a device, with none of its parameters in memory yet."""
    dtype = _running_dtype(source, device)
    model = empty_model(source.checkpoint, dtype, trust_remote_code)
    model.eval()
    module_names = {module: name for name, module in model.named_modules()}
    _release(model, device)
    for module in module_names:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))

    layers = _decoder_layers(model, source.checkpoint.label)
    parameter_of = _parameters_by_stored_name(source, model)
    names_by_layer = _group_by_layer(parameter_of, f"{module_names[layers]}.")
    return LayeredModel(source, model, device, dtype, scratch, layers, module_names, parameter_of, names_by_layer)


def _running_dtype(source: StoredModel, device: torch.device) -> torch.dtype:
    """Returns BF16 for a BF16 model where that is quick, and else FP32. FP16 is slow on a CPU, and overflows."""
    is_quick = device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_quick and source.model_format().name == "bfloat16" else torch.float32


def _release(root: Module, device: torch.device) -> None:
    """Makes each parameter one NaN in its full shape, so that the model still knows its device and dtype."""
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            value = torch.nan if parameter.is_floating_point() else 0
            scalar = torch.full((), value, dtype=parameter.dtype, device=device)
            placeholder = Parameter(scalar.expand(parameter.shape), requires_grad=False)
            setattr(placeholder, _RELEASED, True)
            setattr(module, name, placeholder)


def _decoder_layers(model: Any, label: str) -> ModuleList:
    """Returns the decoder's list of modules that has the most parameters."""
    module_lists = [module for module in model.get_decoder().modules() if isinstance(module, ModuleList)]
    if not module_lists:
        raise InputError(f"{label} has no list of decoder layers. Use --method rtn.")
    return max(module_lists, key=_parameter_count)


def _parameter_count(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _parameters_by_stored_name(source: StoredModel, model: Any) -> dict[str, str]:
    """Leaves out the stored weights that the model has no place for."""
    parameter_name = parameter_namer(model)
    known = model.state_dict()
    parameter_of = {}
    for name in source.reading.weights:
        parameter = parameter_name(name)
        if parameter in known:
            parameter_of[name] = parameter
    return parameter_of


def _group_by_layer(parameter_of: Mapping[str, str], layers_prefix: str) -> dict[int | None, list[str]]:
    names_by_layer: dict[int | None, list[str]] = {}
    for name, parameter in parameter_of.items():
        number = None
        if parameter.startswith(layers_prefix):
            number = int(parameter.removeprefix(layers_prefix).partition(".")[0])
        names_by_layer.setdefault(number, []).append(name)
    return names_by_layer


def _read_weight(store: Store, weight: Weight) -> Tensor:
    """Returns a weight as it is stored or, if it is quantized or has an adapter's terms, decoded to FP32."""
    from safetensors.torch import _getdtype

    if weight.scheme is None and weight.update is None:
        tensor = weight.data.tensor
        raw = torch.empty(weight.nbytes, dtype=torch.uint8)
        store.read(tensor.name, 0, raw.numpy())
        return raw.view(_getdtype(tensor.dtype)).view(weight.shape)
    from qconvert.backends.cpu.backend import CpuBackend

    backend = CpuBackend()
    decoded = torch.empty(weight.geometry)
    for span in tiles.spans(weight, backend.tile_values):
        tile = tiles.read_tile(backend, store, weight, span)
        decoded.numpy()[span.matrix, span.start : span.stop] = numpy_decoding.to_float32(backend, tile)
    if weight.transposed:
        decoded = decoded.mT
    return decoded.reshape(weight.shape)
