import io
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.backends.base import FloatTile
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.errors import InputError
from qconvert.schemes.formats import BF16, F16, F32
from qconvert.schemes.scheme import SCHEMES
from qconvert.training import DelayedScalingFP8, dequantize_tensor, fake_quantize, quantize_tensor
from tests.backends import parity
from tests.sweeps import TYPICAL_SCHEMES, sample, some

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def as_tensor(tile: FloatTile):
    return torch.from_numpy(tile.bits.copy()).view(parity.TORCH_DTYPES[tile.format])


def same_bits(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@sample(3, scheme=TYPICAL_SCHEMES)
@every_scheme
def test_rounding_is_the_cpu_kernels(scheme):
    cpu = CpuBackend()
    for format, rule, margin in some([(BF16, "max", 0), (F16, "search", 0), (F32, "max", 2)], 1, scheme):
        tile = parity.weights((130, 136), format)
        coded, _ = parity.encode(cpu, tile, parity.scaling_for(SCHEMES[scheme], tile, format, rule, margin))
        expected = as_tensor(parity.decode(cpu, coded, format)[0])
        quantized = quantize_tensor(as_tensor(tile), scheme, scale_rule=rule, margin=margin)
        assert same_bits(quantized.scales, as_tensor(coded.scales.values))
        assert same_bits(dequantize_tensor(quantized), expected)
        assert same_bits(fake_quantize(as_tensor(tile), scheme, scale_rule=rule, margin=margin), expected)


@sample(scheme=TYPICAL_SCHEMES)
@every_scheme
def test_fake_quantize_equals_a_converted_file(scheme, tmp_path):
    """The first two layers are fused by engines, so the converter gives them one scale where a scheme has one."""
    names = [f"model.layers.0.mlp.{layer}_proj.weight" for layer in ("gate", "up", "down")]
    dtype = (torch.bfloat16, torch.float16, torch.float32)[list(SCHEMES).index(scheme) % 3]
    weights = {name: (random(128, 256, seed=i) * (i + 1) / 50).to(dtype) for i, name in enumerate(names)}
    save_file(weights, tmp_path / "dense.safetensors")
    qconvert.quantize(tmp_path / "dense.safetensors", scheme, scale_rule="max", output=tmp_path / "small.safetensors")
    qconvert.dequantize(tmp_path / "small.safetensors", output=tmp_path / "back.safetensors", dtype=str(dtype)[6:])
    converted = load_file(tmp_path / "back.safetensors")
    fused = max(weights[name].abs().max().item() for name in names[:2]) if SCHEMES[scheme].shares_scale else None
    for name, amax in zip(names, (fused, fused, None), strict=True):
        assert same_bits(fake_quantize(weights[name], scheme, amax=amax), converted[name])


@pytest.mark.parametrize("scheme", ["int8-token-asym", "int4-group32", "fp8-block128", "mxfp4"])
def test_any_rank_is_a_stack_of_matrices(scheme):
    x = random(2, 3, 130, 40).transpose(0, 1) * torch.arange(1, 7).reshape(3, 2, 1, 1)
    expected = torch.stack([fake_quantize(matrix, scheme) for matrix in x.flatten(0, 1)]).reshape(x.shape)
    assert torch.equal(fake_quantize(x, scheme), expected)
    assert torch.equal(dequantize_tensor(quantize_tensor(x, scheme)), expected)
    row = x[0, 0, 0]
    assert torch.equal(fake_quantize(row, scheme), fake_quantize(row[None], scheme)[0])
    assert torch.equal(dequantize_tensor(quantize_tensor(row, scheme)), fake_quantize(row, scheme))


@pytest.mark.parametrize("scheme", ["fp8-tensor", "nvfp4"])
def test_a_shared_scale_covers_the_whole_tensor(scheme):
    x = random(3, 5, 32)
    assert torch.equal(fake_quantize(x, scheme), fake_quantize(x.flatten(0, 1), scheme).reshape(x.shape))
    assert torch.equal(dequantize_tensor(quantize_tensor(x, scheme)), fake_quantize(x, scheme))


def test_asymmetric_int8_agrees_with_torchs_own_fake_quantize():
    x = random(8, 64) + 1
    quantized = quantize_tensor(x, "int8-token-asym", scale_rule="pow2")  # torch multiplies by the reciprocal
    scales, zeros = quantized.scales.flatten(), quantized.zero_points.flatten().int()
    assert torch.equal(
        dequantize_tensor(quantized), torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, 0, 255)
    )


def test_scale_dtype_overrides_the_tensors():
    x = random(4, 64).bfloat16()
    assert torch.equal(
        quantize_tensor(x, "fp8-token", scale_dtype=torch.float32).scales, x.float().abs().amax(1, True) / 448
    )


def test_the_gradient_is_straight_through_and_zero_where_clipped():
    x = torch.tensor([0.3, -448, 460, 470, -1000], requires_grad=True)
    fake_quantize(x, "fp8-tensor", amax=448).backward(torch.tensor([1.0, 2, 3, 4, 5]))
    assert x.grad.tolist() == [1, 2, 3, 0, 0]


@every_scheme
def test_as_many_gradients_are_cut_as_the_converter_reports_clipped(scheme):
    tile = parity.weights((16, 256))
    _, tally = parity.encode(parity.REFERENCE, tile, parity.scaling_for(SCHEMES[scheme], tile, rule="search"))
    x = as_tensor(tile).requires_grad_()
    fake_quantize(x, scheme, scale_rule="search").sum().backward()
    clipped = tally.errors.clipped
    assert ((x.grad == 0).sum(), (x.grad == 1).sum()) == (clipped, x.numel() - clipped)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "int8-row-asym"])
