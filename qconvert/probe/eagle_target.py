"""An EAGLE head is a checkpoint of its own, which an engine builds only beside a target model. This makes one up."""

import json
from pathlib import Path
from typing import Any

# An engine may number the head's layers on from its target's. No other number in a layer's name is this one.
TARGET_DEPTH = 7
_SHARED_SIZES = ("hidden_size", "vocab_size", "max_position_embeddings", "dtype", "torch_dtype")
_HEAD_SIZE = 64


def eagle_method(config: dict[str, Any]) -> str | None:
    """Returns `eagle3` or `eagle` for the config of such a head, and None for any other."""
    class_name = str((config.get("architectures") or [""])[0])
    if not class_name.startswith("Eagle") and not class_name.endswith(("Eagle", "Eagle3")):
        return None
    if "ForConditionalGeneration" in class_name:  # NVIDIA's vision models of the same name
        return None
    return "eagle3" if "Eagle3" in class_name else "eagle"


def write_target(head_config: dict[str, Any], folder: Path) -> str:
    """Writes the config of a Llama that the head fits, and returns its folder."""
    config = {key: head_config[key] for key in _SHARED_SIZES if key in head_config}
    config["hidden_size"] = head_config.get("target_hidden_size") or config["hidden_size"]
    config |= {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": TARGET_DEPTH,
        "num_attention_heads": head_config["num_attention_heads"],
        "head_dim": _HEAD_SIZE,
        "intermediate_size": config["hidden_size"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
