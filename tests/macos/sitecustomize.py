"""Makes Linux answer as Apple's manual says that macOS does, in every Python that has this folder on its path.

Linux's own calls are taken away, and those of macOS are built on them, so qconvert takes the paths that it takes on a
Mac. If `MACOS_CALLS` names a file, each call of macOS is listed there.
"""

import ctypes
import errno
import fcntl
import os
import struct

F_RDADVISE, F_RDAHEAD, F_FULLFSYNC = 44, 45, 51
RENAME_SWAP = 2
INT_MAX = 2**31 - 1
LINUX_ONLY = ("renameat2", "mallopt", "malloc_trim")

linux_fcntl, linux_fadvise = fcntl.fcntl, os.posix_fadvise
linux_symbol = ctypes.CDLL.__getitem__
renameat2 = ctypes.CDLL(None, use_errno=True).renameat2


def note(call):
    if "MACOS_CALLS" in os.environ:
        with open(os.environ["MACOS_CALLS"], "a") as log:
            print(call, file=log)


def macos_fcntl(descriptor, command, argument=0):
    if command == F_FULLFSYNC:
        note("F_FULLFSYNC")
        os.fsync(descriptor)
    elif command == F_RDADVISE:
        note("F_RDADVISE")
        linux_fadvise(descriptor, *struct.unpack("@qi0q", argument), os.POSIX_FADV_WILLNEED)
    elif command == F_RDAHEAD:
        note("F_RDAHEAD")
        linux_fadvise(descriptor, 0, 0, os.POSIX_FADV_NORMAL if argument else os.POSIX_FADV_RANDOM)
    else:
        return linux_fcntl(descriptor, command, argument)
    return 0


def renamex_np(source, target, flags):
    note("renamex_np")
    assert flags == RENAME_SWAP
    return renameat2(-100, source, -100, target, 2)


def malloc_zone_pressure_relief(zone, goal):
    note("malloc_zone_pressure_relief")
    return 0


def macos_symbol(library, name):
    if library._name is None and name in LINUX_ONLY:
        raise AttributeError(name)
    if library._name is None and name in ("renamex_np", "malloc_zone_pressure_relief"):
        return globals()[name]
    return linux_symbol(library, name)


def refusing_large(transfer, size_of):
    def call(descriptor, data, *rest):
        if size_of(data) > INT_MAX:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return transfer(descriptor, data, *rest)

    return call


fcntl.F_FULLFSYNC = F_FULLFSYNC
fcntl.fcntl = macos_fcntl
ctypes.CDLL.__getitem__ = macos_symbol
os.pwrite = refusing_large(os.pwrite, len)
os.preadv = refusing_large(os.preadv, lambda buffers: sum(map(len, buffers)))
for name in ("posix_fadvise", "posix_fallocate", "sched_getaffinity", "copy_file_range", "O_DIRECT", "O_TMPFILE"):
    delattr(os, name)
