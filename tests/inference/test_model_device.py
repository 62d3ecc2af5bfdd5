"""Where a model runs, on a machine that is only said to have GPUs."""

import pytest
import torch

import qconvert
from qconvert import ResourceError
from qconvert.backends import select
from qconvert.backends.cuda import driver
from qconvert.inference.model_device import choose_model_device
from qconvert.methods.gptq import layer_pass


def fail(*_):
    raise AssertionError("CUDA was touched")


@pytest.fixture
def two_gpus(monkeypatch):
    """torch counts them, and our own kernels cannot be probed."""
    monkeypatch.setattr(driver, "load", object)
    monkeypatch.setattr(select, "visible_gpus", fail)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_the_cpu_never_starts_cuda(llama, tmp_path, monkeypatch):
    """With a driver that is too old, torch still counts the GPUs, and raises once it starts one."""
    monkeypatch.setattr(driver, "load", fail)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("_lazy_init", "get_rng_state", "manual_seed_all", "mem_get_info", "current_device"):
        monkeypatch.setattr(torch.cuda, name, fail)
    assert qconvert.calibrate(llama, tmp_path / "stats.safetensors", tokens=16, device="cpu")["run"]["device"] == "cpu"
    options = {"method": "gptq", "tokens": 16, "max_kl": 1.0, "device": "cpu"}
    record = qconvert.quantize(llama, "int8-row", output=tmp_path / "out", **options)
    assert record["passed"] and record["run"]["device"] == "cpu"


@pytest.mark.parametrize(
    ("asked", "one_gpu", "chosen"),
    [("auto", False, "cuda:0,1"), ("auto", True, "cuda:0"), ("cuda:1,0", True, "cuda:1"), ("reference", True, "cpu")],
)
def test_a_gpu_needs_no_probe(two_gpus, asked, one_gpu, chosen):
    assert choose_model_device(asked, None, one_gpu).name == chosen


def test_a_gpu_that_torch_cannot_use(two_gpus, monkeypatch):
    with pytest.raises(ResourceError, match="there is no cuda:2"):
        choose_model_device("cuda:2", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_model_device("auto", None).name == "cpu"
    with pytest.raises(ResourceError, match="driver too old"):
        choose_model_device("cuda", None)


def test_the_record_names_the_device_that_gptq_was_given(two_gpus, llama, text, tmp_path, monkeypatch):
    choose_codes = layer_pass.CompensationPass.choose_codes
    given = []

    def on_the_cpu(self, source, asked, jobs, folder, machine, start):
        given.append(machine.name)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        return choose_codes(self, source, asked, jobs, folder, choose_model_device("cpu", None), start)

    monkeypatch.setattr(layer_pass.CompensationPass, "choose_codes", on_the_cpu)
    options = {"method": "gptq", "transform": "none", "text": text, "device": "cuda:1", "output": tmp_path / "out"}
    record = qconvert.quantize(llama, "int8-row", **options)
    assert record["passed"] and given == [record["run"]["device"]] == ["cuda:1"]
