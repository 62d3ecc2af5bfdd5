"""The calls that only Linux has. `macos.py` has the same functions, and `system.py` says what each is for."""

import ctypes
import errno
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Constants of Linux and glibc that Python does not export.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_M_ARENA_MAX = -8

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")


def advise(descriptor: int, offset: int, size: int, advice: str) -> None:
    os.posix_fadvise(descriptor, offset, size, getattr(os, f"POSIX_FADV_{advice}"))


def flush(descriptor: int) -> None:
    os.fsync(descriptor)


def exchange(first: bytes, second: bytes) -> int:
    """Returns 0 if the two paths have changed places, or else the error's number."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:  # musl has none
        return errno.ENOSYS
    has_failed = renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE) != 0
    return ctypes.get_errno() if has_failed else 0


def share_one_heap() -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)


def is_mounted(folder: Path) -> bool:
    if folder.is_mount():
        return True
    # Only the list of mounts shows a bind mount from the same filesystem.
    escaped_path = os.fsencode(folder).replace(b" ", rb"\040")
    return _MOUNTS.exists() and b" " + escaped_path + b" " in _MOUNTS.read_bytes()


def usable_cores() -> int:
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """Yields each CPU quota that applies to this process, rounded up to whole cores."""
    cgroup = _process_cgroup()
    # Under cgroup v2 the process's group and each above it may set one. Version 1 keeps the two numbers in two files.
    settings = [[group / "cpu.max"] for group in (cgroup, *cgroup.parents)]
    settings.append([Path("cpu/cpu.cfs_quota_us"), Path("cpu/cpu.cfs_period_us")])
    for files in settings:
        with suppress(OSError, ValueError):  # no such file, or "max"
            text = " ".join((_CGROUPS / file).read_text() for file in files)
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


def _process_cgroup() -> Path:
    """Returns this process's cgroup, relative to the root. A container sees its own as the root."""
    with suppress(OSError):
        match = re.search(r"^0::/(.*)$", _OWN_CGROUP.read_text(), re.MULTILINE)
        if match:
            return Path(match[1])
    return Path()
