"""Making a transformers model from a checkpoint: whole with its weights, or as an empty architecture.

`verify --run transformers` has a loader of its own in `engines/transformers/runner.py`, since it runs in another
Python that need not have qconvert. The choice of a class and of memory limits is shared with it.
"""

import gc
import re
import weakref
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import torch

from qconvert.checkpoint.contents import Checkpoint
from qconvert.engines.transformers.runner import memory_for, model_class
from qconvert.errors import InputError
from qconvert.inference.model_device import choose_model_device
from qconvert.inference.pretrained import pretrained, without_weights
from qconvert.inference.transformers_guard import misloaded, using_transformers
from qconvert.inference.wide_products import WideProducts
from qconvert.io.json_documents import Json

# The packages that the extra `eval` installs.
EVAL_PACKAGES = ("transformers", "accelerate", "compressed_tensors")
# For a model whose layers' inputs are to be watched: only the eager experts multiply by one expert's matrix at a time.
_WATCHABLE_EXPERTS = {"experts_implementation": "eager"}
_TASK_HEAD = re.compile("For(?:Sequence|Token)Classification|ForQuestionAnswering")


@dataclass
class LoadedModel:
    """A model with its weights. `model` is dropped when its `with` block ends, so that the next one has the memory."""

    model: Any
    unexpected: frozenset[str]  # tensors in the files that the model has no place for
    is_decoder: bool  # it is a decoder-only language model


def require_extra(feature: str) -> None:
    """Raises, naming the command or flag that needs them, if the packages that run a model are not installed."""
    for package in EVAL_PACKAGES:
        if find_spec(package) is None:
            raise InputError(
                f"{feature} needs {package}, of the extra qconvert[eval]: pip install '.[eval]' in the checkout."
            )


@contextmanager
def load_model(
    checkpoint: Checkpoint,
    device: str,
    threads: int | None,
    trust_remote_code: bool,
    *,
    any_kind: bool = False,
    watchable: bool = False,
) -> Generator[LoadedModel]:
    """Yields the model in its own dtype. Layers that do not fit in memory are read from disk as they are needed.

    Without `any_kind`, only a decoder-only language model is accepted. `watchable` is for `recording.py`.
    """
    arguments = pretrained(checkpoint, trust_remote_code)
    machine = choose_model_device(device, threads)
    with using_transformers(checkpoint, threads), ExitStack() as stack:
        settings: Json = {
            "max_memory": memory_for(machine.name),
            "offload_folder": stack.enter_context(TemporaryDirectory(prefix="qconvert-offload-")),
        }
        if watchable:
            settings |= _WATCHABLE_EXPERTS
        loaded = _read(checkpoint, arguments, any_kind, settings)
        try:
            with torch.no_grad(), WideProducts():
                yield loaded
        finally:
            _drop(loaded, machine.name)


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Returns a decoder-only model's unquantized architecture, with parameters that hold no memory."""
    from accelerate import init_empty_weights
    from transformers import AutoConfig

    with without_weights(checkpoint, trust_remote_code) as arguments:
        config = AutoConfig.from_pretrained(**arguments)
        # Our own readers decode a quantized source, so transformers need not know that it is one.
        vars(config).pop("quantization_config", None)
        vars(config.get_text_config()).pop("quantization_config", None)
        with init_empty_weights(include_buffers=False):
            auto_class = _require_decoder_class(checkpoint, config)
            return auto_class.from_config(
                config, dtype=dtype, trust_remote_code=bool(trust_remote_code), **_WATCHABLE_EXPERTS
            )


def _read(checkpoint: Checkpoint, arguments: Json, any_kind: bool, settings: Json) -> LoadedModel:
    """Calls `from_pretrained` of the right class. Raises if the files lack a tensor that the model needs."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(**arguments)
    is_decoder = not any_kind or _is_language_model(config)
    loader = _require_decoder_class(checkpoint, config) if is_decoder else model_class(config)
    model, loading_info = loader.from_pretrained(
        **arguments, **settings, dtype="auto", device_map="auto", output_loading_info=True
    )
    if loading_info["missing_keys"]:
        raise misloaded(checkpoint, list(loading_info["missing_keys"]), "missing")
    return LoadedModel(model, frozenset(loading_info["unexpected_keys"]), is_decoder)


def _drop(loaded: LoadedModel, device: str) -> None:
    """Frees a model's memory now."""
    remains = weakref.ref(loaded.model)
    loaded.model = None
    if remains() is not None:  # hooks tie a model into cycles
        gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()


def _is_language_model(config: Any) -> bool:
    """Whether the config is of a decoder that predicts tokens. One with a classifier's head does not."""
    has_task_head = any(_TASK_HEAD.search(name) for name in config.architectures or ())
    return not has_task_head and _decoder_class(config) is not None


def _require_decoder_class(checkpoint: Checkpoint, config: Any) -> Any:
    auto_class = _decoder_class(config)
    if auto_class is None:
        raise InputError(f"{checkpoint.label} is not a decoder-only language model, and only those can be run on text.")
    return auto_class


def _decoder_class(config: Any) -> Any:
    """Returns the auto class that builds a decoder-only language model from this config, or None if there is none."""
    import transformers

    config_class = type(config)
    is_encoder = config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder:
        return None
    if config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    has_own_decoder = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if has_own_decoder or config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return None


def input_device(model: Any) -> torch.device:
    """Returns where a model's inputs go. An offloaded model takes them on the CPU, and moves them itself."""
    return torch.device("cpu" if model.device.type == "meta" else model.device)
