import random
from itertools import pairwise

import numpy as np
import pytest

from qconvert.backends.base import FloatTile, Scales
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.schemes.formats import BF16, E4M3, E8M0, F16, F32
from tests.backends import parity

CPU = CpuBackend()


def digest(*pieces):
    for data, position in pieces:
        CPU.digest(data, position)
    return CPU.collect().digest


@pytest.mark.parametrize("seed", range(20))
def test_a_digest_is_the_same_however_the_bytes_are_cut(seed):
    rng = random.Random(seed)
    data = np.frombuffer(rng.randbytes(rng.randrange(1, 20_000)), np.uint8)
    cuts = sorted({0, len(data), *(rng.randrange(len(data)) for _ in range(6))})
    assert digest(*((data[start:stop], start) for start, stop in pairwise(cuts))) == digest((data, 0)) != 0


def test_every_flipped_bit_and_every_swap_changes_a_digest():
    data = np.frombuffer(random.Random(0).randbytes(8300), np.uint8)
    found = [digest((data, 0)), digest((data, 4096)), digest((data, 4))]
    for place in (*range(70), *range(4090, 4100), *range(8250, 8300)):
        for bit in range(8):
            changed = data.copy()
            changed[place] ^= 1 << bit
            found.append(digest((changed, 0)))
    for size in (1, 4, 64, 4096):
        found.append(digest((np.concatenate([data[size : 2 * size], data[:size], data[2 * size :]]), 0)))
    assert len(set(found)) == len(found)


@pytest.mark.parametrize("size", [1, 63, 64, 200])
def test_signs_are_flipped_and_nothing_past_them(size):
    codes, out = np.arange(size, dtype=np.uint8), np.zeros(size + 64, np.uint8)
    CPU.flip_signs(codes, out[:size])
    assert (out[:size].view(np.int8) == codes.astype(int) - 128).all() and not out[size:].any()


@pytest.mark.parametrize("format", [BF16, F16, F32, E4M3], ids=str)
@pytest.mark.parametrize("last", [1.0, 0.0, -1.0, np.nan])
def test_only_positive_scales_pass_the_scan(format, last):
    CPU.scan_scales(Scales((1, 16), parity.dense([[2.0] * 18 + [last]], format)))
    assert CPU.collect().flagged == (last != 1)


def test_every_exponent_but_the_reserved_one_is_a_scale():
    for count in (255, 256):
        CPU.scan_scales(Scales((1, 32), FloatTile(np.arange(count, dtype=np.uint8)[None], E8M0)))
        assert CPU.collect().flagged == (count == 256)
