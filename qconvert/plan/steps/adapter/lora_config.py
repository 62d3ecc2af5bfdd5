"""PEFT's LoRA adapters: what their config asks for, and what each of their tensors is."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from qconvert.errors import InputError
from qconvert.inputs.adapter_folder import CONFIG, WEIGHTS, Adapter
from qconvert.io.header import Tensor
from qconvert.layouts.common.expressions import Pattern
from qconvert.layouts.common.reader_and_writer import FLOATS
from qconvert.weights.adapter_terms import TokenRows

FRONT = "base_model.model."
WITH_PEFT = "Merge it with PEFT's merge_and_unload, and convert the result"
SAVE_AGAIN = "Save it again with PEFT"
_FLAGS = ("use_rslora", "use_dora", "fan_in_fan_out", "lora_bias")
# Any other setting that is on is refused, so that a later version's variant is not merged as plain LoRA.
_KNOWN_SETTINGS = {
    *_FLAGS,
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "init_lora_weights", "modules_to_save"),
    *("target_parameters", "trainable_token_indices", "layer_replication", "task_type", "auto_mapping"),
    # The tensors show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    # These matter only in training.
    *("base_model_name_or_path", "revision", "inference_mode", "peft_version", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("loftq_config", "velora_config", "monteclora_config", "unsloth_fixed"),
}
# The others change the base model's weights too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_INPUT_DEPENDENT = ("alora_invocation_tokens", "arrow_config")
_LORA_PART = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|B\.bias|magnitude_vector)(?:\.weight)?")
_TRAINING_STATE = re.compile(r"\.(?:lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)\b")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPER = re.compile(r"\.(?:base_layer|token_adapter|modules_to_save|original_module)(?=\.|$)")
# A pattern that only spells a name, or the end of one.
_SPELLED_NAME = re.compile(r"(\^|\.\*\\\.)?([\w.]+|(?:\w|\\\.)+)\$?")


@dataclass(frozen=True)
class Lora:
    """The factors for one module, or for one parameter of a module."""

    module: str
    depth: int  # of several that wrap one module, the first has the most around it
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    magnitude: Tensor | None  # DoRA's, one for each output
    bias: Tensor | None
    is_embedding: bool


@dataclass
class Contents:
    """An adapter's tensors, by transformers' names for the modules and parameters that they change."""

    loras: list[Lora] = field(default_factory=list)
    copies: dict[str, Tensor] = field(default_factory=dict)  # of `modules_to_save`, which are tied to nothing
    originals: dict[str, Tensor] = field(default_factory=dict)  # the model's own parameters, which keep their ties
    token_rows: dict[str, TokenRows] = field(default_factory=dict)


def read_lora(adapter: Adapter) -> Contents:
    _refuse_variants(adapter)
    contents = Contents()
    parts = defaultdict[str, dict[str, Tensor]](dict)
    saved_modules = set(names_in(adapter, "modules_to_save"))
    for key, tensor in adapter.tensors.items():
        name = key.removeprefix(FRONT)
        plain = _WRAPPER.sub("", name)
        part = _LORA_PART.fullmatch(name)
        if _TRAINING_STATE.search(name) or (part and ".original_module" in name):
            continue
        if (part or name.endswith(_TOKEN_ROWS)) and tensor.dtype not in FLOATS:
            raise InputError(f"{adapter.label} holds {key} as {tensor.dtype}, where a float is needed.")
        if part:
            parts[part[1]][part[2]] = tensor
        elif name.endswith(_TOKEN_ROWS):
            module = plain.rpartition(".")[0]
            contents.token_rows[f"{module}.weight"] = _token_rows(adapter, module, tensor)
        elif ".lora_" in name or ".trainable_tokens" in name:
            raise InputError(
                f"{adapter.label} holds {key}, a kind of tensor that qconvert does not merge. {WITH_PEFT}."
            )
        elif (".original_module." not in name and _lies_in(plain, saved_modules)) or ".modules_to_save." in name:
            contents.copies[plain] = tensor
        else:
            contents.originals[plain] = tensor
    if not parts:
        raise InputError(f"{adapter.label} has no LoRA weights in its {WEIGHTS}. {SAVE_AGAIN}.")
    if adapter.config.get("trainable_token_indices") and not contents.token_rows:
        raise InputError(f"{adapter.label} lacks the rows of its trainable_token_indices. {SAVE_AGAIN}.")
    contents.loras = [_lora(adapter, wrapped, own) for wrapped, own in parts.items()]
    return contents


def endings(name: str) -> Iterator[str]:
    """`a.b.c`, `b.c` and `c`, which are the ways in which a config may name `a.b.c`."""
    while name:
        yield name
        name = name.partition(".")[2]


def names_in(adapter: Adapter, key: str) -> list[str]:
    names = adapter.config.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise malformed(adapter, key, names)
    return names


def malformed(adapter: Adapter, key: str, value: object) -> InputError:
    return InputError(f"{adapter.label}: {key} in {CONFIG} is {value!r:.60}, which is the wrong kind of value.")


def _lies_in(name: str, modules: set[str]) -> bool:
    while name := name.rpartition(".")[0]:
        if not modules.isdisjoint(endings(name)):
            return True
    return False


def _refuse_variants(adapter: Adapter) -> None:
    config = adapter.config
    unmerged = "It has no merged form, so convert the base alone and serve the adapter beside it"
    if not config.get("peft_type"):
        raise InputError(f"{adapter.label} has no peft_type in its {CONFIG}. {SAVE_AGAIN}.")
    kind = str(config["peft_type"]).upper()
    if kind != "LORA":
        mend = unmerged if re.search("PROMPT|TUNING|XLORA|CPT", kind) and kind != "LN_TUNING" else WITH_PEFT
        raise InputError(f"{adapter.label} is of the type {kind:.60}, and qconvert merges only LORA. {mend}.")
    start = config.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
        raise InputError(
            f"{adapter.label} sets init_lora_weights to {start!r:.60}, which changes the base model too. {WITH_PEFT}, "
            "or have PEFT save it as plain LoRA with path_initial_model_for_weight_conversion."
        )
    for key, value in config.items():
        if value and key not in _KNOWN_SETTINGS:
            mend = unmerged if key in _INPUT_DEPENDENT else WITH_PEFT
            raise InputError(f"{adapter.label} sets {key:.60} to {value!r:.60}, which qconvert does not merge. {mend}.")
    for key in _FLAGS:
        if config.get(key) not in (True, False, None):
            raise malformed(adapter, key, config[key])


def _token_rows(adapter: Adapter, module: str, values: Tensor) -> TokenRows:
    stated = adapter.config.get("trainable_token_indices")
    tokens = stated
    if isinstance(stated, dict) and stated:
        # A module that is tied to a listed one has its tokens.
        keys = [ending for ending in endings(module) if ending in stated] or list(stated)
        tokens = stated[keys[0]]
    if not isinstance(tokens, list) or not all(type(token) is int and token >= 0 for token in tokens):
        raise malformed(adapter, "trainable_token_indices", stated)
    if len(values.shape) != 2 or values.shape[0] != len(tokens):
        raise InputError(
            f"{adapter.label}: {CONFIG} lists {len(tokens):,} trainable tokens for {module}, but their rows are "
            f"{list(values.shape)}."
        )
    return TokenRows(values, tuple(tokens))


def _lora(adapter: Adapter, wrapped: str, parts: Mapping[str, Tensor]) -> Lora:
    module = _WRAPPER.sub("", wrapped)
    is_embedding = any(part.startswith("embedding") for part in parts)
    needed = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
    if adapter.config.get("use_dora"):
        needed.append("magnitude_vector")
    if adapter.config.get("lora_bias"):
        needed.append("B.bias")
    for part in sorted(set(needed) ^ parts.keys()):
        problem = f"lacks lora_{part} of {module}" if part in needed else f"has a stray lora_{part} of {module}"
        raise InputError(f"{adapter.label} {problem}. {SAVE_AGAIN}.")
    depth = wrapped.rpartition(module.rpartition(".")[2])[2].count(".base_layer")
    a, b = parts[needed[0]], parts[needed[1]]
    return Lora(module, depth, a, b, parts.get("magnitude_vector"), parts.get("B.bias"), is_embedding)


class Setting:
    """A number, and patterns that give some modules another. The first that matches the end of a name counts."""

    def __init__(self, adapter: Adapter, key: str, patterns_key: str) -> None:
        self.usual: Any = adapter.config.get(key, 8)
        patterns = adapter.config.get(patterns_key) or {}
        if not isinstance(patterns, Mapping):
            raise malformed(adapter, patterns_key, patterns)
        for name, value in ((key, self.usual), *((patterns_key, each) for each in patterns.values())):
            if type(value) not in (int, float) or not -1e30 < value < 1e30:
                raise malformed(adapter, name, value)
        self.values = list(patterns.values())
        # A config may have a pattern for every module, so those that only spell a name are looked up, not tried.
        self.spelled = defaultdict[str, list[tuple[int, str, str]]](list)
        self.others = list[tuple[int, Pattern]]()
        for place, text in enumerate(patterns):
            if found := _SPELLED_NAME.fullmatch(text):
                self.spelled[_dotted(found[2])].append((place, found[1], found[2]))
            else:
                self.others.append((place, Pattern(rf"^(.*\.)?({text})$")))

    def of(self, name: str) -> float:
        first = min(self._spelled_places(name), default=len(self.values))
        for place, pattern in self.others:
            if place < first and pattern.search(name):
                first = place
                break
        return float(self.values[first] if first < len(self.values) else self.usual)

    def _spelled_places(self, name: str) -> Iterator[int]:
        for ending in endings(name):
            for place, front, text in self.spelled.get(_dotted(ending), ()):
                starts_right = not front or (front == "^") == (ending == name)
                if starts_right and (text.replace("\\", "") == ending or re.fullmatch(text, ending)):
                    yield place


def _dotted(text: str) -> str:
    """Equal for a name and any pattern that spells it, in which a dot also stands for an underscore."""
    return text.replace("\\", "").replace("_", ".")
