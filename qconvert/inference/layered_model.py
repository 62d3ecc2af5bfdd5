"""A language model of transformers' own modules, with only the decoder layers that are in use in memory."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import InputError
from qconvert.inference.input_statistics import renamer
from qconvert.inference.loading import auto_class, misloaded
from qconvert.inference.pretrained import without_weights
from qconvert.io.json_documents import Json
from qconvert.io.store import Store
from qconvert.models.names import BLOCK
from qconvert.plan.files.sharding import extents_of
from qconvert.plan.source import StoredModel
from qconvert.runtime import numpy_decoding, tiles
from qconvert.weights.weight import Weight


class Stop(Exception):
    """Ends a forward pass that has given what was wanted of it."""


class Carried(NamedTuple):
    """What a layer leaves for the next, for one batch."""

    output: Any
    shared: Json  # the mappings among its arguments, in which some models pass keys and values from layer to layer


class Call(NamedTuple):
    """A layer's arguments for one batch, as the model's own code makes them."""

    hidden: Tensor
    args: Sequence[Any]
    kwargs: Json

    def run(self, layer: Module) -> Carried:
        output = layer(self.hidden.clone(), *self.args, **self.kwargs)  # some layers add to their input in place
        return Carried(output, {key: dict(held) for key, held in self.kwargs.items() if isinstance(held, Mapping)})


def hidden_of(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def require_finite(module: str, what: str, tensors: Sequence[Tensor]) -> None:
    if not all(each.abs().amax().isfinite() for each in tensors):
        raise InputError(f"The {what} of {module} are not finite. Check the model with `qconvert verify`.")


def _empty_model(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The unquantized architecture, with parameters that hold no memory."""
    from accelerate import init_empty_weights
    from transformers import AutoConfig

    with without_weights(checkpoint, trust_remote_code) as arguments:
        config = AutoConfig.from_pretrained(**arguments)
        for each in (config, config.get_text_config()):  # our readers decode a quantized source
            vars(each).pop("quantization_config", None)
        with init_empty_weights(include_buffers=False):
            # Only the eager experts multiply by one expert's matrix at a time.
            return auto_class(checkpoint, config).from_config(
                config, dtype=dtype, experts_implementation="eager", trust_remote_code=bool(trust_remote_code)
            )


