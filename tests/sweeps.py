"""`make test` takes a seeded sample of the slowest sweeps, and `make sweeps` takes them whole.

There are two ways to sample. `some` picks from a list, for a loop or for one part of a test's cases. The mark `sample`
picks from all the cases of a parametrized test:

    @sample(6)                          six cases, with as many different values of each parameter as six can have
    @sample(scheme=TYPICAL_SCHEMES)     the cases whose `scheme` is one of these
    @sample(4, scheme=TYPICAL_SCHEMES)  four of those

The mark never leaves out a case that needs a GPU, since only a machine that has one spends time on it.
"""

import os
from collections import defaultdict
from random import Random

import pytest

IS_WHOLE = bool(os.environ.get("QCONVERT_WHOLE_SWEEPS"))

# Between them they have each kind of element, block and scale. Compiling a scheme's kernels takes longer than most
# tests do, so sweeps over the schemes take the same few.
TYPICAL_SCHEMES = ("int8-row-asym", "fp8-tensor", "fp8-block128", "int4-group32", "nvfp4", "mxfp4")


def sample(*count, **values):
    """Returns the mark that samples a parametrized test, as this module describes."""
    return pytest.mark.sample(*count, **values)


def some(cases, count, seed):
    """Returns `count` of the cases, the same for the same seed, or all of them under `make sweeps`."""
    if IS_WHOLE:
        return list(cases)
    return Random(str(seed)).sample(list(cases), count)


def cases_left_out(items):
    """Returns the set of pytest's items that the marks `sample` leave out of this run."""
    if IS_WHOLE:
        return set()
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sample") and not item.get_closest_marker("gpu"):
            sweeps[item.parent, item.originalname].append(item)
    left_out = set()
    for cases in sweeps.values():
        mark = cases[0].get_closest_marker("sample")
        kept = [case for case in cases if _has_values(case, mark.kwargs)]
        if mark.args:
            kept = _most_varied(kept, mark.args[0])
        left_out |= set(cases) - set(kept)
    return left_out


def all_but_first_cases(items):
    """Returns the set of pytest's items that are the second or a later case of their test."""
    tests_seen = set()
    later_cases = set()
    for item in items:
        test = (item.parent, item.originalname)
        if test in tests_seen:
            later_cases.add(item)
        tests_seen.add(test)
    return later_cases


def _has_values(case, wanted):
    """Whether each parameter that `wanted` names has one of the values that it lists, as text."""
    return all(str(case.callspec.params[name]) in values for name, values in wanted.items())


def _most_varied(cases, count):
    """Returns `count` cases, each the one with the most values that no earlier one has. A seed breaks ties."""
    remaining = sorted(cases, key=lambda case: Random(case.name).random())
    seen = set()
    chosen = []
    while remaining and len(chosen) < count:
        case = max(remaining, key=lambda case: len(_values_of(case) - seen))
        remaining.remove(case)
        chosen.append(case)
        seen |= _values_of(case)
    return chosen


def _values_of(case):
    return {(name, repr(value)) for name, value in case.callspec.params.items()}
