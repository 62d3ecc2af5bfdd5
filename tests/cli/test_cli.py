import json
import math
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.cli.commands import cli as group
from tests.checkpoints import TINY_LLAMA


def test_the_three_commands_as_typed(tmp_path, model, cli, monkeypatch):
    monkeypatch.chdir(model)
    status, out, err = cli("quantize", "--scheme", "fp8-group128")
    assert status == 0 and "100%" in err
    assert all(
        words in out for words in ("Verified", "worst tensors", "cannot load fp8-group128", "fp8-block128", "on cpu")
    )
    monkeypatch.chdir(tmp_path)
    assert cli("dequantize", "model-fp8-group128/", "--quiet") == (0, "", "")
    assert (tmp_path / "model-fp8-group128-bf16/config.json").exists()
    status, out, _ = cli("inspect", "model-fp8-group128/model-00002-of-00002.safetensors")
    assert status == 0 and "fp8-group128" in out and "8.12" in out


def test_repeated_layers_fold_into_one_row(cli):
    out = cli("quantize", TINY_LLAMA, "-s", "nvfp4", "--skip", "*.1.self_attn.o_proj", "--dry-run")[1]
    assert "model.layers.{0..2}.mlp.up_proj.weight" in out and "model.layers.{0,2}.self_attn.o_proj.weight" in out
    assert "skipped by *.1.self_attn.o_proj" in out


def test_stats_count_ranges_zeros_and_non_finite_values(tmp_path, cli):
    save_file(
        {"x": torch.tensor([-3, 0, 0, 2.5, math.nan, math.inf]).bfloat16(), "n": torch.arange(2)},
        tmp_path / "f.safetensors",
    )
    rows = {
        row["name"]: row
        for row in json.loads(cli("inspect", tmp_path / "f.safetensors", "--stats", "--json")[1])["tensors"]
    }
    assert [rows["x"][key] for key in ("min", "max", "zeros", "non_finite")] == [-3, 2.5, 2, 2]
    assert "non-finite" in cli("inspect", tmp_path / "f.safetensors", "--stats")[1]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ([], 2),
        (["-s", "fp9"], 2),
        (["-s", "nvfp4", "--set", "x"], 2),
        (["-s", "nvfp4", "--threads", "0"], 2),
        (["-s", "nvfp4", "--max-error", "0.01"], 1),
        (["-s", "nvfp4", "--device", "cuda:99"], 3),
    ],
)
def test_exit_status(model, cli, flags, status):
    got, _, err = cli("quantize", model, *flags)
    assert got == status and "rror" in err and "Traceback" not in err


def test_a_traceback_needs_debug(model, cli, monkeypatch):
    monkeypatch.setattr("qconvert.api.quantizer.quantization", None)
    assert "Traceback" not in cli("quantize", model, "-s", "nvfp4")[2]
    assert "Traceback" in cli("quantize", model, "-s", "nvfp4", "--debug")[2]


def test_a_closed_pipe_is_not_a_failed_gate():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "qconvert", "inspect", TINY_LLAMA], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["verify", ""], "empty"),
        (["verify", ".", "--against", ""], "empty"),
        (["verify", ".", "--against-revision", "v1"], "needs --against"),
        (["inspect", "~no-such-user/model"], "does not exist"),
        (["quantize", "-s", "nvfp4", "-o", "../out.safetensors"], "a folder"),
        (["quantize", "-s", "nvfp4", "--calibration", "."], "not a file"),
    ],
)
def test_ordinary_mistakes_are_named(model, cli, monkeypatch, arguments, cause):
    monkeypatch.chdir(model)
    status, _, err = cli(*arguments)
    assert status == 2 and cause in err


def test_a_pattern_given_twice_counts_where_it_came_last(model, cli):
    rules = ["--set=*.o_proj=dense", "--set=*.self_attn=int8-row", "--set=*.o_proj=fp8-token"]
    rows = json.loads(cli("quantize", model, *rules, "--dry-run", "--json")[1])["tensors"]
    assert {row["scheme"] for row in rows if "o_proj" in row["name"]} == {"fp8-token"}


def test_a_run_that_loaded_triton_ends_in_silence():
    script = "import triton; from qconvert.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "inspect", TINY_LLAMA], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_shell_completion_offers_schemes():
    words = {"_QCONVERT_COMPLETE": "bash_complete", "COMP_WORDS": "qconvert quantize --scheme nv", "COMP_CWORD": "3"}
    assert subprocess.check_output([sys.executable, "-m", "qconvert"], env=os.environ | words).split() == [
        b"plain,nvfp4"
    ]


@pytest.mark.parametrize("command", group.commands)
def test_each_command_is_a_public_function_with_an_example(cli, command):
    assert command in qconvert.__all__ and callable(getattr(qconvert, command))
    assert f"  qconvert {command} " in cli(command, "--help")[1]
