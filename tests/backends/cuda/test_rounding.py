import pytest
import torch
import triton
import triton.language as tl

from qconvert.backends.cuda.elements import bits_of, divide


@triton.jit
def count_misrounded(values, count, wrong, exponent, N: tl.constexpr):
    step = ((exponent << 23) + tl.program_id(0) * N + tl.arange(0, N)).to(tl.float32, bitcast=True)
    found = tl.zeros((N,), tl.int32)
    for index in range(count):
        x = tl.load(values + index) * ((exponent << 23).to(tl.float32, bitcast=True)) + step * 0
        found += (bits_of(divide(x, step)) != bits_of(tl.div_rn(x, step))).to(tl.int32)
    tl.store(wrong + tl.program_id(0), tl.sum(found))


@pytest.mark.gpu
@pytest.mark.parametrize("exponent", [2, 94, 96, 127, 158, 160, 253])
def test_the_quick_division_is_exact_for_every_divisor(exponent):
    """Over every FP16 significand, which takes in BF16's, and as many of FP32's."""
    drawn = 1 + torch.rand(1024, generator=torch.Generator().manual_seed(exponent))
    values = torch.cat([1 + torch.arange(1024) / 1024, -drawn]).cuda()
    wrong = torch.ones(1 << 13, dtype=torch.int32, device="cuda")
    count_misrounded[(len(wrong),)](values, len(values), wrong, exponent, 1 << 10, enable_fp_fusion=False)
    assert not wrong.any()
