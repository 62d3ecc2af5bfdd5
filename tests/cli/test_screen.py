"""What a user sees: in a terminal, in a log, and in --help."""

import re
import subprocess
import sys

import pytest
from safetensors.torch import save_file

import qconvert
from qconvert.cli import help as grouping
from qconvert.cli.commands import cli as group
from qconvert.schemes.presets import PRESETS
from tests.checkpoints import TINY_LLAMA, load
from tests.layouts.files import FOREIGN

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
COMMANDS = [
    "quantize MODEL -s fp8-token -o again",
    "quantize MODEL -s fp8-token --dry-run -o planned",
    "inspect out --stats",
    "verify out --against MODEL --max-error 1%",
    "dequantize out",
    "compare out --against MODEL",
    "devices",
]


@pytest.fixture
def shown(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        return COLOUR.sub("", "".join(cli(*command.replace("MODEL", str(TINY_LLAMA)).split())[1:]))

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_a_terminal_breaks_no_word_and_a_log_has_no_padding(shown, monkeypatch, command):
    qconvert.quantize(TINY_LLAMA, "fp8-token", output="out")
    command += " --overwrite" * ("quantize" in command)
    log = shown(command)
    assert "\r" not in log and not re.search(" $", log, re.MULTILINE)
    monkeypatch.setenv("FORCE_COLOR", "1")
    for columns in (80, 120):
        monkeypatch.setenv("COLUMNS", str(columns))
        screen = re.sub(r"(took +|after )[\d.]+ s", "", shown(command))
        assert max(map(len, screen.splitlines())) <= columns
        assert set(screen.split()) <= set(log.split())
        assert set(re.findall(r"model\.\S+", log)) == set(re.findall(r"model\.\S+", screen))


def test_a_log_gets_a_line_of_progress_now_and_then(shown, monkeypatch):
    assert len(re.findall(r"^quantize: \d+% of", shown("quantize MODEL -s fp8-token -o a"), re.MULTILINE)) == 1
    monkeypatch.setattr("qconvert.cli.progress.LINE_SECONDS", 0)
    assert "quantize: 0% of 1.35 MB" in shown("quantize MODEL -s fp8-token -o b")


def test_the_first_line_says_what_was_proven(shown):
    assert shown("quantize MODEL -s nvfp4 -o a").startswith("Verified: a matches its source")
    assert shown("verify a").startswith("Passed: a is consistent; it was not compared with a source")
    unloaded = shown("quantize MODEL -s mxfp4 --layout modelopt -o b")
    assert unloaded.startswith("Verified, but no engine is known to load it: b")
    assert unloaded.count("will not load") == 3 and "ran with" not in unloaded


def test_the_summary_has_the_fields_name_what_was_left_and_what_is_usual(shown):
    out = shown("quantize MODEL -s nvfp4 --skip *.0.mlp -o a")
    assert "W4A16 (nvfp4)" in out and "76.9% of the linear layers" in out and "skipped by *.0.mlp (3 tensors" in out
    assert "as usual for this scheme" in out and out.count("should load") == 3
    assert "ABOVE the usual" in shown("quantize MODEL -s nvfp4 --margin 8 -o b --max-error 1") + shown(
        "quantize MODEL -s int8-row --margin 2 -o c"
    )


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "FP8"])
def test_llm_compressors_names_give_its_own_schemes(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    theirs, record = preset_name_to_scheme(name, []), qconvert.quantize(TINY_LLAMA, name.lower(), dry_run=True)
    inputs = theirs.input_activations.num_bits if theirs.input_activations else 16
    assert record["summary"]["precisions"] == [f"W{theirs.weights.num_bits}A{inputs}"]
    scheme = qconvert.schemes.presets.scheme_named(name)
    width = theirs.weights.group_size or (theirs.weights.block_structure or [None])[-1]
    assert (scheme.block[1], scheme.zero_point) == (width, not theirs.weights.symmetric)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-s fp8-tokn", "Did you mean fp8-token"),
        ("-s W4A61", "Did you mean W4A16"),
        ("-s int8-group64", "int8-group64-affine"),
        ("-s W8A8 --activations none", "use --scheme int8-row"),
        ("-s FP8", "qconvert calibrate"),
    ],
)
def test_a_scheme_that_cannot_be_had_says_what_can(shown, arguments, words):
    assert words in shown(f"quantize MODEL {arguments} --dry-run")


@pytest.mark.parametrize("name", group.commands)
def test_help_has_every_flag_and_fits(shown, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    out = shown(f"{name} --help")
    flags = [flag for each in group.commands[name].params for flag in each.opts if flag.startswith("--")]
    assert all(re.search(f"^  (-., )?{flag}\\b", out, re.MULTILINE) for flag in flags)
    assert max(map(len, out.splitlines())) <= 80 and name in " ".join(grouping.COMMAND_SECTIONS.values()).split()


@pytest.mark.parametrize(("name", "words"), [("llmcompressor-int4", "compressed-tensors"), ("awq", "GPTQ or AWQ")])
def test_a_lone_packed_shard_is_named_once(shown, name, words):
    save_file(load(FOREIGN / name), "shard.safetensors")
    out = shown("inspect shard.safetensors")
    assert out.count("warning") == 1 and words in out and "config is missing" in out and "bits per weight" not in out


def test_windows_is_refused_in_one_line():
    program = "import runpy, sys; sys.platform = 'win32'; "
    program += "sys.modules['resource'] = sys.modules['fcntl'] = None; runpy.run_module('qconvert')"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stderr.count("\n")) == (3, 1) and "Windows" in ran.stderr
