"""Verification reads the source once, and still stands on the bytes in the file."""

import os
import random
from dataclasses import replace

import pytest
from qconvert.runtime.digests import digest

import qconvert
from qconvert.backends.base import Backend
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.runtime import check, run
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, F16, INT4
from tests import checkpoints
from tests.backends import parity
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
        patch.setattr(check, "read_tile", None)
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
    sound, real, rng = qconvert.quantize(tall, scheme, output=tmp_path / "sound"), run.convert_wave, random.Random(seed)
    struck = set()

    def damaging(pool, source, output, tasks, rule):
        known = real(pool, source, output, tasks, rule)
        for weight in (task.target for task in tasks if task.scheme):
            part = rng.choice([part for part in (weight.data, weight.scale, weight.zero, weight.global_scale) if part])
            place = output.places[part.tensor.name]
            at = place.offset + (rng.randrange(place.size) | 3 if place.size % 4 == 0 else place.size - 1)
            os.pwrite(place.descriptor, bytes([os.pread(place.descriptor, 1, at)[0] ^ 4]), at)
            struck.add(weight.name)
        return known

    monkeypatch.setattr(run, "convert_wave", damaging)
    damaged = qconvert.quantize(tall, scheme, output=tmp_path / "q", threads=1)
    pairs = zip(sound["tensors"], damaged["tensors"], strict=True)
    assert {before["name"] for before, after in pairs if before != after} == struck
    assert len(struck) == 7 and "block-error" in codes_of(damaged)


def test_an_encoder_that_goes_wrong_is_caught_although_its_bytes_reach_the_file(tmp_path, tall, monkeypatch):
    real = CpuBackend.encode

    def wrong(*arguments):
        tile = real(*arguments)
        tile.codes[-1, -1] ^= 0x20
        return tile

    monkeypatch.setattr(CpuBackend, "encode", wrong)
    assert "block-error" in codes_of(qconvert.quantize(tall, "int8-row", output=tmp_path / "q"))


def test_the_same_bytes_read_another_way_have_another_digest():
    byte, nibble = parity.random_coded(E4M3, (4, 64), (2, 32), BF16), parity.random_coded(INT4, (4, 64), (1, 32), E4M3)
    tiles = [
        byte,
        replace(byte, element=E5M2),
        replace(byte, block=(3, 32)),
        replace(byte, scales=replace(byte.scales, format=F16)),
        nibble,
        replace(nibble, element=E2M1),
        replace(nibble, columns=63),
        replace(nibble, global_scale=3.0),
        replace(nibble, global_divides=True),
        replace(nibble, zeros=nibble.scales.bits),
        byte.scales,
        replace(byte.scales, format=F16),
    ]
    assert len(set(map(digest, tiles))) == len(tiles)
