"""GPTQ's config, beyond the plain cases that GPTQModel's own files cover."""

import pytest
import torch

from qconvert import InputError
from tests.layouts.files import FOREIGN, assert_same, decode, parts, read, save


@pytest.mark.parametrize(
    ("name", "file"), [("gptq-v1-reordered", "quantize_config.json"), ("awq", "quant_config.json")]
)
def test_the_oldest_releases_keep_their_config_in_a_side_file(name, file, tmp_path):
    tensors, config = parts(name)
    del config["quant_method"]
    assert_same(decode(save(tmp_path, tensors, documents={file: config})), decode(FOREIGN / name, tmp_path))


def test_dynamic_overrides_give_a_layer_its_own_width_or_keep_it_dense(tmp_path):
    tensors, config = parts("gptq-v1-3bit")
    config |= {"bits": 4, "dynamic": {r"-:.*\.1\.": {}, r"+:.*\.proj": {"bits": 3}}}
    reading = read(save(tmp_path, tensors, quantization=config)).whole()
    assert reading.weights == read(FOREIGN / "gptq-v1-3bit").weights
    assert [reading.reader.declares(module) for module in ("layers.1.proj", "layers.2.proj", "lm_head")] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "change", "tensor"),
    [
        ("gptq-v1-sym", {"checkpoint_format": "gptq_v2"}, "qzeros"),
        ("gptq-v1-reordered", {"desc_act": False}, "g_idx"),
        ("awq", {"zero_point": False}, "qzeros"),
        ("gptq-v1-reordered", {"bits": 8}, "qweight"),
        ("gptq-v1-reordered", {"group_size": 64}, "scales"),
    ],
)
def test_tensors_that_contradict_the_config_are_an_error(name, change, tensor, tmp_path):
    tensors, config = parts(name)
    with pytest.raises(InputError, match=rf"layers\.0\.proj\.{tensor}"):
        decode(save(tmp_path, tensors, quantization=config | change))


@pytest.mark.parametrize(("model_type", "is_conv1d"), [("gpt2", True), ("gpt_bigcode", False)])
def test_a_conv1d_layer_decodes_to_inputs_by_outputs(model_type, is_conv1d, tmp_path):
    """GPTQ packs a Conv1D layer as it would the linear one that does the same."""
    tensors, config = parts("gptq-v1-reordered")
    tensors = {name.replace("layers.0.proj", "h.0.mlp.c_proj"): tensor for name, tensor in tensors.items()}
    linear = decode(FOREIGN / "gptq-v1-reordered", tmp_path)["layers.0.proj.weight"]
    found = decode(save(tmp_path, tensors, quantization=config, config={"model_type": model_type}))
    assert torch.equal(found["h.0.mlp.c_proj.weight"], linear.T if is_conv1d else linear)
