import json

import pytest
import transformers

from qconvert.checks.files.config_changes import check_config
from tools.tiny_models import tiny_config

# As transformers 4.40 wrote it.
OLD = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "eos_token_id": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {"type": "linear", "factor": 2.0},
    "torch_dtype": "bfloat16",
    "transformers_version": "4.40.0",
    "vocab_size": 320,
}


def differences(config, source):
    return {finding.subject: finding.problem for finding in check_config(config, source, "config.json").findings}


def resaved(config, diff=True):
    loaded = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(json.loads(json.dumps(config)))
    return json.loads(loaded.to_json_string(diff))


def test_a_config_that_transformers_saved_again_is_the_same():
    new = resaved(OLD) | {"dtype": "float16", "quantization_config": {"quant_method": "fp8"}}
    assert "rope_parameters" in new and not differences(new, OLD) and not differences(OLD, new)


@pytest.mark.parametrize(
    "model_type", ["mixtral", "gemma3", "gpt2", "gpt_neox", "t5", "whisper", "llava", "qwen3_next"]
)
def test_defaults_may_be_spelled_out(model_type):
    short = json.loads(tiny_config(model_type).to_json_string())
    assert not differences(resaved(short, diff=False), short) and not differences(short, resaved(short, diff=False))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("num_hidden_layers", 3), ("vocab_size", 384), ("num_attention_heads", 8), ("hidden_act", "gelu")),
        *(("rms_norm_eps", 1e-6), ("eos_token_id", [2, 3]), ("num_key_value_heads", 2), ("a_new_key", 1)),
    ],
)
def test_a_difference_names_the_key_and_both_values(key, value):
    problem = differences(resaved(OLD) | {key: value}, OLD)[key]
    assert json.dumps(value) in problem and (json.dumps(OLD[key]) if key in OLD else "absent") in problem


def test_a_difference_under_a_renamed_key_or_in_a_section():
    assert "10000.0" in str(differences(resaved(OLD | {"rope_theta": 10000.0}), OLD))
    assert differences(resaved(OLD | {"rope_scaling": None}), OLD)
    source, changed = (json.loads(tiny_config("llava").to_json_string()) for _ in range(2))
    changed["vision_config"]["layer_norm_eps"] = 0.1
    assert list(differences(changed, source)) == ["vision_config.layer_norm_eps"]


def test_a_lost_key_differs_if_its_default_does():
    assert "absent (so 1e-06)" in str(differences({k: v for k, v in OLD.items() if k != "rms_norm_eps"}, OLD))
    assert not differences({k: v for k, v in OLD.items() if k != "hidden_act"}, OLD)
