"""GPTQ fits a model as it will be served: with rounded inputs, keys and values, and with its experts' routes."""

import pytest
import torch

import qconvert
from qconvert.inference.activation_rounding import ActivationRounder
from qconvert.inference.layer_calls import LayerCall
from qconvert.inference.layer_graph import record_layer
from qconvert.inference.recording import MatrixKey
from qconvert.methods.gptq import fitting, layer_pass, subset_fitting
from qconvert.methods.gptq.residual_writes import residual_writes
from qconvert.methods.gptq.static_scales import search_reach
from qconvert.plan.quantize import kv_cache
from qconvert.plan.quantize.activations import input_scale_for
from qconvert.schemes.formats import E4M3, INT8
from qconvert.schemes.scheme import NVFP4, TENSOR, Scheme
from tests.checkpoints import load, shard_bytes
from tests.inference import models


@pytest.fixture
def run(llama, text, tmp_path):
    def quantize(scheme="nvfp4", source=llama, name="out", **options):
        options = {"method": "gptq", "transform": "none"} | options
        record = qconvert.quantize(source, scheme, text=text, output=tmp_path / name, **options)
        assert record["passed"], record["findings"]
        return load(tmp_path / name)

    return quantize


@pytest.fixture
def fits(monkeypatch):
    """All that the pass fits, by the name of its first matrix."""
    seen = {}

    def noting(fits, *others):
        seen.update({fit.matrices[0].operation.target.module: fit for fit in fits})
        fitting.fit_all(fits, *others)

    monkeypatch.setattr(subset_fitting, "fit_all", noting)
    return seen


def test_the_inputs_that_are_fitted_are_those_that_the_stored_scale_gives(run, fits):
    tensors = run(activations="static")
    first = fits["model.layers.0.self_attn.k_proj"].batches[0]
    scale = 1 / tensors["model.layers.0.self_attn.q_proj.input_global_scale"].item()
    served = ActivationRounder(NVFP4, scale)(first.source_inputs)
    assert torch.isclose(first.inputs, served, rtol=1e-2).float().mean() > 0.99
    assert not torch.equal(first.inputs, first.source_inputs)


@pytest.mark.parametrize("options", [{"activations": "none"}, {"layout": "dense"}], ids=str)
def test_inputs_that_no_engine_rounds_are_fitted_as_they_are(run, fits, options):
    run(**options)
    first = fits["model.layers.0.self_attn.k_proj"].batches[0]
    assert torch.equal(first.inputs, first.source_inputs)


def test_the_cache_gets_its_scales_from_the_same_pass_and_is_rounded_in_it(run, fits, llama, text, tmp_path):
    run(name="plain")
    unrounded = fits["model.layers.0.self_attn.o_proj"].batches[0].inputs
    ours = run(kv_cache="fp8")
    assert not torch.equal(fits["model.layers.0.self_attn.o_proj"].batches[0].inputs, unrounded)

    qconvert.calibrate(llama, tmp_path / "stats.safetensors", text=text)
    options = {"kv_cache": "fp8", "calibration": tmp_path / "stats.safetensors"}
    qconvert.quantize(llama, "nvfp4", output=tmp_path / "calibrated", **options)
    theirs = load(tmp_path / "calibrated")
    scales = [name for name in theirs if name.endswith(("k_scale", "v_scale"))]
    assert scales and ours.keys() == theirs.keys()
    # The search adds up to two octaves. The pass cuts the text into other sequences, so its largest key differs too.
    assert all(0.65 < ours[name].item() / theirs[name].item() < 4 * 1.35 for name in scales)


def test_a_layer_that_shares_a_cache_gets_the_scales_of_the_one_that_wrote_it(run, tmp_path):
    settings = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    settings |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16}
    source = models.save(models.build("gemma4_text", **settings), tmp_path / "source")
    tensors = run("fp8-token", source, kv_cache="fp8")
    for side in ("k_scale", "v_scale"):
        writer, reader = (tensors[f"model.layers.{number}.self_attn.{side}"] for number in range(2))
        assert writer == reader > 0


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        (["0.self_attn"], "did not expect model.layers.1.self_attn"),
        (["0.self_attn", "0.mlp"], "no keys and values in model.layers.0.mlp"),
    ],
)
def test_a_cache_that_the_names_mistook_is_refused(run, monkeypatch, tmp_path, modules, words):
    monkeypatch.setattr(kv_cache, "_attention_modules", lambda _: {f"model.layers.{module}" for module in modules})
    with pytest.raises(qconvert.InputError, match=words):
        run(kv_cache="fp8")
    assert not (tmp_path / "out").exists()


