import json

import pytest
import torch

import qconvert
from qconvert import InputError
from tests.checkpoints import DOWN, codes_of, editing, load
from tools.tiny_models import save_tiny


@pytest.fixture
def wide(tmp_path):
    save_tiny("llama", tmp_path / "model", torch.float32)
    return tmp_path / "model"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_is_torchs(wide, tmp_path, cli, dtype):
    out = tmp_path / "out"
    assert cli("convert", wide, "--dtype", dtype, "--max-shard-size", "200kB", "-o", out)[0] == 0
    torch.testing.assert_close(
        load(out), {k: t.to(getattr(torch, dtype)) for k, t in load(wide).items()}, rtol=0, atol=0
    )
    assert json.loads((out / "config.json").read_text())["dtype"] == dtype and len(list(out.glob("*.safetensors"))) > 1
    qconvert.quantize(out, "int8-row", output=tmp_path / "int8")
    assert qconvert.verify(out, wide)["passed"] and qconvert.verify(tmp_path / "int8", wide)["passed"]
    with editing(out) as tensors:
        tensors[f"{DOWN}.weight"][3, 5] *= 1.05
    assert codes_of(qconvert.verify(out, wide)) == {"block-error"}


def test_an_overflow_is_an_error_and_an_underflow_a_warning(wide):
    with editing(wide) as tensors:
        tensors["model.norm.weight"] *= 1e-8
    assert [each["code"] for each in qconvert.convert(wide, dtype="float16")["findings"]] == ["flushed"]
    with editing(wide) as tensors:
        tensors["model.norm.weight"][7] = 7e4
    with pytest.raises(InputError, match=r"model.norm.weight\[7\] is 70000, which overflows float16"):
        qconvert.quantize(wide, "fp8-token", dtype="float16")


def test_quantize_casts_what_it_keeps(wide, tmp_path):
    assert qconvert.quantize(wide, "fp8-token", dtype="bfloat16", output=(out := tmp_path / "out"))["passed"]
    assert {tensor.dtype for tensor in load(out).values()} == {torch.bfloat16, torch.float8_e4m3fn}
    assert qconvert.verify(out, wide)["passed"]


def test_integers_and_a_narrow_models_fp32_states_are_left(model, tmp_path):
    extras = {"model.positions": torch.arange(4), "model.layers.0.mixer.A_log": torch.rand(4)}
    with editing(model) as tensors:
        tensors |= extras | {"model.norm.weight": tensors["model.norm.weight"].float()}
    qconvert.convert(model, dtype="float16")
    found = load(tmp_path / "model-fp16")
    assert all(torch.equal(found.pop(name), extras[name]) for name in extras)
    assert {tensor.dtype for tensor in found.values()} == {torch.float16}
