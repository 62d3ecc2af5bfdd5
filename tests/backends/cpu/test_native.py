"""Kernels are compiled once, and kept as object files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qconvert
from qconvert.backends.cpu import native

SCRIPT = """
import sys, numpy as np
from qconvert.backends.cpu.backend import CpuBackend
print(CpuBackend().flip_signs(np.ones(1, np.uint8), np.zeros(1, np.uint8))[0], "numba" in sys.modules)
"""


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(qconvert.__file__).parent, tmp_path / "qconvert", ignore=ignored)


def run(package, **environment):
    """The kernel's result, and whether it had to be compiled."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=package.parent, env=inherited | environment)
    return output.decode().strip()


def test_a_cached_kernel_serves_until_its_file_or_its_source_changes(package):
    assert [run(package), run(package)] == ["129 True", "129 False"]
    (cached,) = package.rglob("*.kernel")
    cached.write_bytes(cached.read_bytes()[:-100])
    assert [run(package), run(package)] == ["129 True", "129 False"]
    source = package / "backends" / "cpu" / "byte_kernels.py"
    source.write_text(source.read_text().replace("^ 0x80", "^ 0x40"))
    assert run(package) == "65 True"


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, _: b"",
        lambda content, _: content[:32],
        lambda content, _: bytes(len(content)),
        lambda content, _: content[:-1] + b"!",
        lambda _, other: other,
    ],
)
def test_a_damaged_file_is_not_run(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    for symbol in "ab":
        native._save(symbol, f"the code of {symbol}".encode())
    assert list(native._cached("a")) == [b"the code of a"]
    own, other = sorted(tmp_path.rglob("*.kernel"))
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert not list(native._cached("a"))


def test_a_package_that_cannot_be_written_caches_in_the_users_folder(package, tmp_path):
    (package / "backends" / "cpu" / "__pycache__").touch()
    user = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert [run(package, **user), run(package, **user)] == ["129 True", "129 False"]
    assert run(package, XDG_CACHE_HOME="/dev/null") == "129 True"
