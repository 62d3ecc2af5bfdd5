"""What a config means to its loader: keys under their present names, and the values of those that it leaves out.

tools/tables/config_defaults.py writes the table. It has a row for each model type, and for each class of tokenizer,
processor and diffusers component.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from qconvert.checkpoint.contents import WEIGHTS_KEY
from qconvert.checkpoint.local_paths import public_config
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import ENCODING_KEYS
from qconvert.models.layer_table import rows_of

TABLE = Path(__file__).with_suffix(".tsv")
COMMON = "*"  # the row of what all model types share
UNKNOWN: Any = object()  # a value that the loader derives by a rule which the table lacks
Key = tuple[str, ...]

_STAMPS = {*ENCODING_KEYS, WEIGHTS_KEY, "dtype", "torch_dtype", "name_or_path"}
_STAMPS |= {"transformers_version", "diffusers_version", "unsloth_version"}
_WHOLE = ("id2label", "label2id")  # one setting each, however many entries they have
_ROPE = "rope_parameters"
_ROPE_KEYS = {"rope_scaling": [_ROPE]} | {key: [f"{_ROPE}.{key}"] for key in ("rope_theta", "partial_rotary_factor")}
_ROPE_TYPES = {"mrope": "default", "su": "longrope"}  # Qwen2-VL and Phi-3 rename theirs as they load
_MOST_LAYERS = 10_000


@dataclass(frozen=True)
class Defaults:
    """A row of the table. Its keys are dotted."""

    values: Json = field(default_factory=dict)
    older: Json = field(default_factory=dict)  # those of transformers 4, where they differ
    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    derived: Mapping[str, Json] = field(default_factory=dict)  # the rule that gives a key from others
    filled: Sequence[str] = ()  # null means the same as leaving it out
    forced: Mapping[str, Sequence[str]] = field(default_factory=dict)  # reset on loading, unless one of these is set
    consumed: Sequence[str] = ()  # read, and not written again
    parts: Mapping[str, str] = field(default_factory=dict)  # the model type of each nested config
    fixed: Sequence[str] = ()  # parts that have that type, whatever they say


@cache
def defaults_of(name: str) -> Defaults:
    return Defaults(**json.loads(rows_of(TABLE).get(name, "{}")))


def leaves(level: Json, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every setting but those of quantization, dtype and version, and a library's private notes.

    A local path counts only as far as a release keeps it.
    """
    if not prefix:
        level = public_config({key: value for key, value in level.items() if key not in _STAMPS})
    for key, value in level.items():
        if key in _STAMPS or (key.startswith("_") and key != "_class_name"):
            continue
        if isinstance(value, dict) and key not in _WHOLE and "__float__" not in value:
            yield from leaves(value, (*prefix, key))
        else:
            yield (*prefix, key), _plain(value)


