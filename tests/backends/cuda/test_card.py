"""The host's side of the backend: streams, waiting, errors and the probe."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from qconvert.backends.cpu.backend import CpuBackend
from qconvert.backends.cuda import card, probe
from qconvert.errors import ResourceError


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
    assert calls[:5] == ["enter cuda:2", "enter stream of cuda:2", "work", "record stream of cuda:2", "wait"]


def test_a_cuda_error_in_mid_run_names_the_card_and_the_way_out(calls):
    message = "cuda:1 failed: CUDA out of memory. Run again with --device cpu."
    with pytest.raises(ResourceError, match=f"^{message}$"), card.Card(1).queue():
        raise torch.OutOfMemoryError("CUDA out of memory.\nA paragraph of advice")


def test_the_probe_reports_what_stopped_it(calls, monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDA error: device busy\nmore")

    monkeypatch.setattr(torch.cuda, "Stream", refuse)
    assert probe.failure(1) == "the parity probe failed on cuda:1: CUDA error: device busy"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "cannot use CUDA" in probe.failure(1)


def test_the_kernels_pass_the_probe(backend):
    assert probe.mismatch(backend, CpuBackend()) is None


class FlushesSubnormals(CpuBackend):
    def encode(self, tile, scaling):
        return super().encode(replace(tile, bits=tile.bits * (tile.bits & 0x7F80 != 0)), scaling)


class DecodesWrongly(CpuBackend):
    def decode(self, tile, format):
        return super().decode(replace(tile, global_divides=False), format)


class CountsTwice(CpuBackend):
    def compare(self, *tiles):
        return super().compare(*tiles) + super().compare(*tiles)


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
