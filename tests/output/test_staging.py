"""Faults at every step of writing and publishing."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

import qconvert
from qconvert.output import staging
from qconvert.output.staging import Stage
from qconvert.runtime import local_jobs
from tests import checkpoints
from tests.checkpoints import DOWN, TINY_LLAMA, contents, editing, normal
from tests.sweeps import sample

STEPS = [(os, name) for name in ("mkdir", "ftruncate", "pwrite", "fsync", "rename", "replace", "rmdir")] + [
    (staging, "exchange")
]
KILLED = 9


@pytest.fixture
def model(tmp_path):
    shards = [{f"model.layers.{n}.mlp.down_proj.weight": normal(16, 32, seed=n)} for n in range(2)]
    folder = checkpoints.save_folder(tmp_path / "model", shards)
    (folder / "tokenizer.json").write_text("{}")
    return folder


def quantize(source, out, scheme="fp8-token", **options):
    return qconvert.quantize(source, scheme, output=out, threads=1, **options)


def strike(patch, step, fault):
    """Make the given step fail, counting every call that changes the disk. Gives a list that says whether it did."""
    counter, struck = itertools.count(), []
    for module, name in STEPS:
        real = (lambda _: None) if name == "fsync" else getattr(module, name)

        def counted(*arguments, real=real, **keywords):
            # Python delivers Ctrl-C to the main thread alone.
            reachable = fault != "interrupt" or threading.current_thread() is threading.main_thread()
            if reachable and next(counter) == step:
                struck.append(True)
                if fault == "kill":
                    os._exit(KILLED)
                raise KeyboardInterrupt if fault == "interrupt" else OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments, **keywords)

        patch.setattr(module, name, counted)
    return struck


def run_with_fault(source, out, step, fault):
    """Whether the fault struck."""
    with pytest.MonkeyPatch.context() as patch:
        if fault != "kill":
            struck = strike(patch, step, fault)
            try:
                quantize(source, out, overwrite=True)
            except (qconvert.ResourceError, KeyboardInterrupt):
                assert struck
            return bool(struck)
        if child := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in (0, KILLED)
            return status == KILLED
        try:
            strike(patch, step, fault)
            os._exit(not quantize(source, out, overwrite=True)["passed"])
        finally:
            os._exit(1)


PLACES = ["new", "earlier", "earlier, no exchange", "empty volume", "earlier in a volume", "file"]


@sample(6)
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", ["kill", "interrupt", "full disk"])
def test_a_fault_at_any_step_loses_nothing(tmp_path, model, monkeypatch, fault, place):
    source = model / "model-00001-of-00002.safetensors" if place == "file" else model
    quantize(source, tmp_path / "new")
    quantize(source, tmp_path / "old", "int8-row")
    new, old, original = contents(tmp_path / "new"), contents(tmp_path / "old"), contents(model)
    if "volume" in place:
        monkeypatch.setattr(staging, "_is_fixed", lambda _: True)
    if "no exchange" in place:
        monkeypatch.setattr(staging, "exchange", lambda *_: False)
    for step in itertools.count():
        out = tmp_path / f"step{step}" / "out"
        out.parent.mkdir()
        if place == "empty volume":
            out.mkdir()
        elif place != "new":
            (shutil.copy if place == "file" else shutil.copytree)(tmp_path / "old", out)
        before = contents(out)
        if not run_with_fault(source, out, step, fault):
            break
        assert contents(model) == original
        found = contents(out)
        if found not in (before, new):
            # Only where one rename cannot publish: no loader opens what is there, and the next run puts it right.
            assert fault == "kill" and ("volume" in place or "no exchange" in place) and "config.json" not in found
            with Stage(out, False, True):
                assert contents(out) == before
        for shard in out.parent.rglob("*.safetensors"):
            assert shard.read_bytes() in (*old.values(), *new.values())
        assert quantize(source, out, overwrite=True)["passed"]
        assert contents(out) == new and not list(out.parent.rglob("*qconvert-partial*"))
    assert step > 5 and contents(out) == new


def stop_at_second_shard(monkeypatch, model, out):
    calls, real = itertools.count(), local_jobs.convert_batch

    def stopping(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(local_jobs, "convert_batch", stopping)
        with pytest.raises(KeyboardInterrupt):
            quantize(model, out)


def edit_in_place(path):
    """As `rsync --times` would: other bytes, under the same size and modification time."""
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-2] + b"\x00\x3d")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "options", "resumed"),
    [
        (None, {"max_error": 0.5}, 1),
        (None, {"margin": 1}, 0),
        (None, {"scheme": "fp8-tensor"}, 0),
        ("source", {}, 0),
        ("part", {}, 0),
        ("receipt", {}, 0),
    ],
)
def test_a_rerun_reuses_only_what_still_holds(tmp_path, model, monkeypatch, change, options, resumed):
    stop_at_second_shard(monkeypatch, model, tmp_path / "out")
    with pytest.raises(qconvert.InputError):  # a slip of the keyboard costs no finished shard
        quantize(model, tmp_path / "out", device="cdua")
    if change == "source":
        edit_in_place(model / "model-00001-of-00002.safetensors")
    elif change:
        with next(tmp_path.rglob(f"*.{change}")).open("r+b") as file:
            file.write(b"junk")
    assert quantize(model, tmp_path / "out", **options)["run"]["resumed_files"] == resumed
    quantize(model, tmp_path / "fresh", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_looser_limit_publishes_without_converting_again(tmp_path, model, monkeypatch):
    assert not quantize(model, tmp_path / "out", max_error=0.001)["passed"]
    assert not (tmp_path / "out").exists() and not list(tmp_path.glob(".*/**/*.safetensors"))
    monkeypatch.setattr(local_jobs, "convert_batch", None)
    record = quantize(model, tmp_path / "out", max_error=0.1)
    assert record["passed"] and record["run"]["resumed_files"] == 2
    assert qconvert.verify(tmp_path / "out", model)["summary"]["relative_error"] == record["summary"]["relative_error"]


def test_a_source_that_changes_in_mid_run_is_noticed(tmp_path, model):
    def progress(done, total):
        if done == total:
            edit_in_place(model / "model-00001-of-00002.safetensors")

    with pytest.raises(qconvert.ResourceError, match="changed during the run"):
        quantize(model, tmp_path / "out", progress=progress)
    assert not (tmp_path / "out").exists()


def test_free_space_is_checked_first(tmp_path, model, monkeypatch, cli):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1000, 900, 100))
    status, _, err = cli("quantize", model, "-s", "nvfp4")
    assert status == 3 and "100 are free" in err and list(tmp_path.iterdir()) == [model]


def test_two_runs_on_one_output_do_not_mix(tmp_path, model):
    def progress(done, _):
        if done:
            with pytest.raises(qconvert.InputError, match="Another qconvert is writing"):
                quantize(model, tmp_path / "out", "int8-row", overwrite=True)

    assert quantize(model, tmp_path / "out", progress=progress)["passed"]
    assert qconvert.verify(tmp_path / "out", model)["summary"]["schemes"] == {"fp8-token": 2}


@pytest.mark.parametrize("step", range(3))
def test_a_run_that_arrives_while_another_clears_up_is_refused_or_left_alone(tmp_path, monkeypatch, step):
    out, counter, second = tmp_path / "out", itertools.count(), []

    def arriving(real):
        def call(*arguments, **keywords):
            real(*arguments, **keywords)
            if next(counter) == step:
                with suppress(qconvert.InputError):
                    second.append(Stage(out, False, False).__enter__())

        return call

    with Stage(out, False, False):
        for name in ("unlink", "rmdir"):
            monkeypatch.setattr(os, name, arriving(getattr(os, name)))
    assert len(second) == (step > 0)  # the lock is the second of three things to go
    for stage in second:
        assert stage.parts.is_dir()
        with pytest.raises(qconvert.InputError, match="Another qconvert is writing"):
            Stage(out, False, False).__enter__()
        stage.__exit__(None, None)
    assert not os.listdir(tmp_path)


def test_an_empty_folder_is_filled_not_replaced(tmp_path, model):
    (tmp_path / "out/lost+found").mkdir(parents=True)
    inode = (tmp_path / "out").stat().st_ino
    assert quantize(model, tmp_path / "out")["passed"]
    assert (tmp_path / "out").stat().st_ino == inode and (tmp_path / "out/lost+found").is_dir()


def test_an_earlier_output_needs_overwrite_and_leaves_nothing_stale(tmp_path, model):
    out = checkpoints.save_folder(tmp_path / "out", [{f"{DOWN}.weight": normal(4, 4)}])
    with pytest.raises(qconvert.InputError, match="--overwrite"):
        quantize(model, out)
    quantize(model, out, overwrite=True)
    assert not (out / "model.safetensors").exists()


@pytest.mark.parametrize(
    "files",
    [
        ["thesis.tex"],
        ["flux.safetensors", "sdxl.safetensors"],
        ["config.json", "embeddings.safetensors"],
        ["config.json", "model.safetensors", "checkpoint-500/model.safetensors"],
        ["config.json"],
        ["a.safetensors", "notes.txt"],
        ["model.safetensors", "config.json", ".git"],
    ],
)
def test_overwrite_never_deletes_what_is_not_a_checkpoint(tmp_path, model, files):
    for file in files:
        (tmp_path / "out" / file).parent.mkdir(exist_ok=True)
        (tmp_path / "out" / file).write_text("mine")
    with pytest.raises(qconvert.InputError, match="will not delete"):
        quantize(model, tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == dict.fromkeys(files, b"mine")


@pytest.mark.parametrize("output", ["model", "model/inside", ".", "link", "link/inside", "model/../model"])
def test_an_output_that_overlaps_the_source_is_refused(tmp_path, model, output):
    (tmp_path / "link").symlink_to(model)
    before = contents(model)
    with pytest.raises(qconvert.InputError, match="never written to"):
        quantize(model, tmp_path / output, overwrite=True)
    assert contents(model) == before


def test_an_empty_output_name_is_not_the_current_folder(model):
    with pytest.raises(qconvert.InputError, match="empty"):
        quantize(model, "", overwrite=True)


def test_a_file_goes_into_a_folder_that_is_named_as_the_output(tmp_path, model):
    record = quantize(model / "model-00001-of-00002.safetensors", f"{tmp_path}/out/", "nvfp4")
    assert os.listdir(tmp_path / "out") == ["model-00001-of-00002-nvfp4.safetensors"]
    assert not any(load["loads"] for load in record["loads"]) and any("one shard" in note for note in record["notes"])


def test_an_output_that_the_source_links_into_is_refused(tmp_path, model):
    real = checkpoints.save_folder(tmp_path / "real", [{f"{DOWN}.weight": normal(4, 16)}])
    (tmp_path / "view").mkdir()
    (tmp_path / "view/model.safetensors").symlink_to(real / "model.safetensors")
    with pytest.raises(qconvert.InputError, match="never written to"):
        quantize(tmp_path / "view", real, overwrite=True)


def test_bad_input_leaves_the_earlier_output_and_no_stage(tmp_path, model):
    quantize(model, tmp_path / "out")
    before = contents(tmp_path / "out")
    with editing(model) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = float("nan")
    with pytest.raises(qconvert.InputError):
        quantize(model, tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == before and sorted(os.listdir(tmp_path)) == ["model", "out"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_exits_130_and_the_same_command_resumes(tmp_path, number):
    script = f"""
import os, signal, time
from qconvert.cli import main
from qconvert.runtime import local_jobs
signal.signal(signal.SIGINT, signal.default_int_handler)
real, calls = local_jobs.convert_batch, []
def signalled(*arguments):
    if calls:
        os.kill(os.getpid(), {int(number)})
        while True:  # until the pool refuses more work
            arguments[0].map(lambda *_: time.sleep(0.01), [0])
    calls.append(real(*arguments))
    return calls[0]
local_jobs.convert_batch = signalled
main()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "quantize", TINY_LLAMA, "-sfp8-token", "--threads=1", "-o", tmp_path / "out"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 130 and "Traceback" not in done.stderr and not (tmp_path / "out").exists()
    assert quantize(TINY_LLAMA, tmp_path / "out")["run"]["resumed_files"] == 1
