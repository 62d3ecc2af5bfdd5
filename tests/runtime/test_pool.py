import random
import threading
from concurrent.futures import CancelledError

import pytest

from qconvert.backends.select import choose
from qconvert.runtime.pool import Pool

PATIENCE = 20  # seconds, after which a worker that waits for another gives up and the test fails


def pool_of(threads):
    return Pool(choose("cpu", threads, 0))


@pytest.mark.parametrize("seed", range(8))
def test_nested_maps_do_each_item_once_and_share_no_backend(seed):
    rng, in_use = random.Random(seed), set()
    shape = [[rng.randrange(9) for _ in range(rng.randrange(5))] for _ in range(rng.randrange(1, 12))]

    def tile(backend, item):
        assert backend is pool.backend and backend not in in_use
        in_use.add(backend)
        threading.Event().wait(1e-4)
        in_use.remove(backend)
        return item

    with pool_of(rng.randrange(1, 7)) as pool:
        found = pool.map(lambda _, waves: [pool.map(tile, range(count)) for count in waves], shape)
    assert found == [[list(range(count)) for count in waves] for waves in shape]


def test_workers_with_no_item_of_their_own_help_with_anothers():
    together = threading.Barrier(4, timeout=PATIENCE)
    with pool_of(4) as pool:
        (places,) = pool.map(lambda *_: pool.map(lambda *_: together.wait(), range(4)), ["one shard"])
    assert sorted(places) == [0, 1, 2, 3]


def test_the_earliest_failure_is_raised_and_later_items_are_given_up():
    started, given_up = threading.Barrier(3, timeout=PATIENCE), threading.Event()

    def shard(_, number):
        started.wait()
        if number == 1:
            raise ValueError("the first to happen")
        if number == 2:
            with pytest.raises(CancelledError):
                pool.map(lambda *_: given_up.wait(0.01), range(PATIENCE * 200))
            return given_up.set()
        assert given_up.wait(PATIENCE)
        assert pool.map(lambda _, item: item, range(5)) == [0, 1, 2, 3, 4]
        raise ValueError("the first in order")

    with pool_of(3) as pool, pytest.raises(ValueError, match="the first in order"):
        pool.map(shard, range(6))
