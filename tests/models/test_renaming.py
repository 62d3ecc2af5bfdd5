"""Our lists of modules, matched by compressed-tensors itself against the names that transformers gives them."""

import pytest
from compressed_tensors.utils.match import match_name

from qconvert.models.model import Model
from qconvert.models.roles import LINEAR_TO_LOADERS, Role
from tools.tables.census import mistakes, stored_tensors
from tools.tiny_models import model_class, tiny_config


def matches(entries, module):
    return any(match_name(module, entry) for entry in entries)


@pytest.mark.parametrize("model_type", ["llava", "qwen2_5_vl", "gpt_neox", "phimoe", "bert", "t5", "mamba"])
def test_the_ignore_list_picks_the_kept_layers_under_the_names_that_transformers_uses(model_type):
    built = model_class(model_type)(tiny_config(model_type))
    stored = stored_tensors(built)
    model = Model(built.config.to_dict(), {name: tensor.shape for name, tensor in stored.items()})
    assert list(mistakes(model, stored)) == []
    linear = [name for name in stored if model.role(name) is Role.LINEAR and stored[name].linear]
    kept = [linear[0], *(name for name in stored if model.role(name) in LINEAR_TO_LOADERS - {Role.LINEAR})]
    ignore = model.loader_names([name.removesuffix(".weight") for name in kept] + model.absent_heads)
    for name, tensor in stored.items():
        if tensor.linear:
            assert matches(ignore, tensor.loaded_as.removesuffix(".weight")) == (name in kept), name


def test_a_tower_is_not_ignored_whole_if_part_of_it_is_quantized():
    modules = ["visual.blocks.0.fc1", "visual.blocks.1.fc1", "model.layers.0.mlp.up_proj"]
    model = Model({"model_type": "qwen2_vl"}, {f"{module}.weight": (8, 8) for module in modules})
    ignore = model.loader_names(modules[:1])
    assert [matches(ignore, f"model.{module}") for module in modules[:2]] == [True, False]


def test_a_name_with_marks_of_a_pattern_stays_text():
    modules = ["blocks.0.a+b(", "blocks.0.aab"]
    model = Model({"model_type": "bert"}, {f"{module}.weight": (8, 8) for module in modules})
    assert [matches(model.loader_names(modules[:1]), f"bert.{module}") for module in modules] == [True, False]
