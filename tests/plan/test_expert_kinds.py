"""Planning one expert of each kind gives what planning every weight would."""

import json
import random
from itertools import groupby

import pytest

from qconvert.errors import InputError
from qconvert.inputs.locate import open_checkpoint
from qconvert.io.header import Tensor
from qconvert.io.header_writer import write_header
from qconvert.layouts.reading import read_checkpoint
from qconvert.plan import dequantize
from qconvert.plan.quantize import selecting
from qconvert.plan.quantize.planner import plan_quantize
from qconvert.plan.recipe import make_recipe
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.report.record import planned_rows
from qconvert.schemes.formats import BF16
from qconvert.schemes.scaling import ScaleRule
from tests.sweeps import sample

CONFIG = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16", "hidden_size": 128}
SCHEMES = ["nvfp4", "fp8-block128", "fp8-tensor", "fp8-token", "mxfp8"]
PATTERNS = ["*.experts.1*", "*.0.mlp.experts.7", "*.experts.3.up_proj", "*.1.mlp.experts", "*down_proj", "*.q_proj"]


def hollow(folder, heads, config):
    """Only headers are read, so the data is a hole."""
    folder.mkdir()
    for file, (head, size) in heads.items():
        with (folder / file).open("wb") as stream:
            stream.write(head)
            stream.truncate(size)
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = open_checkpoint(folder, None)
    return StoredModel(checkpoint, read_checkpoint(checkpoint))


def mixture(folder, chance, experts=12, flaws=0.03):
    """Two layers, whose experts may be missing, ragged, biased or in another dtype, and lie in any of the shards."""
    tensors = [Tensor("model.embed_tokens.weight", "BF16", (64, 128))]
    for layer in ("model.layers.0", "model.layers.1"):
        tensors += [Tensor(f"{layer}.self_attn.{name}_proj.weight", "BF16", (128, 128)) for name in "qkvo"]
        tensors += [Tensor(f"{layer}.{name}_layernorm.weight", "BF16", (128,)) for name in ("input", "post_attention")]
        for module in (
            f"{layer}.mlp.experts.{n}.{name}_proj" for n in range(experts) for name in ("gate", "up", "down")
        ):
            flaw = chance.choice(["missing", "ragged", "dtype", "bias"]) if chance.random() < flaws else None
            weight = Tensor(
                f"{module}.weight", "F32" if flaw == "dtype" else "BF16", (128, 120 if flaw == "ragged" else 128)
            )
            tensors += [weight] * (flaw != "missing") + [Tensor(f"{module}.bias", "BF16", (128,))] * (flaw == "bias")
    if chance.random() < 0.5:
        chance.shuffle(tensors)
    cut = chance.randrange(1, len(tensors))
    shards = {f"model-0000{n}-of-00002.safetensors": own for n, own in ((1, tensors[:cut]), (2, tensors[cut:]))}
    return hollow(folder, {file: write_header(file, own, {}) for file, own in shards.items()}, CONFIG)


def any_request(chance):
    rules = {
        pattern: chance.choice([*SCHEMES, "dense"]) for pattern in chance.sample(PATTERNS, chance.choice([0, 0, 1, 2]))
    }
    recipe = make_recipe(chance.choice(SCHEMES), chance.sample(PATTERNS, chance.choice([0, 0, 1])), rules)
    layout = chance.choice([None, None, None, "modelopt", "comfyui", "dense"])
    rule = ScaleRule(chance.choice(["max", "search"]))  # a search weighs a layer's columns by the layers that feed it
    return Request(recipe, rule, layout, max_shard_size=chance.choice([None, None, 200_000]))


def outcome(planner):
    try:
        plan = planner()
    except InputError as error:
        return None, str(error)
    assert [shard.size for shard in plan.shards] == [len(shard.head) + shard.data_size for shard in plan.shards]
    assert all(shard.data_size == sum(op.target.nbytes for op in shard.contents) for shard in plan.shards)
    shards = [
        (shard.file, shard.head, list(shard.contents), [len([*unit]) for _, unit in groupby(shard.unit_keys)])
        for shard in plan.shards
    ]
    return plan, (shards, planned_rows(plan), plan.config, plan.side_configs, plan.verdicts, plan.notes)


@sample(15)
@pytest.mark.parametrize("seed", range(60))
def test_a_plan_is_the_same_if_no_expert_stands_for_another(seed, tmp_path, monkeypatch):
    def same_either_way(planner):
        plan, together = outcome(planner)
        with monkeypatch.context() as patch:
            for module in (selecting, dequantize):
                patch.setattr(module, "stand_ins_of", lambda source, marks: list(source.reading.weights))
            assert outcome(planner)[1] == together
        return plan

    chance = random.Random(seed)
    source, first, second = mixture(tmp_path / "source", chance), any_request(chance), any_request(chance)
    if plan := same_either_way(lambda: plan_quantize(source, first)):
        output = hollow(
            tmp_path / "output", {shard.file: (shard.head, shard.size) for shard in plan.shards}, plan.config
        )
        if plan.layout != "comfyui":  # whose markers are data
            same_either_way(lambda: plan_quantize(output, second))
            same_either_way(lambda: dequantize.plan_dequantize(output, BF16, None))


@pytest.mark.parametrize("rule", ["max", "search"])
@pytest.mark.parametrize("skip", [(), ("*.experts.7",)])
def test_more_experts_make_no_more_kinds(skip, rule, tmp_path):
    request = Request(make_recipe("nvfp4", skip), ScaleRule(rule))
    few, many = (plan_quantize(mixture(tmp_path / str(n), random.Random(0), n, flaws=0), request) for n in (12, 200))
    assert len(planned_rows(many)) == len(planned_rows(few)) + 2 * 3 * 188
    assert len({id(op) for op in many.kinds}) == len({id(op) for op in few.kinds})


def test_rows_of_one_kind_share_nothing_that_can_change(tmp_path):
    source = mixture(tmp_path / "source", random.Random(0), flaws=0)
    rows = planned_rows(plan_quantize(source, Request(make_recipe("nvfp4"), ScaleRule())))
    assert {type(row) for row in rows} == {dict}
    assert len({id(row["shape"]) for row in rows}) == len(rows)


def test_each_expert_of_a_stack_is_fed_by_its_own_layers(tmp_path):
    layer = "model.layers.0"
    tensors = [
        Tensor(f"{layer}.post_attention_layernorm.weight", "BF16", (128,)),
        Tensor(f"{layer}.mlp.experts.gate_up_proj", "BF16", (4, 128, 128)),
        Tensor(f"{layer}.mlp.experts.down_proj", "BF16", (4, 128, 64)),
    ]
    config = CONFIG | {"moe_intermediate_size": 64, "num_experts": 4}
    source = hollow(tmp_path / "model", {"model.safetensors": write_header("model", tensors, {})}, config)
    plan = plan_quantize(source, Request(make_recipe("nvfp4", (), {}), ScaleRule("search"), None))
    operations = {op.target.name: op for shard in plan.shards for op in shard.contents}
    for number in range(4):
        gate, up, down = (
            operations[f"{layer}.mlp.experts.{number}.{name}_proj.weight"] for name in ("gate", "up", "down")
        )
        assert down.importance.feeders == (gate.source, up.source)
