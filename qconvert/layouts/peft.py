"""PEFT's LoRA adapters: what their config asks for, and what each of their tensors is."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from qconvert.errors import InputError
from qconvert.layouts.base import FLOATS
from qconvert.layouts.expressions import Pattern
from qconvert.storage.adapter import CONFIG, WEIGHTS, Adapter
from qconvert.storage.header import Tensor

FRONT = "base_model.model."
# Any other setting that is on is refused, so that a later version's variant is not merged as plain LoRA.
_MERGED = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"}
_SHOWN_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_SHOWN_BY_TENSORS |= {"bias", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"}
_OF_TRAINING = {"auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"}
_OF_TRAINING |= {"lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "unsloth_fixed"}
# The others change the base model's weights too, as the adapter is loaded.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


class Lora(NamedTuple):
    """For one module."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    magnitude: Tensor | None  # DoRA's, one for each output
    scale: float
    is_embedding: bool


def read_lora(adapter: Adapter) -> tuple[dict[str, Lora], dict[str, Tensor]]:
    """Its pairs by module, and the parameters that it holds whole by name, both as transformers names them."""
    _refuse_variants(adapter)
    parts, whole = defaultdict[str, dict[str, Tensor]](dict), dict[str, Tensor]()
    for key, tensor in adapter.tensors.items():
        name = key.removeprefix(FRONT)
        if found := _PART.fullmatch(name):
            parts[found[1]][found[2]] = tensor
        elif ".lora_" in name or ".token_adapter." in name:
            raise InputError(f"{adapter.label} holds {key}, a kind of tensor that qconvert does not merge.")
        else:
            whole[name.replace(".base_layer.", ".").replace(".modules_to_save.", ".")] = tensor
        if found and tensor.dtype not in FLOATS:
            raise InputError(f"{adapter.label} holds {key} as {tensor.dtype}, where a float is needed.")
    if not parts:
        raise InputError(f"{adapter.label} has no LoRA weights in its {WEIGHTS}. Save it again with PEFT.")
    ranks, alphas = (_Setting(adapter, *keys) for keys in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")))
    return {module: _lora(adapter, module, own, ranks, alphas) for module, own in parts.items()}, whole


def _refuse_variants(adapter: Adapter) -> None:
    config, mend = adapter.config, "Merge it with PEFT, and convert the result"
    if str(kind := config.get("peft_type")).upper() != "LORA":
        raise InputError(f"{adapter.label} is of the type {kind!s:.60}, and qconvert merges only LORA. {mend}.")
    for key, value in config.items():
        is_plain = key == "init_lora_weights" and value in _PLAIN_STARTS
        if value and not is_plain and key not in _MERGED | _SHOWN_BY_TENSORS | _OF_TRAINING:
            raise InputError(f"{adapter.label} sets {key:.60} to {value!r:.60}, which qconvert does not merge. {mend}.")
    for key in ("use_rslora", "use_dora", "fan_in_fan_out"):
        if config.get(key) not in (True, False, None):
            raise _malformed(adapter, key, config[key])


def _malformed(adapter: Adapter, key: str, value: object) -> InputError:
    return InputError(f"{adapter.label}: {key} in {CONFIG} is {value!r:.60}, which is the wrong kind of value.")


class _Setting:
    """A number, and patterns that give some modules another. The first that matches the end of a name counts."""

    def __init__(self, adapter: Adapter, key: str, patterns_key: str) -> None:
        self.usual: Any = adapter.config.get(key, 8)
        if not isinstance(patterns := adapter.config.get(patterns_key) or {}, Mapping):
            raise _malformed(adapter, patterns_key, patterns)
        for name, value in ((key, self.usual), *((patterns_key, each) for each in patterns.values())):
            if type(value) not in (int, float) or not -1e30 < value < 1e30:
                raise _malformed(adapter, name, value)
        # Most are plain names, of which a config may have one for every module.
        self.patterns = [
            (
                re.compile(rf"(?:^|\.){text}$") if re.fullmatch(r"[\w.]+", text) else Pattern(rf"^(.*\.)?({text})$"),
                value,
            )
            for text, value in patterns.items()
        ]

    def of(self, module: str) -> float:
        return float(next((value for pattern, value in self.patterns if pattern.search(module)), self.usual))


def _lora(adapter: Adapter, module: str, parts: Mapping[str, Tensor], ranks: _Setting, alphas: _Setting) -> Lora:
    kind = "embedding_" * any(part.startswith("embedding") for part in parts)
    needed = [f"{kind}A", f"{kind}B", *["magnitude_vector"] * bool(adapter.config.get("use_dora"))]
    for part in set(needed) ^ parts.keys():
        problem = f"lacks lora_{part} of {module}" if part in needed else f"has a stray lora_{part} of {module}"
        raise InputError(f"{adapter.label} {problem}. Save it again with PEFT.")
    a, b, rank = parts[needed[0]], parts[needed[1]], ranks.of(module)
    if min(len(a.shape), len(b.shape)) < 2 or not a.shape[0] == math.prod(b.shape[1:]) == rank > 0:
        raise InputError(
            f"{adapter.label}: {CONFIG} gives {module} the rank {rank:g}, but its lora_A is {list(a.shape)} and its "
            f"lora_B {list(b.shape)}."
        )
    scale = alphas.of(module) / (math.sqrt(rank) if adapter.config.get("use_rslora") else rank)
    return Lora(a, b, parts.get("magnitude_vector"), scale, bool(kind))
