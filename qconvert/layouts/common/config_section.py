"""A config's section on quantization: where it lies, and its values, each checked for its type."""

from typing import Any, Literal

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# All that tells how the weights are stored. DeepSeek-V4 keeps one key outside the section.
ENCODING_KEYS = (*QUANTIZATION_KEYS, "expert_dtype")
SKIP_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
NESTED = "text_config"  # where a multimodal config may keep the section


def levels_of(config: Json) -> list[Json]:
    return [level for level in (config, config.get(NESTED)) if isinstance(level, dict)]


def quantization_of(config: Json) -> Json:
    found = (setting(level, key, dict) for level in levels_of(config) for key in QUANTIZATION_KEYS)
    return dict(next(filter(None, found), {}))


def without_quantization(config: Json) -> Json:
    """A copy, at each level."""
    rest = {key: value for key, value in config.items() if key not in ENCODING_KEYS}
    if isinstance(nested := rest.get(NESTED), dict):
        rest[NESTED] = {key: value for key, value in nested.items() if key not in QUANTIZATION_KEYS}
    return rest


def with_dtype(config: Json, name: str, stated: bool = False) -> Json:
    """With this dtype wherever it gives one. With `stated`, a model's config that gives none gets it too."""
    own = config.keys() & {"dtype", "torch_dtype"} or (["dtype"] if stated and "model_type" in config else [])
    inner = (
        key for key in config if key == NESTED or (stated and key.endswith("_config") and key not in ENCODING_KEYS)
    )
    nested = {key: with_dtype(config[key], name) for key in inner if isinstance(config[key], dict)}
    return config | nested | dict.fromkeys(own, name)


def config_fault(problem: str, effect: str, mend: str, severity: Literal["error", "warning"] = "error") -> Finding:
    return Finding(FindingCode.BAD_CONFIG, "quantization_config", problem, effect, mend, severity)


def bad_config(problem: str) -> BrokenCheckpointError:
    return BrokenCheckpointError(config_fault(problem, "Loading fails", "Correct the config"))


def setting(section: Json, key: str, kind: Any, default: Any = None) -> Any:
    """A config value of the given type, or the default if it is absent or null."""
    value = section.get(key)
    if value is None:
        return default
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is int):
        raise bad_config(f"{key} is {value!r:.60}, which is the wrong kind of value")
    return value


def names_setting(section: Json, key: str) -> list[str]:
    names: list[str] = setting(section, key, list, [])
    if not all(isinstance(name, str) for name in names):
        raise bad_config(f"{key} must be a list of names")
    return names


def size_setting(section: Json, key: str, default: int | None = None) -> int:
    size: int | None = setting(section, key, int, default)
    if size is None or not 0 < size < 1 << 31:
        raise bad_config(f"{key} is {size!r:.60}, where a positive whole number is needed")
    return size


def block_setting(section: Json, key: str) -> tuple[int, int] | None:
    block = setting(section, key, list)
    if block is not None and (len(block) != 2 or not all(type(n) is int and 0 < n < 1 << 31 for n in block)):
        raise bad_config(f"{key} is {block!r:.60}, where two positive whole numbers are needed")
    return None if block is None else (block[0], block[1])
