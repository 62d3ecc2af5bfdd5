"""What a user has put in the way of an output."""

import json
import os
import stat
import time

import pytest

import qconvert
from qconvert.checkpoint.side_files import REPORT_FILE
from qconvert.output import staging
from qconvert.output.manifest import read_manifest
from tests.checkpoints import contents, llama, normal, one_weight

ADDED = {"notes.txt": b"mine", "README.md": b"card", "evals/mmlu.json": b"{}", ".gitattributes": b""}


def quantize(source, out, scheme="fp8-token", **options):
    return qconvert.quantize(source, scheme, output=out, threads=1, **options)


def add(folder, files):
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("place", ["ours", "volume", "no exchange", "another tool's"])
def test_overwrite_keeps_added_files_and_modes_and_nothing_stale(model, tmp_path, monkeypatch, place):
    out = tmp_path / "out"
    quantize(model, tmp_path / "fresh", max_shard_size="1GB")
    (llama(out) / "chat_template.jinja").write_text("stale")
    if place != "another tool's":
        quantize(out.rename(tmp_path / "earlier"), out, "int8-row")
    monkeypatch.setattr(staging, "_is_fixed", lambda _: place == "volume")
    if place == "no exchange":
        monkeypatch.setattr(staging, "exchange", lambda *_: False)
    add(out, ADDED)
    (out / "link").symlink_to("nowhere")
    out.chmod(0o2750)
    (out / "evals").chmod(0o500)
    quantize(model, out, overwrite=True, max_shard_size="1GB")
    assert contents(out) == contents(tmp_path / "fresh") | ADDED and os.readlink(out / "link") == "nowhere"
    assert (mode(out), mode(out / "evals")) == (0o2750, 0o500) and not list(tmp_path.rglob("*qconvert-partial"))


@pytest.mark.parametrize("file", ["README.md", "model.safetensors"])
def test_an_added_file_that_clashes_is_refused_before_any_work(model, tmp_path, file):
    assert REPORT_FILE in quantize(model, tmp_path / "out")["output_files"]
    add(tmp_path / "out", {file: b"mine"})
    add(model, {"README.md": b"the source's"})
    before = contents(tmp_path / "out")
    with pytest.raises(qconvert.InputError, match=f"{file} was added"):
        quantize(model, tmp_path / "out", overwrite=True, progress=lambda *_: pytest.fail("it converted"))
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("file", ["README.md", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("has_digests", [True, False])
def test_an_edited_file_is_refused_before_any_work(model, tmp_path, file, has_digests):
    add(model, {"README.md": b"the source's"})
    quantize(model, out := tmp_path / "out")
    with (out / file).open("a") as edited:
        edited.write("\n")
    if not has_digests:  # as an earlier version wrote it, and a minute ago
        (out / REPORT_FILE).write_text((out / REPORT_FILE).read_text().replace("output_sha256", "other"))
        os.utime(out / file, (time.time() + 60,) * 2)
    before = contents(out)
    with pytest.raises(qconvert.InputError, match=f"{file} was edited"):
        quantize(model, out, overwrite=True, progress=lambda *_: pytest.fail("it converted"))
    assert contents(out) == before
    (out / file).unlink()
    assert quantize(model, out, overwrite=True)["passed"]


@pytest.mark.parametrize("indent", [None, 2, 4, "\t"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_manifest_is_read_without_the_rows_however_the_report_was_saved(tmp_path, indent, encoding):
    report = {"summary": {"tensors": [1]}, "output_files": ["é"], "output_sha256": {"é": "0f"}, "tensors": ["ROWS"]}
    text = json.dumps(report, indent=indent, ensure_ascii=False)
    (tmp_path / REPORT_FILE).write_text(text.partition("ROWS")[0], encoding=encoding)
    assert read_manifest(tmp_path) == ({"é"}, {"é": "0f"})


def test_a_touched_file_or_a_damaged_shard_is_replaced(model, tmp_path):
    quantize(model, out := tmp_path / "out")
    before = contents(out)
    os.utime(out / "config.json", (time.time() + 60,) * 2)
    next(out.glob("*.safetensors")).write_bytes(b"damaged")
    quantize(model, out, overwrite=True)
    assert contents(out) == before


def test_a_file_keeps_its_mode(tmp_path):
    source, out = one_weight(tmp_path, normal(16, 32)), tmp_path / "out.safetensors"
    quantize(source, out)
    out.chmod(0o600)
    quantize(source, out, overwrite=True)
    assert mode(out) == 0o600


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("arrives", ["between runs", "in mid-run"])
def test_a_stray_file_costs_no_finished_shard(model, tmp_path, existed, arrives):
    out = tmp_path / "out"

    def stray(*_):
        out.mkdir(exist_ok=True)
        add(out, {"job.log": b"mine"})

    if existed:
        out.mkdir()
    if arrives == "between runs":
        assert not quantize(model, out, max_error=1e-6)["passed"]
        stray()
    with pytest.raises(qconvert.InputError, match="will not delete"):
        quantize(model, out, progress=stray)
    (out / "job.log").unlink()
    assert quantize(model, out)["run"]["resumed_files"] == 2 and not list(tmp_path.rglob("*qconvert-partial"))


@pytest.mark.parametrize(
    ("source", "name"),
    [("", "tiny-fp8-token"), ("model-00001-of-00002.safetensors", "model-00001-of-00002-fp8-token.safetensors")],
)
def test_a_default_output_never_lands_in_the_hubs_cache(tmp_path, monkeypatch, source, name):
    snapshot = llama(tmp_path / "hub/models--org--tiny/snapshots" / ("a" * 40))
    before = contents(tmp_path / "hub")
    monkeypatch.chdir(tmp_path)
    quantize(snapshot / source, None)
    assert sorted(os.listdir()) == ["hub", name] and contents(tmp_path / "hub") == before
    monkeypatch.chdir(snapshot)
    with pytest.raises(qconvert.InputError, match="Give -o"):
        quantize(snapshot / source, None)
