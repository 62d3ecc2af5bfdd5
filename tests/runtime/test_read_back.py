"""Verification reads the source once, and still stands on the bytes in the file."""

import os
import random

import pytest

import qconvert
from qconvert.backends.base import Backend
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.runtime import local_jobs
from qconvert.runtime.measure import errors_against_source
from qconvert.runtime.tiles import write_tiles
from tests import checkpoints
from tests.checkpoints import CORE, codes_of

LAYOUTS = [
    *(("compressed-tensors", scheme) for scheme in (*CORE, "int4-group32-asym", "mxfp4")),
    ("fp8", "fp8-block128"),
    ("modelopt", "nvfp4"),
    ("modelopt", "fp8-token"),
    ("comfyui", "nvfp4"),
    ("dense", "nvfp4"),
    ("dense", "fp8-block128"),
]


@pytest.fixture
def tall(tmp_path, monkeypatch):
    """A model whose weights take several tiles."""
    monkeypatch.setattr(Backend, "tile_values", 100 * 128)
    return checkpoints.llama(tmp_path / "tall", inner=384)


@pytest.mark.parametrize(("layout", "scheme"), LAYOUTS)
def test_a_sound_run_reads_the_source_once_and_reports_what_verify_does(tmp_path, tall, monkeypatch, layout, scheme):
    with monkeypatch.context() as patch:
        patch.setattr(errors_against_source, "_compare_values", None)
        record = qconvert.quantize(tall, scheme, layout=layout, output=tmp_path / "q")
        assert record["passed"]
        assert layout == "dense" or qconvert.dequantize(tmp_path / "q", output=tmp_path / "back")["passed"]
    afresh = {row["name"]: row for row in qconvert.verify(tmp_path / "q", tall)["tensors"]}
    for row in record["tensors"]:
        for field in ("relative_error", "max_abs_error", "gain", "flushed_share"):
            assert row[field] == pytest.approx(afresh[row["name"]][field], rel=1e-6), (row["name"], field)


@pytest.mark.parametrize("scheme", ["fp8-block128", "int4-group32-asym", "nvfp4"])
@pytest.mark.parametrize("seed", range(4))
def test_a_bit_that_changes_after_its_tile_was_compared_changes_the_report(tmp_path, tall, monkeypatch, scheme, seed):
    sound, real, rng = (
        qconvert.quantize(tall, scheme, output=tmp_path / "sound"),
        local_jobs.convert_batch,
        random.Random(seed),
    )
    struck = set()

    def damaging(pool, source, output, operations, checks):
        known = real(pool, source, output, operations, checks)
        for weight in (op.target for op in operations if op.scheme):
            part = rng.choice([part for part in (weight.data, weight.scale, weight.zero, weight.global_scale) if part])
            place = output.places[part.tensor.name]
            at = place.offset + (rng.randrange(place.size) | 3 if place.size % 4 == 0 else place.size - 1)
            os.pwrite(place.descriptor, bytes([os.pread(place.descriptor, 1, at)[0] ^ 4]), at)
            struck.add(weight.name)
        return known

    monkeypatch.setattr(local_jobs, "convert_batch", damaging)
    damaged = qconvert.quantize(tall, scheme, output=tmp_path / "q", threads=1)
    pairs = zip(sound["tensors"], damaged["tensors"], strict=True)
    assert {before["name"] for before, after in pairs if before != after} == struck
    assert len(struck) == 7 and "block-error" in codes_of(damaged)


def test_an_encoder_that_goes_wrong_is_caught_although_its_bytes_reach_the_file(tmp_path, tall, monkeypatch):
    real = CpuBackend.call

    def wrong(cpu, name, variant, arguments):
        """Its scales are a third of what they should be."""
        if name == "scale_kernels.choose_scales":
            arguments = arguments._replace(boost=arguments.boost / 3)
        real(cpu, name, variant, arguments)

    monkeypatch.setattr(CpuBackend, "call", wrong)
    assert "max-error" in codes_of(qconvert.quantize(tall, "int8-row", output=tmp_path / "q"))


def test_a_weight_that_its_reader_takes_otherwise_is_compared_afresh(tmp_path, tall, monkeypatch):
    real = CompressedTensorsReader.weight
    monkeypatch.setattr(CompressedTensorsReader, "weight", lambda *given: real(*given)._replace(global_divides=False))
    assert "max-error" in codes_of(qconvert.quantize(tall, "nvfp4", output=tmp_path / "q"))


def test_a_later_tile_that_overwrites_an_earlier_one_is_caught(tmp_path, tall, monkeypatch):
    real = write_tiles.write_rows
    monkeypatch.setattr(write_tiles, "write_rows", lambda *given: real(*given[:4], 0, given[5]))
    assert "max-error" in codes_of(qconvert.quantize(tall, "fp8-token", output=tmp_path / "q"))
