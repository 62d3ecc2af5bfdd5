"""The tokens of GPTQ's pass, in batches. The last batch is held out."""

from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor

from qconvert.engines.transformers.runner import memory_for
from qconvert.errors import InputError
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.tokens import WINDOW, sample, windows
from qconvert.plan.request import Dataset

LENGTH = 256  # of a sample
BATCH_TOKENS = 2048
HELD_OUT = 16  # one sequence in so many
RESIDENT_BYTES = 1 << 30  # on a CPU, a larger model is read again for each token that it samples
REREAD_BYTES = 32 << 30  # past this much for each token, sampling would take many hours
CACHE_BYTES = 1 << 30  # of keys and values, on a CPU


def batches_for(
    model: LayeredModel,
    asked: Dataset,
    encoded: tuple[list[int], list[int]],
    work: int,
    advance: Callable[[int], None],
) -> list[Tensor]:
    """`encoded` is what `encode_to_fit` gave. Sampling counts for `work` in all."""
    opening, body = encoded
    count = min(len(body) or asked.tokens, asked.tokens)
    short = max(count // 4, len(opening) + 2)  # so that even a few tokens leave some to hold out
    if body:
        sequences = windows(model.model, opening, body, asked.tokens, min(WINDOW, short))
    else:
        sequences = _sample(model, opening, asked, min(LENGTH, short), work, advance)
    return batched(sequences)


def batched(sequences: list[Tensor]) -> list[Tensor]:
    held = min(max(len(sequences) // HELD_OUT, 1), max(BATCH_TOKENS // len(sequences[0]), 1))
    runs = (list(alike) for _, alike in groupby(sequences[held:], len))  # only the last may be shorter
    fitted = [batch for run in runs for batch in torch.stack(run).split(max(BATCH_TOKENS // len(run[0]), 1))]
    return [*fitted, torch.stack(sequences[:held])]


def _sample(
    model: LayeredModel, opening: list[int], asked: Dataset, length: int, work: int, advance: Callable[[int], None]
) -> list[Tensor]:
    sizes = [sum(each.numel() * each.itemsize for each in layer.parameters()) for layer in model.layers]
    checkpoint, is_cpu = model.source.checkpoint, model.device.type == "cpu"
    free = memory_for(str(model.device))["cpu" if is_cpu else model.device.index]
    room = RESIDENT_BYTES if is_cpu and checkpoint.origin.is_local else free // 2
    resident = len(sizes) if sum(sizes) <= room else 0 if is_cpu else room // max(sizes)
    if sum(sizes[resident:]) > REREAD_BYTES * checkpoint.origin.is_local:
        raise InputError(
            f"{checkpoint.label} is too large to sample its own text here, since every token would read it again. "
            "Give --text, with text like that which it will be used on."
        )
    config = model.model.config.get_text_config()
    shared = (getattr(config, "num_key_value_heads", None) or 1) / (getattr(config, "num_attention_heads", None) or 1)
    width = model.model.get_input_embeddings().weight.shape[1] * (
        shared if hasattr(config, "num_key_value_heads") else 1
    )
    cache = 2 * len(sizes) * length * width * model.dtype.itemsize  # of one sequence, roughly
    # Not by the memory that is free, since the draws depend on how many are made at once.
    at_once, drawn = max(int(CACHE_BYTES * (1 if is_cpu else 8) // cache), 1), 0

    def count(tokens: int) -> None:
        nonlocal drawn
        advance(work * (drawn + tokens) // asked.tokens - work * drawn // asked.tokens)
        drawn += tokens

    with model.whole(resident) as whole:
        sequences = sample(whole, opening, asked.tokens, asked.seed, count, (min(at_once, 256), length))
    count(asked.tokens - drawn)
    return sequences
