"""A method is its record and one entry in the registry, and a step is one entry in its list."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import qconvert
from qconvert import defaults
from qconvert.backends.select import Device
from qconvert.methods import METHODS, moves_weights
from qconvert.methods.method import Method, MethodSummary, Tolerance
from qconvert.plan import steps
from qconvert.plan.method_traits import MethodTraits
from qconvert.weights.adapter_terms import Gain, Update
from qconvert.weights.weight import Weights
from tests.checkpoints import DOWN, TINY_LLAMA, load


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_exactly_the_methods_that_run_the_model_have_a_pass(method):
    assert method.traits.runs_model == (method.load_pass is not None)


def test_only_a_known_method_is_taken_to_move_weights():
    assert moves_weights("gptq")
    assert not any(map(moves_weights, ["rtn", "from-a-later-release", "", None]))


def test_a_new_method_needs_only_its_entry(monkeypatch, tmp_path):
    datasets = []

    def choose_codes(source, dataset, jobs, folder, machine, start_progress):
        datasets.append(dataset)
        counts = {"tokens": dataset.tokens, "held_out_tokens": 0, "weights": 0, "searched": 0}
        return list(jobs), MethodSummary("idle", {}, counts, resumed_layers=0)

    model_pass = SimpleNamespace(choose_device=lambda *_: Device("cpu", "its own reason", 1), choose_codes=choose_codes)
    method = Method(MethodTraits("idle", runs_model=True), "Idling", Tolerance(steps=0.51), "max", lambda: model_pass)
    monkeypatch.setitem(METHODS, "idle", method)

    report = tmp_path / "report.md"
    options = {"method": "idle", "transform": "none", "seed": 3, "output": tmp_path / "out", "report": report}
    record = qconvert.quantize(TINY_LLAMA, "fp8-token", **options)
    assert record["passed"]
    assert [(dataset.tokens, dataset.seed) for dataset in datasets] == [(defaults.METHOD_TOKENS, 3)]
    assert record["run"]["device_reason"] == "its own reason"
    assert "Idling on" in report.read_text()
    assert qconvert.verify(tmp_path / "out", TINY_LLAMA)["summary"]["rounding"] == "idle"


def test_every_verb_reads_its_source_through_the_steps(monkeypatch, tmp_path):
    def refuse(parts, options):
        raise qconvert.InputError("the new step ran")

    monkeypatch.setattr(steps, "STEPS", (*steps.STEPS, refuse))
    calls = [
        lambda: qconvert.quantize(TINY_LLAMA, "fp8-token", output=tmp_path / "out"),
        lambda: qconvert.convert(TINY_LLAMA, output=tmp_path / "out"),
        lambda: qconvert.verify(TINY_LLAMA, against=TINY_LLAMA),
        lambda: qconvert.compare([TINY_LLAMA], against=TINY_LLAMA),
        lambda: qconvert.calibrate(TINY_LLAMA, tmp_path / "stats.safetensors"),
    ]
    for call in calls:
        with pytest.raises(qconvert.InputError, match="the new step ran"):
            call()


def test_a_step_changes_the_values_that_are_converted_and_run(monkeypatch, tmp_path):
    name = f"{DOWN}.weight"

    def double_one_weight(parts, options):
        (part,) = parts
        if part.checkpoint.label != str(TINY_LLAMA):
            return parts
        doubled = part.reading.weights[name]._replace(update=Update("BF16", (Gain(2.0),)))
        weights = Weights({**part.reading.weights.stored, name: doubled})
        return [replace(part, reading=replace(part.reading, weights=weights))]

    monkeypatch.setattr(steps, "STEPS", (*steps.STEPS, double_one_weight))
    qconvert.convert(TINY_LLAMA, output=tmp_path / "changed")
    assert torch.equal(load(tmp_path / "changed")[name], 2 * load(TINY_LLAMA)[name])
    assert qconvert.verify(tmp_path / "changed", TINY_LLAMA, logits=True, tokens=16)["summary"]["logits"]["kl"] == 0
