"""Checkpoints as they really arrive: cut short, cluttered, linked, or saved by an editor."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.io import limits
from tests.checkpoints import DOWN, INDEX, Q, contents, editing_json, load, normal, shard_bytes

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def rewrite(name, change):
    return lambda model: (model / name).write_bytes(change((model / name).read_bytes()))


def point(name, file):
    def change(model):
        with editing_json(model / INDEX) as index:
            index["weight_map"][name] = file(model) if callable(file) else file

    return change


def link_out(model):
    (model / SECOND).rename(model.parent / "elsewhere")
    (model / SECOND).symlink_to(model.parent / "elsewhere")


def header(entries, data=b""):
    text = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    return rewrite(SECOND, lambda _: len(text).to_bytes(8, "little") + text + data)


def entry(begin, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - begin], "data_offsets": [begin, end]}


BROKEN = [
    (rewrite(SECOND, lambda data: data[:-100]), [SECOND, "100 bytes shorter"]),
    (rewrite(SECOND, lambda data: data + b"\0" * 3), [SECOND, "3 bytes longer"]),
    (rewrite(SECOND, lambda _: b""), [SECOND, "cut short"]),
    (rewrite(SECOND, lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 1\n"), [SECOND, "git lfs pull"]),
    (lambda model: (model / SECOND).unlink(), [SECOND, "missing"]),
    (lambda model: [(model / name).unlink() for name in (SECOND, INDEX)], [SECOND, "missing"]),
    (point("ghost.weight", FIRST), ["ghost.weight", "does not hold it"]),
    (point(f"{Q}.weight", SECOND), [Q, "does not hold it"]),
    (point(f"{Q}.weight", f"../model/{FIRST}"), [INDEX, "outside the folder"]),
    (point(f"{Q}.weight", lambda model: str(model / FIRST)), [INDEX, "outside the folder"]),
    (lambda model: (model / "vocab.json").symlink_to("nowhere"), ["vocab.json", "link"]),
    (link_out, [SECOND, "outside the folder"]),
    (lambda model: shutil.copy(model / FIRST, model / SECOND), ["is in both"]),
    (rewrite(INDEX, lambda _: b'{"weight_map": []}'), [INDEX, "weight_map"]),
    (rewrite("config.json", lambda data: data[:-1]), ["config.json", "not valid JSON"]),
    (rewrite("config.json", lambda _: b"[]"), ["config.json", "JSON object"]),
    (rewrite("config.json", lambda _: b'{"a":' * 70 + b"1" + b"}" * 70), ["config.json", "nested"]),
    (rewrite("config.json", lambda _: b"[" * 1_000_000), ["config.json", "nested"]),
    (rewrite("config.json", lambda _: b'{"quantization_config": {"quant_method": "novel"}}'), ["novel"]),
    (header({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), [SECOND, "b overlaps"]),
    (header({"a": entry(0, 4), "b": entry(5, 6)}, bytes(6)), [SECOND, "b leaves a gap"]),
    (header({"a": entry(0, 4, "F17")}, bytes(4)), [SECOND, "F17"]),
    (header({"a": entry(0, 4, "F32", [2])}, bytes(4)), [SECOND, "does not fit"]),
    (header({"a": entry(0, 4, "U8", [-2, -2])}, bytes(4)), [SECOND, "malformed"]),
    (header({"a" * 5000: entry(0, 4)}, bytes(4)), [SECOND, "limit"]),
    (header(b'{"a": 1, "a": 2}'), [SECOND, "two different values"]),
]


@pytest.mark.parametrize(("damage", "words"), BROKEN)
def test_a_broken_checkpoint_is_named_before_anything_is_written(tmp_path, model, cli, damage, words):
    damage(model)
    before = sorted(tmp_path.iterdir())
    status, out, err = cli("quantize", model, "--scheme", "fp8-token")
    assert (status, out) == (2, "") and all(word in err for word in words), err
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("limit", ["HEADER_BYTES", "INDEX_BYTES", "CONFIG_BYTES", "TENSORS", "FILES", "COLUMNS"])
def test_input_past_a_limit_is_refused(model, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(qconvert.InputError, match=r"limit of 3|more than 3"):
        qconvert.quantize(model, "fp8-token")


def test_a_tensor_that_the_index_omits_is_kept_with_a_warning(tmp_path, model):
    with editing_json(model / INDEX) as index:
        del index["weight_map"][f"{DOWN}.weight"]
    record = qconvert.quantize(model, "fp8-token", output=tmp_path / "q")
    assert record["passed"] and [(f["severity"], f["subject"]) for f in record["findings"]] == [
        ("warning", f"{DOWN}.weight")
    ]
    assert (
        set(json.loads((tmp_path / "q" / INDEX).read_text())["weight_map"])
        == set(load(tmp_path / "q"))
        > {f"{DOWN}.weight"}
    )


def test_a_shard_that_the_index_omits_is_kept_too(tmp_path, model):
    with editing_json(model / INDEX) as index:
        index["weight_map"] = {name: file for name, file in index["weight_map"].items() if file == FIRST}
    assert qconvert.quantize(model, "fp8-token")["summary"]["tensors"] == len(load(model))


def test_a_linked_subfolder_is_copied_with_a_warning(tmp_path, model):
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/tools.jinja").write_text("x")
    (model / "additional_chat_templates").symlink_to(tmp_path / "templates")
    (model / "circle").symlink_to(tmp_path)
    record = qconvert.quantize(model / "config.json", "fp8-token", output=tmp_path / "q")
    assert contents(tmp_path / "q")["additional_chat_templates/tools.jinja"] == b"x"
    assert [finding["code"] for finding in record["findings"]] == ["linked-file"]


def test_side_files_travel_and_other_weights_do_not(tmp_path, model):
    wanted = [
        "chat_template.jinja",
        "preprocessor_config.json",
        "modeling_x.py",
        "tokenizer.model",
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
    ]
    unwanted = [
        ".git/HEAD",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "original/a.pth",
        "original/params.json",
        "recipe.yaml",
    ]
    for file in wanted + unwanted:
        (model / file).parent.mkdir(exist_ok=True)
        (model / file).write_text("{}")
    save_file({"linear.weight": torch.ones(2, 2)}, model / "2_Dense/model.safetensors")
    (model / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]')
    save_file({"other": torch.ones(1)}, model / "consolidated.safetensors")
    record = qconvert.quantize(model, "fp8-token", output=tmp_path / "q")
    own = [FIRST, SECOND, INDEX, "config.json", "tokenizer.json", "modules.json", "qconvert-report.json"]
    assert sorted(contents(tmp_path / "q")) == sorted(wanted + own)
    assert [(f["code"], f["subject"]) for f in record["findings"]] == [("stray-file", "consolidated.safetensors")]


def test_a_hub_cache_snapshot_is_read_and_its_links_become_files(tmp_path, model):
    repository = tmp_path / "models--org--name"
    snapshot = repository / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    for file in shutil.copytree(model, repository / "blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    record = qconvert.quantize(snapshot, "fp8-token", output=tmp_path / "q")
    assert not record["findings"] and (record["source"]["name"], record["source"]["revision"]) == ("org/name", "abc123")
    assert not any(path.is_symlink() for path in (tmp_path / "q").iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_gives_the_same_output(tmp_path, model, encoding):
    qconvert.quantize(model, "nvfp4", output=tmp_path / "clean")
    for name in ("config.json", INDEX):
        text = json.dumps(json.loads((model / name).read_text()), indent=4).replace("\n", "\r\n")
        (model / name).write_bytes(text.encode(encoding))
    qconvert.quantize(model / INDEX, "nvfp4", output=tmp_path / "saved")
    assert shard_bytes(tmp_path / "saved") == shard_bytes(tmp_path / "clean")


def test_tensors_of_any_dtype_and_shape_are_copied(tmp_path):
    others = {
        "attn.q_scale": torch.ones(1),
        "scalar": torch.tensor(2.5),
        "mask": torch.ones(3, dtype=torch.bool),
        "none": torch.ones(0, 4),
        "double.weight": torch.ones(4, 4).double(),
    }
    save_file({"a.weight": normal(4, 16), **others}, tmp_path / "in.safetensors")
    assert qconvert.quantize(tmp_path / "in.safetensors", "nvfp4", output=tmp_path / "out.safetensors")["passed"]
    written = load(tmp_path / "out.safetensors")
    assert all(torch.equal(written[name], tensor) for name, tensor in others.items())
