"""What a folder's storage allows, to threads that do nothing else. Each has files of its own, as a conversion's do."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

CHUNK = 4 << 20


def traffic(source: Path, output: Path, threads: int, reads: int = 0, share: float = 0, back: bool = False) -> None:
    """Read each shard `reads` times, write a new one of `share` its size, and with `back` read that too."""

    def move(shard: Path) -> None:
        buffer = np.ones(CHUNK, np.uint8)
        part = buffer[: int(CHUNK * share) // 4096 * 4096]
        with shard.open("rb") as given, (output / shard.name).open("w+b") as made:
            for number in range(-(-shard.stat().st_size // CHUNK)):
                for _ in range(reads):
                    os.preadv(given.fileno(), [buffer], number * CHUNK)
                if share:
                    os.pwritev(made.fileno(), [part], number * len(part))
                if back:
                    os.preadv(made.fileno(), [part], number * len(part))

    output.mkdir()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(move, sorted(source.glob("*.safetensors"))))


def seconds_to_store(output: Path, size: float, direct: bool, threads: int = 4) -> float:
    """To write, read back and sync so many bytes: past the page cache, or through it with syncs on the way."""
    noise, count = os.urandom(CHUNK), max(round(size / threads / CHUNK), 1)

    def write(number: int) -> None:
        chunk = mmap.mmap(-1, CHUNK, mmap.MAP_PRIVATE)
        chunk.madvise(mmap.MADV_HUGEPAGE)  # so that a request is not split into pages
        chunk.write(noise)
        descriptor = os.open(output / str(number), os.O_RDWR | os.O_CREAT | os.O_DIRECT * direct)
        os.posix_fallocate(descriptor, 0, count * CHUNK)
        for done in range(1, count + 1):
            os.write(descriptor, chunk)
            os.preadv(descriptor, [chunk], (done - 1) * CHUNK)
            if done == count or (done % 16 == 0 and not direct):
                os.fsync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)

    output.mkdir()
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, range(threads)))
    return time.perf_counter() - started
