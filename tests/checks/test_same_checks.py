"""A conversion keeps only what `verify --against` would pass, since both run the same checks."""

import math

import pytest
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.runtime import convert_batch
from qconvert.runtime.measure import adapter_change
from tests import adapters
from tests.checkpoint.test_pipelines import FILE, LAYERS, make_pipeline
from tests.checkpoints import TINY_LLAMA, codes_of, editing, editing_json


@pytest.fixture(scope="module")
def faint_adapter(tmp_path_factory):
    """An adapter whose change is smaller than the error that a cast is allowed."""
    folder = tmp_path_factory.mktemp("faint") / "adapter"
    return adapters.save_adapter(TINY_LLAMA, folder, size=0.0001, target_modules=["up_proj"])


def test_a_merge_that_loses_its_adapter_is_not_published(tmp_path, faint_adapter, monkeypatch):
    write_tile = convert_batch.write_tile
    convert_tile = convert_batch.convert_tile

    def convert_and_then_write_the_base(backend, stores, prepared, span):
        convert_tile(backend, stores, prepared, span)
        operation = prepared.operation
        base = convert_batch.read_tile(backend, stores[0], operation.source._replace(update=None), span)
        write_tile(backend, stores[1], operation.target, span, base)

    monkeypatch.setattr(convert_batch, "convert_tile", convert_and_then_write_the_base)
    record = qconvert.convert(TINY_LLAMA, adapter=faint_adapter, output=tmp_path / "out")
    assert codes_of(record) == {"adapter-differs"}
    assert not (tmp_path / "out").exists()


def test_a_sound_merge_does_not_read_its_base_again(tmp_path, faint_adapter, monkeypatch):
    monkeypatch.setattr(adapter_change, "tiles", None)  # so that any read by this check raises
    assert qconvert.convert(TINY_LLAMA, adapter=faint_adapter, output=tmp_path / "out")["passed"]


@pytest.fixture
def pipeline(tmp_path):
    return make_pipeline(tmp_path / "pipeline", {"transformer": "WanTransformer3DModel", "vae": "AutoencoderKLWan"})


def refusal_and_verdict(source, output, code, **options):
    """Returns the findings of a conversion that must fail, and those of `verify` on what it writes with a waiver."""
    refused = qconvert.quantize(source, "fp8-token", output=output, **options)
    assert codes_of(refused) == {code} and not output.exists()
    assert qconvert.quantize(source, "fp8-token", output=output, waive=code, **options)["passed"]
    return refused["findings"], qconvert.verify(output, source)["findings"]


def test_a_copied_submodel_is_scanned(tmp_path, pipeline):
    with editing(pipeline / "vae") as tensors:
        tensors[f"{LAYERS[0]}.weight"][3, 5] = math.nan
        tensors[f"{LAYERS[1]}.weight"].zero_()
    refusal, verdict = refusal_and_verdict(pipeline, tmp_path / "out", "non-finite")
    assert refusal == verdict
    assert [finding["subject"] for finding in refusal] == [f"vae/{LAYERS[0]}.weight"]


def test_an_excluded_submodel_is_missed(tmp_path, pipeline):
    refusal, verdict = refusal_and_verdict(pipeline, tmp_path / "out", "missing-file", exclude=f"vae/{FILE}")
    assert refusal == verdict
    assert [finding["subject"] for finding in refusal] == [f"vae/{FILE}", "vae/"]


def test_a_config_that_does_not_declare_its_scales_is_not_published(tmp_path):
    bare = tmp_path / "bare"
    qconvert.quantize(TINY_LLAMA, "fp8-tensor", activations="none", output=bare)
    with editing_json(bare / "config.json") as config:
        del config["quantization_config"]
    for shard in bare.glob("*.safetensors"):  # without our stamp, which would say what the config was
        save_file(load_file(shard), shard)
    assert codes_of(qconvert.verify(bare)) == {"not-declared"}
    assert codes_of(qconvert.quantize(bare, max_shard_size="100kB", output=tmp_path / "resharded")) == {"not-declared"}
    assert qconvert.quantize(bare, layout="compressed-tensors", output=tmp_path / "declared")["passed"]
