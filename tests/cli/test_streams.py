"""Logs that cannot be written, and what they must not hold."""

import logging
import shlex
import subprocess
import sys
import traceback
from dataclasses import replace

import pytest

import qconvert
from qconvert.io.console import audible
from tests.checkpoints import TINY_LLAMA, normal, save_folder
from tests.stand_in_hub import REPO, Reply, serving


def shell(redirections, *arguments):
    command = shlex.join([sys.executable, "-m", "qconvert", *map(str, arguments)])
    return subprocess.run(f"{command} {redirections}", shell=True, capture_output=True, timeout=120).returncode


@pytest.mark.parametrize("redirections", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
def test_the_job_finishes_and_its_status_is_its_own(model, tmp_path, redirections):
    assert shell(redirections, "quantize", model, "-s", "fp8-token", "-o", tmp_path / "out") == 0
    assert qconvert.verify(tmp_path / "out", model)["passed"]
    assert shell(redirections, "inspect", tmp_path / "absent", "--debug", "--json") == 2


def test_a_result_that_could_not_be_written_is_a_failure(model):
    assert shell(">/dev/full", "inspect", model, "--json") == 3


def test_a_traceback_spells_out_control_characters(tmp_path, cli):
    name = "model.layers.0.\x1b[2J\n::error::\u202e.down_proj.weight"
    source = save_folder(tmp_path / "model", [{name: normal(16, 32) * float("nan")}])
    status, _, err = cli("quantize", source, "-s", "fp8-token", "--debug", "--quiet")
    assert status == 2 and "Traceback" in err and "::error::" in err
    assert "\x1b" not in err and "\u202e" not in err and "\n::error::" not in err


def test_no_signature_is_in_an_error_of_the_hub(model, tmp_path, cli):
    def signed(request, reply):
        if location := reply.headers.get("Location"):
            return replace(reply, headers=reply.headers | {"Location": f"{location}?Signature=private"})
        return Reply(500) if request.storage else None

    with serving(tmp_path / "home") as hub:
        hub.add(model)
        hub.fault = signed
        status, out, err = cli("inspect", REPO, "--debug", "--json")
        with pytest.raises(qconvert.ResourceError) as caught:
            qconvert.inspect(REPO)
    assert status == 3 and "Traceback" in err
    assert "private" not in "".join([out, err, *traceback.format_exception(caught.value)])


def test_nor_in_what_a_library_logs_or_raises(model, cli, monkeypatch):
    def failing(*_):
        url = "https://storage.invalid/file?Expires=1&Signature=" + "private"
        print(f"Retrying {url}", file=sys.stderr)
        raise RuntimeError(url)

    monkeypatch.setattr("qconvert.api.quantizer.quantization", failing)
    _, out, err = cli("quantize", model, "-s", "nvfp4", "--debug", "--json")
    assert "Retrying https://storage.invalid/file" in err and "=private" not in out + err


@pytest.mark.parametrize("arguments", [["inspect"], ["inspect", "--debug"], ["--debug", "inspect"]])
def test_only_debug_shows_what_libraries_print(cli, monkeypatch, arguments):
    inspect = qconvert.inspect

    def noisy(*args, **kwargs):
        print("a library's log")
        print("a library's bar", file=sys.stderr)
        logging.getLogger("qconvert.hub").warning("trying again")
        with audible():
            print("uploading", file=sys.stderr)
        return inspect(*args, **kwargs)

    monkeypatch.setattr(qconvert, "inspect", noisy)
    status, out, err = cli(*arguments, TINY_LLAMA)
    assert status == 0 and "library" not in out and "uploading" in err
    if "--debug" in arguments:
        assert err.count("library") == 2
    else:
        assert err == "trying again\nuploading\n"