class LayeredModel:
    def __init__(self, source: StoredModel, device: torch.device, trust_remote_code: bool, scratch: Path) -> None:
        self.source, self.device, self.scratch = source, device, scratch
        self.dtype = _running_dtype(source, device)
        self.model = _empty_model(source.checkpoint, self.dtype, trust_remote_code)
        self.model.eval()
        self._names = {module: name for name, module in self.model.named_modules()}
        self.release(self.model)
        for module in self._names:
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.layers = self._stack()
        stack, rename = f"{self._names[self.layers]}.", renamer(self.model)
        known = self.model.state_dict()
        # From each stored weight to the parameter that it becomes, or the first if it becomes several.
        self.parameter_of = {name: held for name in source.reading.weights if (held := rename(name)) in known}
        self._stored: dict[int | None, list[str]] = defaultdict(list)  # by layer; None is for those outside
        for name, held in self.parameter_of.items():
            number = int(held[len(stack) :].partition(".")[0]) if held.startswith(stack) else None
            self._stored[number].append(name)

    def _stack(self) -> ModuleList:
        lists = [module for module in self.model.get_decoder().modules() if isinstance(module, ModuleList)]
        if not lists:
            raise InputError(f"{self.source.checkpoint.label} has no list of decoder layers. Use --method rtn.")
        return max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))

    def name_of(self, module: Module) -> str:
        return str(self._names[module])

    def weights_of(self, number: int) -> list[Weight]:
        return [self.source.reading.weights[name] for name in self._stored[number]]

    @contextmanager
    def store(self, weights: Iterable[Weight]) -> Generator[Store]:
        checkpoint = self.source.checkpoint
        with closing(checkpoint.origin.stream([extents_of(checkpoint, weights)], self.scratch)) as stores:
            yield next(stores)

    def read(self, store: Store, weights: Iterable[Weight]) -> dict[str, Tensor]:
        return {weight.name: _read(store, weight).to(self.device) for weight in weights}

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """From tensors under their stored names, by transformers' own conversions. A parameter comes whole."""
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
        absent = [name for name, held in module.named_parameters(self.name_of(module)) if hasattr(held, "released")]
        if absent:
            raise misloaded(self.source.checkpoint, absent, "missing or misshapen")

    def release(self, module: Module) -> None:
        """Each parameter becomes one NaN in its full shape, so that the model still knows its device and dtype."""
        for each in module.modules():
            for name, held in list(each.named_parameters(recurse=False, remove_duplicate=False)):
                nothing = torch.full(
                    (), torch.nan if held.is_floating_point() else 0, dtype=held.dtype, device=self.device
                )
                setattr(each, name, Parameter(nothing.expand(held.shape), requires_grad=False))
                getattr(each, name).released = True

    def load_rest(self, with_head: bool) -> None:
        """What text passes through before and after the layers. The blocks of other towers are left out."""
        decoder, head = self.name_of(self.model.get_decoder()), self.model.get_output_embeddings()
        embedding, tied = self.model.get_input_embeddings(), self.model.all_tied_weights_keys
        spared = f"{self.name_of(head)}." if head and not with_head and not tied else "\0"
        weights = [
            self.source.reading.weights[name]
            for name in self._stored[None]
            if not (held := self.parameter_of[name]).startswith(spared)
            and (held.startswith(decoder) or not BLOCK.search(held))
        ]
        if head:
            self.release(head)
        with self.store(weights) as store:
            self.fill(self.read(store, weights))
        for pair in tied.items():  # either may be the one that is stored
            for target, origin in (pair, pair[::-1]):
                if hasattr(self.model.get_parameter(target), "released"):
                    parent, _, leaf = target.rpartition(".")
                    setattr(self.model.get_submodule(parent), leaf, self.model.get_parameter(origin))
        for module in (embedding, *([head] if head and with_head else ())):
            self.require(module)

    def load(self, number: int) -> None:
        with self.store(weights := self.weights_of(number)) as store:
            self.fill(self.read(store, weights))
        self.require(self.layers[number])

    @contextmanager
    def whole(self, resident: int) -> Generator[Any]:
        """The model, ready to run. So many layers stay in memory, and each of the others is read whenever it runs."""
        self.load_rest(with_head=True)
        with ExitStack() as stack:
            for number, layer in enumerate(self.layers):
                stack.callback(self.release, layer)
                stack.enter_context(layer.register_forward_hook(self._check_output))
                if number < resident:
                    self.load(number)
                    continue
                stack.enter_context(layer.register_forward_pre_hook(lambda *_, number=number: self.load(number)))
                stack.enter_context(layer.register_forward_hook(lambda layer, *_: self.release(layer)))
            yield self.model

    def _check_output(self, layer: Module, _: object, output: Any) -> None:
        require_finite(self.name_of(layer), "outputs", [hidden_of(output)])

    def calls(self, number: int, batches: Sequence[Tensor], carried: Sequence[Carried] | None) -> list[Call]:
        """The model runs up to this layer, while those before it only hand over what the last of them left."""
        found: list[Call] = []

        def reached(before: Carried | None, *args: Any, **kwargs: Any) -> None:
            for key, held in before.shared.items() if before else ():
                if isinstance(kwargs.get(key), MutableMapping):
                    kwargs[key].update(held)
            found.append(Call(args[0] if args else kwargs.pop("hidden_states"), args[1:], kwargs))
            raise Stop

        for place, ids in enumerate(batches):
            before = carried[place] if carried else None
            with ExitStack() as stack, suppress(Stop):
                for other, layer in enumerate(self.layers):
                    hand_over = partial(lambda before, *_, **__: before.output, before)
                    stack.enter_context(replaced(layer, hand_over if other < number else partial(reached, before)))
                self.model(input_ids=ids.to(self.device), use_cache=False)
        return found


@contextmanager
def replaced(layer: Module, forward: Callable[..., Any]) -> Generator[None]:
    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del vars(layer)["forward"]


def _running_dtype(source: StoredModel, device: torch.device) -> torch.dtype:
    """BF16 for a BF16 model, where that is quick. FP16 is slow on a CPU, and overflows."""
    is_quick = device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_quick and source.model_format().name == "bfloat16" else torch.float32


def _read(store: Store, weight: Weight) -> Tensor:
    from safetensors.torch import _getdtype

    if weight.scheme is None and weight.update is None:
        raw = torch.empty(weight.nbytes, dtype=torch.uint8)
        store.read(weight.data.tensor.name, 0, raw.numpy())
        return raw.view(_getdtype(weight.data.tensor.dtype)).view(weight.shape)
    from qconvert.backends.cpu.backend import CpuBackend

    cpu, decoded = CpuBackend(), torch.empty(weight.geometry)
    for span in tiles.spans(weight, cpu.tile_values):
        tile = tiles.read_tile(cpu, store, weight, span)
        decoded.numpy()[span.matrix, span.start : span.stop] = numpy_decoding.to_float32(cpu, tile)
    return (decoded.mT if weight.transposed else decoded).reshape(weight.shape)
