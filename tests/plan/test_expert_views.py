"""Stacked experts: split on the right axis, and stacked again."""

import pytest
import torch

import qconvert
from qconvert.backends.base import Backend
from qconvert.runtime.tiles import cutting
from tests import checkpoints
from tests.checkpoints import decode, editing, load, normal, relative_error
from tests.sweeps import sample

PARENT = "model.layers.0.mlp.experts"
EXPERTS, HIDDEN, INNER = 3, 160, 160  # so that down_proj is square, and only gate_up_proj can tell the axes
FORMS = {"plain": "qwen3_moe", "transposed": "llama4_text", "interleaved": "gpt_oss"}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(Backend, "tile_values", 7000)
    monkeypatch.setattr(cutting, "TRANSPOSED_TILE_VALUES", 7000)


def stacked(folder, form):
    gate, up, down = (normal(EXPERTS, INNER, HIDDEN, seed=seed) for seed in range(3))
    gate_up = torch.stack([gate, up], 2).flatten(1, 2) if form == "interleaved" else torch.cat([gate, up], 1)
    tensors = {f"{PARENT}.gate_up_proj": gate_up, f"{PARENT}.down_proj": down}
    tensors = {name: tensor if form == "plain" else tensor.mT for name, tensor in tensors.items()}
    checkpoints.save_folder(folder, [tensors], {"model_type": FORMS[form], "dtype": "bfloat16"})
    return {"gate_proj": gate, "up_proj": up, "down_proj": down}


@sample(4)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scheme", ["fp8-token", "fp8-tensor", "fp8-block128", "nvfp4"])
def test_stacks_are_split_on_the_right_axis_and_restored(tmp_path, form, scheme):
    projections = stacked(tmp_path / "model", form)
    assert qconvert.quantize(tmp_path / "model", scheme, layout="compressed-tensors", output=tmp_path / "q")["passed"]
    tensors = load(tmp_path / "q")
    for name, stack in projections.items():
        for index, expected in enumerate(stack):
            assert relative_error(expected, decode(tensors, f"{PARENT}.{index}.{name}", scheme)) < (
                0.1 if scheme == "nvfp4" else 0.03
            )
    assert qconvert.dequantize(tmp_path / "q", output=tmp_path / "back")["passed"]
    source, back = load(tmp_path / "model"), load(tmp_path / "back")
    assert back.keys() == source.keys() and all(relative_error(source[name], back[name]) < 0.1 for name in source)
    for candidate, reference in (("q", "model"), ("back", "q"), ("back", "model")):
        assert qconvert.verify(tmp_path / candidate, tmp_path / reference)["passed"]
    if scheme != "fp8-block128":  # whose blocks start afresh in each projection
        qconvert.quantize(tmp_path / "model", scheme, layout="dense", output=tmp_path / "rounded")
        assert all(torch.equal(tensor, back[name]) for name, tensor in load(tmp_path / "rounded").items())


@pytest.mark.parametrize(
    ("form", "place"), [("plain", (1, 170, 9)), ("transposed", (1, 9, 170)), ("interleaved", (2, 9, 171))]
)
def test_a_nan_is_placed_in_the_stored_tensor(tmp_path, form, place):
    stacked(tmp_path / "model", form)
    with editing(tmp_path / "model") as tensors:
        tensors[f"{PARENT}.gate_up_proj"][place] = float("nan")
    with pytest.raises(qconvert.InputError) as raised:
        qconvert.quantize(tmp_path / "model", "fp8-token")
    assert f"gate_up_proj{list(place)} is NaN" in str(raised.value)


def test_a_stack_whose_axes_nothing_tells_is_refused(tmp_path):
    tensors = {f"{PARENT}.down_proj": normal(2, 32, 32), f"{checkpoints.OUT}.weight": normal(32, 32)}
    model = checkpoints.save_folder(tmp_path / "model", [tensors], {"model_type": "novel"})
    with pytest.raises(qconvert.InputError, match="--skip"):
        qconvert.quantize(model, "fp8-token")
    assert qconvert.quantize(model, "fp8-token", skip=["*.experts"])["passed"]


def test_a_missing_expert_is_missed(tmp_path):
    stacked(tmp_path / "model", "plain")
    qconvert.quantize(tmp_path / "model", "fp8-token", output=tmp_path / "q")
    with editing(tmp_path / "q") as tensors:
        for name in [name for name in tensors if f"{PARENT}.2." in name]:
            del tensors[name]
    assert checkpoints.codes_of(qconvert.verify(tmp_path / "q", tmp_path / "model")) == {"missing-tensor"}


def test_a_stacks_input_scale_goes_to_each_expert_and_is_not_called_dropped(tmp_path):
    tensors = {}
    for leaf, rows in (("gate_up_proj", 64), ("down_proj", 32)):
        tensors[f"{PARENT}.{leaf}"] = normal(2, rows, 32).to(torch.float8_e4m3fn)
        tensors |= {f"{PARENT}.{leaf}_scale": torch.tensor(2.0), f"{PARENT}.{leaf}_input_scale": torch.tensor(0.25)}
    quantization = {"quant_method": "fp8", "activation_scheme": "static"}
    config = {"model_type": "qwen3_moe", "quantization_config": quantization}
    vendor = checkpoints.save_folder(tmp_path / "vendor", [tensors], config)
    record = qconvert.quantize(vendor, layout="compressed-tensors", output=tmp_path / "moved")
    assert load(tmp_path / "moved")[f"{PARENT}.1.up_proj.input_scale"].item() == 0.25
    assert not record["notes"]
