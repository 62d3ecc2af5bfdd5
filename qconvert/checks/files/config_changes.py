"""A config against its source's: what differs, beyond quantization, dtype and the habits of a library's version."""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from qconvert.checks import Checked
from qconvert.checks.files.config_defaults import (
    COMMON,
    ROPE,
    UNKNOWN,
    Defaults,
    Key,
    Settings,
    defaults_of,
    key_within,
    leaves,
    level_of,
)
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json

_MOST_KEYS_IN_NOTE = 3
_LONGEST_VALUE = 80  # characters, as a message shows it
_LONGEST_WHOLE_LIST = 60  # characters; a longer list is shown from its first difference on
_USUAL_VALUES = {"rope_type": "default", "partial_rotary_factor": 1}


@dataclass(frozen=True)
class Change:
    """One setting that differs, with both values as a message shows them."""

    key: str  # dotted, as the file spells it
    value: str
    source_value: str
    is_added: bool  # the source does not state it
    has_default: bool  # the side that may leave it out has a value all the same
    is_one_sided: bool  # only one of the two states it

    def __str__(self) -> str:
        return f"{self.key} is {self.value}, and in the source {self.source_value}"


class ConfigComparison(NamedTuple):
    """What came of comparing two configs."""

    changes: list[Change]
    incomparable_keys: list[str]  # one side states them, and the other derives them by a rule that we lack


def check_config(config: Json, source: Json, file: str) -> Checked:
    """Finds each setting of a model's config that differs from its source's. `file` is the name that messages give."""
    if not config:
        return Checked(note="the checkpoint has no config", ran=False)
    if not source:
        return Checked(note="the source has no config", ran=False)
    comparison = compare_configs(config, source)
    effect = "Loaders build or run another model"
    mend = "Restore the source's value, or waive it if it is intended"
    findings = [
        Finding(FindingCode.CONFIG_DIFFERS, change.key, f"in {file}, {change}", effect, mend)
        for change in comparison.changes
    ]
    note = f"{file} against the source's"
    if comparison.incomparable_keys:
        keys = ", ".join(comparison.incomparable_keys[:_MOST_KEYS_IN_NOTE])
        note += f", but for {keys}, which only one states and transformers derives"
    return Checked(findings, note)


def compare_configs(config: Json, source: Json, defaults: Defaults | None = None) -> ConfigComparison:
    """Compares what two configs mean to their loader. Without `defaults`, the source's type or class gives them."""
    if dict(leaves(config)) == dict(leaves(source)):  # as in a conversion, which then need not read the table
        return ConfigComparison([], [])
    defaults = defaults or defaults_of(str(source.get("model_type") or source.get("_class_name")))
    settings = Settings.of(config, defaults)
    source_settings = Settings.of(source, defaults)
    versions = {str(config.get("transformers_version")), str(source.get("transformers_version"))}
    changes: dict[str, Change] = {}
    incomparable_keys = []
    for key in source_settings.stated | settings.stated:
        stating, other = (settings, source_settings) if key in settings.stated else (source_settings, settings)
        if _agrees(key, stating, other, versions):
            continue
        if key in other.stated and _agrees(key, other, stating, versions):
            continue
        name = ".".join(stating.spelled.get(key, key))
        if other.value(key) is UNKNOWN:
            incomparable_keys.append(name)
            continue
        if key == ("architectures",) and not source_settings.stated.get(key):
            continue  # saving a model adds the name of its class
        start = _first_shown_item(settings.value(key), source_settings.value(key))
        change = Change(
            key=name,
            value=_described_value(key, settings, start),
            source_value=_described_value(key, source_settings, start),
            is_added=key not in source_settings.stated,
            has_default=other.value(key) is not None,
            is_one_sided=key not in other.stated,
        )
        changes.setdefault(name, change)
    return ConfigComparison(list(changes.values()), incomparable_keys)


