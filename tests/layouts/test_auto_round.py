"""auto-round's config, beyond the plain cases that its own files cover."""

import pytest

from qconvert import InputError
from tests.layouts.files import FOREIGN, decode, parts, problems, read, save


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("mixed", {"packing_format": "auto_round:fake"}, "packed for auto_round:fake"),
        ("mixed", {"act_bits": 8}, "quantized activations"),
        ("mixed", {"packing_format": "auto_round"}, "qzeros: its content contradicts"),
        ("mixed", {"extra_config": {}}, r"mlp\.\w+\.scales: its shape"),
        ("asym", {"packing_format": None}, "no packing_format"),
        ("mxfp4", {"data_type": "mx_int", "packing_format": "auto_round"}, "4-bit mx_int"),
        ("mxfp4", {"rotation_config": {"block_size": 32}}, "rotated"),
        ("nvfp4", {"data_type": "nvfp4_v2"}, "4-bit nvfp4_v2"),
    ],
)
def test_what_only_looks_like_a_layout_that_we_read_is_refused(name, change, cause, tmp_path):
    tensors, config = parts(f"auto-round-{name}")
    with pytest.raises(InputError, match=cause):
        decode(save(tmp_path, tensors, quantization=config | change))


def test_extra_config_names_a_layer_by_a_pattern_or_by_the_end_of_its_name(tmp_path):
    tensors, config = parts("auto-round-mixed")
    config["extra_config"] = {".*mlp.*": {"bits": 8, "group_size": -1, "sym": None}, "o_proj": {"bits": 16}}
    path = save(tmp_path, tensors, quantization=config)
    assert read(path).whole().weights == read(FOREIGN / "auto-round-mixed").weights
    assert not problems(path)
    del config["extra_config"]["o_proj"]
    assert "o_proj: it is unquantized" in problems(save(tmp_path, tensors, quantization=config))
