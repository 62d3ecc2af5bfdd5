"""Standard errors from the means of parts."""

import math
import random
import statistics

import pytest

from qconvert.inference.uncertainty import paired_difference, standard_error, unpaired_difference


def test_the_standard_error_is_the_spread_of_repeated_means():
    generator = random.Random(0)
    runs = [[generator.expovariate(1) for _ in range(32)] for _ in range(300)]
    spread = statistics.stdev(statistics.fmean(parts) for parts in runs)
    assert statistics.fmean(map(standard_error, runs)) == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize("parts", [[], [0.1], [0.1, math.nan], [0.1, math.inf]])
def test_too_few_or_infinite_parts_have_no_standard_error(parts):
    assert standard_error(parts) is None
    assert paired_difference(parts, parts) is None


def test_pairing_finds_a_difference_that_the_means_alone_hide():
    easy_and_hard = [0.01, 0.09] * 8
    worse = [part * 1.1 for part in easy_and_hard]
    assert paired_difference(worse, easy_and_hard).is_significant
    assert not unpaired_difference(0.055, standard_error(worse), 0.05, standard_error(easy_and_hard)).is_significant
    assert paired_difference(worse, easy_and_hard[:8]) is None
