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
Key = tuple[str, ...]  # the path to a value through nested configs
ROPE = "rope_parameters"

# These say how or by what a model was saved, and not what model it is.
_STAMPS = {
    *ENCODING_KEYS,
    WEIGHTS_KEY,
    "dtype",
    "torch_dtype",
    "name_or_path",
    "transformers_version",
    "diffusers_version",
    "unsloth_version",
}
_LABEL_MAPS = ("id2label", "label2id")  # one setting each, however many entries they have
_RENAMED_ROPE_KEYS = {
    "rope_scaling": [ROPE],
    "rope_theta": [f"{ROPE}.rope_theta"],
    "partial_rotary_factor": [f"{ROPE}.partial_rotary_factor"],
}
_RENAMED_ROPE_TYPES = {"mrope": "default", "su": "longrope"}  # Qwen2-VL and Phi-3 rename theirs as they load
_MOST_LAYERS = 10_000
_LARGEST_EXACT_INTEGER = 2**53  # in a float
_ROUNDING_SLACK = 1e-6  # so that a product just under a whole number counts as that number


@dataclass(frozen=True)
class Defaults:
    """A row of the table. Its keys are dotted."""

    values: Json = field(default_factory=dict)
    older: Json = field(default_factory=dict)  # the defaults of transformers 4, where they differ
    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    derived: Mapping[str, Json] = field(default_factory=dict)  # the rule that gives a key from others
    filled: Sequence[str] = ()  # null means the same as leaving it out
    forced: Mapping[str, Sequence[str]] = field(default_factory=dict)  # reset on loading, unless one of these is set
    consumed: Sequence[str] = ()  # read, and not written again
    parts: Mapping[str, str] = field(default_factory=dict)  # the model type of each nested config
    fixed: Sequence[str] = ()  # parts that have that type, whatever they say


@cache
def defaults_of(name: str) -> Defaults:
    """Returns the row of a model type or a class, which is empty if the table does not know it."""
    return Defaults(**json.loads(rows_of(TABLE).get(name, "{}")))


