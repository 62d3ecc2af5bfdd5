"""What `verify --run` makes of each way in which an engine ends, with a stand-in for vLLM."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from importlib.resources import files
from pathlib import Path

import jsonschema
import psutil
import pytest

import qconvert
from qconvert import InputError, ResourceError
from qconvert.inference.trial import process
from tests.checkpoints import codes_of, editing_json

SCHEMA = json.loads(files("qconvert.report").joinpath("schema.json").read_text())


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """The folder that holds the stand-in, and what it writes down."""
    (folder := tmp_path / "engine").mkdir()
    shutil.copy(Path(__file__).with_name("stand_in_vllm.py"), folder / "vllm.py")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(Path(qconvert.__file__).parent.parent)]))
    monkeypatch.setenv("STAND_IN_NOTES", str(folder))
    monkeypatch.setattr(process, "GRACE", 0.1)
    return folder


@pytest.fixture
def acting(model, notes, tmp_path):
    """A sound checkpoint on which the stand-in acts as told. No kernel of vLLM's has its scheme."""

    def make(how):
        qconvert.quantize(model, "fp8-group128", output=tmp_path / "out")
        with editing_json(tmp_path / "out/config.json") as config:
            config["quantization_config"]["stand_in"] = how
        return tmp_path / "out"

    return make


def verdict(record):
    return next(entry for entry in record["loads"] if entry["engine"] == "vllm")


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def all_gone(notes):
    def is_gone(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_for(lambda: all(map(is_gone, (notes / "pids").read_text().split())))


def test_what_ran_replaces_the_prediction_and_is_in_every_report(acting, model, notes, tmp_path, cli):
    out, reports = acting("near"), [tmp_path / f"report.{form}" for form in ("json", "md", "xml", "csv", "html")]
    assert codes_of(qconvert.verify(out, target="vllm")) == {"target"}
    flags = ["--target", "vllm", "--tensor-parallel", 2, "--threads", 3, "--trust-remote-code"]
    status, shown, _ = cli(
        "verify", out, "--against", model, "--run", "vllm", *flags, *(f"--report={r}" for r in reports)
    )
    record = json.loads(reports[0].read_text())
    jsonschema.validate(record, SCHEMA)
    assert status == 0 and record["summary"]["engine"]["output_error"] == pytest.approx(0.2, abs=0.03)
    assert verdict(record)["loads"] and verdict(record)["evidence"] == "ran here with vLLM 9.9 on cpu"
    said = "ran with version 9.9 on cpu, and passed"
    assert all(said in text for text in (shown, *(path.read_text() for path in reports[1:])))
    settings = json.loads((notes / "settings").read_text())
    assert [settings[key] for key in ("tensor_parallel_size", "threads", "trust_remote_code")] == [2, "3", True]


@pytest.mark.parametrize(
    ("how", "code", "words"),
    [
        ("raise", "run-failed", "KeyError"),
        ("crash", "run-failed", "crashed while running it (signal 9"),
        ("nan", "run-non-finite", "NaN"),
        ("far", "run-differs", "past the limit of 0.9"),
        ("weight_scale", "run-missing", "qkv.weight_scale"),
    ],
)
def test_an_engine_that_fails_is_a_finding(acting, model, how, code, words):
    record = qconvert.verify(acting(how), model if how == "far" else None, run="vllm", target="vllm")
    jsonschema.validate(record, SCHEMA)
    assert codes_of(record) == {code, "target"} and verdict(record)["loads"] is False
    assert words in verdict(record)["reason"] and not record["summary"]["engine"]["passed"]


def test_a_strict_limit_fails_a_checkpoint_that_loads(acting, model):
    record = qconvert.verify(acting("near"), model, run="vllm", max_output_error=0.1)
    assert codes_of(record) == {"run-differs"} and verdict(record)["loads"]


def test_an_input_scale_that_vllm_drops_is_not_missing(acting):
    assert qconvert.verify(acting("input_scale"), run="vllm")["passed"]


def test_a_hang_is_a_finding_and_leaves_no_process(acting, notes):
    record = qconvert.verify(acting("hang"), run="vllm", run_timeout=3)
    assert codes_of(record) == {"run-timeout"} and all_gone(notes)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_engine_ends_with_qconvert(acting, notes, tmp_path, how, status):
    command = [sys.executable, "-m", "qconvert", "verify", acting("hang"), "--run", "vllm"]
    with subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as running:
        started = wait_for((notes / "pids").exists)
        running.send_signal(how)
    assert started and running.returncode == status and all_gone(notes)


@pytest.mark.parametrize(("machine", "words"), [("no device", "finds no device"), ("busy", "Free memory")])
def test_an_engine_that_runs_nothing_here_is_no_finding(model, notes, monkeypatch, machine, words):
    monkeypatch.setenv("STAND_IN_MACHINE", machine)
    with pytest.raises(ResourceError, match=f"cannot start on this machine.*{words}"):
        qconvert.verify(model, run="vllm")


def test_a_package_that_a_worker_lacks_is_no_finding(acting):
    with pytest.raises(InputError, match=r"needs another package.*absent_kernels"):
        qconvert.verify(acting("package"), run="vllm")


def test_lack_of_memory_is_no_finding(acting):
    with pytest.raises(ResourceError, match="Memory ran out"):
        qconvert.verify(acting("memory"), run="vllm")


@pytest.mark.parametrize("how", ["raise", "crash", "nan"])
def test_a_source_that_does_not_run_is_no_finding(acting, model, how):
    with pytest.raises(InputError, match="The source cannot be run"):
        qconvert.verify(model, acting(how), run="vllm")


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_a_missing_engine_is_refused_before_the_checkpoint_is_opened(tmp_path, cli, engine):
    venv.create(tmp_path / "venv", symlinks=True)
    status, _, err = cli(
        "verify", tmp_path / "absent", "--run", engine, "--engine-python", tmp_path / "venv/bin/python"
    )
    assert status == 2 and f"needs {engine}, which {tmp_path}/venv/bin/python does not have" in err


@pytest.mark.parametrize("content", [None, "#!/bin/sh\nexit 0\n", "#!/bin/sh\nkill -9 $$\n", "no program"])
def test_a_bad_python_is_refused(model, tmp_path, content):
    if content:
        (tmp_path / "python").write_text(content)
        (tmp_path / "python").chmod(0o755)
    with pytest.raises(InputError, match=r"--engine-python .* Name a Python"):
        qconvert.verify(model, run="vllm", engine_python=tmp_path / "python")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"engine_python": sys.executable}, "needs --run"),
        ({"run": "comfyui"}, "Choose from"),
        ({"run": "vllm", "run_timeout": 0}, "positive"),
        ({"run": "vllm", "max_output_error": 0.1}, "needs --against"),
    ],
)
def test_bad_flags_are_refused(model, flags, words):
    with pytest.raises(InputError, match=words):
        qconvert.verify(model, **flags)


def test_an_engine_that_is_slow_to_start_is_not_called_broken(model, notes):
    (notes / "vllm.py").write_text("import time; time.sleep(120)")
    with pytest.raises(ResourceError, match=r"did not start in time.*raise --run-timeout"):
        qconvert.verify(model, run="vllm", run_timeout=0.5)


def test_with_the_cpu_as_the_device_the_engine_sees_no_gpu(acting, notes):
    assert qconvert.verify(acting("sound"), run="vllm", device="cpu")["passed"]
    assert (notes / "gpus").read_text() == ""
