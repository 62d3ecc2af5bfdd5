import random

import pytest

from qconvert.backends.base import ErrorSums
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.measure.packed_measurements import PackedMeasurements


def random_measurement(chance):
    sums = [chance.random() for _ in range(5)]
    errors = ErrorSums(chance.getrandbits(60), *sums, chance.getrandbits(40), chance.getrandbits(40))
    extra = chance.choice([{}, {}, {"identical": False}, {"shared_scale": 0.0}, {"signs": "+-"}, {"errors": None}])
    return Measurement(**{"errors": errors} | extra)


@pytest.mark.parametrize("seed", range(3))
def test_measurements_come_back_as_they_went_in(seed):
    chance = random.Random(seed)
    measurements = [random_measurement(chance) for _ in range(60)]
    packed = PackedMeasurements()
    packed.extend(measurements[:25])
    packed.extend(measurements[25:])
    assert list(packed) == measurements
    assert 0 < len(packed.others) < len(measurements)
