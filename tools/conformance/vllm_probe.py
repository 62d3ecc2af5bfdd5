"""Loads checkpoints with vLLM's own loader. It runs in vLLM's venv, and imports nothing of qconvert's."""

import contextlib
import re
import traceback
from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from tools.conformance.decoding import NotLoadedError, cropped, decode, error_of
from tools.conformance.pretend_gpu import NoKernels, join_group

AS_IMPORTED = {}
POISON = 0xFF  # NaN in every float format
HAS_DEFAULT = re.compile(r"\.(?:q|k|v|prob)_(?:scale|zero_point)$|input_scale_ub$|g_idx\w*$")
CACHE_SCALE = re.compile(r"\.[kv]_scale$")
INPUT_SCALE = re.compile(r"input(?:_global)?_scale$")
QUANTIZED_PART = re.compile(r"scale|packed|zero_point")
# Post-processing that stops here has met the pretence's limit, not a fault of the checkpoint.
NEEDS_GPU = re.compile(
    r"Could not run|exchangeDevice|driver|forked subprocess|cuda device|CUDA tensor|== .cuda|is_cuda", re.I
)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class Flow(TorchDispatchMode):
    """Follows each of a checkpoint's tensors to the storages that its values reach, in order."""

    def __init__(self, weights):
        super().__init__()
        self.origins = defaultdict(dict, {_address(tensor): {name: None} for name, tensor in weights})
        self.weights, self.read, self.alive = dict(weights), set(), []

    @property
    def unread(self):
        return self.weights.keys() - self.read

    def reaching(self, parameter):
        return list(self.origins[_address(parameter)])

    def __torch_dispatch__(self, operator, kinds, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if not operator.is_view:
            inputs = (each for held in arguments for each in (held if isinstance(held, list | tuple) else [held]))
            names = {name: None for each in inputs if torch.is_tensor(each) for name in self.origins[_address(each)]}
            self.read.update(names)
            if names and torch.is_tensor(result) and result.numel():
                self.origins[_address(result)].update(names)
                self.alive.append(result)  # so that no later tensor gets its address
        return result


def _forget_earlier_builds(base=torch.nn.Module):
    """Building a model edits its classes' tables of fused layers. A server builds only once, so each build must too."""
    for kind in base.__subclasses__():
        if isinstance(table := vars(kind).get("packed_modules_mapping"), dict):
            first = AS_IMPORTED.setdefault(kind, dict(table))
            table.clear()
            table.update(first)
        _forget_earlier_builds(kind)


@contextlib.contextmanager
def configured(folder, ranks=1, **settings):
    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
        max_num_batched_tokens=4096,
        max_num_seqs=4,
        tensor_parallel_size=ranks,
        **settings,
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
        join_group(ranks)
        get_model_architecture(config.model_config)
        _forget_earlier_builds()
        yield config


def load(config):
    """The model with its weights loaded, and where each tensor went."""
    loader = get_model_loader(config.load_config)
    model = loader.create_model(config, config.model_config)
    for name, parameter in model.named_parameters():
        if not HAS_DEFAULT.search(name):
            parameter.untyped_storage().fill_(POISON)
    weights = [(name, tensor.clone()) for name, tensor in loader.get_all_weights(config.model_config, model)]
    with Flow(weights) as flow:
        model.load_weights(iter(weights))
    return model, flow


def _finish(config, model):
    try:
        with NoKernels():
            process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    except Exception as error:
        if not NEEDS_GPU.search(str(error) or traceback.extract_tb(error.__traceback__)[-1].line):
            raise
        print("Post-processing stopped for want of a GPU:", str(error)[:100], flush=True)


def _require_cache_scales(model, flow):
    """A layer that gets none uses 1.0, even where it reads another layer's cache."""
    for name, parameter in model.named_parameters():
        if CACHE_SCALE.search(name) and not flow.reaching(parameter):
            raise NotLoadedError(f"{name} is left unfilled")


class Control:
    """The unquantized source as vLLM holds it."""

    def __init__(self, folder, ranks):
        self.ranks = ranks
        with configured(folder, ranks) as config:
            model, flow = load(config)
            self.parameters = {name: parameter.data.clone() for name, parameter in model.named_parameters()}
            self.unread = flow.unread
            for name, parameter in model.named_parameters():
                if name.endswith("weight") and parameter.ndim > 1 and not flow.reaching(parameter):
                    raise NotLoadedError(f"{name} is left unfilled")
            _finish(config, model)

    def check(self, folder, limit, static):
        """Raises unless vLLM holds the source's weights, to within the relative error `limit`."""
        with configured(folder, self.ranks) as config:
            model, flow = load(config)
            held = {name: parameter.data for name, parameter in model.named_parameters()}
            unbuilt = {name.removesuffix(".weight") for name in self.unread}
            for name in sorted(flow.unread - self.unread):
                if QUANTIZED_PART.search(name) and name.rpartition(".")[0] not in unbuilt:
                    raise NotLoadedError(f"{name} is not read")
            for name, parameter in model.named_parameters():
                is_needed = parameter.numel() > 0 and not (HAS_DEFAULT.search(name) or name.endswith("weight_shape"))
                is_needed &= static or not INPUT_SCALE.search(name)  # weight-only kernels drop theirs
                if is_needed and name not in self.parameters and not flow.reaching(parameter):
                    raise NotLoadedError(f"{name} is left unfilled")
            if any(map(CACHE_SCALE.search, flow.weights)):
                _require_cache_scales(model, flow)
            for name, expected in self.parameters.items():
                self._compare(model, held, name, expected, limit)
            _finish(config, model)

    @staticmethod
    def _compare(model, held, name, expected, limit):
        if f"{name}_scale" in held or f"{name}_scale_inv" in held:
            layer = model.get_submodule(name.rpartition(".")[0])
            halves = name.endswith("w13_weight") and layer.moe_config.is_act_and_mul
            found = decode(held, name, getattr(layer, "output_partition_sizes", None) or 1 + halves, expected.shape[-1])
            if halves:  # each may be padded
                found, expected = (each.unflatten(-2, (2, -1)) for each in (found, expected))
            found, expected = cropped(found, expected.nan_to_num())
            # Rows and columns that only pad a layer have no scales.
            is_held = expected.any(-1, keepdim=True) & expected.any(-2, keepdim=True)
            error = error_of(found.where(is_held, 0), expected)
            if not error <= limit:
                raise NotLoadedError(f"{name} decodes to other values than the source's")
        elif name in held and not HAS_DEFAULT.search(name):
            found = held[name]
            if found.shape == expected.shape and torch.equal(
                found.flatten().view(torch.uint8), expected.flatten().view(torch.uint8)
            ):
                return
            # Some models decode a layer as they load it.
            if found.shape != expected.shape or found.ndim < 2 or not error_of(found, expected) <= limit:
                raise NotLoadedError(f"{name} holds other values than the source's")
