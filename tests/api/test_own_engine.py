"""`quantize --run` and `--engine-python` on a model that no table has.

The survey is the one that vLLM gave for `make new-model`. A stand-in takes the place of its loader.
"""

import json
import lzma
import os
import shutil
import sys
from pathlib import Path

import pytest

import qconvert
from qconvert import InputError, ResourceError
from qconvert.inference.trial import loader_jobs, process
from qconvert.inference.trial.process import Attempt
from tests.checkpoints import codes_of, editing_json
from tools.conformance.new_model import write_model

ROOT = Path(__file__).parents[2]
SURVEYS = json.loads(lzma.decompress((ROOT / "fixtures/engines/new-model-survey.json.xz").read_bytes()))
SOUND_LOAD = {"model": "Nova", "missing": [], "unused": [], "ignored": []}


class StandInLoader:
    """Answers each task as told, and notes what it was shown."""

    def __init__(self):
        self.answers = {"survey": {"surveys": SURVEYS}, "load": SOUND_LOAD}
        self.jobs = []

    def __call__(self, python, job, seconds, environment):
        self.jobs.append(job | {"files": sorted(os.listdir(job["folder"]))})
        answer = self.answers[job["task"]]
        stage = "load" if "error" in answer else "done"
        result = {"stage": stage, "capability": job["capability"], "version": "9.9", "device": "a pretended SM90"}
        return Attempt(result | answer, None, 0, seconds, ["its last words"], [])

    @property
    def tasks(self):
        return [job["task"] for job in self.jobs]


@pytest.fixture
def loader(tmp_path, monkeypatch):
    """A vLLM that finds no GPU."""
    (engine := tmp_path / "engine").mkdir()
    shutil.copy(ROOT / "tests/inference/trial/stand_in_vllm.py", engine / "vllm.py")
    monkeypatch.setenv("PYTHONPATH", str(engine))
    monkeypatch.setenv("STAND_IN_NOTES", str(engine))
    monkeypatch.setenv("STAND_IN_MACHINE", "no device")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(process, "GRACE", 0.1)
    monkeypatch.setattr(loader_jobs, "attempt", StandInLoader())
    return loader_jobs.attempt


@pytest.fixture
def new(tmp_path):
    write_model(tmp_path / "new")
    return tmp_path / "new"


def verdict(record):
    return next(entry for entry in record["loads"] if entry["engine"] == "vllm")


def test_with_no_engine_the_error_says_how_to_finish(new):
    with pytest.raises(InputError, match=r"add --run vllm --engine-python.*leave out --target vllm.*verify --run vllm"):
        qconvert.quantize(new, "fp8-token", target="vllm", dry_run=True)


def test_a_load_of_the_staged_output_meets_the_target(new, loader, tmp_path):
    record = qconvert.quantize(new, "fp8-token", target="vllm", run="vllm", output=tmp_path / "out")
    assert record["passed"] and verdict(record)["loads"] and "no token was run" in verdict(record)["reason"]
    assert record["summary"]["engine"]["finite"] is None
    survey, load = loader.jobs
    assert survey["has_draft"] and load["has_draft"]
    scale = "model.layers.0.mlp.up_proj.weight_scale"
    assert scale in load["outline"] and scale not in survey["outline"]
    assert json.loads((tmp_path / "out/qconvert-report.json").read_text())["summary"]["engine"]["passed"]
    assert qconvert.verify(tmp_path / "out", new)["passed"]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (SOUND_LOAD | {"missing": ["mlp.weight_scale"]}, "run-missing"),
        (SOUND_LOAD | {"unused": ["mlp.input_scale"], "ignored": ["mlp.input_scale"]}, "run-unused"),
        ({"error": "KeyError: 'weight_scale'"}, "run-failed"),
    ],
)
def test_an_output_that_the_engine_does_not_load_gets_no_name(new, loader, tmp_path, answer, code):
    loader.answers["load"] = answer
    record = qconvert.quantize(new, "fp8-token", target="vllm", run="vllm", output=tmp_path / "out")
    assert codes_of(record) == {code} and verdict(record)["loads"] is False
    assert record["run"]["engine_log"] == ["its last words"]
    assert not (tmp_path / "out").exists()


