"""A config's section on quantization: where it lies, and its values, each checked for its type."""

from typing import Any

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode, Severity
from qconvert.io.json_documents import Json

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# All that tells how the weights are stored. DeepSeek-V4 keeps one key outside the section.
ENCODING_KEYS = (*QUANTIZATION_KEYS, "expert_dtype")
# The keys under which the layouts list the modules that stay dense.
SKIP_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_TEXT_CONFIG = "text_config"  # where a multimodal config may keep the section
_DTYPE_KEYS = ("dtype", "torch_dtype")
_SIZE_LIMIT = 1 << 31


def quantization_of(config: Json) -> Json:
    """Returns a copy of the config's section on quantization, which is empty if it has none."""
    for level in (config, config.get(_TEXT_CONFIG)):
        if not isinstance(level, dict):
            continue
        for key in QUANTIZATION_KEYS:
            section = setting(level, key, dict)
            if section:
                return dict(section)
    return {}


def without_quantization(config: Json) -> Json:
    """Returns a copy of the config that says nothing on quantization, at its top or in its text config."""
    stripped = {key: value for key, value in config.items() if key not in ENCODING_KEYS}
    text_config = stripped.get(_TEXT_CONFIG)
    if isinstance(text_config, dict):
        stripped[_TEXT_CONFIG] = {key: value for key, value in text_config.items() if key not in QUANTIZATION_KEYS}
    return stripped


def with_dtype(config: Json, name: str, stated: bool = False) -> Json:
    """Returns a copy of the config with this dtype wherever it or its text config gives one.

    With `stated`, that goes for the configs of all the model's parts, and a model's config that gives none gets it.
    """
    changed = dict(config)
    for key, value in config.items():
        is_of_a_part = key.endswith("_config") and key not in ENCODING_KEYS
        if key in _DTYPE_KEYS:
            changed[key] = name
        elif isinstance(value, dict) and (key == _TEXT_CONFIG or (stated and is_of_a_part)):
            changed[key] = with_dtype(value, name)
    if stated and "model_type" in config and config.keys().isdisjoint(_DTYPE_KEYS):
        changed["dtype"] = name
    return changed


def config_fault(problem: str, effect: str, mend: str, severity: Severity = "error") -> Finding:
    """Returns a finding about the section as a whole."""
    return Finding(FindingCode.BAD_CONFIG, "quantization_config", problem, effect, mend, severity)


def bad_config(problem: str) -> BrokenCheckpointError:
    """Returns the error for a section that no loader could read."""
    return BrokenCheckpointError(config_fault(problem, "Loading fails", "Correct the config"))


def setting(section: Json, key: str, kind: Any, default: Any = None) -> Any:
    """Returns a config's value, which must be of the type `kind`, or the default if it is absent or null."""
    value = section.get(key)
    if value is None:
        return default
    is_bool_for_int = isinstance(value, bool) and kind is int
    if not isinstance(value, kind) or is_bool_for_int:
        raise bad_config(f"{key} is {value!r:.60}, which is the wrong kind of value")
    return value


def names_setting(section: Json, key: str) -> list[str]:
    """Returns a config's list of strings, which is empty if it is absent."""
    names: list[str] = setting(section, key, list, [])
    if not all(isinstance(name, str) for name in names):
        raise bad_config(f"{key} must be a list of names")
    return names


def size_setting(section: Json, key: str, default: int | None = None) -> int:
    """Returns a config's positive whole number, which must be there unless it has a default."""
    size: int | None = setting(section, key, int, default)
    if size is None or not is_size(size):
        raise bad_config(f"{key} is {size!r:.60}, where a positive whole number is needed")
    return size


def block_setting(section: Json, key: str) -> tuple[int, int] | None:
    """Returns a config's pair of positive whole numbers, or None if it is absent."""
    block = setting(section, key, list)
    if block is None:
        return None
    if len(block) != 2 or not all(is_size(size) for size in block):
        raise bad_config(f"{key} is {block!r:.60}, where two positive whole numbers are needed")
    return block[0], block[1]


def is_size(value: object) -> bool:
    """Returns whether a config's value is a positive whole number that fits 32 bits."""
    return type(value) is int and 0 < value < _SIZE_LIMIT
