"""A config against its source's: what differs, beyond quantization, dtype and the habits of a library's version."""

import json
import math
from dataclasses import dataclass
from typing import Any

from qconvert.checks import Checked
from qconvert.checks.files.config_defaults import COMMON, UNKNOWN, Defaults, Key, Settings, defaults_of, leaves
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json


@dataclass(frozen=True)
class Change:
    key: str  # dotted, as the file spells it
    ours: str
    theirs: str
    is_added: bool = False  # the source does not state it
    has_default: bool = False
    is_one_sided: bool = False

    def __str__(self) -> str:
        return f"{self.key} is {self.ours}, and in the source {self.theirs}"


def check_config(config: Json, source: Json, file: str) -> Checked:
    if not config or not source:
        return Checked(note=f"the {'source' if config else 'checkpoint'} has no config", ran=False)
    found, unsure = changes(config, source)
    effect, mend = "Loaders build or run another model", "Restore the source's value, or waive it if it is intended"
    findings = [
        Finding(FindingCode.CONFIG_DIFFERS, change.key, f"in {file}, {change}", effect, mend) for change in found
    ]
    but = f", but for {', '.join(unsure[:3])}, which only one states and transformers derives" if unsure else ""
    return Checked(findings, f"{file} against the source's{but}")


def changes(config: Json, source: Json, defaults: Defaults | None = None) -> tuple[list[Change], list[str]]:
    """What differs, and the keys that cannot be compared. Without `defaults`, a config's type or class gives them."""
    if dict(leaves(config)) == dict(leaves(source)):  # as in a conversion, which then need not read the table
        return [], []
    defaults = defaults or defaults_of(str(source.get("model_type") or source.get("_class_name")))
    ours, theirs = Settings(config, defaults), Settings(source, defaults)
    versions = {str(each.get("transformers_version")) for each in (config, source)}
    found, unsure = dict[str, Change](), []
    for key in theirs.stated | ours.stated:
        teller, other = (ours, theirs) if key in ours.stated else (theirs, ours)
        if _agree(key, teller, other, versions) or (key in other.stated and _agree(key, other, teller, versions)):
            continue
        name = ".".join(teller.spelled.get(key, key))
        if other.value(key) is UNKNOWN:
            unsure.append(name)
        elif key != ("architectures",) or theirs.stated.get(key):  # saving a model adds the name of its class
            is_added, has_default = key not in theirs.stated, other.value(key) is not None
            found.setdefault(
                name, Change(name, *_both(key, ours, theirs), is_added, has_default, key not in other.stated)
            )
    return list(found.values()), unsure


def _agree(key: Key, teller: Settings, other: Settings, versions: set[str]) -> bool:
    """Whether `other` means the value that `teller` states, or is what loading and saving makes of it."""
    value, meant, resaved = teller.stated[key], other.value(key), len(versions) > 1
    if _same(value, meant) or (meant is None and _same(value, _usual(key, other))):
        return True
    common, rows = defaults_of(COMMON), other.rows(key)
    name, row = rows[0]
    level = key[: len(key) - name.count(".") - 1]
    heirs = [(*level, *each.split(".")) for each, rule in row.derived.items() if name in rule["from"]]
    is_passed_on = all(heir in other.stated for heir in heirs)
    if resaved and is_passed_on and name in row.forced and _same(meant, row.values.get(name)):
        return all(_same(teller.value((*level, gate)), row.values.get(gate)) for gate in row.forced[name])
    if other.stated.get(key) is not None:
        return False
    if is_passed_on and (heirs or resaved) and (name in row.consumed or name in common.consumed):
        return True
    if key in other.stated:
        return False
    older = [each.older[own] for own, each in rows if own in each.older]
    if older and _same(value, older[0]) and (meant is None or any(each.startswith("4.") for each in versions)):
        return True
    # Whether a head is tied is each architecture's own choice, so for an unknown one there is no default.
    is_shared = meant is None and name in common.values and (name != "tie_word_embeddings" or bool(row.values or level))
    return is_shared and _same(value, common.values[name])


def _usual(key: Key, settings: Settings) -> Any:
    """What models take for a key that has no value in their config."""
    level = key[: key.index("rope_parameters")] if "rope_parameters" in key else key[:-1]

    def beside(name: str) -> Any:
        return settings.value((*level, name))

    match key[-1]:
        case "head_dim":
            width, heads = beside("hidden_size"), beside("num_attention_heads")
            return width // heads if type(width) is type(heads) is int and heads else None
        case "num_key_value_heads":
            return beside("num_attention_heads")
        case "original_max_position_embeddings" if level != key[:-1]:
            return beside(key[-1]) or beside("max_position_embeddings")
    return {"rope_type": "default", "partial_rotary_factor": 1}.get(key[-1])


def _same(first: Any, second: Any) -> bool:
    if type(first) is type(second) is float:
        return math.isclose(first, second, rel_tol=1e-12)
    return bool(first == second)


def _both(key: Key, ours: Settings, theirs: Settings) -> tuple[str, str]:
    """Two long lists are shown from where they part."""
    first, second, start = ours.value(key), theirs.value(key), 0
    if isinstance(first, list) and isinstance(second, list) and len(str(first)) > 60:
        pairs = enumerate(zip(first, second, strict=False))
        start = next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))

    def text(side: Settings, value: Any) -> str:
        words = f"{shown(value[start:])} from item {start} on" if start else shown(value)
        return words if key in side.stated else "absent" if value is None else f"absent (so {words})"

    return text(ours, first), text(theirs, second)


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
