import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import qconvert
from qconvert import InputError
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.pretrained import pretrained
from tests.checkpoints import DOWN, TINY_LLAMA, codes_of, editing, editing_json
from tests.inference import models

OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def compare(candidate, reference, text, trust=False):
    record = qconvert.verify(candidate, reference, logits=True, text=text, trust_remote_code=trust, tokens=128)
    return record["summary"]["logits"]


def test_the_figures_are_those_that_torch_and_transformers_compute(llama, text, tmp_path, capfd):
    qconvert.quantize(llama, "nvfp4", output=tmp_path / "out")
    found = compare(tmp_path / "out", llama, text)
    assert capfd.readouterr().out == ""
    ids = models.token_ids(128).view(2, 64)
    with torch.no_grad():
        loaded = [AutoModelForCausalLM.from_pretrained(path) for path in (llama, tmp_path / "out")]
        source, rounded = (model(ids, labels=ids, output_hidden_states=True) for model in loaded)
    p, q = (torch.distributions.Categorical(logits=side.logits[:, :-1].float()) for side in (source, rounded))
    kl = torch.distributions.kl_divergence(p, q).flatten()
    part_means = torch.stack([part.mean() for part in kl.tensor_split(32)])
    expected = {
        "kl": pytest.approx(kl.mean().item(), rel=0.02),
        "kl_stderr": pytest.approx(part_means.std().item() / 32**0.5, rel=0.05),
        "kl_median": pytest.approx(kl.median().item(), rel=0.03),
        "kl_p99": pytest.approx(kl.quantile(0.99).item(), rel=0.03),
        "kl_max": pytest.approx(kl.max().item(), rel=0.03),
        "top1_agreement": pytest.approx((p.mode == q.mode).float().mean().item(), abs=0.03),
        "perplexity": pytest.approx(rounded.loss.exp().item(), rel=2e-3),
        "source_perplexity": pytest.approx(source.loss.exp().item(), rel=2e-3),
        "tokens": 126,
        "sequence_length": 64,
        "simulated": ["weights"],
        "text": {"kind": "file", "name": "text.txt"},
    }
    assert {key: found[key] for key in expected} == expected
    first_layers = [side.hidden_states[1].float() for side in (source, rounded)]
    errors = (first_layers[1] - first_layers[0]).norm(dim=-1) / first_layers[0].norm(dim=-1)
    assert [layer["name"] for layer in found["layers"]] == ["model.layers.0", "model.layers.1"]
    assert found["layers"][0]["error"] == pytest.approx(errors.mean().item(), rel=0.03)
    assert codes_of(qconvert.verify(tmp_path / "out", llama, logits=True, text=text, max_kl=found["kl"] / 2)) == {
        "max-kl"
    }


def test_with_no_text_a_model_agrees_with_itself(llama):
    found = compare(llama, llama, None)
    assert (found["kl"], found["top1_agreement"], found["tokens"]) == (0, 1, 126)
    assert (found["text"]["kind"], found["simulated"]) == ("sampled", [])


def test_a_model_too_large_to_sample_gets_the_built_in_text(monkeypatch):
    monkeypatch.setattr("qconvert.inference.sampling.RESIDENT_BYTES", 0)
    found = compare(TINY_LLAMA, TINY_LLAMA, None)
    assert (found["kl"], found["text"]["kind"]) == (0, "built-in")


def test_one_layer_of_one_model_is_in_memory_at_a_time(llama, text, monkeypatch):
    models_seen = set()
    held = []
    fill = LayeredModel.fill

    def counting(model, tensors):
        fill(model, tensors)
        models_seen.add(model)
        layers = [layer for seen in models_seen for layer in seen.layers]
        held.append(sum(not hasattr(next(layer.parameters()), "released") for layer in layers))

    monkeypatch.setattr(LayeredModel, "fill", counting)
    compare(llama, llama, text)
    assert max(held) == 1 and sum(held) == 4  # and each layer is read once


def test_figures_that_are_not_finite_are_null_and_fail_the_gate(llama, copy, text):
    with editing(copy) as tensors:
        tensors[f"{DOWN}.weight"][0, 0] = torch.nan
    record = qconvert.verify(copy, llama, logits=True, text=text, max_kl=100)
    found = record["summary"]["logits"]
    assert (found["kl"], found["top1_agreement"], found["perplexity"]) == (None, None, None)
    assert "max-kl" in codes_of(record)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("kind", ["missing", "unexpected"])
