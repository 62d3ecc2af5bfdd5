"""Configs near an architecture's default, and the headers that transformers saves for them."""

import contextlib
import json
import re

import transformers
from transformers.core_model_loading import revert_weight_conversion

from tools.tables.expected.tracing import weightless
from tools.tiny_models import model_class, tiny_config

DEPTH = re.compile(r"(?:num|n)_(?:\w+_)?layers?|(?:en|de)coder_layers|depth")
EXPERTS = re.compile(r"(?:moe_)?(?:num|n)_(?:local_|routed_)?experts")
FIXED = re.compile(r".*(?:_id|_index|_ids)|is_encoder_decoder|return_dict|output_attentions|num_experts_per_tok")


def varied(section, random, share):
    """With few layers and experts, and with that share of the other numbers and flags changed."""
    made, depths = dict(section), {}
    for key, value in section.items():
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            made[key] = varied(value, random, share)
        elif type(value) is int and DEPTH.fullmatch(key) and value > 7:
            made[key] = depths.setdefault(value, random.randint(4, 7))
        elif type(value) is int and EXPERTS.fullmatch(key):
            made[key] = min(value, random.choice((8, 12)))
        elif type(value) in (int, bool) and not FIXED.fullmatch(key) and random.random() < share:
            made[key] = not value if type(value) is bool else random.choice((2 * value, 3 * value, value // 2)) or 1
    for key, value in section.items():
        if isinstance(value, list) and len(value) in depths:
            made[key] = value[: depths[len(value)]]
            if share and isinstance(value[0], str):
                made[key] = random.choices(value, k=len(made[key]))
    return made


def build(model_type, settings=None, kind=None):
    config_class = transformers.CONFIG_MAPPING[model_type]
    with weightless():
        return (kind or model_class(model_type))(config_class.from_dict(config_class._decode_special_floats(settings)))


def defaults(model_type):
    """The settings that may build: the class's own, and those of our small models."""
    for make in (transformers.CONFIG_MAPPING[model_type], lambda: tiny_config(model_type)):
        with contextlib.suppress(Exception):
            yield json.loads(make().to_json_string(use_diff=False))


def near(model_type, settings, random, share, kind=None):
    """A model of a changed config, if one of a few tries builds."""
    for attempt in range(3):
        with contextlib.suppress(Exception):
            return build(model_type, varied(settings, random, share / 2**attempt), kind)
    return None


def saved(model):
    """Its config.json, and the shape of each tensor that `save_pretrained` writes."""
    left_out = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    state, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in left_out and id(tensor) not in seen:
            state[name] = tensor.detach()
            seen.add(id(tensor))
    shapes = {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, state).items()}
    return json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}, shapes
