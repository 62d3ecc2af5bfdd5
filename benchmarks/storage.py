"""What a folder's storage allows, to threads that do nothing else. Each has files of its own, as a conversion's do."""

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


def seconds_to_write(output: Path, size: float, threads: int = 4) -> float:
    """To write and sync so many bytes. Syncing on the way is quicker than direct I/O, or one sync at the end."""
    chunk = os.urandom(CHUNK)

    def write(number: int) -> None:
        with (output / str(number)).open("wb", buffering=0) as file:
            for left in reversed(range(round(size / threads / CHUNK))):
                file.write(chunk)
                if left % 16 == 0:
                    os.fsync(file.fileno())

    output.mkdir()
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(write, range(threads)))
    return time.perf_counter() - started
