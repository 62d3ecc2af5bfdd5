"""Column weights from the checkpoint alone, held against what the model's layers really see."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qconvert
from qconvert.backends.select import choose
from qconvert.inputs.calibration_file import SQUARES
from qconvert.models.model import Model
from qconvert.models.wiring import wiring
from qconvert.pipeline import read
from qconvert.plan.quantize.planner import plan_quantize
from qconvert.plan.recipe import make_recipe
from qconvert.plan.request import Request
from qconvert.plan.schedule import schedule
from qconvert.runtime.importance import input_squares
from qconvert.runtime.numpy_decoding import as_tile, decode
from qconvert.runtime.pool import Pool
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import SCHEMES
from tests import checkpoints
from tests.backends import parity
from tests.checkpoints import DOWN, OUT, Q
from tests.inference import models
from tests.sweeps import sample


def estimates(folder):
    """For each searched layer, its estimated mean squares or None."""
    opened = read(folder, {})[0]
    plan = plan_quantize(opened, Request(make_recipe("fp8-token"), ScaleRule("search")))
    found = {}
    with Pool(choose("cpu", 1, 0)) as pool:
        for batch in (batch for job in schedule(plan)[0] for batch in job.batches):
            with opened.checkpoint.origin.store(batch.extents) as store:
                pairs = zip(batch.operations, input_squares(pool, store, list(batch.operations)), strict=True)
                found |= {op.target.module: squares for op, squares in pairs if op.scheme}
    return found


@pytest.mark.parametrize("model_type", ["qwen3", "gemma", "gemma3_text", "cohere", "nemotron", "gpt_neox", "gpt2"])
def test_the_table_names_the_norm_that_feeds_each_layer_and_how_it_stores_its_gain(model_type):
    model, inputs, outputs = models.build(model_type).float(), {}, {}

    def keep(name, module, args, output):
        inputs[name], outputs[name] = args, output

    for name, module in model.named_modules():
        module.register_forward_hook(partial(keep, name))
    with torch.no_grad():
        model(models.token_ids(8)[None])
    known = Model({"model_type": model_type}, {})
    wired = {name: found for name in inputs if (found := wiring(known, name))}
    assert len(wired) >= 4
    for name, (gain, offset, feeders) in wired.items():
        normed = outputs[gain.removesuffix(".weight")]
        for fed in filter(inputs.__contains__, feeders or [name]):
            assert inputs[fed][0].flatten().equal(normed.flatten())
        unit = normed / (model.get_parameter(gain) + offset)
        assert unit.square().mean().item() == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(
    ("model_type", "norm", "offset"), [("llama", "post_attention", 0), ("gemma2", "pre_feedforward", 1)]
)
def test_the_estimate_is_the_formula(model_type, norm, offset, tmp_path):
    source = models.save(models.build(model_type), tmp_path)
    found = estimates(source)
    w = {
        name.removeprefix("model.layers.0.").removesuffix(".weight"): t.double()
        for name, t in checkpoints.load(source).items()
    }
    first, second = ((w[f"{name}_layernorm"] + offset) ** 2 for name in ("input", norm))
    wanted = {
        Q: first,
        OUT: (w["self_attn.v_proj"] ** 2 @ first).view(2, 16).repeat_interleave(2, 0).flatten(),
        DOWN: (w["mlp.gate_proj"] ** 2 @ second) * (w["mlp.up_proj"] ** 2 @ second),
    }
    for module, squares in wanted.items():
        np.testing.assert_allclose(found[module], squares.clamp(min=squares.quantile(0.5)), rtol=1e-5)


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text"])
def test_each_expert_is_estimated_from_its_own_rows_whether_stacked_or_apart(model_type, tmp_path):
    model = models.build(model_type)
    found, layer = estimates(models.save(model, tmp_path)), model.model.layers[0]
    if model_type == "mixtral":
        name, rows = "block_sparse_moe.experts.2.w2", layer.mlp.experts.gate_up_proj[2]
    else:
        name, rows = "feed_forward.experts.2.down_proj", layer.feed_forward.experts.gate_up_proj[2].T
    squares = (rows.double() ** 2 @ layer.post_attention_layernorm.weight.double() ** 2).view(2, -1).prod(0).detach()
    assert all(estimate is not None for estimate in found.values())
    np.testing.assert_allclose(found[f"model.layers.0.{name}"], squares.clamp(min=squares.quantile(0.5)), rtol=1e-5)


@pytest.mark.parametrize(
    ("config", "gain", "equal"),
    [
        ({"model_type": "olmo2"}, 64, 14),
        ({"model_type": "unheard_of"}, 64, 14),
        ({"num_key_value_heads": 4}, 64, 2),
        ({}, 63, 4),
    ],
)
def test_columns_are_equal_where_the_wiring_is_unknown_or_does_not_fit(config, gain, equal, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "model")
    with checkpoints.editing_json(source / "config.json") as document, checkpoints.editing(source) as tensors:
        document |= config
        tensors["model.layers.0.input_layernorm.weight"] = torch.ones(gain)
    record = qconvert.quantize(source, "nvfp4", scale_rule="search", waive=["misfit-part"])
    assert record["passed"]
    assert any(f"equally in {equal} layers" in note for note in record["notes"])


def test_a_per_tensor_scheme_says_that_it_has_nothing_to_search(llama):
    notes = qconvert.quantize(llama, "fp8-tensor", scale_rule="search", dry_run=True)["notes"]
    assert [note for note in notes if "search" in note] == [
        "fp8-tensor has one scale a tensor, so there is nothing to search: it is as max."
    ]


@sample(scheme=["fp8-tensor", "int4-group32", "nvfp4"])
@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=str)
def test_no_block_is_worse_than_under_max_by_the_weighted_error(scheme):
    rng, backend = np.random.default_rng(3), choose("cpu", 1, 0).backend(0)
    x, weights = rng.standard_t(3, (128, 256)).astype(np.float32), np.maximum(rng.random(256, np.float32) ** 8, 1e-4)
    height, width = scheme.block_shape(*x.shape)

    def errors(rule):
        chosen = parity.scaling_for(scheme, as_tile(x), rule=rule, divides=False)
        error = decode(parity.encode(backend, as_tile(x), chosen, weights)[0]).astype(np.float64) - x
        return (error**2 * weights).reshape(-1, height, 256 // width, width).sum((1, 3))

    plain, searched = errors("max"), errors("search")
    assert (searched <= plain).all()
    assert searched.sum() < plain.sum() or scheme.block[0] is None or scheme.name == "mxfp8"


@pytest.mark.parametrize("calibrated", [False, True])
def test_bytes_depend_on_neither_threads_nor_backend(calibrated, llama, stats, tmp_path):
    outputs = []
    for number, (device, threads) in enumerate([("cpu", 1), ("cpu", 3), ("reference", 2)]):
        options = {"device": device, "threads": threads, "calibration": stats if calibrated else None}
        qconvert.quantize(llama, "nvfp4", scale_rule="search", output=tmp_path / str(number), **options)
        outputs.append(checkpoints.shard_bytes(tmp_path / str(number)))
    assert outputs[0] == outputs[1] == outputs[2]


def test_each_better_guide_leaves_a_layers_output_closer(llama, stats, tmp_path):
    squares, source = load_file(stats)[Q + SQUARES], checkpoints.load(llama)[f"{Q}.weight"].float()
    unknown = shutil.copytree(llama, tmp_path / "unknown")
    with checkpoints.editing_json(unknown / "config.json") as config:
        config["model_type"] = "olmo2"
    errors = []
    for number, (folder, calibration) in enumerate([(unknown, None), (llama, None), (llama, stats)]):
        qconvert.quantize(folder, "nvfp4", scale_rule="search", calibration=calibration, output=tmp_path / str(number))
        errors.append(
            ((checkpoints.decode(checkpoints.load(tmp_path / str(number)), Q, "nvfp4") - source) ** 2 @ squares).sum()
        )
    assert errors[0] > errors[1] > errors[2]
