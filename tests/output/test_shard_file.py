"""Syncing goes on beside the conversion, and a lost write is never taken for a finished shard."""

import errno
import os
import threading
from pathlib import Path

import pytest

import qconvert
from qconvert.output import shard_file
from tests import checkpoints
from tests.checkpoints import normal


@pytest.fixture
def model(tmp_path):
    shards = [{f"model.layers.{n}.mlp.down_proj.weight": normal(16, 32, seed=n)} for n in range(2)]
    return checkpoints.save_folder(tmp_path / "model", shards)


def on_shard_sync(monkeypatch, act):
    def fsync(descriptor):
        if (path := Path(f"/proc/self/fd/{descriptor}").readlink()).suffix == ".part":
            act(path.name)

    monkeypatch.setattr(os, "fsync", fsync)


def test_one_shards_sync_does_not_wait_for_anothers(tmp_path, model, monkeypatch):
    both = threading.Barrier(2)
    on_shard_sync(monkeypatch, lambda _: both.wait(60))
    assert qconvert.quantize(model, "fp8-token", output=tmp_path / "out", threads=1)["passed"]


def test_a_write_lost_in_an_early_sync_leaves_no_receipt(tmp_path, model, monkeypatch):
    """The kernel tells only the first sync. Here that one is still under way when its shard is sealed."""
    closed, synced, close = threading.Event(), [], shard_file.ShardFile.close

    def sync(name):
        synced.append(name)
        if "00001-of" in name and synced.count(name) == 1:
            closed.wait(60)
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(shard_file, "SYNC_BYTES", 1)
    monkeypatch.setattr(shard_file.ShardFile, "close", lambda file: (close(file), closed.set()))
    on_shard_sync(monkeypatch, sync)
    with pytest.raises(qconvert.ResourceError, match="Input/output error"):
        qconvert.quantize(model, "fp8-token", output=tmp_path / "out", threads=1)
    assert sum("00001-of" in name for name in synced) == 1
    assert not list(tmp_path.rglob("*00001-of*.receipt")) and not (tmp_path / "out").exists()
    assert not [link for link in Path("/proc/self/fd").iterdir() if ".part" in str(link.resolve())]
