"""Values that look sound one at a time."""

import shutil

import pytest
import torch

import qconvert
from tests.checkpoints import DOWN, UP, codes_of, editing, normal, one_weight
from tools.tiny_models import save_tiny


@pytest.fixture
def source(tmp_path):
    return save_tiny("llama", tmp_path / "source")


def test_no_option_widens_a_limit_to_ruin(source, tmp_path):
    record = qconvert.quantize(source, "int4-group128", margin=3, output=tmp_path / "out")
    assert "max-error" in codes_of(record) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("scheme", ["nvfp4", "int4-group32", "mxfp4"])
def test_our_output_is_not_that_of_a_similar_model(source, tmp_path, scheme):
    qconvert.quantize(source, scheme, output=tmp_path / "out")
    with editing(source) as tensors:
        for name in (name for name in tensors if "_proj" in name):
            tensors[name] += 0.02 * normal(*tensors[name].shape, seed=9)
    assert "block-error" in codes_of(qconvert.verify(tmp_path / "out", source))


@pytest.mark.parametrize("keep_digests", [True, False])
def test_zeroed_rows_in_a_dense_layout(source, tmp_path, keep_digests):
    qconvert.quantize(source, "int4-group32", layout="dense", output=tmp_path / "out")
    with editing(tmp_path / "out", keep_digests) as tensors:
        tensors[f"{UP}.weight"][:8] = 0
    assert not qconvert.verify(tmp_path / "out", source)["passed"]


@pytest.mark.parametrize("scheme", ["fp8-token", "nvfp4", "int4-group128"])
def test_a_few_outliers_are_no_scale_bias(tmp_path, scheme):
    weight = normal(1024, 1024) * 0.75
    weight[3, 5], weight[500, 77], weight[900, 1000] = 90, -87, 93
    assert qconvert.quantize(one_weight(tmp_path, weight), scheme, layout="dense")["passed"]


@pytest.mark.parametrize("scheme", ["fp8-token", "nvfp4", "int8-row"])
def test_a_dead_layer_needs_no_source(source, tmp_path, scheme):
    qconvert.quantize(source, scheme, output=tmp_path / "out")
    with editing(tmp_path / "out") as tensors:
        tensors[f"{DOWN}.weight" if scheme == "fp8-token" else f"{DOWN}.weight_packed"].view(torch.uint8).zero_()
    assert codes_of(qconvert.verify(tmp_path / "out")) == {"dead-layer"}


def test_a_kv_scale_of_zero(source, tmp_path):
    qconvert.quantize(source, "fp8-token", output=tmp_path / "out")
    for value in 0.5, 0.0:
        with editing(release := shutil.copytree(tmp_path / "out", tmp_path / str(value))) as tensors:
            tensors |= {f"model.layers.{n}.self_attn.{x}_scale": torch.tensor(value) for n in range(2) for x in "kv"}
        assert codes_of(qconvert.verify(release)) == (set() if value else {"bad-scale"})
