import os
import random
import threading
from contextlib import closing
from itertools import pairwise

import pytest

from qconvert.hub import byte_ranges, spool
from qconvert.hub.byte_ranges import Range, Server
from qconvert.io.store import Extent


@pytest.mark.parametrize("unlimited", [True, False])
@pytest.mark.parametrize("seed", range(30))
def test_any_dealing_of_tensors_reads_right(seed, unlimited, tmp_path, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(byte_ranges, "PIECE_BYTES", chance.randint(5, 200))
    monkeypatch.setattr(byte_ranges, "GAP_BYTES", chance.choice([0, 20, 500]))
    monkeypatch.setattr(byte_ranges, "CONNECTIONS", chance.choice([1, 2, 8]))
    files = {name: chance.randbytes(500) for name in "ab"}
    extents = [
        Extent(f"{file}{number}", file, first, last - first)
        for file in files
        for number, (first, last) in enumerate(pairwise(sorted(chance.choices(range(0, 501, 10), k=20))))
    ]
    batches = [chance.sample(extents, chance.randint(0, 12)) for _ in range(8)]
    known = {spool.range_of(e): files[e.file][e.offset : e.offset + e.size] for e in chance.sample(extents, 4)}
    fetched = []

    def fetch(wanted):
        assert not unlimited or wanted.size <= byte_ranges.PIECE_BYTES
        step, end = 1 if unlimited else 1 + seed, wanted.offset + wanted.size
        for at in range(wanted.offset, end, step):
            fetched.append((wanted.file, at))
            yield files[wanted.file][at : min(at + step, end)]

    server = Server(fetch, lambda _: unlimited)
    for batch, store in zip(batches, spool.spool(batches, server, known, str, tmp_path), strict=True):
        assert not os.listdir(tmp_path)
        for name, file, offset, size, *_ in batch:
            store.read(name, 0, found := bytearray(size))
            assert found == files[file][offset : offset + size]
    needed = {spool.range_of(extent) for batch in batches for extent in batch} - known.keys()
    once = sorted((file, offset + at) for file, offset, size in needed for at in range(size))
    assert not unlimited or sorted(fetched) == once


@pytest.mark.parametrize(
    ("order", "requests"),
    [
        ("0 1 2 3 4 5", [(0, 6)]),
        ("02 13 5 4", [(0, 6)]),  # fused layers, with another between them
        ("0 2 6", [(0, 3), (6, 7)]),  # a short gap, and a long one
        ("05 16 27 38", [(0, 4), (5, 9)]),  # weights in one part of the file, and their scales in another
        ("1 5 6 7 0 2", [(0, 3), (1, 2), (5, 8)]),  # one is needed too long before its neighbours
    ],
)
def test_where_requests_are_limited_one_is_made_for_each_jump(order, requests, monkeypatch):
    monkeypatch.setattr(byte_ranges, "GAP_BYTES", 1)
    batches = [[Range("file", int(digit), 1) for digit in word] for word in order.split()]
    assert [(each.start, each.end) for each in byte_ranges.plan_streams(batches, lambda _: False)] == requests


def test_only_a_few_responses_are_left_open_and_none_at_the_end(monkeypatch):
    monkeypatch.setattr(byte_ranges, "CONNECTIONS", 1)
    batches, opened, counts = [[Range(file, number, 1) for file in "abcdef"] for number in range(9)], set(), []

    def fetch(wanted):
        opened.add(wanted)
        try:
            yield from [b"x"] * wanted.size
        finally:
            opened.remove(wanted)

    for _ in byte_ranges.transfer(batches, Server(fetch, lambda _: False), lambda *_: counts.append(len(opened))):
        pass
    assert len(counts) == 54 and max(counts) == 2 and not opened


def test_downloads_run_side_by_side_ahead_of_the_reader_and_no_further(tmp_path, monkeypatch):
    monkeypatch.setattr(byte_ranges, "PIECE_BYTES", 10)
    batches = [[Extent(str(number), "file", 10 * number, 10)] for number in range(9)]
    together, asked = threading.Barrier(byte_ranges.AHEAD + 1), []

    def fetch(wanted):
        asked.append(wanted.offset)
        together.wait(60)
        yield bytes(wanted.size)

    with closing(spool.spool(batches, Server(fetch, lambda _: True), {}, str, tmp_path)) as stores:
        descriptor = next(stores).places["0"].descriptor
        assert sorted(asked) == [0, 10, 20]
        assert os.fstat(descriptor).st_nlink == 0
    assert spool.scratch_size(batches) == 30
