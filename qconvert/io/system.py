"""Every call that depends on the operating system. A port starts, and should end, here."""

import ctypes
import errno
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_M_ARENA_MAX = -8
_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")


def unsupported() -> str | None:
    return "qconvert does not run on Windows. Use Linux, or WSL 2." if sys.platform in ("win32", "cygwin") else None


def read_into(descriptor: int, buffer: Any, position: int) -> int:
    """Fill a flat byte buffer. The count falls short only where the file ends."""
    view, done = memoryview(buffer), 0
    while done < len(view) and (count := os.preadv(descriptor, [view[done:]], position + done)):
        done += count
    return done


def read_at(descriptor: int, count: int, position: int) -> bytes:
    buffer = bytearray(count)
    return bytes(buffer[: read_into(descriptor, buffer, position)])


def write_at(descriptor: int, data: bytes | memoryview, position: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, position)
        view, position = view[count:], position + count


def advise(descriptor: int, offset: int, size: int, advice: Literal["WILLNEED", "DONTNEED", "RANDOM"]) -> None:
    """A hint to the page cache, where the system takes one."""
    with suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, offset, size, getattr(os, f"POSIX_FADV_{advice}"))


def share_one_heap() -> None:
    """glibc gives each thread a heap of its own, where it cannot reuse what planning has freed in another."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Gives back the holes that freed blocks have left, which glibc otherwise keeps."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def hold_standard_descriptors() -> None:
    """Were 0, 1 or 2 closed, the next file to be opened would take its number, and whatever a library prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def descriptor_limit() -> int:
    import resource  # Windows lacks it, and must reach `unsupported`

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can: Linux, on a local filesystem."""
    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return False
    if call(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV):
        return False
    raise OSError(code, os.strerror(code), str(second))


def is_mounted(folder: Path) -> bool:
    """Only the list of mounts shows a bind mount from the same filesystem."""
    listed = b" %s " % os.fsencode(folder).replace(b" ", rb"\040")
    return folder.is_mount() or (_MOUNTS.exists() and listed in _MOUNTS.read_bytes())


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def usable_cores() -> int:
    """Those that the process may run on, or fewer under a container's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def _quotas() -> Iterator[int]:
    """Under cgroup v2 the process's own group and each above it may set one. A container sees its own as the root."""
    own = Path()
    with suppress(OSError):
        if found := re.search(r"^0::/(.*)$", _OWN_CGROUP.read_text(), re.MULTILINE):
            own = Path(found[1])
    version_2 = [[group / "cpu.max"] for group in (own, *own.parents)]
    for files in (*version_2, [Path("cpu/cpu.cfs_quota_us"), Path("cpu/cpu.cfs_period_us")]):
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((_CGROUPS / file).read_text() for file in files).split())
            if quota > 0:
                yield math.ceil(quota / period)


def end_group(leader: "subprocess.Popen[bytes]", grace: float) -> None:
    """Ask a process and its group to end, and kill what is left of them after `grace` seconds."""
    with suppress(ProcessLookupError):
        try:
            os.killpg(leader.pid, signal.SIGTERM)
            deadline = time.monotonic() + grace
            while time.monotonic() < deadline:
                leader.poll()
                os.killpg(leader.pid, 0)
                time.sleep(0.02)
        finally:
            os.killpg(leader.pid, signal.SIGKILL)
