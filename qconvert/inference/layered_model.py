"""A model of transformers' own modules, filled through our readers, with only the part in use in memory.

It is the unquantized architecture, whatever the checkpoint's layout. `stream.py` runs it a layer at a time.
"""

import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from qconvert.backends.reference import TORCH_DTYPES
from qconvert.errors import InputError
from qconvert.inference.architecture import empty_model
from qconvert.inference.dense_tensors import DenseNames, dense_names, read_weights
from qconvert.inference.layer_calls import hidden_states_of, require_finite
from qconvert.inference.parameter_names import parameter_namer
from qconvert.inference.recording import MatrixKey
from qconvert.inference.transformers_guard import misloaded
from qconvert.inference.wide_products import has_quick_bf16
from qconvert.io.store import Store
from qconvert.io.system import trim_heap
from qconvert.models.names import BLOCK, NUMBER, expert_in
from qconvert.plan.files.sharding import extents_of
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import BF16, DENSE, F32, Format
from qconvert.weights.weight import Weight

# The attribute that marks a parameter as a placeholder, whose values are not in memory.
_RELEASED = "released"
# In a model that is no decoder, a list of modules counts as layers if it holds this share of the parameters.
_LEAST_SHARE_OF_LAYERS = 0.05


@dataclass(frozen=True, eq=False)
class LayeredModel:
    """A model whose parameters are filled from a checkpoint as they are needed. `build_layered_model` makes one."""

    source: StoredModel
    model: Any  # transformers' own
    is_decoder: bool  # it is a decoder-only language model
    device: torch.device
    format: Format  # of its parameters and its hidden states
    scratch: Path | None  # a folder for what is downloaded, if the source is on the Hub
    layers: Sequence[Module]
    module_names: Mapping[Module, str]
    dense: DenseNames
    # From each stored weight's name to the parameters that it goes into. One that the model has no place for is absent.
    parameters_of: Mapping[str, Sequence[str]]

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.format]

    @cached_property
    def parameter_of(self) -> Mapping[str, str]:
        """From each stored weight's name to the parameter that it becomes, or the first if it becomes several."""
        return {name: parameters[0] for name, parameters in self.parameters_of.items()}

    @cached_property
    def _names_by_layer(self) -> Mapping[int | None, Sequence[str]]:
        """The stored weights' names, by the number of their layer. None is for those outside the layers."""
        numbers = {self.name_of(layer): number for number, layer in enumerate(self.layers)}
        names: dict[int | None, list[str]] = {}
        for name, parameter in self.parameter_of.items():
            owners = [parameter[: match.end()] for match in NUMBER.finditer(parameter)]
            number = next((numbers[owner] for owner in owners if owner in numbers), None)
            names.setdefault(number, []).append(name)
        return names

    def name_of(self, module: Module) -> str:
        return self.module_names[module]

    def matrix_keys(self, stored_name: str) -> list[MatrixKey]:
        """Returns the model's matrices that a stored weight goes into. A whole stack has one key, with no expert."""
        expert = expert_in(stored_name)
        keys = []
        for parameter in self.parameters_of[stored_name]:
            is_stacked_on_load = expert_in(parameter) is None
            keys.append(MatrixKey(parameter, expert.number if expert and is_stacked_on_load else None))
        return keys

    def weights_of(self, number: int | None) -> list[Weight]:
        """Returns the stored weights of one layer or, for None, those outside the layers that text passes through.

        The latter leave out the blocks of a decoder's other towers, such as for vision.
        """
        names = self._names_by_layer.get(number, ())
        if number is None and self.is_decoder:
            decoder = self.name_of(self.model.get_decoder())
            names = [name for name in names if _is_for_text(self.parameter_of[name], decoder)]
        return [self.source.reading.weights[name] for name in names]

    def weights_for(self, parameters: Iterable[str]) -> list[Weight]:
        """Returns the stored weights that fill these parameters, or those that they are tied to."""
        wanted = set(parameters)
        stored = set(self.parameter_of.values())
        for group in self._tied_groups:
            if (group & wanted) - stored:
                wanted |= group
        weights = self.source.reading.weights
        return [weights[name] for name, targets in self.parameters_of.items() if not wanted.isdisjoint(targets)]

    @cached_property
    def _tied_groups(self) -> list[set[str]]:
        """The sets of parameters that are one tensor. Any of them may be the one that is stored."""
        groups: dict[str, set[str]] = {}
        for name, original in self.model.all_tied_weights_keys.items():
            groups.setdefault(original, {original}).add(name)
        return list(groups.values())

    def outside_parameters(self, with_head: bool) -> list[str]:
        """Returns the parameters that inputs pass through before and after the layers, such as the embedding."""
        layer_prefixes = tuple(f"{self.name_of(layer)}." for layer in self.layers)
        names = [name for name in self.model.state_dict() if not name.startswith(layer_prefixes)]
        if not self.is_decoder:
            return names
        decoder = self.name_of(self.model.get_decoder())
        names = [name for name in names if _is_for_text(name, decoder)]
        head = self.model.get_output_embeddings()
        if with_head or head is None:
            return names
        return [name for name in names if not name.startswith(f"{self.name_of(head)}.")]

    @contextmanager
    def store(self, weights: Iterable[Weight]) -> Generator[Store]:
        """Yields a store from which these weights can be read. For a source on the Hub, it downloads them."""
        checkpoint = self.source.checkpoint
        extents = extents_of(checkpoint, weights)
        with closing(checkpoint.origin.stream([extents], self.scratch)) as stores:
            yield next(stores)

    def read(self, store: Store, weights: Iterable[Weight], matrix_format: Format = F32) -> dict[str, Tensor]:
        """Returns the weights' values on the model's device, by their stored names."""
        tensors = read_weights(store, weights, matrix_format)
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}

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
        convert_and_load_state_dict_in_model(self.model, self.dense.tensors(tensors), settings)
        self.model.requires_grad_(False)
        self._tie_weights()

    def _tie_weights(self) -> None:
        """Gives each tied parameter that is not in memory the tensor of one that is."""
        for group in self._tied_groups:
            parameters = {name: self.model.get_parameter_or_buffer(name) for name in sorted(group)}
            filled = [parameter for parameter in parameters.values() if not hasattr(parameter, _RELEASED)]
            for name, parameter in parameters.items():
                if filled and hasattr(parameter, _RELEASED):
                    parent, _, leaf = name.rpartition(".")
                    setattr(self.model.get_submodule(parent), leaf, filled[0])

    def require(self, module: Module) -> None:
        """Raises if any parameter of the module has not been filled."""
        parameters = module.named_parameters(self.name_of(module))
        absent = [name for name, parameter in parameters if hasattr(parameter, _RELEASED)]
        if absent:
            raise misloaded(self.source.checkpoint, absent, "missing")

    def release(self, module: Module) -> None:
        """Frees the memory of a module's parameters."""
        _release(module, self.device)

    @contextmanager
    def loaded_layer(self, number: int) -> Generator[Store]:
        """Holds one layer in memory, and yields the store that it was read from."""
        layer = self.layers[number]
        weights = self.weights_for(layer.state_dict(prefix=f"{self.name_of(layer)}."))
        try:
            with self.store(weights) as store:
                self.fill(self.read(store, weights, self.format))
                self.require(layer)
                yield store
        finally:
            self.release(layer)

    @contextmanager
    def loaded_outside(self, parameters: Sequence[str]) -> Generator[Store]:
        """Holds some of `outside_parameters` in memory, and yields the store that they were read from.

        One that the files lack is an error once its module runs, since a model may never use it for these inputs.
        """
        weights = self.weights_for(parameters)
        modules = {self.model.get_submodule(name.rpartition(".")[0]) for name in parameters}
        with ExitStack() as stack:
            stack.callback(trim_heap)
            stack.callback(self.release, self.model)
            store = stack.enter_context(self.store(weights))
            self.fill(self.read(store, weights, self.format))
            for module in modules:
                if next(module.children(), None) is None:
                    self._compute_unstored(module)
                    stack.enter_context(module.register_forward_pre_hook(self._require_before_run))
            yield store

    def _compute_unstored(self, module: Module) -> None:
        """Fills a parameter that its class computes and never saves, such as a table of sinusoidal positions."""
        patterns = self.model._keys_to_ignore_on_load_missing or ()
        for leaf, parameter in list(module.named_parameters()):
            name = f"{self.name_of(module)}.{leaf}"
            if hasattr(parameter, _RELEASED) and any(re.search(pattern, name) for pattern in patterns):
                setattr(module, leaf, Parameter(parameter.contiguous(), requires_grad=False))
                self.model._init_weights(module)

    def _require_before_run(self, module: Module, _args: object) -> None:
        self.require(module)

    @contextmanager
    def runnable(self, resident_layers: int) -> Generator[None]:
        """Lets `model` run from end to end, as sampling needs.

        So many layers stay in memory, and each other is read whenever it runs.
        """
        with ExitStack() as stack:
            stack.enter_context(self.loaded_outside(self.outside_parameters(with_head=True)))
            running = stack.enter_context(ExitStack())
            for number, layer in enumerate(self.layers):
                stack.enter_context(layer.register_forward_hook(self._check_output))
                if number < resident_layers:
                    stack.enter_context(self.loaded_layer(number))
                else:
                    load = partial(self._load_before_run, number, running)
                    stack.enter_context(layer.register_forward_pre_hook(load))
            yield

    def _load_before_run(self, number: int, running: ExitStack, _layer: Module, _args: object) -> None:
        running.close()  # frees the layer that ran before
        running.enter_context(self.loaded_layer(number))

    def _check_output(self, layer: Module, _args: object, returned: Any) -> None:
        require_finite(self.name_of(layer), "outputs", [hidden_states_of(returned)])