def _plain(value: Any) -> Any:
    """transformers 5 writes infinity as an object, and earlier versions as a bare word."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}
    return value


class Settings:
    """A config's values by their present keys."""

    def __init__(self, config: Json, defaults: Defaults) -> None:
        self.stated = dict(leaves(config))
        self.spelled: dict[Key, Key] = {}  # what the file calls each key that was renamed
        self.levels: dict[Key, Defaults] = {}
        self._settle((), defaults)
        for key in [key for key in self.stated if _ROPE in key and key[-1] in ("type", "rope_type")]:
            self.stated[key] = _ROPE_TYPES.get(str(self.stated[key]), self.stated[key])
        for key in [key for key in self.stated if _ROPE in key and key[-1] == "type"]:
            self._move(key, [(*key[:-1], "rope_type")])
        for key, value in list(self.stated.items()):
            self._respell(key, value)

    def _settle(self, level: Key, defaults: Defaults) -> None:
        self.levels[level], depth, renamed = defaults, len(level), _ROPE_KEYS | dict(defaults.renamed)
        for key in [key for key in self.stated if key[:depth] == level and key[depth:] and key[depth] in renamed]:
            self._move(key, [(*level, *name.split("."), *key[depth + 1 :]) for name in renamed[key[depth]]])
        below = [key[depth:] for key in self.stated if key[:depth] == level and len(key) > depth + 1]
        for part in {key[0] for key in below if key[0] in defaults.parts or key[1:] == ("model_type",)}:
            named = (*level, part, "model_type")
            if part in defaults.fixed:
                self.stated.pop(named, None)
            self._settle((*level, part), defaults_of(str(self.stated.get(named) or defaults.parts.get(part))))

    def _move(self, key: Key, targets: Sequence[Key]) -> None:
        """A key that contradicts its successor stays as well, since some version reads each of them."""
        value, spelled = self.stated.pop(key), self.spelled.get(key, key)
        for target in targets:
            if self.stated.get(target) is None:
                self.stated[target], self.spelled[target] = value, spelled
            elif value not in (None, self.stated[target]):
                self.stated[key] = value

    def _respell(self, key: Key, value: Any) -> None:
        """Values that have two spellings."""
        name, count = key[-1], (*key[:-1], "num_labels")
        if value is None and any(name in row.filled for name, row in self.rows(key)):
            del self.stated[key]
        elif name == "eos_token_id" and isinstance(value, list) and len(value) == 1:
            self.stated[key] = value[0]
        elif name.endswith(("layer_types", "block_type")) and isinstance(value, list):
            names = defaults_of(COMMON).renamed
            self.stated[key] = [names.get(str(each), [each])[0] for each in value]
        elif name in _WHOLE and isinstance(value, dict):
            self.stated.setdefault(count, len(value))
            if all(f"LABEL_{a}" == b or f"LABEL_{b}" == a for a, b in value.items()):
                del self.stated[key]
        elif "auto_map" in key and isinstance(value, str | list):  # saving may add or drop the code's repository
            self.stated[key] = [str(each).rpartition("--")[2] for each in ([value] if type(value) is str else value)]

    def rows(self, key: Key) -> list[tuple[str, Defaults]]:
        """The rows of the configs that hold a key, innermost first, each with its name for the key."""
        depths = (depth for depth in reversed(range(len(key))) if key[:depth] in self.levels)
        return [(".".join(key[depth:]), self.levels[key[:depth]]) for depth in depths]

    def default(self, key: Key) -> Any:
        return next((row.values[name] for name, row in self.rows(key) if name in row.values), None)

    def value(self, key: Key, seen: frozenset[Key] = frozenset()) -> Any:
        """What the loader takes it to be."""
        if key in self.stated or key in seen:
            return self.stated.get(key, self.default(key))
        found = [self._derive(key, name, row, seen | {key}) for name, row in self.rows(key) if name in row.derived]
        return next((each[0] for each in reversed(found) if each), self.default(key))

    def _derive(self, key: Key, name: str, row: Defaults, seen: frozenset[Key]) -> list[Any]:
        """The value, or nothing if its inputs are at their defaults."""
        rule, level = row.derived[name], key[: -len(name.split("."))]
        inputs = {each: self.value((*level, *each.split(".")), seen) for each in rule["from"]}
        changed = {each for each, value in inputs.items() if value != row.values.get(each)}
        return [apply_rule(rule, inputs, changed)] if changed else []


def apply_rule(rule: Json, inputs: Json, changed: set[str]) -> Any:
    """A copy of another key, a product of powers of others, or a pattern that repeats over the layers."""
    if "copy" in rule and changed <= {rule["copy"]}:
        return inputs[rule["copy"]]
    numbers = {name: value for name, value in inputs.items() if type(value) in (int, float) and 0 < value < 2**53}
    if "powers" in rule and changed <= rule["powers"].keys() <= numbers.keys():
        product = rule["times"] * math.prod(numbers[name] ** power for name, power in rule["powers"].items())
        return math.floor(product + 1e-6) if rule["whole"] else product
    sizes = {name: int(numbers[name]) for name in (rule.get("count"), rule.get("period")) if name in numbers}
    if rule.get("count") in sizes and changed <= sizes.keys() and max(sizes.values()) <= _MOST_LAYERS:
        count, cycle = sizes[rule["count"]], rule["cycle"]
        if rule.get("period") in changed:
            cycle = cycle[:1] * (sizes[rule["period"]] - 1) + cycle[-1:]
        layers = [*rule["first"], *(cycle[index % len(cycle)] for index in range(count))][:count]
        return layers[: count - len(rule["last"])] + rule["last"]
    return UNKNOWN
