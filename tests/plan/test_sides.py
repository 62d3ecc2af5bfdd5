import shutil

import pytest

import qconvert
from qconvert import InputError
from tests.checkpoints import TINY_LLAMA, codes_of

LEFTOVERS = ["checkpoint-5/trainer_state.json", "optimizer.pt", "rng_state_0.pth", "runs/May1/events.out.tfevents.1"]
LEFTOVERS += ["scheduler.pt", "trainer_state.json", "training_args.bin"]


@pytest.fixture
def run(tmp_path):
    folder = shutil.copytree(TINY_LLAMA, tmp_path / "run")
    for file in (*LEFTOVERS, "LICENSE", "notes/plan.txt", "notes/deep/loss.png"):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text("{}")
    return folder


def test_a_trainers_files_are_left_out_and_listed(run):
    record = qconvert.convert(run)
    assert record["left_out"] == LEFTOVERS and {*LEFTOVERS}.isdisjoint(record["output_files"])
    assert "LICENSE" in record["output_files"] and "training: checkpoint-5/, optimizer.pt" in record["notes"][0]
    assert qconvert.verify(record["run"]["output"], run)["passed"]


@pytest.mark.parametrize(
    ("glob", "count"), [("notes", 2), ("notes/", 2), ("*.png", 1), ("deep", 1), ("./notes/*.txt", 1)]
)
def test_exclude_leaves_out_more(run, glob, count):
    record = qconvert.quantize(run, "fp8-token", exclude=glob)
    assert len(record["left_out"]) - len(LEFTOVERS) == count == 2 - sum("notes" in f for f in record["output_files"])


def test_what_a_loader_needs_is_missed_and_a_glob_must_match(run):
    assert codes_of(qconvert.convert(run, exclude=["tokenizer.json"])) == {"missing-file"}
    with pytest.raises(InputError, match="matches no side file"):
        qconvert.convert(run, exclude=["*.safetensors"])