def test_the_plan_follows_the_engines_answer(new, loader):
    """vLLM's answer is changed, to have it build one layer unquantized."""
    surveys = json.loads(json.dumps(SURVEYS))
    for lookups in surveys["model"]["quantized"].values():
        for layer in (0, 1):
            del lookups[f"model.layers.{layer}.self_attn.o_proj"]
    loader.answers["survey"] = {"surveys": surveys}
    record = qconvert.quantize(new, "fp8-token", run="vllm", dry_run=True)
    schemes = {row["name"]: row["scheme"] for row in record["tensors"]}
    assert schemes["model.layers.1.self_attn.o_proj.weight"] == "dense"
    assert schemes["model.layers.1.self_attn.q_b_proj.weight"] == "fp8-token"
    assert loader.tasks == ["survey"] and any("built it without weights" in note for note in record["notes"])
    # The answer holds for that call alone.
    plain = qconvert.quantize(new, "fp8-token", dry_run=True)
    assert {row["scheme"] for row in plain["tensors"] if row["name"].endswith("1.self_attn.o_proj.weight")} == {
        "fp8-token"
    }


def test_an_answer_is_kept_until_the_config_changes(new, loader, tmp_path):
    for _ in range(2):
        qconvert.quantize(new, "nvfp4", run="vllm", dry_run=True)
    assert loader.tasks == ["survey"]
    (kept,) = (tmp_path / "cache/qconvert/engines").iterdir()
    kept.write_text("{")
    qconvert.quantize(new, "nvfp4", run="vllm", dry_run=True)
    with editing_json(new / "config.json") as config:
        config["rms_norm_eps"] = 1e-4
    qconvert.quantize(new, "nvfp4", run="vllm", dry_run=True)
    assert loader.tasks == ["survey"] * 3


def test_the_engine_is_shown_a_checkpoints_code_only_if_that_is_trusted(new, loader):
    qconvert.quantize(new, "nvfp4", run="vllm", dry_run=True, trust_remote_code=True)
    loader.answers["survey"] = {"error": "ValueError: pass trust_remote_code=True", "blame": "trust"}
    with pytest.raises(InputError, match="pass --trust-remote-code"):
        qconvert.quantize(new, "nvfp4", run="vllm", dry_run=True)
    assert [job["files"] for job in loader.jobs] == [["config.json", "configuration_small.py"], ["config.json"]]


def test_a_model_that_cannot_be_built_without_weights_is_left_to_the_run(new, loader, tmp_path):
    loader.answers["survey"] = {"error": "RuntimeError: no meta kernel"}
    record = qconvert.quantize(new, "fp8-token", target="vllm", run="vllm", output=tmp_path / "out")
    assert record["passed"] and any("no meta kernel" in note for note in record["notes"])


def test_the_engines_answer_alone_does_not_meet_the_target(new, loader):
    with pytest.raises(InputError, match="add --run vllm"):
        qconvert.quantize(new, "fp8-token", target="vllm", engine_python=sys.executable, dry_run=True)
    assert loader.tasks == ["survey"]


def test_what_is_known_to_fail_is_refused_before_any_work(new, loader):
    with pytest.raises(InputError, match="cannot load fp8-group128"):
        qconvert.quantize(new, "fp8-group128", target="vllm", run="vllm", layout="compressed-tensors")
    assert "load" not in loader.tasks


def test_a_load_without_values_does_not_overrule_a_known_failure(model, loader, tmp_path):
    qconvert.quantize(model, "fp8-e5m2-token", output=tmp_path / "out")
    record = qconvert.verify(tmp_path / "out", target="vllm", run="vllm")
    assert codes_of(record) == {"target"} and verdict(record)["loads"] is False


@pytest.mark.parametrize("flags", [{"device": "cuda"}, {"max_output_error": 0.5}])
def test_flags_that_need_a_gpu_are_not_answered_by_the_loader(model, loader, flags):
    with pytest.raises(ResourceError, match="cannot start on this machine"):
        qconvert.verify(model, model, run="vllm", **flags)
    assert loader.tasks == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"engine_python": sys.executable}, "needs --run"),
        ({"engine_python": sys.executable, "target": ["vllm", "sglang"]}, "one --target"),
        ({"run_timeout": 5}, "needs --run"),
        ({"run": "sglang"}, "needs sglang"),
    ],
)
def test_bad_flags_are_refused(model, flags, words):
    with pytest.raises(InputError, match=words):
        qconvert.quantize(model, "fp8-token", dry_run=True, **flags)
