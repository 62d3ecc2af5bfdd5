"""What a Mac does differently. `make macos` runs every other test under the same stand-in."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import qconvert
from qconvert.io import linux, macos, system
from qconvert.io.paths import lies_in
from qconvert.output.overwrite import carry_over

STAND_IN = Path(__file__).parents[1] / "macos"
APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X"
CONVERT_TWICE = """
import sys, qconvert
from qconvert.io import system
for scheme in ("int8-row", "fp8-token"):
    assert qconvert.quantize(sys.argv[1], scheme, output=sys.argv[2], overwrite=True, activations="none")["passed"]
system.trim_heap()
assert "qconvert.io.linux" not in sys.modules
"""


def test_both_systems_have_the_same_functions():
    def functions(module):
        return {name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}

    assert {name for name in functions(linux) if not name.startswith("_")} == functions(macos)


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is built on Linux's calls")
def test_an_output_is_flushed_and_swapped_by_apples_calls(model, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(STAND_IN), "MACOS_CALLS": str(tmp_path / "calls")}
    subprocess.run([sys.executable, "-c", CONVERT_TWICE, model, tmp_path / "out"], env=environment, check=True)
    calls = (tmp_path / "calls").read_text().split()
    assert set(calls) >= {"F_FULLFSYNC", "F_RDAHEAD", "renamex_np", "malloc_zone_pressure_relief"}
    assert calls[calls.index("renamex_np") - 1 :][:3] == ["F_FULLFSYNC", "renamex_np", "F_FULLFSYNC"]
    qconvert.quantize(model, "fp8-token", output=tmp_path / "here", activations="none")
    for shard in (tmp_path / "here").glob("*.safetensors"):
        assert shard.read_bytes() == (tmp_path / "out" / shard.name).read_bytes()


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_only_a_filesystem_without_a_full_flush_gets_a_plain_one(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))
    macos.flush(7)
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        macos.flush(8)
    assert synced == [7]


def test_a_group_of_zombies_counts_as_ended(monkeypatch):
    signals = []

    def killpg(group, number):
        signals.append(number)
        raise PermissionError

    with subprocess.Popen(["true"]) as leader:
        monkeypatch.setattr(os, "killpg", killpg)
        system.end_group(leader, grace=60)
    assert signals == [signal.SIGTERM, signal.SIGKILL]


def litter(folder):
    for file in list(folder.iterdir()):
        file.with_name(f"._{file.name}").write_bytes(APPLE_DOUBLE)
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")


def test_finders_files_change_nothing(model, tmp_path):
    clean = qconvert.quantize(model, "fp8-token", output=tmp_path / "clean")
    output = tmp_path / "out"
    output.mkdir()
    for overwrite in (False, True):
        litter(model)
        litter(output)
        record = qconvert.quantize(model, "fp8-token", output=output, overwrite=overwrite)
        assert record["passed"] and record["notes"] == clean["notes"]
    litter(output)
    assert qconvert.verify(output, model)["findings"] == qconvert.verify(tmp_path / "clean", model)["findings"]


def test_a_folder_is_known_under_another_name(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "alias").symlink_to("model")  # as MODEL is, where the filesystem ignores case
    assert lies_in(tmp_path / "alias/fp8/shard", tmp_path / "model")
    assert lies_in(tmp_path / "alias/fp8/shard", tmp_path / "model/fp8")
    assert not lies_in(tmp_path / "alias/int8/shard", tmp_path / "model/fp8")
    assert not lies_in(tmp_path / "model-fp8", tmp_path / "model")


def test_a_file_of_the_users_never_takes_the_place_of_a_new_one(tmp_path):
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "readme.md").write_text(folder)
    with pytest.raises(qconvert.InputError, match=r"readme\.md was added"):
        carry_over(tmp_path / "old", ["readme.md"], tmp_path / "new")
    assert (tmp_path / "new/readme.md").read_text() == "new"
