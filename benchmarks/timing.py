"""Timing whole processes."""

import compileall
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

QCONVERT = [sys.executable, "-m", "qconvert"]
SETTLE_SECONDS = 5  # a virtual disk stays busy for a while after gigabytes are deleted


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory


def timed(command: list, environment: dict | None = None, statuses: tuple = (0,)) -> Timing:
    """Memory is the peak that GNU time reports: a child forked from here would start from this process's own."""
    with tempfile.TemporaryFile() as log, tempfile.NamedTemporaryFile("r") as peak:
        started = time.perf_counter()
        words = ["/usr/bin/time", "-f", "%M", "-o", peak.name, *map(str, command)]
        status = subprocess.call(words, stdout=log, stderr=log, env=os.environ | (environment or {}))
        seconds = time.perf_counter() - started
        if status not in statuses:
            log.seek(0)
            raise SystemExit(f"{command} exited with {status}:\n{log.read().decode()[-3000:]}")
        return Timing(seconds, int(peak.read().split()[-1]) * 1024 / 1e6)  # after any line about the status


def compile_bytecode() -> None:
    """As installing does. A checkout that may not write bytecode would compile its source on every run."""
    compileall.compile_dir(Path(__file__).parent.parent / "qconvert", quiet=1)


def copy_command(source: Path, output: Path) -> list:
    return ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', source, output]


def prepare(source: Path, output: Path, cold: bool = False) -> None:
    """No earlier output, nothing left to write back, and the source wholly in the page cache or wholly out of it."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    time.sleep(SETTLE_SECONDS)
    buffer = bytearray(1 << 22)
    for path in source.iterdir():
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e9


def machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
