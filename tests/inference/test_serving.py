"""Checkpoints are measured as they will be served: held to transformers and mlx-lm wherever those run them so."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.distributions import Categorical, kl_divergence

import qconvert
from qconvert import InputError
from tests import adapters
from tests.checkpoints import DOWN, codes_of, editing, editing_json
from tests.inference import models
from tests.stand_in_hub import REPO, serving
from tests.sweeps import sample
from tools.tiny_models import save_tiny

FOREIGN = Path(__file__).parents[2] / "fixtures/foreign"
IDS = models.token_ids(1024).view(-1, 64)
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


@pytest.fixture(scope="module")
def long_text(tmp_path_factory):
    return models.write_text(tmp_path_factory.mktemp("long") / "text.txt", IDS.flatten())


@pytest.fixture
def measured(long_text):
    def measure(checkpoint, source, **options):
        record = qconvert.verify(checkpoint, source, logits=True, text=long_text, **options)
        assert "load" not in codes_of(record), record["findings"]
        return record["summary"]["logits"]

    return measure


@torch.no_grad()
def logits_in_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    return model(IDS).logits.float()


def mean_kl(source_logits, logits):
    source, other = (Categorical(logits=side[:, :-1]) for side in (source_logits, logits))
    return kl_divergence(source, other).mean().item()


SCHEMES = {
    "int8 weights": ("int8-row", {}),
    "int8 by token": ("int8-row", {"activations": "dynamic", "transform": "none"}),
    "int8 static": ("int8-row", {"activations": "static", "transform": "none"}),
    "FP8 by token": ("fp8-token", {}),
    "FP8 static": ("fp8-tensor", {"activations": "static"}),
    "FP8 by group": ("fp8-block128", {"layout": "compressed-tensors"}),
    "FP8 cache": ("int8-row", {"kv_cache": "fp8"}),
    "NVFP4 W4A4": ("nvfp4", {"activations": "static"}),
    "MXFP4 W4A4": ("mxfp4", {"activations": "dynamic"}),
    "int4": ("int4-group32-asym", {}),
    "mixed": ("nvfp4", {"set": {"*.self_attn.*": "fp8-token"}}),
}


@sample(5)
@pytest.mark.parametrize("case", SCHEMES)
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "phi3"])
def test_the_kl_is_that_of_transformers(model_type, case, measured, long_text, tmp_path):
    scheme, options = SCHEMES[case]
    source = models.save(models.build(model_type, **WIDE), tmp_path / "source")
    if options.get("activations") == "static" or "kv_cache" in options:
        options = options | {"calibration": tmp_path / "stats.safetensors"}
        qconvert.calibrate(source, options["calibration"], text=long_text, tokens=256)
    assert qconvert.quantize(source, scheme, output=tmp_path / "out", **options)["passed"]
    expected = mean_kl(logits_in_transformers(source), logits_in_transformers(tmp_path / "out"))
    assert measured(tmp_path / "out", source)["kl"] == pytest.approx(expected, rel=0.05)


@sample(2)
@pytest.mark.parametrize("maker", ["qconvert", "mlx-lm"])
@pytest.mark.parametrize("model_type", ["llama", "gpt_neox", "qwen3_moe", "mixtral"])
def test_the_kl_is_that_of_mlx_lm(model_type, maker, measured, tmp_path):
    import mlx.core as mx
    import numpy as np
    from mlx_lm import utils

    model = models.build(model_type, intermediate_size=256).float()
    source = models.save(model, tmp_path / "source")
    with editing_json(source / "config.json") as config:  # mlx-lm reads the older keys
        config["rope_theta"] = config["rotary_emb_base"] = config["rope_parameters"]["rope_theta"]
        config["rotary_pct"] = config["rope_parameters"].get("partial_rotary_factor", 1)
        config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        config["num_experts"] = config.get("num_local_experts", config.get("num_experts"))
    if maker == "qconvert":
        qconvert.quantize(source, "int4-group32", layout="mlx", output=tmp_path / "out")
    else:
        model, config = utils.load_model(source)
        model, config = utils.quantize_model(model, config, group_size=32, bits=4)
        utils.save_model(tmp_path / "out", model)
        utils.save_config(config, tmp_path / "out/config.json")

    def logits_in_mlx(folder):
        model, _ = utils.load_model(folder)
        model.set_dtype(mx.float32)
        return torch.from_numpy(np.array(model(mx.array(IDS.numpy()))))

    expected = mean_kl(logits_in_mlx(source), logits_in_mlx(tmp_path / "out"))
    assert measured(tmp_path / "out", source)["kl"] == pytest.approx(expected, rel=0.05)


@sample(3)
@pytest.mark.parametrize(("scheme", "layout"), [("nvfp4", None), ("nvfp4", "modelopt"), ("int8-row", None)])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "llama4_text", "gpt_oss", "gpt2"])
def test_what_transformers_misloads_has_the_figure_of_its_decoded_twin(model_type, scheme, layout, measured, tmp_path):
    # In FP32, since in BF16 the order of a sum can send a token to another expert.
    source = models.save(models.build(model_type).float(), tmp_path / "source")
    assert qconvert.quantize(source, scheme, layout=layout, output=tmp_path / "out")["passed"]
    qconvert.dequantize(tmp_path / "out", output=tmp_path / "twin")
    expected = mean_kl(logits_in_transformers(source), logits_in_transformers(tmp_path / "twin"))
    assert measured(tmp_path / "out", source)["kl"] == pytest.approx(expected, rel=0.05)


@sample(2)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "mixtral", "gpt_oss"])
def test_the_inputs_of_experts_are_rounded(model_type, measured, long_text, tmp_path):
    source = models.save(models.build(model_type), tmp_path / "source")
    qconvert.calibrate(source, tmp_path / "stats.safetensors", text=long_text, tokens=256)
    options = {"skip": ["*.self_attn.*"], "calibration": tmp_path / "stats.safetensors"}
    figures = {}
    for layout, activations in [(None, "none"), (None, "static"), ("modelopt", "static")]:
        output = tmp_path / f"{layout}-{activations}"
        qconvert.quantize(source, "nvfp4", layout=layout, activations=activations, output=output, **options)
        figures[layout, activations] = measured(output, source, tokens=512)
    assert figures[None, "static"]["simulated"] == ["weights", "activations"]
    assert figures[None, "static"]["kl"] > 1.2 * figures[None, "none"]["kl"]
    assert figures["modelopt", "static"]["kl"] == pytest.approx(figures[None, "static"]["kl"], rel=0.15)


@sample(1)
@pytest.mark.parametrize("model_type", ["bert", "t5", "whisper"])
def test_inputs_are_rounded_though_transformers_would_only_decode_the_weights(model_type, tmp_path):
    source = save_tiny(model_type, tmp_path / "source")
    figures = {}
    for activations in ("none", "dynamic"):
        qconvert.quantize(source, "fp8-token", activations=activations, output=tmp_path / activations)
        figures[activations] = qconvert.verify(tmp_path / activations, source, logits=True)["summary"]["logits"]
    assert json.loads((tmp_path / "dynamic/config.json").read_text())["quantization_config"]["dequantize"]
    assert figures["dynamic"]["simulated"] == ["weights", "activations"]
    assert figures["dynamic"]["kl"] > 1.2 * figures["none"]["kl"]


@sample(2)
@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("model_type", ["llama", "gptj"])  # the second has attention code of its own
def test_cache_scales_that_are_far_too_small_show(model_type, layout, measured, long_text, tmp_path):
    source = models.save(
        models.build(model_type, **({"rotary_dim": 8} if model_type == "gptj" else {})), tmp_path / "m"
    )
    qconvert.calibrate(source, tmp_path / "stats.safetensors", text=long_text, tokens=256)
    options = {"kv_cache": "fp8", "calibration": tmp_path / "stats.safetensors", "layout": layout}
    qconvert.quantize(source, "fp8-token", output=tmp_path / "out", **options)
    sound = measured(tmp_path / "out", source, tokens=256)
    with editing(tmp_path / "out") as tensors:
        for name in tensors:
            tensors[name] = tensors[name] / 100 if name.endswith(".v_scale") else tensors[name]
    assert sound["simulated"] == ["weights", "activations", "kv_cache"]
    assert measured(tmp_path / "out", source, tokens=256)["kl"] > 5 * sound["kl"]


def foreign_llamas():
    source = json.loads((FOREIGN / "dense-llama/config.json").read_text())
    configs = {path.parent.name: json.loads(path.read_text()) for path in sorted(FOREIGN.glob("*/config.json"))}
    return [name for name, config in configs.items() if config.get("hidden_size") == source["hidden_size"]]


@sample(4)
@pytest.mark.parametrize("name", foreign_llamas())
def test_every_tools_output_is_measured(name, tmp_path):
    """Beside its own decoded twin, all that differs is what its config has an engine round."""
    twin = FOREIGN / name
    if name != "dense-llama":
        twin = tmp_path / "twin"
        qconvert.dequantize(FOREIGN / name, output=twin)
    summary = qconvert.verify(FOREIGN / name, twin, logits=True, tokens=32)["summary"]
    rounds_inputs = any(not precision.endswith("A16") for precision in summary.get("precisions", ()))
    assert ("activations" in summary["logits"]["simulated"]) == rounds_inputs
    assert (summary["logits"]["kl"] > 0) == (rounds_inputs or "kv_cache" in summary)
    assert summary["logits"]["kl"] < 0.1


def test_the_layer_that_is_damaged_is_the_one_that_adds_most(measured, tmp_path):
    source = models.save(models.build("llama", num_hidden_layers=4), tmp_path / "source")
    qconvert.quantize(source, "int8-row", set={"*.2.*": "mxfp4"}, output=tmp_path / "out")
    errors = [0, *(layer["error"] for layer in measured(tmp_path / "out", source, tokens=128)["layers"])]
    assert max(range(4), key=lambda number: errors[number + 1] - errors[number]) == 2


def test_a_source_with_an_adapter_is_run_with_no_merged_copy(llama, measured, tmp_path, monkeypatch):
    adapters.save_adapter(llama, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    qconvert.quantize(llama, "nvfp4", adapter=tmp_path / "adapter", output=tmp_path / "out")
    monkeypatch.setattr("qconvert.pipeline.convert", lambda *_: pytest.fail("a copy was written"))
    with torch.no_grad():
        unmerged = peft.PeftModel.from_pretrained(adapters.load(llama), tmp_path / "adapter")(IDS).logits
    expected = mean_kl(unmerged, logits_in_transformers(tmp_path / "out"))
    assert measured(tmp_path / "out", llama, adapter=tmp_path / "adapter")["kl"] == pytest.approx(expected, rel=0.05)
    assert qconvert.calibrate(llama, tmp_path / "stats.safetensors", adapter=tmp_path / "adapter", tokens=16)["passed"]


def test_a_source_on_the_hub_gives_the_local_figures(llama, measured, tmp_path):
    qconvert.quantize(llama, "fp8-token", output=tmp_path / "out")
    with serving(tmp_path / "home") as hub:
        hub.add(llama)
        options = {"tokens": 128, "reference": tmp_path / "run.safetensors"}
        from_hub = [measured(tmp_path / "out", REPO, **options) for _ in range(2)]
    assert from_hub == 2 * [measured(tmp_path / "out", llama, tokens=128)]


def test_an_input_scale_of_zero_is_named(llama, stats, text, tmp_path):
    qconvert.quantize(llama, "fp8-tensor", activations="static", calibration=stats, output=tmp_path / "out")
    with editing(tmp_path / "out") as tensors:
        tensors[f"{DOWN}.input_scale"] *= 0
    findings = qconvert.verify(tmp_path / "out", llama, logits=True, text=text)["findings"]
    assert any((finding["code"], finding["subject"]) == ("load", f"{DOWN}.input_scale") for finding in findings)


def test_a_rounding_that_cannot_be_simulated_is_refused_before_any_weight_is_read(llama, text, tmp_path):
    qconvert.quantize(llama, "fp8-token", output=tmp_path / "out")
    with editing_json(tmp_path / "out/config.json") as config:
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["output_activations"] = group["input_activations"]
    with pytest.raises(InputError, match="output_activations"):
        qconvert.verify(tmp_path / "out", llama, logits=True, text=text, progress=lambda *_: pytest.fail("read"))


@pytest.mark.parametrize("dry_run", [True, False])
def test_what_cannot_be_measured_is_refused_before_any_work(llama, tmp_path, dry_run):
    with editing_json(shutil.copytree(llama, tmp_path / "new") / "config.json") as config:
        config |= {"model_type": "unheard_of", "architectures": ["UnheardOfForCausalLM"]}
    options = {"max_kl": 1, "dry_run": dry_run, "progress": lambda *_: pytest.fail("work was done")}
    with pytest.raises(InputError, match="unheard_of"):
        qconvert.quantize(tmp_path / "new", "fp8-token", **options)
    rwkv = transformers.RwkvConfig(vocab_size=320, hidden_size=32, num_hidden_layers=2)
    transformers.RwkvForCausalLM(rwkv).save_pretrained(tmp_path / "rwkv")
    with pytest.raises(InputError, match="cannot be run a layer at a time"):
        qconvert.quantize(tmp_path / "rwkv", "fp8-token", output=tmp_path / "out", **options)
    with pytest.raises(InputError, match="takes at most 64 tokens"):
        qconvert.quantize(llama, "fp8-token", sequence_length=65, output=tmp_path / "out", **options)


def test_long_sequences_are_run_on_request(measured, tmp_path):
    source = models.save(models.build("llama", max_position_embeddings=4096), tmp_path / "source")
    assert [measured(source, source, **options)["sequence_length"] for options in ({}, {"sequence_length": 1024})] == [
        512,
        1024,
    ]
    with pytest.raises(InputError, match="too few tokens for one sequence"):
        measured(source, source, sequence_length=2048)


def test_the_standard_error_is_the_spread_between_texts(llama, tmp_path):
    qconvert.quantize(llama, "nvfp4", output=tmp_path / "out")
    figures = []
    for number, ids in enumerate(models.token_ids(8 * 256).view(8, -1)):
        text = models.write_text(tmp_path / f"{number}.txt", ids)
        figures.append(qconvert.verify(tmp_path / "out", llama, logits=True, text=text)["summary"]["logits"])
    spread = torch.tensor([entry["kl"] for entry in figures]).std().item()
    assert math.isclose(spread, sum(entry["kl_stderr"] for entry in figures) / 8, rel_tol=0.6)
