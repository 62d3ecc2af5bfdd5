"""Our float formats as ml_dtypes knows them."""

import ml_dtypes
import numpy as np

from qconvert.schemes import formats

ML_DTYPES = {
    formats.F32: np.float32,
    formats.F16: np.float16,
    formats.BF16: ml_dtypes.bfloat16,
    formats.E4M3: ml_dtypes.float8_e4m3fn,
    formats.E5M2: ml_dtypes.float8_e5m2,
    formats.E4M3FNUZ: ml_dtypes.float8_e4m3fnuz,
    formats.E5M2FNUZ: ml_dtypes.float8_e5m2fnuz,
    formats.E8M0: ml_dtypes.float8_e8m0fnu,
    formats.E2M3: ml_dtypes.float6_e2m3fn,
    formats.E3M2: ml_dtypes.float6_e3m2fn,
    formats.E2M1: ml_dtypes.float4_e2m1fn,
}


def every_value(format):
    """FP32, indexed by code."""
    codes = np.arange(1 << format.bits, dtype=np.uint16 if format.bits == 16 else np.uint8)
    return codes.view(ML_DTYPES[format]).astype(np.float32)
