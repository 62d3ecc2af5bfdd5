"""The tests, laid out like the package. This module runs before any of them imports torch."""

import os

# Running a model takes every core, and OpenMP's threads spin while they wait for one another. Beside a second test
# process, that made the tests of GPTQ several times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
