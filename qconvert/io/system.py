"""Every call that depends on the operating system. Those that differ are in `linux.py` and `macos.py`."""

import errno
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

_STDERR = 2  # the highest of the standard descriptors
_POLL_SECONDS = 0.02
_LARGEST_TRANSFER = 1 << 30  # macOS refuses a read or a write of 2 GiB, where Linux does a part of it
_CANNOT_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV)


def unsupported() -> str | None:
    """Returns why qconvert cannot run on this system, or None if it can."""
    if sys.platform in ("win32", "cygwin"):
        return "qconvert does not run on Windows. Use Linux, or WSL 2."
    return None


@cache
def _own_calls() -> Any:
    """Returns the module of this system's own calls."""
    import fcntl  # Windows lacks it, and must reach `unsupported`

    return import_module("qconvert.io.macos" if hasattr(fcntl, "F_FULLFSYNC") else "qconvert.io.linux")


def read_into(descriptor: int, buffer: Any, position: int) -> int:
    """Fills a flat byte buffer from a file, and returns the count, which falls short only where the file ends."""
    view = memoryview(buffer)
    done = 0
    while done < len(view):
        count = os.preadv(descriptor, [view[done : done + _LARGEST_TRANSFER]], position + done)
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
        count = os.pwrite(descriptor, view[:_LARGEST_TRANSFER], position)
        view = view[count:]
        position += count


def advise(descriptor: int, offset: int, size: int, advice: Literal["WILLNEED", "DONTNEED", "RANDOM"]) -> None:
    """Gives the page cache a hint about a range of a file, where the system takes one."""
    with suppress(OSError):
        _own_calls().advise(descriptor, offset, size, advice)


def share_one_heap() -> None:
    """Makes all threads use one heap. glibc gives each its own, which cannot reuse what planning freed in another."""
    _own_calls().share_one_heap()


def trim_heap() -> None:
    """Gives back the holes that freed blocks have left, which the allocator otherwise keeps."""
    _own_calls().trim_heap()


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


def start_writing_back(descriptor: int) -> None:
    """Hands an open file's new bytes to the drive, so that `flush` has less to wait for. A lost write raises."""
    os.fsync(descriptor)


def flush(descriptor: int) -> None:
    """Puts an open file's bytes on the disk, where they outlast a power cut."""
    _own_calls().flush(descriptor)


def sync(path: Path) -> None:
    """Puts a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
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
    """Swaps two paths in one step, and returns whether the filesystem could. Most local ones can."""
    code = _own_calls().exchange(os.fsencode(first), os.fsencode(second))
    if code and code not in _CANNOT_EXCHANGE:
        raise OSError(code, os.strerror(code), str(second))
    return not code


def is_mounted(folder: Path) -> bool:
    """Returns whether a folder is a mount point."""
    return bool(_own_calls().is_mounted(folder))


def memory_bytes() -> int:
    """Returns the size of the machine's physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def usable_cores() -> int:
    """Returns how many cores the process may run on, or fewer under a container's CPU quota."""
    return int(_own_calls().usable_cores())


def end_group(leader: "subprocess.Popen[bytes]", grace: float) -> None:
    """Asks a process and its group to end, and kills what is left of them after `grace` seconds."""
    # For a group in which only zombies are left, macOS answers that permission is denied.
    with suppress(ProcessLookupError, PermissionError):
        try:
            os.killpg(leader.pid, signal.SIGTERM)
            deadline = time.monotonic() + grace
            while time.monotonic() < deadline:
                leader.poll()
                os.killpg(leader.pid, 0)  # raises once the group is empty
                time.sleep(_POLL_SECONDS)
        finally:
            os.killpg(leader.pid, signal.SIGKILL)
