"""--reference keeps a source's run, and serves only that source and that text."""

import json
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qconvert
from qconvert import InputError
from qconvert.inference import logits
from qconvert.inference.reference_file import KEY
from tests import adapters
from tests.checkpoints import DOWN, editing, editing_json
from tests.inference import models
from tools.tiny_models import save_tiny


@pytest.fixture(scope="module")
def kept(llama, text, tmp_path_factory):
    """A quantized checkpoint, the file of its source's run, and the figures from making that."""
    folder = tmp_path_factory.mktemp("kept")
    qconvert.quantize(llama, "nvfp4", output=folder / "out")
    record = qconvert.verify(folder / "out", llama, logits=True, text=text, tokens=100, reference=folder / "run.ref")
    return folder / "out", folder / "run.ref", record["summary"]["logits"]


def test_it_stands_for_the_run_of_the_same_model_in_any_shards(kept, llama, text, tmp_path, monkeypatch):
    output, reference, figures = kept
    qconvert.convert(llama, max_shard_size="40kB", output=tmp_path / "resharded")
    runs = []
    run_decoder = logits.run_decoder
    monkeypatch.setattr(logits, "run_decoder", lambda *args: runs.append(args) or run_decoder(*args))
    record = qconvert.compare([output], tmp_path / "resharded", logits=True, text=text, reference=reference)
    assert record["summary"]["variants"][0]["logits"] == figures and len(runs) == 1


def change_one_value(source, _tmp_path):
    with editing(source) as tensors:
        tensors[f"{DOWN}.weight"][0, 1] += 1


def change_the_config(source, _tmp_path):
    with editing_json(source / "config.json") as config:
        config["rms_norm_eps"] = 0.01


def add_an_adapter(source, tmp_path):
    adapters.save_adapter(source, tmp_path / "adapter", target_modules=["q_proj"])
    return {"adapter": tmp_path / "adapter"}


@pytest.mark.parametrize("change", [change_one_value, change_the_config, add_an_adapter])
def test_another_source_is_refused(kept, llama, text, tmp_path, change):
    output, reference, _ = kept
    source = shutil.copytree(llama, tmp_path / "source")
    options = change(source, tmp_path) or {}
    with pytest.raises(InputError, match="from another source"):
        qconvert.verify(output, source, logits=True, text=text, reference=reference, **options)


def test_another_text_is_refused_and_the_file_stays(kept, llama, text, tmp_path):
    output, reference, _ = kept
    content = reference.read_bytes()
    other = models.write_text(tmp_path / "text.txt", models.token_ids(128).flip(0))
    for options, cause in (
        ({"text": other}, "another text"),
        ({}, "another text"),
        ({"text": text, "tokens": 64}, "with --tokens 100"),
        ({"text": text, "sequence_length": 32}, "another --sequence-length"),
    ):
        with pytest.raises(InputError, match=cause):
            qconvert.verify(output, llama, logits=True, reference=reference, **options)
    assert reference.read_bytes() == content


def test_what_is_no_sound_run_is_refused(kept, llama, text, stats, tmp_path):
    output, reference, _ = kept
    with safe_open(reference, "pt") as file:
        description = json.loads(file.metadata()[KEY])
    save_file(load_file(reference), tmp_path / "later", {KEY: json.dumps(description | {"version": 2})})
    (tmp_path / "cut").write_bytes(reference.read_bytes()[:-9])
    (tmp_path / "damaged").write_bytes(reference.read_bytes()[:-4] + b"oops")
    for path, cause in (
        (tmp_path / "later", "version 2"),
        (tmp_path / "cut", "cannot be read"),
        (tmp_path / "damaged", "is damaged"),
        (text, "cannot be read"),
        (tmp_path, "cannot be read"),
        (stats, "not a source's run"),
        (llama / "run.safetensors", "never written to"),
    ):
        with pytest.raises(InputError, match=cause):
            qconvert.verify(output, llama, logits=True, text=text, reference=path)
    with pytest.raises(InputError, match="--reference needs --logits"):
        qconvert.verify(output, llama, reference=reference)


def test_an_encoders_run_is_kept_too(tmp_path):
    source = save_tiny("bert", tmp_path / "source")
    qconvert.quantize(source, "nvfp4", output=tmp_path / "out")
    first, again = (
        qconvert.verify(tmp_path / "out", source, logits=True, reference=tmp_path / "run") for _ in range(2)
    )
    assert first["summary"]["logits"] == again["summary"]["logits"] and first["summary"]["logits"]["kl"] > 0
