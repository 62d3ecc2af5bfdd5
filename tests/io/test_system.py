import os
import random
import re
from pathlib import Path

import pytest

import qconvert
from qconvert.io import linux, system

BOUND_TO_THE_SYSTEM = re.compile(
    r"""\b(fcntl|libc)\b|import resource|CDLL\(None|["']/(proc|sys|dev)/|sys\.platform"""
    r"|os\.(fsync|posix_|sched_|sysconf|pread|pwrite|killpg|fork|statvfs)"
)
# Runners run in an engine's Python, without qconvert. Compiled kernels do their own reading and writing.
EXEMPT = (
    *(f"io/{name}.py" for name in ("system", "linux", "macos")),
    "inference/trial/child.py",
    *(f"engines/{name}/runner.py" for name in ("vllm", "mlx", "transformers")),
    "backends/cpu/",
)


def test_no_other_module_depends_on_the_system():
    root = Path(qconvert.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}
    bound = [file for file, text in sources.items() if BOUND_TO_THE_SYSTEM.search(text)]
    assert EXEMPT[0] in bound and [file for file in bound if not file.startswith(EXEMPT)] == []


@pytest.mark.parametrize("seed", range(5))
def test_short_reads_and_writes_are_continued(seed, tmp_path, monkeypatch):
    chance, pwrite, preadv = random.Random(seed), os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, view, at: pwrite(file, view[: chance.randint(1, 9)], at))
    monkeypatch.setattr(os, "preadv", lambda file, views, at: preadv(file, [views[0][: chance.randint(1, 9)]], at))
    data = chance.randbytes(100)
    with (tmp_path / "file").open("w+b") as file:
        system.write_at(file.fileno(), data, 7)
        assert system.read_at(file.fileno(), 50, 17) == data[10:60]
        assert system.read_at(file.fileno(), 500, 0) == bytes(7) + data


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "12800000 100000\n"}, 64),
        ({"jobs/cpu.max": "400000 100000\n", "jobs/mine/cpu.max": "800000 100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_cpu_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    for name, text in {"own": "0::/jobs/mine\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(linux, "_CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert linux.usable_cores() == cores
