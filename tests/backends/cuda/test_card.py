"""The host's side of the backend: streams, waiting, errors and the probe."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from qconvert.backends.base import FloatTile, QuantizedTile
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.backends.cuda import card, probe
from qconvert.backends.reference_backend import ReferenceBackend
from qconvert.errors import ResourceError
from qconvert.rounding import rounder_for
from qconvert.schemes.formats import BF16, E4M3, INT8
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import SCHEMES
from tests.backends import parity
from tests.backends.cuda import interpreter
from tests.sweeps import sample


@pytest.fixture
def calls(monkeypatch):
    """Stands in for torch.cuda, and records what is asked of it."""
    log = []

    @contextmanager
    def scope(what):
        log.append(f"enter {what}")
        yield
        log.append(f"leave {what}")

    event = SimpleNamespace(record=lambda on: log.append(f"record {on}"), synchronize=lambda: log.append("wait"))
    monkeypatch.setattr(torch.cuda, "device", scope)
    monkeypatch.setattr(torch.cuda, "stream", scope)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: f"stream of {device}")
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: event)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return log


def test_work_goes_on_the_cards_own_device_and_stream_and_is_waited_for(calls):
    third = card.Card(2)
    calls.clear()
    with third.queue():
        calls.append("work")
        third.wait()
    assert calls[:5] == ["enter cuda:2", "enter stream of cuda:2", "work", "record stream of cuda:2", "wait"]


def test_a_cuda_error_in_mid_run_names_the_card_and_the_way_out(calls):
    message = "cuda:1 failed: CUDA out of memory. Run again with --device cpu."
    with pytest.raises(ResourceError, match=f"^{message}$"), card.Card(1).queue():
        raise torch.OutOfMemoryError("CUDA out of memory.\nA paragraph of advice")


def pinned(backend, tile, slot="tile"):
    bits = backend.buffer(slot, tile.bits.nbytes).view(tile.bits.dtype).reshape(tile.shape)
    bits[:] = tile.bits
    return FloatTile(bits, tile.format)


@pytest.mark.parametrize(
    ("name", "rule", "steps"),
    [
        ("fp8-block128", "max", ["kernels.choose_scales"]),
        ("nvfp4", "max", ["nvfp4.encode"]),
        ("nvfp4", "search", ["kernels.choose_scales", "upload", "kernels.search_scales", "kernels.encode"]),
    ],
)
def test_a_tile_goes_up_once_and_is_waited_for_once(interpreted, name, rule, steps):
    backend, tile = interpreted(), parity.weights((4, 64))
    stream, chosen = backend._card._stream, parity.scaling_for(SCHEMES[name], tile, rule=rule)
    buffers = []
    for _ in range(2):
        stream.log.clear()
        parity.encode(backend, pinned(backend, tile), chosen)
        assert stream.log == ["upload", *steps, "kernels.compare", *["download"] * 3, "wait"]
        buffers.append([held.ctypes.data for held in backend._buffers.values()])
    assert buffers[0] == buffers[1]


def test_the_hosts_arrays_are_free_after_collect_even_with_nothing_to_tally(interpreted):
    backend, tile = interpreted(), parity.weights((4, 64))
    x = backend.upload(held := pinned(backend, tile))
    backend.collect()
    held.bits[:] = 0
    parity.assert_same_bytes(backend.download(x).bits, tile.bits, "values")


def test_a_buffer_that_is_outgrown_lasts_until_its_copy_has_run(backend):
    small, large = parity.weights((2, 64)), parity.weights((8, 64))
    uploaded = [backend.upload(pinned(backend, tile)) for tile in (small, large)]
    for x, tile in zip(uploaded, (small, large), strict=True):
        parity.assert_same_bytes(backend.download(x).bits, tile.bits, "values")


def test_device_memory_is_taken_only_on_the_workers_own_stream(interpreted, monkeypatch):
    """Torch would lend memory from another stream's pool to someone else while our kernels still used it."""
    from qconvert.backends.cuda import launch

    backend, tile, empty, inside = interpreted(), parity.weights((4, 64)), launch._empty, []
    monkeypatch.setattr(launch, "_empty", lambda *what: inside.append(interpreter.is_queueing()) or empty(*what))
    for rule in ("max", "search"):
        parity.check_round_trip(backend, tile, parity.scaling_for(SCHEMES["int8-row-asym"], tile, rule=rule))
    assert set(inside) == {True}


