"""A replayed program does what calling its function for each tile does."""

import os
import random

import numpy as np
import pytest

import qconvert
from qconvert.backends.base import Backend
from qconvert.backends.select import choose
from qconvert.io.header import Tensor
from qconvert.io.store import Place, Store
from qconvert.runtime import passes
from qconvert.runtime.passes import Work, run_pass
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles.cutting import as_bytes
from qconvert.schemes.scheme import SCHEMES
from tests import checkpoints
from tests.checkpoints import normal, shard_bytes
from tests.sweeps import sample

PLAIN_SCHEMES = [name for name in SCHEMES if "asym" not in name and "e5m2" not in name]


@sample(5)
@pytest.mark.parametrize("seed", range(len(PLAIN_SCHEMES)))
def test_replaying_gives_the_bytes_and_the_figures_of_calling(tmp_path, monkeypatch, seed):
    rng, scheme = random.Random(seed), PLAIN_SCHEMES[seed]
    shape = rng.randrange(300, 700), 128 * rng.randrange(1, 3)
    weights = {f"model.layers.{n}.mlp.down_proj.weight": normal(*shape, seed=n) * (n + 1) for n in range(3)}
    model = checkpoints.save_folder(tmp_path / "model", [weights | {"model.norm.weight": normal(70_001)}])
    monkeypatch.setattr(Backend, "tile_values", rng.randrange(3000, 40_000))

    def convert(name):
        there, back = tmp_path / name, tmp_path / f"{name}-back"
        records = qconvert.quantize(model, scheme, output=there), qconvert.dequantize(there, output=back)
        rows = [row for record in (*records, qconvert.verify(there, model)) for row in record["tensors"]]
        return shard_bytes(there), shard_bytes(back), [row["relative_error"] for row in rows]

    with monkeypatch.context() as patch:
        patch.setattr(passes, "_call_for_each_tile", None)
        *replayed, errors = convert("replayed")
    monkeypatch.setattr(passes, "plain_rows", lambda _: 0)
    monkeypatch.setattr(passes, "replay", None)
    *called, expected = convert("called")
    assert replayed == called and errors == pytest.approx(expected, rel=1e-9)


@pytest.fixture
def store(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(100))
    with path.open("r+b") as file:
        yield Store({"a": Place(file.fileno(), 0, 100, "file")})


def run(function, store):
    with Pool(choose("cpu", 1, 0)) as pool:
        return run_pass(pool, function, (store,), [Work(None, (as_bytes(Tensor("a", "U8", (100,))),))])


def test_a_failed_read_is_named(store):
    os.ftruncate(store.places["a"].descriptor, 50)
    with pytest.raises(qconvert.ResourceError, match="file: the file ended inside a"):
        run(lambda backend, stores, _, span: stores[0].read("a", 0, backend.buffer("tile", 100)), store)


def test_no_replayed_access_leaves_its_tensor(store):
    with pytest.raises(IndexError, match="outside a"):
        run(lambda backend, stores, _, span: stores[0].write("a", 1, backend.buffer("tile", 100)), store)


def test_a_step_that_a_replay_would_leave_out_is_refused(store):
    with pytest.raises(AssertionError, match="would leave out"):
        run(lambda backend, stores, _, span: stores[0].write("a", 0, np.ones(100, np.uint8)), store)
