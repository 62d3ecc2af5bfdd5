"""`verify --run transformers`, with transformers itself."""

import shutil

import numpy as np
import pytest
import torch

import qconvert
from qconvert.engines.transformers import runner as in_transformers
from qconvert.inference.trial import child
from qconvert.inference.trial.engine_trial import OUTPUT_ERROR, output_error
from tests.checkpoints import DOWN, TINY_LLAMA, UP, codes_of, editing, editing_json
from tests.inference.test_logits import OWN_CODE
from tests.sweeps import sample
from tools.tiny_models import save_tiny


def run(folder):
    """In this process, which has imported transformers already."""
    job = {"pretrained": {"pretrained_model_name_or_path": folder}, "device": "cpu", "has_tokenizer": False}
    return in_transformers.run(job | {"scratch": folder / "scratch"}, child.sequences_for)


def test_a_sound_output_runs_close_to_its_source(tmp_path):
    qconvert.quantize(TINY_LLAMA, "int8-row", output=tmp_path / "out")
    record = qconvert.verify(tmp_path / "out", TINY_LLAMA, run="transformers", target="transformers")
    engine = record["summary"]["engine"]
    assert record["passed"] and engine["model"] == "LlamaForCausalLM" and 0 < engine["output_error"] < 0.1


def test_missing_unread_and_infinite_values_are_findings(llama, tmp_path):
    with editing(shutil.copytree(llama, tmp_path / "copy")) as tensors:
        del tensors[f"{DOWN}.weight"]
        tensors[f"{UP}.weight_scale"] = torch.ones(1)
        tensors["model.norm.weight"][0] = torch.inf
    found = codes_of(qconvert.verify(tmp_path / "copy", run="transformers"))
    assert {"run-missing", "run-unused", "run-non-finite"} <= found


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    own, marker = shutil.copytree(llama, tmp_path / "own"), tmp_path / "ran"
    (own / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    with editing_json(own / "config.json") as config:
        config["model_type"] = "own"
        config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    with pytest.raises(qconvert.InputError, match="--trust-remote-code"):
        qconvert.verify(own, run="transformers")
    assert not marker.exists()
    assert qconvert.verify(own, run="transformers", trust_remote_code=True)["summary"]["engine"]["model"] == "OwnModel"


def test_a_layer_that_is_never_built_is_told_from_a_part_that_is_ignored(llama, tmp_path):
    with editing(shutil.copytree(llama, tmp_path / "copy")) as tensors:
        tensors |= {"draft.proj.weight": torch.ones(2, 2), f"{UP}.weight_scale": torch.ones(1)}
    found = run(tmp_path / "copy")
    assert found["ignored"] == [f"{UP}.weight_scale"] and "draft.proj.weight" in found["unused"]


@sample(3)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "llava", "bert", "t5", "whisper", "clip", "vit"])
def test_each_kind_of_model_passes_in_four_bits_and_fails_ruined(model_type, tmp_path):
    wanted = run(save_tiny(model_type, tmp_path / "source"))["outputs"]
    qconvert.quantize(tmp_path / "source", "int4-group32", output=tmp_path / "out")
    sound = run(tmp_path / "out")
    assert sound["missing"] == sound["unused"] == [] and 0 < output_error(wanted, sound["outputs"]) < OUTPUT_ERROR
    with editing(tmp_path / "out") as tensors:
        tensors |= {name: tensor * 16 for name, tensor in tensors.items() if name.endswith("weight_scale")}
    assert output_error(wanted, run(tmp_path / "out")["outputs"]) > OUTPUT_ERROR


def test_what_all_outputs_share_hides_no_error():
    wanted = 100 + np.random.default_rng(0).normal(size=(16, 64))
    assert output_error(wanted, np.tile(wanted.mean(0), (16, 1))) == pytest.approx(1)
    assert output_error(wanted, wanted[:, :32]) == np.inf
