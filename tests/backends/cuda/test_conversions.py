"""Whole conversions on a GPU, and what only real hardware can show."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.backends import devices, select
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.backends.cuda.backend import CudaBackend
from qconvert.backends.cuda.card import Card
from qconvert.schemes.formats import BF16, E4M3
from qconvert.schemes.scheme import SCHEMES
from tests.backends import parity
from tests.sweeps import sample

LAYERS = [f"model.layers.0.mlp.{layer}_proj" for layer in ("gate", "up", "down")]


def checkpoint(folder, shape):
    generator = torch.Generator().manual_seed(0)
    weights = {f"{layer}.weight": (torch.randn(shape, generator=generator) / 50).bfloat16() for layer in LAYERS}
    save_file(weights, folder / "dense.safetensors")
    return folder / "dense.safetensors"


def there_and_back(source, scheme, device, label, **options):
    small, back = (source.with_name(f"{label}-{name}.safetensors") for name in ("small", "back"))
    qconvert.quantize(source, scheme=scheme, output=small, device=device, **options)
    assert qconvert.verify(small, against=source, device=device)["passed"]
    qconvert.dequantize(small, output=back, device=device)
    return small.read_bytes(), back.read_bytes()


@sample(scheme=["fp8-block128", "nvfp4"])
@pytest.mark.parametrize(
    ("scheme", "rule"), [("fp8-block128", "max"), ("nvfp4", "max"), ("int4-group32-asym", "search")]
)
@pytest.mark.parametrize("patch_values", [65536], ids=["large"])
def test_the_runtime_on_interpreted_kernels_writes_the_cpus_bytes(tmp_path, monkeypatch, interpreted, scheme, rule):
    source = checkpoint(tmp_path, (192, 128))
    expected = there_and_back(source, scheme, "cpu", "cpu", scale_rule=rule)
    monkeypatch.setattr(CudaBackend, "tile_values", 128 * 128)  # two tiles a weight
    monkeypatch.setattr(select.Device, "backend", lambda *_: interpreted())
    assert there_and_back(source, scheme, "cpu", "interpreted", scale_rule=rule) == expected


@pytest.mark.parametrize("copy", ["upload", "download"])
@pytest.mark.parametrize("patch_values", [65536], ids=["large"])
def test_a_fault_in_a_copy_to_or_from_the_card_is_caught_by_the_host(tmp_path, monkeypatch, interpreted, copy):
    sound = getattr(CudaBackend, copy)

    def with_a_row_lost(tile):
        field = "bits" if isinstance(tile, parity.FloatTile) else "codes"
        damaged = getattr(tile, field).copy()
        damaged[7] = damaged[6]
        return replace(tile, **{field: damaged})

    faults = {
        "upload": lambda backend, tile: sound(backend, with_a_row_lost(tile)),
        "download": lambda backend, tile: with_a_row_lost(sound(backend, tile)),
    }
    monkeypatch.setattr(CudaBackend, copy, faults[copy])
    monkeypatch.setattr(select.Device, "backend", lambda *_: interpreted())
    with pytest.raises(qconvert.ResourceError, match="differs from the CPU's"):
        qconvert.quantize(checkpoint(tmp_path, (128, 128)), "fp8-block128", output=tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_conversion_on_the_gpu_writes_the_cpus_bytes(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(CudaBackend, "tile_values", 1 << 22)
    source = checkpoint(tmp_path, (2304, 4096))  # more than two tiles a weight
    assert there_and_back(source, scheme, "cuda", "cuda") == there_and_back(source, scheme, "cpu", "cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp8_output_multiplies_through_scaled_mm(tmp_path, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 matrix units came with compute capability 8.9")
    source = checkpoint(tmp_path, (256, 512))
    qconvert.quantize(source, scheme="fp8-tensor", output=tmp_path / "fp8.safetensors", device=device)
    stored, dense = load_file(tmp_path / "fp8.safetensors", device), load_file(source, device)[f"{LAYERS[0]}.weight"]
    weight, scale = stored[f"{LAYERS[0]}.weight"], stored[f"{LAYERS[0]}.weight_scale"].float().reshape(())
    x = torch.randn(32, 512, generator=torch.Generator().manual_seed(1)).to(torch.float8_e4m3fn).to(device)
    product = torch._scaled_mm(x, weight.t(), torch.ones_like(scale), scale, out_dtype=torch.bfloat16).float()
    for expected, limit in ((weight.float() * scale, 0.01), (dense.float(), 0.04)):
        exact = x.float() @ expected.T
        assert (product - exact).norm() / exact.norm() < limit


@pytest.mark.gpu
def test_every_gpu_is_usable_and_multiplies_what_it_advertises():
    _, *gpus = devices.describe()
    assert [row["name"] for row in gpus] == list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    for row in gpus:
        assert row["usable"], row["note"]
        assert row["confirmed"] == row["advertised"]


@pytest.mark.gpu
def test_workers_that_share_the_gpus_do_not_disturb_one_another():
    device, shape = select.choose("cuda", None, 0), (1024, 4096)
    chosen = parity.scaling_for(SCHEMES["fp8-group128"], None)

    def work(worker):
        backend, cpu = device.backend(worker), CpuBackend()
        for turn in range(4):
            tile = parity.weights(shape, seed=100 * worker + turn)
            pinned = backend.buffer("source", tile.bits.nbytes).view(np.uint16).reshape(shape)
            pinned[:] = tile.bits
            assert torch.from_numpy(pinned.view(np.int16)).is_pinned()
            got, _ = parity.encode(backend, parity.FloatTile(pinned, BF16), chosen)
            parity.assert_same_tile(got, parity.encode(cpu, tile, chosen)[0])

    with ThreadPoolExecutor(device.threads) as pool:
        list(pool.map(work, range(device.threads)))


@pytest.mark.gpu
def test_offsets_past_two_to_the_31_reach_the_right_values():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    tail, chosen = parity.weights((128, 4096)), parity.scaling_for(SCHEMES["fp8-group128"], None)
    bits = torch.zeros(((1 << 19) + 128, 4096), dtype=torch.int16, device="cuda")
    bits[-128:] = torch.from_numpy(tail.bits.view(np.int16))
    torch.cuda.synchronize()  # the backend has a stream of its own
    backend, x = CudaBackend(Card(0)), parity.FloatTile(bits, BF16)
    decoded = backend.decode(backend.encode(x, chosen[0].choose_scales(backend, x, None, None), E4M3), BF16)
    expected, _ = parity.decode(parity.REFERENCE, parity.encode(parity.REFERENCE, tail, chosen)[0], BF16)
    parity.assert_same_bytes(
        backend.download(parity.FloatTile(decoded.bits[-128:], BF16)).bits, expected.bits, "values"
    )
