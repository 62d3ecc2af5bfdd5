import os
import random
import threading
from contextlib import closing
from itertools import pairwise

import pytest

from qconvert.storage import spool
from qconvert.storage.spool import Range
from qconvert.storage.store import Extent


@pytest.mark.parametrize("seed", range(20))
def test_any_dealing_of_tensors_reads_right_with_each_byte_fetched_once(seed, tmp_path, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(spool, "PIECE_BYTES", chance.randint(5, 200))
    files = {name: chance.randbytes(500) for name in "ab"}
    extents = [
        Extent(f"{file}{number}", file, first, last - first)
        for file in files
        for number, (first, last) in enumerate(pairwise(sorted(chance.choices(range(0, 501, 10), k=20))))
    ]
    batches = [chance.sample(extents, chance.randint(0, 12)) for _ in range(8)]
    known = {spool.range_of(e): files[e.file][e.offset : e.offset + e.size] for e in chance.sample(extents, 4)}
    fetched = []

    def fetch(wanted, sink):
        for at in range(wanted.size):
            fetched.append((wanted.file, wanted.offset + at))
            sink(at, files[wanted.file][wanted.offset + at :][:1])

    for batch, store in zip(batches, spool.spool(batches, fetch, known, str, tmp_path), strict=True):
        assert not os.listdir(tmp_path)
        for name, file, offset, size in batch:
            store.read(name, 0, found := bytearray(size))
            assert found == files[file][offset : offset + size]
    needed = {spool.range_of(extent) for batch in batches for extent in batch} - known.keys()
    assert sorted(fetched) == sorted((file, offset + at) for file, offset, size in needed for at in range(size))


def test_neighbours_are_joined_and_gaps_are_not():
    ranges = [Range("a", 10, 5), Range("b", 21, 1), Range("a", 0, 10), Range("a", 16, 5)]
    assert spool.coalesce(ranges) == [Range("a", 0, 15), Range("a", 16, 5), Range("b", 21, 1)]


def test_downloads_run_side_by_side_ahead_of_the_reader_and_no_further(tmp_path):
    batches = [[Extent(str(number), "file", 10 * number, 10)] for number in range(9)]
    together, asked = threading.Barrier(spool.AHEAD + 1), []

    def fetch(wanted, sink):
        asked.append(wanted.offset)
        together.wait(60)
        sink(0, bytes(wanted.size))

    with closing(spool.spool(batches, fetch, {}, str, tmp_path)) as stores:
        descriptor = next(stores).places["0"].descriptor
        assert sorted(asked) == [0, 10, 20]
        assert os.fstat(descriptor).st_nlink == 0
    assert spool.scratch_size(batches) == 30
