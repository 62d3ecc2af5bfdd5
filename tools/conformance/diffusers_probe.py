"""Builds diffusers' denoisers small, and checks what it holds of an output."""

import inspect
import re

import diffusers
import torch

from qconvert.probe.loader import NotLoadedError
from tools.conformance.decoding import error_of
from tools.conformance.sources import LARGEST

SMALL = {"num_attention_heads": 2, "num_kv_heads": 2, "num_key_value_heads": 2, "layers_per_block": 1}
SMALL |= dict.fromkeys(("ffn_dim", "text_dim", "text_embed_dim", "joint_attention_dim", "caption_channels"), 256)
SMALL |= dict.fromkeys(("dim", "hidden_size", "model_dim", "ff_dim", "intermediate_size", "ffn_hidden_size"), 256)
SMALL |= {"n_heads": 2, "n_kv_heads": 2, "num_heads": 2, "audio_num_attention_heads": 2}
DEPTH = re.compile(r"num_\w*(?:layers|blocks)|n_\w*layers|depth\w*")


def denoiser_classes():
    names = (name for name in dir(diffusers) if re.search(r"(?:Transformer|UNet|DiT)\w*Model$", name))
    return [name for name in names if not re.search("Flax|Control|Auto", name)]


def small_denoiser(name):
    kind = getattr(diffusers, name)
    defaults = {key: each.default for key, each in inspect.signature(kind.__init__).parameters.items()}
    numbers = {key: value for key, value in defaults.items() if type(value) is int}
    settings = {key: min(value, 2) for key, value in numbers.items() if DEPTH.fullmatch(key)}
    settings |= {key: SMALL[key] for key in numbers.keys() & SMALL.keys()}
    if isinstance(widths := defaults.get("block_out_channels"), tuple):
        settings["block_out_channels"] = (128,) * len(widths)
    with torch.device("meta"):
        if (size := kind(**settings).num_parameters()) > 8 * LARGEST:
            raise ValueError(f"It has {size:,} parameters.")
    torch.manual_seed(0)
    return kind(**settings).to(torch.bfloat16)


def check_weights(name, source, output, limit):
    kind = getattr(diffusers, name)
    model, found = kind.from_pretrained(output, dtype=torch.bfloat16, output_loading_info=True)
    if astray := [*found["missing_keys"], *found["unexpected_keys"]]:
        raise NotLoadedError(f"{min(astray)} is missing or left over")
    held = model.state_dict()
    for key, expected in kind.from_pretrained(source, dtype=torch.bfloat16).state_dict().items():
        if not hasattr(held[key], "qdata"):
            is_same = torch.allclose(held[key].float(), expected.float(), rtol=0.01, equal_nan=True)
        elif type(owner := model.get_submodule(key.removesuffix(".weight"))).forward is not torch.nn.Linear.forward:
            raise NotLoadedError(f"{key} is no linear layer's, but a {type(owner).__name__}'s")
        else:
            is_same = error_of(held[key].dequantize(), expected) <= limit
        if not is_same:
            raise NotLoadedError(f"{key} holds other values than the source's")
