"""Kernel bandwidth on device tensors, beside a plain copy and the same job in torch."""

import statistics
import time

import numpy as np
import torch

from benchmarks.gpu.whole import verdict
from qconvert.backends.base import FloatTile
from qconvert.backends.cuda import launch
from qconvert.rounding import rounder_for
from qconvert.schemes.formats import BF16, E2M1, E4M3
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import SCHEMES

CORE = ["int8-row", "fp8-tensor", "fp8-token", "fp8-group128", "fp8-block128", "nvfp4"]
COMPILED = ["fp8-block128", "nvfp4"]  # torch.compile takes seconds for each
NVFP4_GOAL = 0.9  # of a copy's bandwidth, in encoding


def large_shape(device):
    """Far larger than any L2 cache, and a fortieth of memory at most, since eager torch makes FP32 temporaries."""
    memory = torch.cuda.get_device_properties(device).total_memory
    return min(65536, memory // 40 // 16384 // 128 * 128), 8192


def seconds(work):
    """Calls are queued back to back, so that the device never waits for Python. The first round compiles."""
    calls, rounds = (10, 5) if torch.cuda.is_available() else (1, 1)
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def in_torch(chosen, shared, shape, device):
    """Encode and decode as one would write them in torch. They do the same work, but do not give the same bytes."""
    element, (height, width) = chosen.scheme.element, chosen.scheme.block_shape(*shape)
    divisor, (overall, amax) = chosen.divisor, (shared, None) if chosen.scheme.global_scale else (1.0, shared)
    integer, nibbles = element.is_integer, element == E2M1
    scale_dtype = torch.float8_e4m3fn if chosen.scale_format == E4M3 else torch.bfloat16
    e2m1 = torch.tensor([E2M1.value(code) for code in range(16)], device=device)
    middles = [(E2M1.value(code) + E2M1.value(code + 1)) / 2 for code in range(7)]

    def encode(x):
        blocks = x.view(shape[0] // height, height, shape[1] // width, width).float()
        extent = blocks.abs().amax((1, 3), keepdim=True) if amax is None else blocks.new_full((1, 1, 1, 1), amax)
        scales = (extent * (overall / divisor)).clamp(min=2.0**-9 if nibbles else 1e-10).to(scale_dtype)
        t = blocks / (scales.float() / overall)
        if nibbles:
            codes = sum((t.abs() > middle).byte() for middle in middles) | (t < 0).byte() << 3
            return codes[..., 0::2] | codes[..., 1::2] << 4, scales
        return t.round().clamp(-128, 127).char() if integer else t.clamp(-448, 448).to(torch.float8_e4m3fn), scales

    def decode(codes, scales):
        values = e2m1[torch.stack((codes & 15, codes >> 4), -1).flatten(-2).int()] if nibbles else codes.float()
        return (values * (scales.float() / overall)).bfloat16().view(shape)

    return encode, decode


def report(device, shape):
    x = torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(0.02)
    spare = torch.empty_like(x)
    copy = 2 * x.nbytes / seconds(lambda: spare.copy_(x))
    print(
        f"{shape[0]} × {shape[1]} BF16 values. A device-to-device copy moves {copy / 1e9:.0f} GB/s, read plus written."
    )
    print("\n| Kernel | GB/s | Of the copy | Eager torch, GB/s | torch.compile, GB/s |\n|---|--:|--:|--:|--:|")
    shares = {}
    for name in CORE:
        for job, moved, ours, theirs, arguments in _jobs(name, x):
            rate = moved / seconds(ours)
            shares[job, name] = rate / copy
            torch.compiler.reset()  # or its limit on recompilations would leave later rows eager
            compiled = torch.compile(theirs, dynamic=False)
            peers = [_rate(moved, theirs, arguments), _rate(moved, compiled, arguments) if name in COMPILED else ""]
            print(f"| {job} {name} | {rate / 1e9:.0f} | {rate / copy:.0%} | {' | '.join(peers)} |")
    share = shares["encode", "nvfp4"]
    print(
        f"\nGoal: NVFP4 encoding at {NVFP4_GOAL:.0%} of the copy. At {share:.1%}, it is {verdict(share >= NVFP4_GOAL)}."
    )


def _jobs(name, x):
    scheme, source = SCHEMES[name], FloatTile(x.view(torch.int16), BF16)
    rounder = rounder_for(scheme, scheme.scale_format or BF16, ScaleRule(), True)
    shared = rounder.shared(x.abs().max().item()) if scheme.shares_scale else None
    choice = launch.prepare_scales(source, rounder.scaling, None if shared is None else np.array([shared], np.float32))
    coded = launch.choose_and_encode(choice)
    moved = x.nbytes + coded.codes.nbytes + coded.scales.values.bits.nbytes
    encode, decode = in_torch(rounder.scaling, shared, tuple(x.shape), x.device)
    yield "encode", moved, lambda: launch.choose_and_encode(choice), encode, (x,)
    yield "decode", moved, lambda: launch.decode(coded, BF16), decode, encode(x)


def _rate(moved, function, arguments):
    try:
        return f"{moved / seconds(lambda: function(*arguments)) / 1e9:.0f}"
    except RuntimeError as error:  # such as FP8 under torch.compile before sm_89
        return f"failed ({type(error).__name__})"


def link_rates(device, size=1 << 28):
    """Bytes a second between pinned memory and the device: up, then down."""
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=device != "cpu")
    held = torch.zeros(size, dtype=torch.uint8, device=device)
    return [
        size / seconds(lambda to=to, of=of: to.copy_(of, non_blocking=True)) for to, of in ((held, host), (host, held))
    ]
