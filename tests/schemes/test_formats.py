import ml_dtypes
import numpy as np
import pytest

from qconvert.schemes.formats import F32, integer
from tests.schemes.oracle import ML_DTYPES, every_value


@pytest.mark.parametrize("format", [format for format in ML_DTYPES if format != F32], ids=str)
def test_every_code_stands_for_what_ml_dtypes_says(format):
    expected = every_value(format)
    got = np.array([format.value(code) for code in range(1 << format.bits)], np.float32)
    finite = np.isfinite(expected)
    assert np.array_equal(got[finite].view(np.uint32), expected[finite].view(np.uint32))
    assert np.isnan(got[~finite]).all()


@pytest.mark.parametrize("format", ML_DTYPES, ids=str)
def test_derived_limits_are_ml_dtypes(format):
    facts = ml_dtypes.finfo(ML_DTYPES[format])
    assert (format.bits, format.mantissa_bits, format.largest) == (facts.bits, facts.nmant, float(facts.max))
    assert format.smallest == max(float(facts.smallest_subnormal), 2.0**-126)


@pytest.mark.parametrize(("bits", "dtype"), [(2, ml_dtypes.int2), (4, ml_dtypes.int4), (8, np.int8)])
def test_integer_codes_are_offset_binary(bits, dtype):
    format, facts = integer(bits), ml_dtypes.iinfo(dtype)
    assert [format.value(code) for code in range(format.top_code + 1)] == list(range(facts.min, facts.max + 1))
