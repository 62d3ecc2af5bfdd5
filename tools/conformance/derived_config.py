"""A small config for a class that transformers does not build as its makers release it. It runs in vLLM's Python."""

import json
import re
from pathlib import Path

import transformers
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from tools.conformance.headers import write_config
from tools.conformance.makers import BASIC, ON_DEMAND
from tools.conformance.settings import SIZES, SPECIAL, TOWER_SIZES, is_tower

OWN_CODE = {"auto_map": {"AutoConfig": "configuration_small.SmallConfig"}}
_SECTION = "small_section"  # names each section while keys are being added to them
_MISSING = re.compile(r"has no attribute '(\w+)'")


def _config_class(model_type):
    for registry in (_CONFIG_REGISTRY, transformers.CONFIG_MAPPING):
        if model_type in registry:
            return registry[model_type]
    return None


def _shrunk(default, sizes, changes):
    """Returns the settings that make a config class's default small, with `changes` on top."""
    settings = {}
    changes = SPECIAL.get(getattr(default, "model_type", ""), {}) | changes
    for key, value in vars(default).items() if default is not None else ():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = _shrunk(value, TOWER_SIZES if is_tower(key) else sizes, changes.get(key) or {})
        elif key in sizes and not isinstance(value, list | tuple | dict):
            settings[key] = sizes[key]
    for key, value in changes.items():
        if isinstance(value, dict) and "model_type" in value:
            value = _section(value, TOWER_SIZES if is_tower(key) else sizes, is_tower(key))
        elif isinstance(settings.get(key), dict) and isinstance(value, dict):
            continue
        settings[key] = value
    return settings


def _section(changes, sizes, is_side_part):
    kind = _config_class(changes["model_type"])
    try:
        default = kind() if kind else None
    except Exception:  # it has arguments without defaults
        default = None
    has_text_inside = any(key in changes or hasattr(default, key) for key in ("text_config", "llm_config"))
    basic = {} if is_side_part or has_text_inside else BASIC
    return basic | _shrunk(default, sizes, changes)


def small_config(class_name, changes):
    """Returns the config before any keys are added on demand. `changes` has its `model_type` at least."""
    config = _section(changes, SIZES, is_side_part=False)
    own_code = {} if _config_class(changes["model_type"]) else OWN_CODE
    return {"architectures": [class_name], "dtype": "bfloat16", "tie_word_embeddings": False, **config, **own_code}


def completed(config, folder, build):
    """Returns the config with each further key that `build` turns out to need, and leaves it in `folder`."""
    sections = {"": config} | {key: value for key, value in config.items() if key.endswith("config") and value}
    while True:
        marked = {key: section | {_SECTION: key} for key, section in sections.items()}
        write_config(marked.pop("") | marked, Path(folder))
        try:
            build()
        except AttributeError as error:
            missing = _MISSING.search(str(error))
            name = getattr(error.obj, _SECTION, "text_config" if "text_config" in sections else "")
            known = (TOWER_SIZES if is_tower(name) else SIZES) | ON_DEMAND
            if not missing or missing[1] not in known or missing[1] in sections[name]:
                raise
            sections[name][missing[1]] = json.loads(json.dumps(known[missing[1]]))
        else:
            write_config(config, Path(folder))
            return config
