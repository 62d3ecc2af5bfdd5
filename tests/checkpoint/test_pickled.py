import json
import os
import shutil

import pytest
import torch

import qconvert
from qconvert import InputError
from qconvert.checkpoint import pickled
from tests import adapters
from tests.checkpoints import TINY_LLAMA, editing_json, load
from tests.stand_in_hub import REPO, serving
from tools.tiny_models import save_tiny

BIN = "pytorch_model.bin"


def as_pickles(source, folder, shards=1):
    """As transformers 4 saved them: a tied tensor is there under each of its names."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    state = adapters.load(source, "auto").state_dict()
    state = {name: t.T.contiguous().T if t.ndim == 2 and "up_proj" in name else t for name, t in state.items()}
    files = [f"pytorch_model-{n:05}-of-{shards:05}.bin" for n in range(1, shards + 1)] if shards > 1 else [BIN]
    homes = {name: files[number * shards // len(state)] for number, name in enumerate(state)}
    for file in files:
        torch.save({name: state[name] for name in state if homes[name] == file}, folder / file)
    if shards > 1:
        (folder / f"{BIN}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return folder


@pytest.mark.parametrize("shards", [1, 3])
def test_the_tensors_are_those_of_the_safetensors_model(tmp_path, monkeypatch, shards):
    monkeypatch.setattr(pickled, "STEP_BYTES", 30_000)
    source, out = as_pickles(TINY_LLAMA, tmp_path / "model", shards), tmp_path / "out"
    assert not qconvert.convert(source, output=out)["findings"] and not list(out.glob("*.bin*"))
    torch.testing.assert_close(load(out), load(TINY_LLAMA), rtol=0, atol=0)
    assert qconvert.quantize(source, "nvfp4", output=tmp_path / "nvfp4")["passed"]
    assert all(qconvert.verify(tmp_path / "nvfp4", each)["passed"] for each in (source, TINY_LLAMA))


@pytest.mark.parametrize("model_type", ["t5", "bert", "gpt2", "whisper", "mistral"])
def test_ties_are_kept(tmp_path, model_type):
    save_tiny(model_type, tmp_path / "safe")
    assert qconvert.convert(as_pickles(tmp_path / "safe", tmp_path / "model") / BIN, output=tmp_path / "out")["passed"]
    ours, theirs = (adapters.load(tmp_path / name) for name in ("out", "safe"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.num_parameters() == theirs.num_parameters()


def test_an_untied_model_keeps_embeddings_that_the_pickle_shares(tmp_path):
    """transformers 4 shared BART's embeddings between its stacks whatever the config said."""
    source = as_pickles(save_tiny("bart", tmp_path / "safe"), tmp_path / "model")
    with editing_json(source / "config.json") as config:
        config["tie_word_embeddings"] = False
    assert qconvert.convert(source, output=tmp_path / "out")["passed"]
    torch.testing.assert_close(*(adapters.load(tmp_path / name).state_dict() for name in ("out", "safe")))


def test_safetensors_beside_a_pickle_are_preferred(tmp_path):
    source = shutil.copytree(TINY_LLAMA, tmp_path / "model")
    (source / BIN).write_text("not read")
    assert qconvert.convert(source)["left_out"] == [BIN]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda path: torch.save({"w": Payload(f"{path}.ran")}, path), "weights_only"),
        (lambda path: torch.save({"w": torch.ones(2)}, path, _use_new_zipfile_serialization=False), "before 1.6"),
        (lambda path: torch.save({"model": {"w": torch.ones(2)}}, path), "entry 'model'"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short"),
    ],
)
def test_a_bad_pickle_is_named_and_runs_nothing(tmp_path, save, words):
    save(as_pickles(TINY_LLAMA, tmp_path / "model") / BIN)
    with pytest.raises(InputError, match=f"{BIN}.*{words}"):
        qconvert.convert(tmp_path / "model")
    assert not list(tmp_path.rglob("*.ran"))


def test_pickles_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "home") as hub:
        hub.add(as_pickles(TINY_LLAMA, tmp_path / "model", 2))
        assert qconvert.convert(REPO, output="out")["source"]["name"] == REPO
    torch.testing.assert_close(load(tmp_path / "out"), load(TINY_LLAMA), rtol=0, atol=0)