def reach_over_largest(scheme, rows):
    def rounder_for(reach):
        return ActivationRounder(scheme, input_scale_for(reach, scheme, margin=0))

    return search_reach(rows.split(500), rounder_for) / rows.abs().max().item()


def test_the_search_takes_free_headroom_and_clips_only_an_outlier_that_costs_more():
    rows = torch.randn(4000, 128, generator=torch.Generator().manual_seed(0))
    assert reach_over_largest(Scheme(E4M3, TENSOR), rows) > 2
    assert reach_over_largest(NVFP4, rows) > 2
    rows[17, 3] = 50
    assert reach_over_largest(Scheme(INT8, TENSOR), rows) < 0.7
    rows[17, 3] = 3000  # now it is most of the signal, as an attention sink is
    assert reach_over_largest(Scheme(E4M3, TENSOR), rows) >= 1


def writes_of(model):
    """Returns the first layer's writes on a few tokens, with the layer's input and its router's outputs."""
    layer = model.float().requires_grad_(False).model.layers[0]
    calls = []

    def note_call(_module, args, kwargs):
        calls.append(LayerCall(args[0], args[1:], kwargs))

    with layer.register_forward_pre_hook(note_call, with_kwargs=True):
        model(models.token_ids(40).view(2, 20), use_cache=False)
    return residual_writes(record_layer(layer, "layer", calls[0])).by_matrix


def test_writers_are_found_with_their_multiplier_and_their_routers_weights():
    model = models.build("granitemoe", residual_multiplier=0.25, num_local_experts=4, num_experts_per_tok=2)
    model.set_experts_implementation("eager")
    writes = writes_of(model)
    attention = writes.pop(MatrixKey("layer.self_attn.o_proj.weight"))
    assert torch.equal(attention.tokens, torch.arange(40))
    assert (attention.factors == 0.25).all()
    assert {key.parameter for key in writes} == {"layer.block_sparse_moe.experts.down_proj"}
    tokens, factors = map(torch.cat, zip(*writes.values(), strict=True))
    assert (tokens.bincount() == 2).all()
    assert torch.allclose(tokens.bincount(factors[:, 0]), torch.tensor(0.25))


def test_an_output_that_passes_through_a_norm_is_no_write():
    assert not writes_of(models.build("gemma3_text"))


@pytest.mark.parametrize("model_type", ["granitemoe", "llama4_text"])
def test_an_expert_is_given_the_same_tokens_in_both_streams(run, fits, tmp_path, model_type):
    run(source=models.save(models.build(model_type), tmp_path / "source"), activations="static")
    experts = [
        fit for module, fit in fits.items() if ".1." in module and "shared" not in module and "attn" not in module
    ]
    assert experts
    for fit in experts:
        batch = fit.batches[0]
        assert torch.cosine_similarity(batch.inputs.float(), batch.source_inputs.float()).min() > 0.5
        assert len(batch.token_gains) == len(batch.inputs)
    assert any(fit.batches[0].drift for fit in experts)


def test_a_layers_solves_are_shared_among_the_devices(run, tmp_path, monkeypatch):
    source = models.save(models.build("qwen3_moe"), tmp_path / "source")
    monkeypatch.setattr(fitting, "CPU_BATCH_BYTES", 1)
    run(source=source, name="one")
    used = set()
    solve = fitting._Batch.solve
    monkeypatch.setattr(fitting._Batch, "solve", lambda batch: used.add(batch.device.index) or solve(batch))
    monkeypatch.setattr(layer_pass, "devices_of", lambda _: [torch.device("cpu"), torch.device("cpu", 1)])
    run(source=source, name="two")
    assert used == {None, 1}
    assert shard_bytes(tmp_path / "one") == shard_bytes(tmp_path / "two")
