"""Having a language model write its own text. Each step reads every weight, so only a model that is small can."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from qconvert.engines.transformers.runner import memory_for
from qconvert.errors import InputError
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.model_device import seeded

MAX_SAMPLES_AT_ONCE = 256
# On a CPU, a larger model is read again for each token that it samples.
RESIDENT_BYTES = 1 << 30
# If more than this must be read again for each token, sampling would take many hours.
REREAD_BYTES = 32 << 30
# The room for the keys and values of the sequences that are sampled side by side.
CPU_CACHE_BYTES = 1 << 30
GPU_CACHE_BYTES = 8 << 30
# A sample starts with a token from the first quarter of the vocabulary, since late ones are special, unused or rare.
_COMMON_TOKENS_DIVISOR = 4


def sample(
    model: LayeredModel,
    opening: list[int],
    tokens: int,
    length: int,
    seed: int,
    count_sampled: Callable[[int], None] | None,
) -> list[Tensor]:
    """Draws sequences of `length`, and `tokens` in all, from the model's distribution, each after one random token."""
    from transformers import GenerationConfig

    if not can_sample(model):
        raise InputError(
            f"{model.source.checkpoint.label} is too large to sample its own text here, since every token would read "
            "it again. Give --text, with text like that which it will be used on."
        )
    sequence_count = -(-tokens // length)
    common_tokens = max(model.model.config.get_text_config().vocab_size // _COMMON_TOKENS_DIVISOR, 1)
    # The checkpoint's own settings would narrow the distribution, and stop at the end of a document.
    model.model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length)

    processors = [_step_counter(tokens, count_sampled)]
    drawn: list[Tensor] = []
    with model.runnable(_resident_layers(model)), seeded(seed, model.device):
        first_tokens = torch.randint(common_tokens, (sequence_count,))
        for batch in torch.split(first_tokens, _samples_at_once(model, length)):
            prompts = torch.tensor([[*opening, first] for first in batch.tolist()], device=model.device)
            samples = model.model.generate(
                prompts, attention_mask=torch.ones_like(prompts), logits_processor=processors
            )
            drawn.extend(samples.cpu())
    return list(torch.split(torch.cat(drawn)[:tokens], length))


def is_small(model: LayeredModel) -> bool:
    """Whether the model's layers stay in memory on any machine, so that sampling costs little more than a run."""
    return sum(map(_parameter_bytes, model.layers)) <= RESIDENT_BYTES


def can_sample(model: LayeredModel) -> bool:
    """Whether little enough would be read again for each token. A layer from the Hub would be downloaded again."""
    reread_bytes = sum(map(_parameter_bytes, model.layers[_resident_layers(model) :]))
    return reread_bytes <= (REREAD_BYTES if model.source.checkpoint.origin.is_local else 0)


def _resident_layers(model: LayeredModel) -> int:
    """Returns how many layers stay in memory while the model samples."""
    if is_small(model):
        return len(model.layers)
    is_cpu = model.device.type == "cpu"
    if is_cpu and model.source.checkpoint.origin.is_local:
        return 0
    room = memory_for(str(model.device))["cpu" if is_cpu else model.device.index] // 2
    layer_sizes = [_parameter_bytes(layer) for layer in model.layers]
    return len(layer_sizes) if sum(layer_sizes) <= room else room // max(layer_sizes)


def _step_counter(tokens: int, count_sampled: Callable[[int], None] | None) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a logits processor that changes nothing, and counts each step's tokens up to `tokens` in all."""
    tokens_left = tokens

    def count_step(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal tokens_left
        count = min(len(ids), tokens_left)
        tokens_left -= count
        if count_sampled:
            count_sampled(count)
        return scores

    return count_step


def _parameter_bytes(module: Module) -> int:
    return sum(parameter.numel() * parameter.itemsize for parameter in module.parameters())


def _samples_at_once(model: LayeredModel, length: int) -> int:
    """Returns how many sequences of this length are sampled side by side.

    It goes by a fixed amount of memory and not by what is free, since the draws depend on how many are made at once.
    """
    config = model.model.config.get_text_config()
    key_width = model.model.get_input_embeddings().weight.shape[1]
    if hasattr(config, "num_key_value_heads"):
        key_heads = config.num_key_value_heads or 1
        query_heads = getattr(config, "num_attention_heads", None) or 1
        key_width *= key_heads / query_heads
    # Roughly, for the keys and the values of one sequence.
    sequence_bytes = 2 * len(model.layers) * length * key_width * model.dtype.itemsize
    room = CPU_CACHE_BYTES if model.device.type == "cpu" else GPU_CACHE_BYTES
    fitting = max(int(room // sequence_bytes), 1)
    return min(fitting, MAX_SAMPLES_AT_ONCE)
