"""Local files that change, and more of them than may be open."""

import os
import resource

import pytest

import qconvert
from qconvert.runtime import workers
from tests.checkpoints import contents, llama, normal, save_folder

SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize("change", ["other values", "other shapes", "removed"])
@pytest.mark.parametrize("command", ["quantize", "verify", "against"])
def test_a_shard_replaced_after_planning_is_exit_3(model, tmp_path, cli, monkeypatch, command, change):
    out, real = tmp_path / "out", workers.workers_for
    other = llama(tmp_path / "other", inner=128 if change == "other shapes" else 256, seed=50)
    if command != "quantize":
        qconvert.quantize(model, "fp8-token", output=out)
    changed = (out if command == "verify" else model) / SHARD

    def late(*arguments):
        changed.unlink() if change == "removed" else (other / SHARD).replace(changed)
        return real(*arguments)

    monkeypatch.setattr(workers, "workers_for", late)
    arguments = {"quantize": [model, "-sfp8-token", "-o", out], "verify": [out], "against": [out, "--against", model]}
    status, _, err = cli(command.replace("against", "verify"), *arguments[command])
    assert status == 3 and SHARD in err and out.exists() == (command != "quantize")


def test_more_shards_than_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    limit = max(map(int, os.listdir("/dev/fd"))) + 50
    shards = [{f"model.layers.{n}.mlp.down_proj.weight": normal(4, 16, seed=n)} for n in range(limit + 10)]
    source = save_folder(tmp_path / "source", shards)

    def convert(name, **options):
        assert qconvert.quantize(source, "fp8-token", output=tmp_path / name, threads=2, **options)["passed"]
        assert qconvert.verify(tmp_path / name, source, threads=2)["passed"]
        return contents(tmp_path / name)

    free, before = convert("free", max_shard_size="1GB"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        assert convert("one", max_shard_size="1GB") == free
        assert len(convert("many")) > limit
        assert len(qconvert.inspect(source, stats=True)["tensors"]) == len(shards)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
