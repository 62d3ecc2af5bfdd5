"""The page that is attached to a release."""

import html
import json
import re
import shlex

import pytest

import qconvert
from qconvert.report import provenance
from qconvert.report.renderers import html_page
from tests.checkpoints import TINY_LLAMA, contents, shard_bytes


def test_it_says_how_it_was_made_and_the_command_makes_it_again(cli, tmp_path, monkeypatch):
    options = {"set": {"*.down_proj": "fp8-token"}, "min_quantized": 0.5, "max_size": "1GB", "scale_rule": "search"}
    record = qconvert.quantize(TINY_LLAMA, "NVFP4", output=tmp_path / "out", report=tmp_path / "r.html", **options)
    page = html.unescape((tmp_path / "r.html").read_text())
    assert all(words in page for words in ("tiny-llama, 1.35 MB", "numba", "Legend", "at least 50%", "at most 1 GB"))
    limits = {gate: limit for gate, result, _, limit in provenance.threshold_rows(record) if result == "within"}
    assert limits["The worst tensor's error, nvfp4"] == "at most 30%"
    (again := tmp_path / "again").mkdir()
    (again / "tiny-llama").symlink_to(TINY_LLAMA)
    monkeypatch.chdir(again)
    assert provenance.command(record) in page and cli(*shlex.split(provenance.command(record))[1:])[0] == 0
    assert shard_bytes(again / "out") == shard_bytes(tmp_path / "out")


@pytest.mark.parametrize(
    "flags",
    [
        "tiny-llama -s nvfp4",
        "tiny-llama -s nvfp4 --scale-rule max",
        "tiny-llama -s int4-group32 --scale-rule max --layout dense",
        "tiny-llama -s FP8_DYNAMIC --set *.mlp.*=int8-row",
        "tiny-llama -s W4A16 --set *.mlp.*=W8A8 --tokens 128",
        "tiny-llama --recipe recipe.toml --set *.0.mlp.*=fp8-token --margin 0",
        "mx -s fp8-token",
        "mx -s fp8-token --scale-rule max",
    ],
)
def test_the_command_asks_for_what_the_run_asked_for(cli, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny-llama").symlink_to(TINY_LLAMA)
    (tmp_path / "recipe.toml").write_text('scheme = "nvfp4"\nskip = ["*.0.*"]\nmargin = 1')
    if flags.startswith("mx"):
        qconvert.quantize(TINY_LLAMA, "mxfp4", output="mx")
    status, out, _ = cli("quantize", *flags.split(), "-o", "out", "--json")
    first = (tmp_path / "out").rename(tmp_path / "first")
    assert status == 0 and cli(*shlex.split(provenance.command(json.loads(out)))[1:])[0] == 0
    assert contents(tmp_path / "out") == contents(first)


def test_one_expert_stands_out_among_60_layers_of_256(tmp_path):
    record = qconvert.quantize(TINY_LLAMA, "nvfp4", output=tmp_path / "out")
    row = next(row for row in record["tensors"] if row["quantized"])
    record["tensors"] = [
        row | {"name": f"model.layers.{layer}.mlp.experts.{n}.up_proj.weight", "relative_error": 0.09 + n / 1e5}
        for layer in range(60)
        for n in range(256)
    ]
    record["tensors"][41 * 256 + 137]["relative_error"] = 0.19
    page = html_page.render(record)
    cells = re.findall(r'<td class="(h\d)"[^>]*>([^<]*)', page)
    assert len(cells) == 60 and [cell for cell in cells if cell[0] != "h0"] == [("h4", "19% #137")]
    assert len(page) < 50_000 and "<li>model.layers.41.mlp.experts.137.up_proj.weight: 19%" in page
