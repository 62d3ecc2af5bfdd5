"""Rescalings as SmoothQuant and AWQ make them. The model itself says which of them cancel."""

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.models.model import Model
from qconvert.models.wiring import RESCALED, rescalable
from tests.checkpoints import UP, codes_of, editing, load, save_folder
from tests.inference import models
from tests.layouts.files import FOREIGN
from tests.sweeps import sample

TYPES = "llama qwen2 qwen3 gemma gemma2 phi phi3 cohere starcoder2 gpt_neox opt bloom nemotron granite stablelm"


def rescale(model):
    """Every column of every layer that our wiring says can be rescaled."""
    state, random = model.state_dict(), torch.Generator().manual_seed(0)
    known = Model(model.config.to_dict(), {name: tuple(tensor.shape) for name, tensor in state.items()})
    factors = {}
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear) or not (wire := rescalable(known, name)):
            continue
        holder = next((f"{each}.weight" for each in wire.feeders if f"{each}.weight" in state), wire.norm)
        if (wire.feeders and holder == wire.norm) or len(state[holder]) < module.in_features:
            continue
        if holder not in factors:
            factors[holder] = own = torch.randn(module.in_features, generator=random).mul(0.7).exp()
            offset = 0 if wire.feeders else wire.gain_offset
            for key, add in (holder, offset), (holder.removesuffix("weight") + "bias", 0):
                if key in state:
                    rows = state[key][-len(own) :]
                    rows.copy_((rows + add) / own.view(-1, *[1] * (rows.ndim - 1)) - add)
        module.weight.data *= factors[holder]
    return factors


def unstamped(source, scheme, output):
    """As from another tool, which rounds plainly."""
    qconvert.quantize(source, scheme, scale_rule="max", output=output)
    save_file(load(output), output / "model.safetensors", {"format": "pt"})
    return output


def release_of(model, tmp_path, scheme):
    return unstamped(models.save(model.bfloat16(), tmp_path / "rescaled"), scheme, tmp_path / "out")


@sample(5)
@pytest.mark.parametrize("model_type", TYPES.split())
def test_what_leaves_the_model_unchanged_is_recognised(tmp_path, model_type):
    assert model_type in RESCALED
    changes = {"num_key_value_heads": 4, "num_attention_heads": 4} if model_type == "phi3" else {}
    model, ids = models.build(model_type, **changes), models.token_ids(16)[None]
    source = models.save(model, tmp_path / "source")
    with torch.no_grad():
        before = model.float()(ids).logits
        assert rescale(model) and torch.allclose(model(ids).logits, before, atol=1e-4)
    record = qconvert.verify(release_of(model, tmp_path, "int8-row"), source)
    assert record["passed"] and record["summary"]["recognised"]["rescaling"], record["findings"]


@sample(4)
@pytest.mark.parametrize("scheme", ["int8-row", "int4-group32"])
@pytest.mark.parametrize("fault", ["norm", "one gain", "scales", "rows"])
def test_damage_to_a_rescaled_model_fails(tmp_path, scheme, fault):
    source, norm = (
        models.save(model := models.build("llama"), tmp_path / "source"),
        "model.layers.1.input_layernorm.weight",
    )
    rescale(model.float())
    release = release_of(model, tmp_path, scheme)
    assert qconvert.verify(release, source)["passed"]
    with editing(release) as tensors:
        if fault == "norm":
            tensors[norm] = load(source)[norm]
        elif fault == "one gain":
            tensors[norm][5] *= 3
        else:
            tensors[f"{UP}.weight_scale"][: 4 if fault == "rows" else None] *= 3 if fault == "rows" else 1.12
    assert codes_of(qconvert.verify(release, source))


@pytest.mark.parametrize("name", ["llmcompressor-fp8-block", "llmcompressor-nvfp4", "modelopt-fp8-block"])
def test_a_dequantized_copy_is_not_taken_for_a_rescaled_one(tmp_path, name):
    source = FOREIGN / name
    written = qconvert.dequantize(source, output=tmp_path / "out")
    record = qconvert.verify(tmp_path / "out", source)
    assert record["passed"] and not record["summary"].get("recognised")
    assert record["summary"]["relative_error"] == pytest.approx(written["summary"]["relative_error"], rel=1e-5)
    alone = qconvert.verify(tmp_path / "out")
    assert [row["name"] for row in record["tensors"]] == [row["name"] for row in alone["tensors"]]


@pytest.mark.parametrize(("gain", "noise", "is_sound"), [(-0.15, 1.3, True), (-0.15, 0, False), (2.5, 0, False)])
def test_a_column_that_compensation_rewrote_is_told_from_a_wrongly_scaled_one(tmp_path, gain, noise, is_sound):
    """GPTQ can load a column with more of the others' error than it has weight, as in SmolLM2's late layers."""
    random = torch.Generator().manual_seed(0)
    weight, moves = (torch.randn(512, 512, generator=random) for _ in range(2))
    weight[:, 7] *= 0.5
    moved = weight + 0.08 * moves
    moved[:, 0], moved[:, 7] = weight[:, 0], gain * weight[:, 7] + noise * 0.5 * moves[:, 7]
    source, changed = (
        save_folder(tmp_path / folder, [{f"{UP}.weight": values.bfloat16()}])
        for folder, values in (("source", weight), ("moved", moved))
    )
    record = qconvert.verify(unstamped(changed, "int4-group32", tmp_path / "out"), source)
    assert record["summary"]["recognised"] == {"compensation": 1}
    assert codes_of(record) == (set() if is_sound else {"channel-error"})