def leaves(config: Json, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields every setting but those of quantization, dtype and version, and a library's private notes.

    A local path counts only as far as a release keeps it.
    """
    if not prefix:
        config = public_config({name: value for name, value in config.items() if name not in _STAMPS})
    for name, value in config.items():
        is_private = name.startswith("_") and name != "_class_name"
        if name in _STAMPS or is_private:
            continue
        if isinstance(value, dict) and name not in _LABEL_MAPS and "__float__" not in value:
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), _with_spelled_infinities(value)


def _with_spelled_infinities(value: Any) -> Any:
    """Writes infinity and NaN as objects, as transformers 5 does. Earlier versions write a bare word."""
    if isinstance(value, list):
        return [_with_spelled_infinities(member) for member in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}
    return value


def key_within(level: Key, dotted_name: str) -> Key:
    """Returns the key of a setting that the table names relative to the nested config at `level`."""
    return (*level, *dotted_name.split("."))


def level_of(key: Key, dotted_name: str) -> Key:
    """Returns the nested config in which `key` goes by this dotted name. It undoes `key_within`."""
    return key[: len(key) - dotted_name.count(".") - 1]


@dataclass
class Settings:
    """A config's values, by the keys that the present transformers has for them."""

    stated: dict[Key, Any]
    spelled: dict[Key, Key] = field(default_factory=dict)  # what the file calls each key that was renamed
    levels: dict[Key, Defaults] = field(default_factory=dict)  # the table's row for each nested config

    @classmethod
    def of(cls, config: Json, defaults: Defaults) -> "Settings":
        """Reads a config whose row in the table is `defaults`."""
        settings = cls(dict(leaves(config)))
        settings._rename_keys((), defaults)
        settings._rename_rope_types()
        for key, value in list(settings.stated.items()):
            settings._respell_value(key, value)
        return settings

    def rows(self, key: Key) -> list[tuple[str, Defaults]]:
        """Returns the rows of the configs that hold a key, innermost first, each with its name for the key."""
        rows = []
        for depth in reversed(range(len(key))):
            if key[:depth] in self.levels:
                rows.append((".".join(key[depth:]), self.levels[key[:depth]]))
        return rows

    def default(self, key: Key) -> Any:
        """Returns the default that the innermost row has for a key, or None if no row has one."""
        for name, row in self.rows(key):
            if name in row.values:
                return row.values[name]
        return None

    def value(self, key: Key, deriving: frozenset[Key] = frozenset()) -> Any:
        """Returns what the loader takes a key to be. `deriving` are the keys that wait on it, which ends a cycle."""
        if key in self.stated:
            return self.stated[key]
        if key in deriving:
            return self.default(key)
        for name, row in reversed(self.rows(key)):  # an outer config overrules an inner one
            if name not in row.derived:
                continue
            rule = row.derived[name]
            level = level_of(key, name)
            inputs = {given: self.value(key_within(level, given), deriving | {key}) for given in rule["from"]}
            changed = {given for given, value in inputs.items() if value != row.values.get(given)}
            if changed:
                return apply_rule(rule, inputs, changed)
        return self.default(key)

    def _rename_keys(self, level: Key, defaults: Defaults) -> None:
        """Gives their present names to the keys of one nested config, and of those inside it."""
        self.levels[level] = defaults
        renamed = _RENAMED_ROPE_KEYS | dict(defaults.renamed)
        for name, *inner in self._keys_below(level):
            if name in renamed:
                targets = [(*key_within(level, new_name), *inner) for new_name in renamed[name]]
                self._move((*level, name, *inner), targets)
        parts = set()
        for name, *inner in self._keys_below(level):
            if inner and (name in defaults.parts or inner == ["model_type"]):
                parts.add(name)
        for part in parts:
            type_key = (*level, part, "model_type")
            if part in defaults.fixed:
                self.stated.pop(type_key, None)
            model_type = self.stated.get(type_key) or defaults.parts.get(part)
            self._rename_keys((*level, part), defaults_of(str(model_type)))

    def _keys_below(self, level: Key) -> list[Key]:
        """Returns the stated keys inside a nested config, relative to it."""
        depth = len(level)
        return [key[depth:] for key in self.stated if key[:depth] == level and len(key) > depth]

    def _rename_rope_types(self) -> None:
        type_keys = [key for key in self.stated if ROPE in key and key[-1] in ("type", "rope_type")]
        for key in type_keys:
            self.stated[key] = _RENAMED_ROPE_TYPES.get(str(self.stated[key]), self.stated[key])
        for key in type_keys:
            if key[-1] == "type":
                self._move(key, [(*key[:-1], "rope_type")])

    def _move(self, key: Key, targets: Sequence[Key]) -> None:
        """Renames a key. One that contradicts its successor stays as well, since some version reads each of them."""
        value = self.stated.pop(key)
        spelling = self.spelled.get(key, key)
        for target in targets:
            if self.stated.get(target) is None:
                self.stated[target] = value
                self.spelled[target] = spelling
            elif value not in (None, self.stated[target]):
                self.stated[key] = value

    def _respell_value(self, key: Key, value: Any) -> None:
        """Settles on one spelling for a value that has two."""
        name = key[-1]
        if value is None and any(dotted_name in row.filled for dotted_name, row in self.rows(key)):
            del self.stated[key]
        elif name == "eos_token_id" and isinstance(value, list) and len(value) == 1:
            self.stated[key] = value[0]
        elif name.endswith(("layer_types", "block_type")) and isinstance(value, list):
            new_names = defaults_of(COMMON).renamed
            self.stated[key] = [new_names.get(str(layer_type), [layer_type])[0] for layer_type in value]
        elif name in _LABEL_MAPS and isinstance(value, dict):
            self.stated.setdefault((*key[:-1], "num_labels"), len(value))
            if _has_placeholder_labels(value):
                del self.stated[key]
        elif "auto_map" in key and isinstance(value, str | list):  # saving may add or drop the code's repository
            references = [value] if isinstance(value, str) else value
            self.stated[key] = [str(reference).rpartition("--")[2] for reference in references]


def _has_placeholder_labels(label_map: Json) -> bool:
    """Whether a map from ids to labels, or back, holds only the labels that transformers makes up."""
    return all(f"LABEL_{key}" == value or f"LABEL_{value}" == key for key, value in label_map.items())


def apply_rule(rule: Json, inputs: Json, changed: set[str]) -> Any:
    """Returns the value that a rule of the table derives, or UNKNOWN if it does not cover the inputs that `changed`.

    A rule is a copy of another key, a product of powers of others, or a pattern that repeats over the layers.
    """
    if "copy" in rule and changed <= {rule["copy"]}:
        return inputs[rule["copy"]]
    numbers = {name: value for name, value in inputs.items() if _is_positive_number(value)}
    if "powers" in rule and changed <= rule["powers"].keys() <= numbers.keys():
        product = rule["times"] * math.prod(numbers[name] ** power for name, power in rule["powers"].items())
        return math.floor(product + _ROUNDING_SLACK) if rule["whole"] else product
    sizes = {name: int(numbers[name]) for name in (rule.get("count"), rule.get("period")) if name in numbers}
    if rule.get("count") in sizes and changed <= sizes.keys() and max(sizes.values()) <= _MOST_LAYERS:
        return _layer_pattern(rule, sizes, changed)
    return UNKNOWN


def _is_positive_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < _LARGEST_EXACT_INTEGER


def _layer_pattern(rule: Json, sizes: Mapping[str, int], changed: set[str]) -> list[Any]:
    """Returns a value for each layer: the rule's first ones, its cycle again and again, and its last ones."""
    count = sizes[rule["count"]]
    cycle = rule["cycle"]
    if rule.get("period") in changed:
        cycle = cycle[:1] * (sizes[rule["period"]] - 1) + cycle[-1:]
    repeated = [cycle[index % len(cycle)] for index in range(count)]
    layers = [*rule["first"], *repeated][:count]
    return [*layers[: count - len(rule["last"])], *rule["last"]]
