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
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

# Constants of Linux and glibc that Python does not export.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_M_ARENA_MAX = -8

_STDERR = 2  # the highest of the standard descriptors
_POLL_SECONDS = 0.02
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")


def unsupported() -> str | None:
    """Returns why qconvert cannot run on this system, or None if it can."""
    if sys.platform in ("win32", "cygwin"):
        return "qconvert does not run on Windows. Use Linux, or WSL 2."
    return None


def read_into(descriptor: int, buffer: Any, position: int) -> int:
    """Fills a flat byte buffer from a file, and returns the count, which falls short only where the file ends."""
    view = memoryview(buffer)
    done = 0
    while done < len(view):
        count = os.preadv(descriptor, [view[done:]], position + done)
        if count == 0:
            break
        done += count
    return done


def read_at(descriptor: int, count: int, position: int) -> bytes:
    """Returns `count` bytes of a file from `position` on, or fewer where the file ends."""
    buffer = bytearray(count)
    filled = read_into(descriptor, buffer, position)
    return bytes(buffer[:filled])


def write_at(descriptor: int, data: bytes | memoryview, position: int) -> None:
    """Writes all of the data at a position in a file."""
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, position)
        view = view[count:]
        position += count


def advise(descriptor: int, offset: int, size: int, advice: Literal["WILLNEED", "DONTNEED", "RANDOM"]) -> None:
    """Gives the page cache a hint about a range of a file, where the system takes one."""
    with suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, offset, size, getattr(os, f"POSIX_FADV_{advice}"))


def share_one_heap() -> None:
    """Makes all threads use one heap. glibc gives each its own, which cannot reuse what planning freed in another."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Gives back the holes that freed blocks have left, which glibc otherwise keeps."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)


def hold_standard_descriptors() -> None:
    """Opens the null device as any of descriptors 0, 1 and 2 that is closed.

    Otherwise the next file to be opened would take that number, and receive whatever a library prints.
    """
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= _STDERR:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def descriptor_limit() -> int:
    """Returns how many files the process may have open."""
    import resource  # Windows lacks it, and must reach `unsupported`

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def sync(path: Path) -> None:
    """Puts a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def user_cache() -> Path:
    """Returns the folder in which qconvert keeps what it can work out again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qconvert")


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file that appears whole or not at all, and makes any folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.qconvert-partial")
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two paths in one step, and returns whether the system could. Linux can, on a local filesystem."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV):
        return False
    raise OSError(code, os.strerror(code), str(second))


def is_mounted(folder: Path) -> bool:
    """Returns whether a folder is a mount point."""
    if folder.is_mount():
        return True
    # Only the list of mounts shows a bind mount from the same filesystem.
    escaped_path = os.fsencode(folder).replace(b" ", rb"\040")
    return _MOUNTS.exists() and b" " + escaped_path + b" " in _MOUNTS.read_bytes()


def memory_bytes() -> int:
    """Returns the size of the machine's physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def usable_cores() -> int:
    """Returns how many cores the process may run on, or fewer under a container's CPU quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return min([cores, *_quotas()])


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


def end_group(leader: "subprocess.Popen[bytes]", grace: float) -> None:
    """Asks a process and its group to end, and kills what is left of them after `grace` seconds."""
    with suppress(ProcessLookupError):
        try:
            os.killpg(leader.pid, signal.SIGTERM)
            deadline = time.monotonic() + grace
            while time.monotonic() < deadline:
                leader.poll()
                os.killpg(leader.pid, 0)  # raises once the group is empty
                time.sleep(_POLL_SECONDS)
        finally:
            os.killpg(leader.pid, signal.SIGKILL)
