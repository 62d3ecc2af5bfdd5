"""`make test` takes a seeded sample of the slowest sweeps, and `make sweeps` takes them whole."""

import os
from random import Random

IS_WHOLE = bool(os.environ.get("QCONVERT_WHOLE_SWEEPS"))


def some(cases, count, seed):
    return list(cases) if IS_WHOLE else Random(str(seed)).sample(list(cases), count)