def build_layered_model(
    checkpoint: StoredModel,
    device: torch.device,
    trust_remote_code: bool,
    scratch: Path | None = None,
    *,
    format: Format | None = None,
    any_kind: bool = False,
    source: StoredModel | None = None,
) -> LayeredModel:
    """Builds the checkpoint's architecture on a device, with none of its parameters in memory yet.

    It runs in `format`, or else in that which is best to fit in. Without `any_kind`, only a decoder-only language model
    is accepted. `source` is what the checkpoint was made from, and tells the names that another tool has changed.
    """
    format = format or _fitting_format(checkpoint, device)
    model, is_decoder = empty_model(checkpoint.checkpoint, TORCH_DTYPES[format], trust_remote_code, any_kind)
    module_names = {module: name for name, module in model.named_modules()}
    _release(model, device)
    for module in module_names:
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))

    layers = _decoder_layers(model, checkpoint.checkpoint.label) if is_decoder else _listed_layers(model)
    dense = dense_names(checkpoint, source)
    return LayeredModel(
        source=checkpoint,
        model=model,
        is_decoder=is_decoder,
        device=device,
        format=format,
        scratch=scratch,
        layers=layers,
        module_names=module_names,
        dense=dense,
        parameters_of=_parameters_by_stored_name(dense, model),
    )


