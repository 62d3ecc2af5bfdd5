import json
import math
import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import qconvert
from qconvert.backends.base import Backend
from qconvert.plan import schedule
from qconvert.runtime.tiles import write_tiles
from qconvert.schemes.scheme import SCHEMES
from tests import checkpoints
from tests.checkpoints import (
    CORE,
    DOWN,
    GATE,
    TINY_LLAMA,
    UP,
    K,
    Q,
    V,
    codes_of,
    contents,
    decode,
    editing,
    load,
    normal,
    relative_error,
    shard_bytes,
)
from tests.sweeps import sample


def logits(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        return model(torch.arange(3, 40)[None]).logits


@pytest.mark.parametrize("scheme", CORE)
def test_default_output_loads_in_transformers(tmp_path, scheme):
    record = qconvert.quantize(TINY_LLAMA, scheme, output=tmp_path / "out")
    assert record["passed"] and record["summary"]["schemes"] == {scheme: 21}
    assert relative_error(logits(TINY_LLAMA), logits(tmp_path / "out")) < (0.25 if scheme == "nvfp4" else 0.08)


@sample(6)
@pytest.mark.parametrize("scheme", CORE)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_dequantize_rounds_once_and_restores_the_model(tmp_path, scheme, dtype):
    model = checkpoints.llama(tmp_path / "model", hidden=192, inner=144)
    qconvert.quantize(model, scheme, output=tmp_path / "q")
    assert qconvert.dequantize(tmp_path / "q", dtype=dtype, output=tmp_path / "back")["passed"]
    source, quantized, back = load(model), load(tmp_path / "q"), load(tmp_path / "back")
    assert back.keys() == source.keys()
    for name, tensor in back.items():
        expected = (
            decode(quantized, name.removesuffix(".weight"), scheme).to(getattr(torch, dtype))
            if "proj" in name
            else source[name]
        )
        assert tensor.dtype == expected.dtype and torch.equal(tensor, expected), name
    assert json.loads((tmp_path / "back/config.json").read_text()) == checkpoints.CONFIG | {"dtype": dtype}


@pytest.mark.parametrize("scheme", CORE)
def test_reported_statistics_are_those_of_the_written_bytes(tmp_path, model, scheme):
    record = qconvert.quantize(model, scheme, output=tmp_path / "q")
    row = next(row for row in record["tensors"] if row["name"] == f"{DOWN}.weight")
    x, y = load(model)[row["name"]].double(), decode(load(tmp_path / "q"), DOWN, scheme).double()
    assert row["relative_error"] == pytest.approx(relative_error(x, y), rel=1e-5)
    assert row["snr_db"] == pytest.approx(-20 * math.log10(relative_error(x, y)), rel=1e-5)
    assert row["cosine"] == pytest.approx(torch.cosine_similarity(x.flatten(), y.flatten(), 0).item(), abs=1e-6)
    assert row["max_abs_error"] == pytest.approx((x - y).abs().max().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("scheme", "rule", "part", "scale_for"),
    [
        ("nvfp4", "max", "weight_global_scale", lambda amax: 2688 / amax),
        ("nvfp4", "search", "weight_global_scale", lambda amax: 1344 / amax),  # it leaves room for larger block scales
        ("fp8-tensor", "max", "weight_scale", lambda amax: amax / 448),
    ],
    ids=["nvfp4-max", "nvfp4-search", "fp8-tensor"],
)
def test_fused_layers_share_one_scale_across_shards(tmp_path, model, scheme, rule, part, scale_for):
    qconvert.quantize(model, scheme, output=tmp_path / "q", scale_rule=rule, scale_dtype="float32")
    scales = {name: tensor.item() for name, tensor in load(tmp_path / "q").items() if name.endswith(part)}
    amax = load(model)[f"{V}.weight"].float().abs().max().item()
    assert {scales[f"{module}.{part}"] for module in (Q, K, V)} == {scales[f"{V}.{part}"]}
    assert scales[f"{V}.{part}"] == pytest.approx(scale_for(amax))
    assert scales[f"{GATE}.{part}"] == scales[f"{UP}.{part}"] != scales[f"{Q}.{part}"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bytes_do_not_depend_on_backend_threads_or_tiles(tmp_path, monkeypatch, scheme):
    model = checkpoints.llama(tmp_path / "model", hidden=256, inner=384)
    rule = "search" if len(scheme) % 2 else "max"
    qconvert.quantize(model, scheme, output=tmp_path / "a", device="reference", threads=1, scale_rule=rule)
    monkeypatch.setattr(Backend, "tile_values", 9000)
    monkeypatch.setattr(schedule, "BATCH_BYTES", 100_000)
    qconvert.quantize(model, scheme, output=tmp_path / "b", device="cpu", threads=3, scale_rule=rule)
    assert shard_bytes(tmp_path / "a") == shard_bytes(tmp_path / "b") != {}


def test_a_layer_that_the_format_cannot_hold_stays_dense_with_its_partner(tmp_path):
    shard = {f"{GATE}.weight": normal(32, 24), f"{UP}.weight": normal(32, 32), f"{DOWN}.weight": normal(32, 32)}
    record = qconvert.quantize(checkpoints.save_folder(tmp_path / "model", [shard]), "nvfp4")
    assert {row["name"]: row["scheme"] for row in record["tensors"]} == {
        f"{GATE}.weight": "dense",
        f"{UP}.weight": "dense",
        f"{DOWN}.weight": "nvfp4",
    }
    assert any("2 layers stay unquantized" in note and "divide by 16" in note for note in record["notes"])
    ignored = json.loads((tmp_path / "model-nvfp4/config.json").read_text())["quantization_config"]["ignore"]
    assert {GATE, UP, "lm_head"} <= set(ignored)


def test_a_file_gives_a_file_that_describes_itself(tmp_path):
    source = tmp_path / "shard.safetensors"
    save_file(
        {"layer.weight": normal(192, 192, dtype=torch.float16), "steps": torch.arange(3)}, source, {"note": "kept"}
    )
    qconvert.quantize(source, "fp8-block128")
    moved = (tmp_path / "shard-fp8-block128.safetensors").rename(tmp_path / "other.safetensors")
    assert qconvert.inspect(moved)["summary"]["schemes"] == {"fp8-block128": 1}
    assert qconvert.verify(moved, source)["passed"]
    assert qconvert.dequantize(moved)["passed"]
    with safe_open(tmp_path / "other-fp16.safetensors", "pt") as back:
        assert back.metadata()["note"] == "kept" and back.get_tensor("layer.weight").dtype == torch.float16


def test_output_files_are_aligned_and_follow_the_umask(tmp_path, model):
    before = os.umask(0o027)
    try:
        qconvert.quantize(model, "nvfp4", output=tmp_path / "q")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "q").iterdir()} == {0o640}
    assert (tmp_path / "q").stat().st_mode & 0o777 == 0o750
    for shard in (tmp_path / "q").glob("*.safetensors"):
        data = shard.read_bytes()
        length = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + length])
        assert length % 8 == 0 and header.pop("__metadata__")["format"] == "pt"
        widths = [
            {"F32": 4, "BF16": 2}.get(entry["dtype"], 1)
            for entry in sorted(header.values(), key=lambda e: e["data_offsets"])
        ]
        assert widths == sorted(widths, reverse=True)