def test_non_finite_values_pass_and_spoil_no_neighbour(scheme):
    clean = random(2, 32)
    clean[0, :2] = 0
    x = clean.clone()
    x[0, :2] = torch.tensor([math.nan, -math.inf])
    expected = fake_quantize(clean, scheme)
    expected[0, :2] = x[0, :2]
    torch.testing.assert_close(fake_quantize(x, scheme), expected, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(InputError, match="NaN"):
        quantize_tensor(x, scheme)


def test_an_expert_with_no_tokens_passes():
    x = torch.zeros(0, 32, requires_grad=True)
    (fake_quantize(x, "nvfp4") + DelayedScalingFP8()(x)).sum().backward()
    assert x.grad.shape == (0, 32)


def test_nothing_leaves_the_tensors_device():
    x = torch.empty(2, 4, 64, device="meta")
    assert fake_quantize(x, "int4-group32-asym", scale_rule="search").is_meta
    assert DelayedScalingFP8().to("meta")(x).is_meta


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (torch.ones(4, dtype=torch.float64), {}, "float64"),
        (torch.tensor(1.0), {}, "scalar"),
        (torch.ones(4), {"scheme": "fp7"}, "no scheme"),
        (torch.ones(4), {"scale_dtype": torch.int8}, "scale_dtype"),
        (torch.ones(4), {"amax": math.nan}, "amax is nan"),
        (torch.ones(4), {"scheme": "int8-row", "amax": 1}, "shares no scale"),
    ],
)
def test_bad_arguments_are_named(tensor, options, message):
    for function in (fake_quantize, quantize_tensor):
        with pytest.raises(InputError, match=message):
            function(tensor, **{"scheme": "fp8-tensor", **options})


def cast(x, amax, dtype):
    top = torch.finfo(dtype).max
    scale = torch.tensor(float(amax)) / top
    return (x / scale).clamp(-top, top).to(dtype).float() * scale


def test_delayed_scales_come_from_the_history_and_the_margin():
    rounding, x = DelayedScalingFP8(history=2, margin=1), random(256).clamp(-1, 1)
    # Each step's size, and the maximum that must set its scale: its own at first, then the greater of the last two.
    for size, remembered in ((3, 3), (100, 3), (1, 100), (5, 100), (1, 5)):
        values = (x * size).requires_grad_()
        out = rounding(values)
        out.backward(x * size / 1024)
        assert torch.equal(out, cast(values, 2 * remembered, torch.float8_e4m3fn))
        gradient = cast(x * size / 1024, 2 * remembered / 1024, torch.float8_e5m2)
        assert torch.equal(values.grad, gradient * (values.abs() <= 2 * remembered * 464 / 448))


@pytest.mark.parametrize("bad", [0.0, math.inf, math.nan])
def test_a_zero_or_non_finite_maximum_keeps_the_last_scale(bad):
    rounding = DelayedScalingFP8(history=1)
    rounding(torch.tensor([3.0], requires_grad=True)).backward(torch.tensor([0.5]))
    x = torch.tensor([bad], requires_grad=True)
    rounding(x).backward(x.detach())
    assert (rounding.amax_history.item(), rounding.gradient_amax_history.item()) == (3, 0.5)
    torch.testing.assert_close(x.grad, x.detach(), equal_nan=True)


def test_delayed_state_survives_saving_casting_and_evaluation():
    trained, x = DelayedScalingFP8(), random(64)
    trained(x.clone().requires_grad_()).backward(x * 1e-9)
    file = io.BytesIO()
    torch.save(trained.state_dict(), file)
    file.seek(0)
    loaded = DelayedScalingFP8()
    loaded.load_state_dict(torch.load(file))
    assert torch.equal(loaded.half().eval()(x * 2), trained.eval()(x * 2))
    assert not torch.equal(DelayedScalingFP8()(x * 2), trained(x * 2))
    assert loaded.amax_history.max() == x.abs().max()
    assert loaded.gradient_amax_history.max() == (x * 1e-9).abs().max()


class Network(torch.nn.Module):
    def __init__(self, weight_rounding, input_rounding):
        super().__init__()
        self.weights = torch.nn.ParameterList([random(32, 32, seed=1) / 8, random(4, 32, seed=2) / 8])
        self.roundings = [(weight_rounding(), input_rounding()) for _ in self.weights]

    def forward(self, x):
        for weight, (round_weight, round_input) in zip(self.weights, self.roundings, strict=True):
            x = (round_input(x) @ round_weight(weight).T).tanh()
        return x


def fake(scheme):
    return lambda: lambda x: fake_quantize(x, scheme)


@pytest.mark.parametrize(
    "roundings",
    [
        (fake("int4-group32"), fake("int8-token-asym")),
        (fake("nvfp4"), fake("fp8-token")),
        (DelayedScalingFP8, DelayedScalingFP8),
    ],
    ids=["int4", "nvfp4", "delayed-fp8"],
)
def test_a_small_network_trains(roundings):
    x = random(128, 32)
    wanted, network = (x @ random(32, 4, seed=3) / 8).tanh(), Network(*roundings)
    losses = []
    for _ in range(80):
        loss = torch.nn.functional.mse_loss(network(x), wanted)
        losses.append(loss.item())
        with torch.no_grad():
            for weight, gradient in zip(network.weights, torch.autograd.grad(loss, network.weights), strict=True):
                weight -= gradient
    assert losses[-1] < losses[0] / 20
