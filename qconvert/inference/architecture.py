"""Building a checkpoint's architecture in transformers: unquantized, and with no weights in memory.

`verify --run transformers` has a loader of its own in `engines/transformers/runner.py`, since it runs in another
Python that need not have qconvert. The choice of a class is shared with it.
"""

import re
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from qconvert.checkpoint.contents import Checkpoint
from qconvert.engines.transformers.runner import model_class
from qconvert.errors import InputError
from qconvert.inference.pretrained import without_weights

# The packages that the extra `eval` installs, and that running a model takes.
EVAL_PACKAGES = ("transformers", "accelerate", "greenlet")
_TASK_HEAD = re.compile("For(?:Sequence|Token)Classification|ForQuestionAnswering")


class EmptyModel(NamedTuple):
    """A model of transformers', whose parameters hold no memory."""

    model: Any
    is_decoder: bool  # it is a decoder-only language model


def require_extra(feature: str) -> None:
    """Raises, naming the command or flag that needs them, if the packages that run a model are not installed."""
    for package in EVAL_PACKAGES:
        if find_spec(package) is None:
            raise InputError(
                f"{feature} needs {package}, of the extra qconvert[eval]: pip install '.[eval]' in the checkout."
            )


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype, trust_remote_code: bool, any_kind: bool) -> EmptyModel:
    """Builds the architecture. Without `any_kind`, only a decoder-only language model is accepted."""
    from accelerate import init_empty_weights
    from transformers import AutoConfig

    with without_weights(checkpoint, trust_remote_code) as arguments:
        config = AutoConfig.from_pretrained(**arguments)
        # Our own readers decode the weights, so transformers need not know that they are quantized.
        vars(config).pop("quantization_config", None)
        vars(config.get_text_config()).pop("quantization_config", None)
        is_decoder = not any_kind or _is_language_model(config)
        builder = _require_decoder_class(checkpoint, config) if is_decoder else model_class(config)
        # Only the eager experts multiply by one expert's matrix at a time, so that its inputs can be watched.
        settings = {"dtype": dtype, "experts_implementation": "eager"}
        with init_empty_weights(include_buffers=False):
            if hasattr(builder, "from_config"):  # an Auto class
                model = builder.from_config(config, trust_remote_code=bool(trust_remote_code), **settings)
            else:
                model = builder._from_config(config, **settings)
    return EmptyModel(model.eval(), is_decoder)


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
