"""`--transform`: it changes the weights and not what they compute, it helps, and `verify` holds an output to it."""

import base64
import json
import shutil
from contextlib import contextmanager
from unittest.mock import Mock, patch

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef

import qconvert
from qconvert import InputError
from qconvert.checkpoint.side_files import TRANSFORM_FILE
from qconvert.inference.layered_model import LayeredModel
from qconvert.methods.transforms import choosing
from tests.checkpoints import DOWN, codes_of, editing, editing_json, load
from tests.inference import models
from tests.sweeps import sample

IDS = models.token_ids(1024)
LOUD_CHANNELS = [5, 40]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return models.write_text(tmp_path_factory.mktemp("text") / "text.txt", IDS)


def with_outliers(model):
    """Makes two channels of each norm's outputs 30 times as loud as the rest, and the weights that read them quiet."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("layernorm.weight"):
                parameter[LOUD_CHANNELS] *= 30
            elif name.endswith(
                ("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")
            ):
                parameter[:, LOUD_CHANNELS] /= 30
    return model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return models.save(with_outliers(models.build("llama")), tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def smoothed(source, text, tmp_path_factory):
    """The default conversion to int8 with int8 activations: its folder, and its record."""
    output = tmp_path_factory.mktemp("smoothed") / "out"
    return output, qconvert.quantize(source, "W8A8", output=output, text=text, tokens=512)


@torch.no_grad()
def logits_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(IDS[None, :48]).logits


# What each architecture has in its two layers: the groups that can be smoothed, and what can be rotated.
WIRINGS = {
    "llama": (8, ["residual", "values"]),
    "qwen2": (8, ["residual", "values"]),
    "qwen3": (8, ["residual", "values"]),
    "phi3": (8, ["residual"]),
    "mixtral": (8, ["residual", "values"]),
    "qwen3_moe": (8, ["residual", "values"]),
    "granitemoe": (8, ["residual", "values"]),
    "deepseek_v3": (13, ["residual"]),
    "gemma": (8, ["residual", "values"]),
    "gemma2": (8, None),
    "gemma3_text": (8, None),
    "olmo2": (4, None),
    "gpt2": (6, ["residual"]),
    "gpt_neox": (6, ["residual"]),
    "opt": (8, None),
    "cohere": (6, ["residual", "values"]),
}


@sample(4)
@pytest.mark.parametrize("transform", ["smooth", "rotate"])
@pytest.mark.parametrize("model_type", WIRINGS)
def test_with_no_rounding_a_transformed_model_gives_the_source_s_logits(
    model_type, transform, text, tmp_path, monkeypatch
):
    monkeypatch.setattr("qconvert.methods.transforms.smoothing.LEAST_GAIN", 1000)  # so that every group is smoothed
    groups, rotated = WIRINGS[model_type]
    source = models.save(models.build(model_type).float(), tmp_path / "source")
    options = {"output": tmp_path / "out", "transform": transform, "text": text, "tokens": 512}
    if transform == "rotate" and rotated is None:
        with pytest.raises(InputError, match="--transform rotate does not apply"):
            qconvert.quantize(source, "int8-row", **options)
        return
    record = qconvert.quantize(source, "int8-row", **options)
    assert record["passed"], record["findings"]
    assert qconvert.verify(tmp_path / "out", source)["passed"]
    summary = record["summary"]["transform"]
    assert (summary["smoothed"], summary["rotated"]) == (groups, rotated if transform == "rotate" else [])

    write_unrounded(source, tmp_path / "out", tmp_path / "unrounded")
    torch.testing.assert_close(logits_of(tmp_path / "unrounded"), logits_of(source), atol=1e-4, rtol=1e-3)


def write_unrounded(source, output, folder):
    """Writes the source under an output's transform, with formulas that share nothing with the product's."""
    (transform,) = json.loads((output / TRANSFORM_FILE).read_text())["transforms"]
    shutil.copytree(source, folder)
    with editing(folder) as tensors:
        for head, embedding in transform["untied"].items():
            tensors[head] = tensors[embedding].clone()
        for name, terms in transform["weights"].items():
            for term in terms:
                tensors[name] = under_term(tensors[name], term, transform["factors"]).contiguous()
    if transform["untied"]:
        with editing_json(folder / "config.json") as config:
            config["tie_word_embeddings"] = False


def under_term(tensor, term, all_factors):
    if term["term"] == "fill":
        return torch.full_like(tensor, term["value"])
    channels_last = tensor.movedim(term["axis"], -1)
    if term["term"] == "rotate":
        runs = channels_last.unflatten(-1, (-1, term["size"]))
        return (runs @ hadamard(term["size"])).flatten(-2).movedim(-1, term["axis"])
    content = bytearray(base64.b64decode(all_factors[term["factors"]]))
    factors = torch.frombuffer(content, dtype=torch.float32).view(-1, channels_last.shape[-1])
    factors = factors[:, None] if tensor.ndim == 3 else factors[0]
    factors = 1 / factors if term["divides"] else factors
    return ((channels_last + term["offset"]) * factors - term["offset"]).movedim(-1, term["axis"])


def hadamard(size):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.full((4, 4), 0.5) - torch.eye(4))
    return matrix


def test_int8_activations_are_smoothed_and_measured_by_default(source, smoothed, text, tmp_path):
    output, record = smoothed
    assert record["passed"]
    assert record["summary"]["logits"]["simulated"] == ["weights", "activations"]
    plain = qconvert.quantize(source, "W8A8", output=tmp_path / "plain", transform="none")
    assert not plain["summary"].get("logits")
    assert not (tmp_path / "plain" / TRANSFORM_FILE).exists()
    smoothed_kl, plain_kl = (
        qconvert.verify(folder, source, logits=True, text=text)["summary"]["logits"]["kl"]
        for folder in (output, tmp_path / "plain")
    )
    assert smoothed_kl < 0.1 * plain_kl


def test_a_transformed_release_is_an_ordinary_checkpoint(source, smoothed, tmp_path):
    qconvert.quantize(source, "W8A8", output=tmp_path / "plain", transform="none")
    shapes = [
        {name: tensor.shape for name, tensor in load(folder).items()} for folder in (smoothed[0], tmp_path / "plain")
    ]
    assert shapes[0] == shapes[1]
    torch.testing.assert_close(logits_of(smoothed[0]), logits_of(source), atol=0.1, rtol=0)


@pytest.mark.parametrize("damaged", [f"{DOWN}.weight_scale", "model.layers.0.input_layernorm.weight"])
def test_a_damaged_release_still_fails(damaged, source, smoothed, tmp_path):
    output = shutil.copytree(smoothed[0], tmp_path / "out")
    assert qconvert.verify(output, source)["passed"]
    with editing(output) as tensors:
        tensors[damaged] = load(source).get(damaged, 1.5 * tensors[damaged])
    record = qconvert.verify(output, source)
    assert not record["passed"]
    assert any(finding["subject"] in damaged for finding in record["findings"])


@pytest.mark.parametrize("damage", ["missing", "altered", "malformed"])
def test_the_file_of_the_transform_must_be_the_one_that_was_applied(damage, source, smoothed, tmp_path):
    output = shutil.copytree(smoothed[0], tmp_path / "out")
    if damage == "missing":
        (output / TRANSFORM_FILE).unlink()
    else:
        with editing_json(output / TRANSFORM_FILE) as document:
            document["transforms"][0]["factors"] = (
                document["transforms"][0]["factors"][::-1] if damage == "altered" else 7
            )
    record = qconvert.verify(output, source)
    assert not record["passed"]
    assert "bad-transform" in codes_of(record)


def test_what_is_made_from_a_transformed_release_is_held_to_the_first_source_too(source, smoothed, text, tmp_path):
    assert qconvert.dequantize(smoothed[0], output=tmp_path / "dense")["passed"]
    assert qconvert.verify(tmp_path / "dense", smoothed[0])["passed"]
    options = {"transform": "rotate", "text": text, "tokens": 256}
    assert qconvert.quantize(tmp_path / "dense", "fp8-token", output=tmp_path / "again", **options)["passed"]
    for earlier in (source, tmp_path / "dense"):
        record = qconvert.verify(tmp_path / "again", earlier)
        assert record["passed"], record["findings"]


def test_compare_holds_each_release_to_its_own_transform(source, smoothed, tmp_path):
    qconvert.quantize(source, "W8A8", output=tmp_path / "plain", transform="none")
    record = qconvert.compare([smoothed[0], tmp_path / "plain"], source)
    assert record["passed"]


def test_only_a_request_for_rotation_unties_the_head(text, tmp_path):
    source = models.save(models.build("llama", tie_word_embeddings=True), tmp_path / "source")
    for transform, is_tied in (("auto", True), ("rotate", False)):
        output = tmp_path / transform
        assert qconvert.quantize(source, "int8-row", output=output, transform=transform, text=text, tokens=256)[
            "passed"
        ]
        assert json.loads((output / "config.json").read_text())["tie_word_embeddings"] == is_tied
        assert ("lm_head.weight" not in load(output)) == is_tied
        torch.testing.assert_close(logits_of(output), logits_of(source), atol=0.1, rtol=0)


def test_static_scales_are_measured_after_the_transform(source, text, tmp_path):
    options = {"activations": "static", "text": text, "tokens": 512}
    record = qconvert.quantize(source, "int8-row", output=tmp_path / "out", **options)
    assert record["passed"]
    qconvert.calibrate(source, tmp_path / "stats.safetensors", text=text, tokens=512)
    before = {"activations": "static", "calibration": tmp_path / "stats.safetensors", "transform": "none"}
    qconvert.quantize(source, "int8-row", output=tmp_path / "plain", **before)
    scale = "model.layers.0.self_attn.q_proj.input_scale"
    assert load(tmp_path / "out")[scale] < 0.5 * load(tmp_path / "plain")[scale]


def test_a_killed_run_does_not_search_again(source, smoothed, text, tmp_path, monkeypatch):
    options = {"output": tmp_path / "out", "text": text, "tokens": 512}
    with patch("qconvert.pipeline.run_method", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        qconvert.quantize(source, "W8A8", **options)
    monkeypatch.setattr(choosing.TransformSearch, "find", Mock(side_effect=AssertionError))
    assert qconvert.quantize(source, "W8A8", **options)["passed"]
    assert (tmp_path / "out/model.safetensors").read_bytes() == (smoothed[0] / "model.safetensors").read_bytes()


def test_a_run_that_has_measured_a_ruined_model_fails_with_no_limit_given(text, tmp_path):
    model = with_outliers(with_outliers(models.build("llama")))
    with torch.no_grad():
        model.lm_head.weight *= 30  # so that it is sure of its predictions, as a trained model is
    source = models.save(model, tmp_path / "source")
    assert qconvert.quantize(source, "W8A8", output=tmp_path / "plain", transform="none")["passed"]
    record = qconvert.verify(tmp_path / "plain", source, logits=True, text=text)
    assert not record["passed"]
    assert codes_of(record) == {"ruined"}


def test_no_layer_stays_in_memory_once_it_is_passed(source, text, tmp_path, monkeypatch):
    earlier_storages = []
    load_layer = LayeredModel.loaded_layer

    @contextmanager
    def noting_storages(model, number):
        assert all(storage.expired() for storage in earlier_storages)
        with load_layer(model, number) as store:
            matrices = [parameter for parameter in model.layers[number].parameters() if parameter.ndim > 1]
            earlier_storages.extend(StorageWeakRef(matrix.untyped_storage()) for matrix in matrices)
            del matrices
            yield store

    monkeypatch.setattr(LayeredModel, "loaded_layer", noting_storages)
    options = {"transform": "auto", "text": text, "tokens": 256}
    assert qconvert.quantize(source, "int8-row", output=tmp_path / "out", **options)["passed"]
    assert earlier_storages


def test_channels_that_pass_through_a_clamp_are_left_alone(text, tmp_path, monkeypatch):
    """The few tokens that prove a change stay below this limit, and other text need not."""
    monkeypatch.setattr("qconvert.methods.transforms.smoothing.LEAST_GAIN", 1000)
    source = models.save(models.build("olmoe", clip_qkv=1000.0, num_hidden_layers=1), tmp_path / "source")
    record = qconvert.quantize(source, "int8-row", output=tmp_path / "out", transform="rotate", text=text, tokens=128)
    assert record["summary"]["transform"]["rotated"] == ["residual"]
    (transform,) = json.loads((tmp_path / "out" / TRANSFORM_FILE).read_text())["transforms"]
    value_terms = transform["weights"]["model.layers.0.self_attn.v_proj.weight"]
    assert {term["axis"] for term in value_terms} == {-1}


def test_experts_that_lie_end_to_end_are_left_alone_and_the_rest_is_smoothed(text, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.methods.transforms.smoothing.LEAST_GAIN", 1000)
    source = models.save(models.build("dbrx", n_layers=1, d_model=64), tmp_path / "source")
    record = qconvert.quantize(source, "int8-row", output=tmp_path / "out", transform="auto", text=text, tokens=64)
    assert record["passed"]
    (transform,) = json.loads((tmp_path / "out" / TRANSFORM_FILE).read_text())["transforms"]
    assert {name.split(".")[-2] for name in transform["weights"]} == {"norm_1", "Wqkv"}


@pytest.mark.parametrize("file", ["modules.json", "value_head.safetensors"])
def test_a_model_whose_hidden_states_are_used_is_not_rotated(file, source, text, tmp_path):
    embedder = shutil.copytree(source, tmp_path / "source")
    if file == "modules.json":
        (embedder / file).write_text('[{"idx": 0, "path": "", "type": "sentence_transformers.models.Transformer"}]')
    else:
        save_file({"v_head.summary.weight": torch.ones(1, 64)}, embedder / file)
    with pytest.raises(InputError, match="--transform rotate does not apply"):
        qconvert.quantize(embedder, "int8-row", output=tmp_path / "out", transform="rotate", text=text, tokens=64)


def test_a_layer_that_is_not_finite_is_named(source, text, tmp_path):
    with editing(shutil.copytree(source, tmp_path / "source")) as tensors:
        tensors["model.layers.0.input_layernorm.weight"][3] = torch.inf
    with pytest.raises(InputError, match=r"model\.layers\.0 are not finite"):
        qconvert.quantize(tmp_path / "source", "nvfp4", method="gptq", output=tmp_path / "out", text=text, tokens=64)


@pytest.mark.parametrize(("method", "earlier_transform"), [("rtn", "smooth"), ("gptq", "none")])
def test_like_lends_no_scales_to_a_transformed_model(method, earlier_transform, source, text, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.methods.transforms.smoothing.LEAST_GAIN", 1000)
    options = {"method": method, "text": text, "tokens": 64}
    form = {"scheme": "fp8-tensor", "activations": "static", "kv_cache": "fp8"}
    qconvert.quantize(source, **form, output=tmp_path / "earlier", transform=earlier_transform, **options)
    scale = "model.layers.0.self_attn.v_scale"
    with editing(tmp_path / "earlier") as tensors:
        tensors[scale].fill_(100)
    record = qconvert.quantize(
        source, like=tmp_path / "earlier", output=tmp_path / "out", transform="smooth", **options
    )
    assert record["passed"]
    assert load(tmp_path / "out")[scale] < 1


def test_a_source_with_no_head_is_refused_before_any_work_and_told_the_way_out(source, tmp_path, monkeypatch):
    monkeypatch.setattr(choosing.TransformSearch, "find", Mock(side_effect=AssertionError))
    with editing(shutil.copytree(source, tmp_path / "source")) as tensors:
        del tensors["lm_head.weight"]
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)
    with pytest.raises(InputError, match=r"lm_head\.weight.*add --transform none"):
        qconvert.quantize(tmp_path / "source", "W8A8", output=tmp_path / "out")


def test_a_source_that_fails_as_it_runs_is_told_the_way_out(source, text, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", Mock(side_effect=RuntimeError))
    with pytest.raises(InputError, match=r"The source cannot be run.*add --transform none"):
        qconvert.quantize(source, "W8A8", output=tmp_path / "out", text=text, tokens=64)


def test_a_dry_run_tells_of_the_transform_and_does_not_advise_measuring(source, tmp_path):
    (note,) = qconvert.quantize(source, "W8A8", output=tmp_path / "out", dry_run=True)["notes"]
    assert "--transform auto" in note


def test_layers_that_keep_their_codes_are_not_rounded_again(source, text, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.methods.transforms.smoothing.LEAST_GAIN", 1000)
    qconvert.quantize(source, "fp8-token", output=tmp_path / "fp8")
    rules = {"*.self_attn.*": "W8A8", "*.down_proj": "W8A8"}
    record = qconvert.quantize(tmp_path / "fp8", set=rules, output=tmp_path / "out", text=text, tokens=64)
    assert record["passed"]
    assert record["summary"]["transform"]["smoothed"]
    before, after = load(tmp_path / "fp8"), load(tmp_path / "out")
    for name in ("model.layers.0.mlp.gate_proj.weight", "model.layers.0.mlp.up_proj.weight"):
        assert torch.equal(after[name].float(), before[name].float())
        assert torch.equal(after[f"{name}_scale"].float(), before[f"{name}_scale"].float())
