"""A checkpoint is all of its parts: files outside the index, weights that the config names, and submodels."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qconvert
from tests.checkpoints import (
    CONFIG,
    DOWN,
    INDEX,
    TINY_LLAMA,
    Q,
    codes_of,
    contents,
    editing_json,
    load,
    normal,
    save_folder,
    shard_bytes,
)
from tests.stand_in_hub import REPO, serving

FIRST = "model-00001-of-00002.safetensors"
NUMBERED_DRAFT = {f"model.layers.1.{name}.weight": normal(128, 128) for name in ("eh_proj", "self_attn.o_proj")}
NAMED_DRAFT = {f"mtp.{name}.weight": normal(128, 128) for name in ("fc", "layers.0.self_attn.o_proj")}
CODEC = {"encoder.0.weight": normal(32, 32), "encoder.0.bias": normal(32)}


def put(folder, file, content):
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    if file.endswith(".safetensors"):
        save_file(content, folder / file, {"format": "pt"})
    else:
        (folder / file).write_text(json.dumps(content))


def convert(source, name="out", **options):
    record = qconvert.quantize(source, "fp8-token", output=source.parent / name, **options)
    assert record["passed"], record["findings"]
    return source.parent / name, {(finding["code"], finding["subject"]) for finding in record["findings"]}


def weight_map(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


@pytest.mark.parametrize("limit", [None, "100kB", "1GB"])
@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    ("file", "tensors"),
    [
        ("mtp.safetensors", NUMBERED_DRAFT),
        ("model-00003-of-00003.safetensors", NAMED_DRAFT),
        ("extra.safetensors", {"visual.blocks.0.proj.weight": normal(64, 64)}),
    ],
)
def test_tensors_outside_the_index_are_converted_with_the_model(tmp_path, model, file, tensors, indexed, limit):
    source = model if indexed else save_folder(tmp_path / "lone", [load(model)])
    put(source, "config.json", CONFIG | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1})
    put(source, file, tensors)
    out, findings = convert(source, max_shard_size=limit)
    assert findings == {("unindexed-file", file)}
    written = load(out if file.startswith("model-") else out / file)
    assert all(torch.equal(written[name], tensor) for name, tensor in tensors.items())
    if len(list(out.glob("*.safetensors"))) > 1:
        assert set(weight_map(out)) == set(load(out))
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert {name.removesuffix(".weight") for name in tensors} <= set(ignored)
    assert qconvert.verify(out, source)["passed"]


def test_scales_outside_the_index_belong_to_a_quantized_model(model):
    out, _ = convert(model)
    put(out, "input_scales.safetensors", {f"{Q}.input_scale": torch.ones(())})
    assert "unindexed-file" in {finding["code"] for finding in qconvert.verify(out)["findings"]}


def test_a_gap_in_a_draft_layer_s_shards_is_refused(model):
    put(model, "mtp-00001-of-00002.safetensors", NAMED_DRAFT)
    with pytest.raises(qconvert.InputError, match=r"mtp-00002-of-00002\.safetensors.*missing"):
        convert(model)


def test_a_release_without_the_draft_file_fails_and_a_cut_one_is_refused(model):
    out, _ = convert(model)
    put(model, "mtp.safetensors", NAMED_DRAFT)
    assert codes_of(qconvert.verify(out, model)) == {"missing-tensor"}
    (model / "mtp.safetensors").write_bytes((model / "mtp.safetensors").read_bytes()[:-9])
    with pytest.raises(qconvert.InputError, match=r"mtp\.safetensors.*shorter"):
        convert(model, "again")


@pytest.mark.parametrize(
    ("file", "make"),
    [
        ("model.fp16.safetensors", lambda own: {name: tensor.half() for name, tensor in own.items()}),
        ("old.safetensors", lambda own: {f"{Q}.weight": own[f"{Q}.weight"], f"{Q}.weight_scale": torch.ones(1)}),
        ("packed.safetensors", lambda own: {f"{Q}.qweight": torch.ones(4, 4, dtype=torch.int32)}),
        ("consolidated.safetensors", lambda own: NAMED_DRAFT),
        ("renamed.safetensors", lambda own: {name.replace("model.", "model.x."): own[name] for name in own}),
        ("adapter_model.safetensors", lambda own: {f"base_model.model.{Q}.lora_A.weight": normal(4, 128)}),
        ("vision.safetensors", lambda own: {f"{Q}.lora_A.weight": normal(4, 128)}),
        ("model-00003-of-00003.safetensors", lambda own: NUMBERED_DRAFT),
        ("pruned.safetensors", lambda own: NUMBERED_DRAFT),
        ("notes.safetensors", lambda own: {"anything": normal(4)}),
        ("calibration.safetensors", lambda own: {f"{Q}.input_mean_square": normal(128)}),
        ("act_scales.safetensors", lambda own: {Q: normal(128), DOWN: normal(256)}),
        ("input_scales.safetensors", lambda own: {f"{Q}.input_scale": torch.ones(())}),
        ("hessians.safetensors", lambda own: {Q: normal(128, 128)}),
        ("comfy.safetensors", lambda own: {f"te.{name}": own[name] for name in own} | {"te.mtp.bias": normal(8)}),
    ],
)
def test_stale_copies_other_forms_and_adapters_stay_out(model, file, make):
    put(model, "config.json", CONFIG | {"num_hidden_layers": 1})
    plain, _ = convert(model, "plain")
    put(model, file, make(load(model)))
    out, findings = convert(model)
    assert findings == {("stray-file", file)} and shard_bytes(out) == shard_bytes(plain)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("readout.safetensors", {"weight": normal(2, 128)}),
        ("mtp.safetensors", NAMED_DRAFT | {"model.embed_tokens.weight": normal(64, 128, seed=9)}),
        ("eagle.safetensors", {f"{layer}.weight": normal(128, 128, seed=9) for layer in (Q, "model.fc")}),
        ("mm_projector.bin", "pickled"),
    ],
)
@pytest.mark.parametrize("limit", [None, "1GB"])
def test_a_file_that_is_loaded_by_itself_is_copied(model, file, content, limit):
    put(model, file, content)
    out, findings = convert(model, max_shard_size=limit)
    assert not findings and contents(out)[file] == contents(model)[file]
    assert file.endswith(".bin") or file not in weight_map(out).values()
    assert qconvert.verify(out, model)["passed"]
    (out / file).unlink()
    assert codes_of(qconvert.verify(out, model)) == {"missing-file"}


def test_the_index_chooses_between_two_copies(model):
    newer, name = normal(128, 256, seed=7), f"{DOWN}.weight"
    quantized, _ = convert(model, "quantized")
    put(quantized, "a-patch.safetensors", {name: newer})
    with editing_json(quantized / INDEX) as index:
        index["weight_map"][name] = "a-patch.safetensors"
        del index["weight_map"][f"{name}_scale"]
    record = qconvert.dequantize(quantized, output=model.parent / "out", waive="digest")
    assert {(f["code"], f["subject"]) for f in record["findings"]} == {("digest", name), ("duplicate-tensor", name)}
    held = [tensors[name] for file in (model.parent / "out").glob("*.safetensors") if name in (tensors := load(file))]
    assert len(held) == 1 and torch.equal(held[0], newer)


@pytest.mark.parametrize(("saved", "limit"), [("1GB", None), ("1GB", "100kB"), ("100kB", None), ("100kB", "1GB")])
def test_transformers_loads_the_weights_that_the_config_names(tmp_path, saved, limit):
    original, source = transformers.AutoModelForCausalLM.from_pretrained(TINY_LLAMA), tmp_path / "source"
    original.save_pretrained(source, max_shard_size=saved)
    entry = INDEX if (source / INDEX).exists() else "model.safetensors"
    (source / entry).rename(source / entry.replace("model", "tuned"))
    put(source, "model.safetensors", {"model.norm.weight": torch.zeros(3)})
    with editing_json(source / "config.json") as config:
        config["transformers_weights"] = entry.replace("model", "tuned")
    assert qconvert.verify(source)["passed"]
    out, findings = convert(source, max_shard_size=limit, layout="dense")
    assert findings == {("unused-file", "model.safetensors")}
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and torch.equal(loaded.model.norm.weight, original.model.norm.weight)
    assert qconvert.verify(out, source)["passed"]


@pytest.mark.parametrize(
    ("entry", "words"), [("gone.safetensors", "missing"), ("../x.safetensors", "outside"), (3, "neither")]
)
def test_a_config_that_names_no_weights_is_refused(model, entry, words):
    put(model, "config.json", CONFIG | {"transformers_weights": entry})
    with pytest.raises(qconvert.InputError, match=words):
        convert(model)


@pytest.fixture
def composite(model):
    """And the files that must travel with it."""
    own = load(model)
    wanted = {
        "speech_tokenizer/config.json": {"model_type": "codec"},
        "speech_tokenizer/model.safetensors": CODEC,
        "assets/bigvgan/config.json": {"model_type": "vocoder"},
        "assets/bigvgan/pytorch_model.bin": "pickled",
        "mtp/config.json": CONFIG,
        f"mtp/{FIRST}": NAMED_DRAFT,
        "mtp/model-00002-of-00002.safetensors": {"mtp.norm.weight": normal(8).to(torch.float8_e4m3fn)},
        "small/config.json": {"model_type": "qwen3"},
        "small/model.safetensors": own,
        "voices/anna.pt": "pickled",
        "token2wav/flow.pt": "pickled",
        "token2wav/campplus.onnx": "",
    }
    unwanted = {
        "speech_tokenizer/pytorch_model.bin": "pickled",
        "speech_tokenizer/onnx/model.onnx": "",
        "token2wav/flow.onnx": "",
        "original/config.json": {},
        "original/model.safetensors": CODEC,
        "openvino/openvino_model.bin": "",
        "cpu/config.json": {},
        "cpu/model.onnx": "",
        "checkpoint-500/adapter_model.safetensors": CODEC,
        "last/trainer_state.json": {},
        "last/model.safetensors": CODEC,
        "fp32/config.json": CONFIG | {"dtype": "float32"},
        "fp32/model.safetensors": own,
        "unfetched/config.json": CONFIG,
        "unfetched/model.safetensors": own,
        "assets/logo.txt": "",
        "small-vision.pt": "x" * 400_000,
    }
    for file, content in (wanted | unwanted).items():
        put(model, file, content)
    (model / "unfetched/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    return model, list(wanted)


def test_submodels_travel_and_other_forms_do_not(composite):
    source, wanted = composite
    for overwrite in (False, True):
        out, _ = convert(source, overwrite=overwrite)
        assert {file: data for file, data in contents(out).items() if "/" in file or ".pt" in file} == {
            file: (source / file).read_bytes() for file in wanted
        }
    assert not qconvert.verify(out, source)["findings"]


def test_a_hub_source_gives_the_same_parts(tmp_path, composite):
    source, _ = composite
    put(source, "mtp.safetensors", NAMED_DRAFT)
    with serving(tmp_path / "home") as hub:
        hub.add(source)
        assert qconvert.quantize(REPO, "fp8-token", output=tmp_path / "remote")["passed"]
        assert qconvert.verify(tmp_path / "remote", REPO)["passed"]
    assert shard_bytes(tmp_path / "remote") == shard_bytes(convert(source)[0])


def cut(path):
    path.write_bytes(path.read_bytes()[:-4])


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def dangle(path):
    path.unlink()
    path.symlink_to("nowhere")


@pytest.mark.parametrize(
    ("file", "damage", "alone", "against"),
    [
        ("speech_tokenizer/model.safetensors", cut, "broken-file", "broken-file"),
        ("speech_tokenizer/model.safetensors", dangle, "broken-file", "broken-file"),
        (f"mtp/{FIRST}", lambda path: path.unlink(), "missing-file", "missing-file"),
        ("speech_tokenizer/model.safetensors", flip, None, "copy-differs"),
        ("mtp/model-00002-of-00002.safetensors", flip, None, "copy-differs"),
        ("assets/bigvgan/pytorch_model.bin", flip, None, "copy-differs"),
        ("speech_tokenizer/config.json", lambda path: path.unlink(), None, "missing-file"),
        ("speech_tokenizer", shutil.rmtree, None, "missing-file"),
    ],
)
def test_a_damaged_submodel_fails(composite, file, damage, alone, against):
    source, _ = composite
    out, _ = convert(source)
    damage(out / file)
    assert (codes_of(qconvert.verify(out)), codes_of(qconvert.verify(out, source))) == ({alone} - {None}, {against})
    if alone:
        with pytest.raises(qconvert.InputError, match=file):
            qconvert.dequantize(out)


@pytest.mark.parametrize("has_config", [True, False])
def test_an_index_may_point_into_a_subfolder(model, has_config):
    tower, file = {"visual.blocks.0.proj.weight": normal(64, 64)}, "vision/model.safetensors"
    put(model, file, tower)
    if has_config:
        put(model, "vision/config.json", {"model_type": "vit"})
    with editing_json(model / INDEX) as index:
        index["weight_map"] |= dict.fromkeys(tower, file)
    out, _ = convert(model)
    for name, tensor in tower.items():
        assert torch.equal(load_file(out / weight_map(out)[name])[name], tensor)
    assert (out / file).exists() == has_config and qconvert.verify(out, model)["passed"]