def served_format(checkpoint: StoredModel) -> Format:
    """Returns the dtype in which engines run a checkpoint: its config's, or else that of its unquantized tensors."""
    weights = checkpoint.reading.weights.values()
    return checkpoint.model_format(next((weight for weight in weights if weight.format in DENSE.values()), None))


def _fitting_format(source: StoredModel, device: torch.device) -> Format:
    """Returns BF16 for a BF16 model where that is quick, and else FP32. FP16 is slow on a CPU, and overflows."""
    is_quick = device.type != "cpu" or has_quick_bf16()
    return BF16 if is_quick and served_format(source) == BF16 else F32


def _is_for_text(parameter: str, decoder: str) -> bool:
    return parameter.startswith(decoder) or not BLOCK.search(parameter)


def _release(root: Module, device: torch.device) -> None:
    """Makes each parameter one NaN in its full shape, so that the model still knows its device and dtype."""
    for module in root.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if hasattr(parameter, _RELEASED):
                continue
            value = torch.nan if parameter.is_floating_point() else 0
            scalar = torch.full((), value, dtype=parameter.dtype, device=device)
            placeholder = Parameter(scalar.expand(parameter.shape), requires_grad=False)
            setattr(placeholder, _RELEASED, True)
            setattr(module, name, placeholder)


def _decoder_layers(model: Any, label: str) -> list[Module]:
    """Returns the members of the decoder's list of modules that has the most parameters."""
    module_lists = [module for module in model.get_decoder().modules() if isinstance(module, ModuleList)]
    if not module_lists:
        raise InputError(f"{label} has no list of decoder layers, so it cannot be run a layer at a time.")
    largest = max(module_lists, key=_parameter_count)
    return list(largest)


def _listed_layers(model: Module) -> list[Module]:
    """Returns the members of each large list of modules that lies in no other, such as an encoder's and a decoder's."""
    least_parameters = _LEAST_SHARE_OF_LAYERS * _parameter_count(model)
    layers: list[Module] = []
    unvisited = [model]
    while unvisited:
        module = unvisited.pop(0)
        if not isinstance(module, ModuleList):
            unvisited += module.children()
        elif _parameter_count(module) >= least_parameters:
            layers += [member for member in module if not isinstance(member, ModuleList)]
    return list(dict.fromkeys(layers))


def _parameter_count(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _parameters_by_stored_name(dense: DenseNames, model: Any) -> dict[str, list[str]]:
    parameter_names = parameter_namer(model)
    parameters_of = {}
    for stored_name, names in dense.by_stored_name.items():
        parameters: dict[str, None] = {}
        for name in names:
            parameters |= dict.fromkeys(parameter_names(name))
        if parameters:
            parameters_of[stored_name] = list(parameters)
    return parameters_of