def test_a_dry_run_writes_nothing_and_knows_the_size(tmp_path, model):
    planned = qconvert.quantize(model, "nvfp4", dry_run=True)
    assert list(tmp_path.iterdir()) == [model]
    qconvert.quantize(model, "nvfp4")
    assert planned["summary"]["bytes"] == sum(
        path.stat().st_size for path in (tmp_path / "model-nvfp4").glob("*.safetensors")
    )


@pytest.mark.parametrize("option", [{"device": "cdua"}, {"device": "cuda:0,0"}, {"threads": 0}])
def test_a_dry_run_refuses_what_no_machine_could_run(model, option):
    with pytest.raises(qconvert.InputError, match=next(iter(option))):
        qconvert.quantize(model, "nvfp4", dry_run=True, **option)


def test_a_dry_run_needs_no_gpu_to_plan_for_one(model):
    assert qconvert.quantize(model, "nvfp4", dry_run=True, device="cuda:99")["passed"]


def test_a_nan_in_a_kept_tensor_fails_the_run(tmp_path, model):
    with editing(model) as tensors:
        tensors["model.norm.weight"][5] = math.nan
    record = qconvert.quantize(model, "fp8-token", output=tmp_path / "q")
    assert codes_of(record) == {"non-finite"} and "[5]" in record["findings"][0]["problem"]
    assert not (tmp_path / "q").exists()


def test_verification_reads_what_reached_the_file(tmp_path, model, monkeypatch):
    real = write_tiles.write_rows
    monkeypatch.setattr(write_tiles, "write_rows", lambda *given: given[-1].size == 128 * 256 or real(*given))
    assert codes_of(qconvert.quantize(model, "fp8-token", output=tmp_path / "q")) == {"max-error", "block-error"}
    assert not (tmp_path / "q").exists()


def test_the_stored_report_names_no_local_path(tmp_path, model):
    before = contents(model)
    record = qconvert.quantize(model, "int8-row", skip=["*.o_proj"])
    text = (tmp_path / "model-int8-row/qconvert-report.json").read_text()
    assert json.loads(text) == {key: value for key, value in record.items() if key != "run"}
    assert str(tmp_path) not in text and record["options"]["skip"] == ["*.o_proj"]
    assert contents(model) == before


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], "torch numba numpy rich"),
        (["inspect", TINY_LLAMA], "torch numba numpy huggingface_hub qconvert.engines"),
        (["quantize", TINY_LLAMA, "-s", "nvfp4", "--dry-run"], "torch numba numpy"),
        (["quantize", TINY_LLAMA, "-s", "nvfp4", "-o", "out", "--device", "cpu"], "torch huggingface_hub"),
    ],
)
def test_commands_import_only_what_they_need(tmp_path, arguments, absent):
    script = "import sys; from qconvert.cli import run; assert not run(sys.argv[1:])"
    script += f"; assert not {set(absent.split())} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True)


def test_a_source_whose_stored_shape_is_wrong_is_refused(tmp_path, model):
    qconvert.quantize(model, "int4-group32", output=tmp_path / "q")
    with editing(tmp_path / "q") as tensors:
        tensors[f"{DOWN}.weight_shape"][1] -= 1
    with pytest.raises(qconvert.InputError, match=f"{DOWN}.weight_shape"):
        qconvert.dequantize(tmp_path / "q")


def test_a_misspelled_argument_is_not_ignored(model):
    with pytest.raises(TypeError, match="max_eror"):
        qconvert.quantize(model, "nvfp4", max_eror=0.1)
