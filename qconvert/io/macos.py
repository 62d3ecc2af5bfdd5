"""What macOS has in place of the calls in `linux.py`. `system.py` says what each function is for.

The names in brackets are pages of Apple's manual.
"""

import ctypes
import errno
import fcntl
import os
import struct
from pathlib import Path

# Constants of <sys/fcntl.h> and <sys/stdio.h>.
_F_RDADVISE = 44
_F_RDAHEAD = 45
_F_FULLFSYNC = 51
_RENAME_SWAP = 2
_RADVISORY = struct.Struct("qi4x")  # the offset and the size of a range to read ahead

_NO_SUCH_REQUEST = (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL)


def advise(descriptor: int, offset: int, size: int, advice: str) -> None:
    """macOS can read a range ahead, or stop reading ahead [fcntl(2)]. It cannot be told to drop pages."""
    if advice == "WILLNEED":
        fcntl.fcntl(descriptor, _F_RDADVISE, _RADVISORY.pack(offset, size))
    elif advice == "RANDOM":
        fcntl.fcntl(descriptor, _F_RDAHEAD, 0)


def flush(descriptor: int) -> None:
    """There `fsync` leaves the bytes in the drive's own cache, and only F_FULLFSYNC empties that [fcntl(2)]."""
    try:
        fcntl.fcntl(descriptor, _F_FULLFSYNC)
    except OSError as error:
        if error.errno not in _NO_SUCH_REQUEST:
            raise
        os.fsync(descriptor)  # a network filesystem, whose server then answers for the bytes


def exchange(first: bytes, second: bytes) -> int:
    """Returns 0 if the two paths have changed places, or else the error's number [rename(2)]."""
    has_failed = ctypes.CDLL(None, use_errno=True).renamex_np(first, second, _RENAME_SWAP) != 0
    return ctypes.get_errno() if has_failed else 0


def share_one_heap() -> None:
    """Apple's allocator has no such setting."""


def trim_heap() -> None:
    """Asks every zone of the allocator for as much as it can give back [malloc/malloc.h]."""
    ctypes.CDLL(None).malloc_zone_pressure_relief(None, ctypes.c_size_t(0))


def is_mounted(folder: Path) -> bool:
    """macOS has no bind mounts, so every mount point lies on another device than its parent."""
    return folder.is_mount()


def usable_cores() -> int:
    """macOS has neither affinity masks nor quotas."""
    return os.cpu_count() or 1