@sample(6)
@pytest.mark.parametrize("use", ["another tile", "another element", "changed", "chosen again", "twice", "downloaded"])
@pytest.mark.parametrize("name", ["nvfp4", "int4-group32-asym"])
def test_scales_that_were_put_off_are_there_for_any_use(backend, name, use):
    tiles, scheme = [parity.weights((4, 64), seed=seed) for seed in range(2)], SCHEMES[name]
    rounder, shared = parity.scaling_for(scheme, tiles[0])

    def result(each):
        x, other = map(each.upload, tiles)
        scales, element = rounder.choose_scales(each, x, shared, None), scheme.element
        match use:
            case "another tile":
                x = other
            case "another element":
                element = INT8
            case "changed":
                scales = replace(scales, global_scale=np.array([7], np.float32))
            case "chosen again":
                rounder.choose_scales(each, other, shared, None)
            case "twice":
                each.encode(x, scales, element)
            case "downloaded":
                return parity.finish(each, QuantizedTile(E4M3, 64, each.upload(codes).bits, scales))[0]
        return parity.finish(each, each.encode(x, scales, element))[0]

    codes = parity.dense(np.ones((4, 64)), E4M3)
    parity.assert_same_tile(result(backend), result(parity.REFERENCE))


def test_the_probe_reports_what_stopped_it(calls, monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDA error: device busy\nmore")

    monkeypatch.setattr(torch.cuda, "Stream", refuse)
    assert probe.failure(1) == "the parity probe failed on cuda:1: CUDA error: device busy"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "cannot use CUDA" in probe.failure(1)


def test_the_kernels_pass_the_probe(backend):
    assert probe.mismatch(backend, CpuBackend()) is None


class FlushesSubnormals(ReferenceBackend):
    def upload(self, tile):
        return replace(tile, bits=tile.bits * (tile.bits & 0x7F80 != 0))


class DecodesWrongly(ReferenceBackend):
    def decode(self, tile, format, compare):
        return super().decode(replace(tile, scales=replace(tile.scales, global_divides=False)), format, compare)


class CountsTwice(ReferenceBackend):
    def collect(self):
        return (tally := super().collect()) + tally


@pytest.mark.parametrize(
    ("faulty", "what"),
    [(FlushesSubnormals, "int8-row codes or scales"), (DecodesWrongly, "decoded values"), (CountsTwice, "statistics")],
)
def test_the_probe_catches_a_faulty_device(faulty, what):
    assert probe.mismatch(faulty(), CpuBackend()) == what


def test_the_matmul_probe_confirms_only_what_runs():
    assert probe.multiplies("cpu", "bf16")
    assert probe.multiplies("cpu", "fp8")
    assert not probe.multiplies("cuda:99", "fp8")


class LosesZeroPoints(ReferenceBackend):
    def choose_scales(self, x, scaling, shared):
        scales = super().choose_scales(x, scaling, shared)
        return scales if scales.zeros is None else replace(scales, zeros=scales.zeros * 0)


class NeverSearches(ReferenceBackend):
    def search_scales(self, x, scales, *_):
        return scales


class TurnsBlocks(ReferenceBackend):
    def choose_scales(self, x, scaling, shared):
        scales = super().choose_scales(x, scaling, shared)
        if scales.block != (128, 128):
            return scales
        return replace(scales, values=replace(scales.values, bits=scales.values.bits.T.copy()))


@pytest.mark.parametrize(
    ("faulty", "scheme", "rule"),
    [
        (LosesZeroPoints, "int4-group32-asym", "max"),
        (NeverSearches, "nvfp4", "search"),
        (TurnsBlocks, "fp8-block128", "max"),
    ],
)
def test_the_probe_covers_the_kernels_of_the_job(faulty, scheme, rule):
    job = [rounder_for(SCHEMES[scheme], SCHEMES[scheme].scale_format or BF16, ScaleRule(rule)).encoding]
    assert probe.mismatch(ReferenceBackend(), CpuBackend(), job) is None
    assert probe.mismatch(faulty(), CpuBackend()) is None
    assert probe.mismatch(faulty(), CpuBackend(), job) == f"{scheme} codes or scales"