def test_a_checkpoint_that_does_not_load_whole_gives_no_figures(kind, quantized, llama, copy, text, tmp_path):
    if quantized:
        qconvert.quantize(llama, "fp8-token", output=copy, overwrite=True)
    with editing(copy) as tensors:
        if kind == "missing":
            del tensors["model.norm.weight"]
        else:
            tensors["model.stray.weight"] = torch.ones(3)
    record = qconvert.verify(copy, llama, logits=True, text=text, max_kl=100)
    assert {"load", "max-kl"} <= codes_of(record) and "logits" not in record["summary"]
    assert any(f"1 {kind} tensors" in finding["problem"] for finding in record["findings"])


def test_tensors_that_the_source_does_not_use_either_are_no_fault(copy, text):
    with editing(copy) as tensors:
        tensors["mtp.norm.weight"] = torch.ones(3)
    assert compare(copy, copy, text)["kl"] == 0


def test_a_checkpoints_own_code_runs_only_when_it_is_trusted(llama, copy, text, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    (copy / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    with editing_json(copy / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    assert compare(copy, llama, text)["kl"] == 0  # by transformers' own class for the type
    with editing_json(copy / "config.json") as config:
        config["model_type"] = "own"
    for run in (
        lambda: compare(copy, llama, text),
        lambda: compare(llama, copy, text),
        lambda: qconvert.calibrate(copy, tmp_path / "stats.safetensors"),
    ):
        with pytest.raises(InputError, match="--trust-remote-code"):
            run()
    assert not marker.exists()
    assert compare(copy, llama, text, trust=True)["kl"] == 0
    assert marker.exists()


def test_the_models_run_quietly_on_the_threads_asked_for(llama, text, tmp_path, cli, monkeypatch):
    qconvert.quantize(llama, "nvfp4", output=tmp_path / "out")
    asked = []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    flags = "--logits", "--text", text, "--threads", 7, "--quiet"
    assert cli("verify", tmp_path / "out", "--against", llama, *flags) == (0, "", "")
    assert set(asked) == {7, torch.get_num_threads()}


def test_a_missing_text_is_refused_before_any_weight_is_read(llama, tmp_path):
    with pytest.raises(InputError, match="--text"):
        qconvert.verify(llama, llama, logits=True, text=tmp_path / "absent", progress=lambda *_: pytest.fail("read"))


def test_a_hub_id_is_loaded_at_the_commit_that_was_read():
    origin = SimpleNamespace(name="owner/model", revision="abc123", subfolder="")
    checkpoint = SimpleNamespace(origin=origin, index_file="model.safetensors.index.json", config_file="config.json")
    checkpoint.config = {}
    assert pretrained(checkpoint, False) == {
        "pretrained_model_name_or_path": "owner/model",
        "revision": "abc123",
        "trust_remote_code": False,
    }


def test_what_is_not_a_language_models_folder_is_refused(llama, copy, text):
    with pytest.raises(InputError, match=r"a folder with config\.json"):
        compare(shutil.copy(copy / "model.safetensors", copy / "other.safetensors"), llama, text)
    (copy / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(InputError, match="another kind of model than its source"):
        compare(llama, copy, text)


def test_quantize_gates_on_kl_before_the_output_gets_its_name(llama, text, tmp_path):
    options = {"output": tmp_path / "out", "text": text}
    failed = qconvert.quantize(llama, "nvfp4", max_kl=1e-9, **options)
    assert codes_of(failed) == {"max-kl"} and not (tmp_path / "out").exists()
    passed = qconvert.quantize(llama, "nvfp4", max_kl=2 * failed["summary"]["logits"]["kl"], **options)
    assert passed["run"]["published"] and passed["run"]["resumed_files"] == passed["summary"]["files"]
    stored = json.loads((tmp_path / "out/qconvert-report.json").read_text())
    assert stored["summary"]["logits"] == compare(tmp_path / "out", llama, text)
    assert qconvert.quantize(llama, "nvfp4", max_kl=1, dry_run=True)["passed"]