def _agrees(key: Key, stating: Settings, other: Settings, versions: set[str]) -> bool:
    """Whether `other` means the value that `stating` gives a key, or is what loading and saving makes of it.

    `versions` are those of transformers that saved the two configs.
    """
    value = stating.stated[key]
    meant = other.value(key)
    if _is_same(value, meant):
        return True
    if meant is None and _is_same(value, _usual_value(key, other)):
        return True
    is_resaved = len(versions) > 1
    name, row = other.rows(key)[0]
    level = level_of(key, name)
    derived_keys = [key_within(level, derived) for derived, rule in row.derived.items() if name in rule["from"]]
    is_passed_on = all(derived in other.stated for derived in derived_keys)
    if is_resaved and is_passed_on and name in row.forced and _is_same(meant, row.values.get(name)):
        # Loading has reset it, which is right only if none of the switches that would keep it is set.
        return all(_is_same(stating.value((*level, switch)), row.values.get(switch)) for switch in row.forced[name])
    if other.stated.get(key) is not None:
        return False
    is_consumed = name in row.consumed or name in defaults_of(COMMON).consumed
    if is_consumed and is_passed_on and (derived_keys or is_resaved):
        return True
    if key in other.stated:
        return False
    may_mean_older_default = meant is None or any(version.startswith("4.") for version in versions)
    if may_mean_older_default and _is_older_default(key, value, other):
        return True
    return meant is None and _is_common_default(key, value, other)


def _is_older_default(key: Key, value: Any, settings: Settings) -> bool:
    """Whether transformers 4 had this default for the key, where the present version has another."""
    for name, row in settings.rows(key):
        if name in row.older:
            return _is_same(value, row.older[name])
    return False


def _is_common_default(key: Key, value: Any, settings: Settings) -> bool:
    """Whether this is the default that all model types share for the key."""
    name, row = settings.rows(key)[0]
    # Whether a head is tied is each architecture's own choice, so for an unknown one there is no default.
    is_unknown_type = not row.values
    if name == "tie_word_embeddings" and is_unknown_type and _is_top_level(key, name):
        return False
    common = defaults_of(COMMON).values
    return name in common and _is_same(value, common[name])


def _is_top_level(key: Key, name: str) -> bool:
    """Whether the setting belongs to the whole model, and not to a nested config such as `text_config`."""
    return not level_of(key, name)


def _usual_value(key: Key, settings: Settings) -> Any:
    """Returns what models take for a key that has no value in their config, or None if there is no such habit."""
    level = key[: key.index(ROPE)] if ROPE in key else key[:-1]

    def value_beside(name: str) -> Any:
        return settings.value((*level, name))

    match key[-1]:
        case "head_dim":
            width = value_beside("hidden_size")
            heads = value_beside("num_attention_heads")
            if type(width) is int and type(heads) is int and heads:
                return width // heads
            return None
        case "num_key_value_heads":
            return value_beside("num_attention_heads")
        case "original_max_position_embeddings" if level != key[:-1]:
            return value_beside("original_max_position_embeddings") or value_beside("max_position_embeddings")
    return _USUAL_VALUES.get(key[-1])


def _is_same(first: Any, second: Any) -> bool:
    if type(first) is float and type(second) is float:
        return math.isclose(first, second, rel_tol=1e-12)
    return bool(first == second)


def _first_shown_item(value: Any, source_value: Any) -> int:
    """Returns the index at which two long lists part. Any other two values are shown whole, from 0."""
    are_lists = isinstance(value, list) and isinstance(source_value, list)
    if not are_lists or len(str(value)) <= _LONGEST_WHOLE_LIST:
        return 0
    for index, (item, source_item) in enumerate(zip(value, source_value, strict=False)):
        if item != source_item:
            return index
    return min(len(value), len(source_value))


def _described_value(key: Key, settings: Settings, start: int) -> str:
    value = settings.value(key)
    text = f"{shown(value[start:])} from item {start} on" if start else shown(value)
    if key in settings.stated:
        return text
    return "absent" if value is None else f"absent (so {text})"


def shown(value: Any) -> str:
    """Returns a value as JSON, cut to fit in a message."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= _LONGEST_VALUE:
        return text
    return text[: _LONGEST_VALUE - len("...")] + "..."
