"""The config class of a small source whose makers ship their own. It is copied into that source's folder."""

import json

from transformers import CONFIG_MAPPING, PreTrainedConfig


class Block(dict):
    """A dictionary whose entries are attributes too."""

    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return self[key]


class SmallConfig(PreTrainedConfig):
    """Holds whatever config.json says, with each inner config as an object."""

    def __init__(self, **settings):
        for key, value in settings.items():
            if isinstance(value, dict) and key.endswith("config") and "model_type" in value:
                is_known = value["model_type"] in CONFIG_MAPPING
                settings[key] = CONFIG_MAPPING[value["model_type"]](**value) if is_known else SmallConfig(**value)
        if "block_configs" in settings:  # Nemotron-NAS describes each layer by an object
            settings["block_configs"] = json.loads(json.dumps(settings["block_configs"]), object_hook=Block)
        for key, value in settings.items():  # the base class reads some of them as it starts
            object.__setattr__(self, key, value)
        super().__init__(**settings)
