"""`--method tune`: its metric alone, and the whole method on tiny models."""

import shutil
from types import SimpleNamespace

import pytest
import torch

import qconvert
from qconvert.inference.recording import MatrixKey
from qconvert.methods.gptq import decoder_layer, fitting, layer_pass
from qconvert.methods.gptq.output_metric import Gradients, metric_of
from qconvert.methods.gptq.token_sums import TokenBatch
from qconvert.methods.gptq.weight_matrices import output_channels
from tests.checkpoints import UP, codes_of, editing, shard_bytes
from tests.inference import models
from tests.sweeps import sample


@pytest.fixture
def run(llama, tmp_path):
    text = models.write_text(tmp_path / "text.txt", models.token_ids(512))

    def quantize(scheme="nvfp4", source=llama, name="out", **options):
        record = qconvert.quantize(source, scheme, method="tune", text=text, output=tmp_path / name, **options)
        assert record["passed"], record["findings"]
        return record

    return quantize


def metric_for(fitted, held_out):
    weight = torch.ones(fitted.shape[1], 8)
    return metric_of(weight, [TokenBatch(torch.ones(len(fitted), 8))], Gradients([fitted], held_out))


def test_rows_rely_on_the_metric_only_if_held_out_tokens_bear_it_out():
    random = torch.Generator().manual_seed(0)
    plain = torch.randn(1200, 48, generator=random)
    mixed = plain[:, :6] @ torch.randn(6, 48, generator=random) + 0.3 * plain
    assert metric_for(mixed[:1000], mixed[1000:])[1] is not None
    assert metric_for(mixed[:1000], plain[1000:])[1] is None
    assert metric_for(plain[:1000], plain[1000:])[1] is None


def test_a_token_counts_by_its_harm_and_none_drops_out():
    gradients = torch.ones(5, 4) * torch.tensor([0, 1, 1, 1, 10])[:, None]
    ((batch,), _) = metric_for(gradients, None)
    none, usual, _, _, harmful = batch.token_gains
    assert 0 < none < usual < harmful
    ((batch,), metric) = metric_for(torch.zeros(5, 4), torch.zeros(2, 4))
    assert batch.token_gains is None and metric is None


def test_a_stored_matrix_is_found_among_the_outputs_that_loading_joined_and_transposed():
    stack = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
    model = SimpleNamespace(model=SimpleNamespace(get_parameter=lambda _: stack))

    def channels(values):
        return output_channels(model, MatrixKey("experts", 1), SimpleNamespace(values=values))

    assert channels(stack[1].T[1::2]).tolist() == [1, 3, 5, 7]
    assert channels(stack[1][3:]).tolist() == [3, 4, 5]
    assert channels(stack[0]) is None


@sample(3)
@pytest.mark.parametrize(
    ("model_type", "scheme", "options"),
    [
        ("granitemoe", "nvfp4", {"activations": "static", "kv_cache": "fp8"}),
        ("qwen3_moe", "int8-row", {"activations": "dynamic"}),
        ("llama4_text", "fp8-token", {}),
        ("gpt2", "int4-group32-asym", {"layout": "dense"}),
        ("phi3", "fp8-block128", {}),
        ("gemma3_text", "mxfp4", {}),
        ("llama", "int3-group32-affine", {"layout": "mlx"}),
    ],
    ids=str,
)
def test_every_weight_is_weighed_and_passes_the_gate(run, tmp_path, monkeypatch, model_type, scheme, options):
    weighed = []
    monkeypatch.setattr(fitting, "metric_of", lambda *given: weighed.append(given[0].numel()) or metric_of(*given))
    source = models.save(models.build(model_type), tmp_path / "source")
    record = run(scheme, source, **options)
    assert sum(weighed) >= sum(row["parameters"] for row in record["tensors"] if row.get("output_error")) > 0
    verified = qconvert.verify(tmp_path / "out", source)
    assert verified["passed"] and verified["summary"]["rounding"] == "tune"


def test_it_resumes_with_the_same_bytes_and_no_second_sweep_and_damage_is_caught(run, llama, tmp_path, monkeypatch):
    run(name="whole")

    def killed(model, number, *others):
        if number == 1:
            raise KeyboardInterrupt
        return decoder_layer.compensate_layer(model, number, *others)

    with monkeypatch.context() as patched:
        patched.setattr(layer_pass, "compensate_layer", killed)
        with pytest.raises(KeyboardInterrupt):
            run()
    monkeypatch.delattr(layer_pass, "sweep_gradients")
    assert run()["run"]["resumed_layers"] == 1
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "whole")

    broken = shutil.copytree(tmp_path / "out", tmp_path / "broken")
    with editing(broken, keep_digests=False) as tensors:
        tensors[f"{UP}.weight_global_scale"] *= 1.12
    assert "scale-bias" in codes_of(qconvert.verify(broken, llama))
