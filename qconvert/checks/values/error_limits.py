"""How far one weight may lie from its source, and the findings for one that lies further. NaN meets no limit.

The default limits lie well above the worst that real models give. docs/verify.md has the measurements.
"""

import math
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from qconvert.checks.thresholds import Thresholds
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.layouts.stamp import Stamp
from qconvert.methods.method import Tolerance
from qconvert.schemes.formats import E2M1, E4M3, E8M0, Format, integer
from qconvert.schemes.scheme import NVFP4, ROW, Scheme

if TYPE_CHECKING:
    from qconvert.backends.base import ErrorSums

# The tolerances for other tools' weights. Our own are held to that of the method in their stamp.
# Rounding to nearest gives half a step, and tools that compute in BF16 reach 1.
NEAREST = Tolerance(steps=1.5)
# The source is known only as well as the factors are, and those come from a norm in BF16.
RESCALED = Tolerance(steps=3)
RECOGNISED = {
    "compensation": Tolerance(steps=math.inf, growth=2, ruin=0.45, gain=0.06),
    "tuning": Tolerance(steps=2, growth=1.25, gain=0.07),  # it clips on purpose
}

_DENSE_ERROR = 0.008  # the limit for rounding to an unquantized dtype; BF16's bound is 0.0039
_NEGLIGIBLE_ERROR = 1e-10  # below this, the floor under FP8 scales flushes a whole tensor, and no model can tell
_HALF_A_STEP = 0.51  # with room for FP32's own rounding
_BF16_PRECISION = 256  # rounding to BF16 moves a value by at most one part in this many
_MOST_INTEGER_ERROR = 0.7
_MOST_FLOAT_ERROR = 0.2
_MX_GROWTH = 1.25  # MX scales are powers of two, which wastes some of the range
_SEARCH_GROWTH = 1.5  # a search clips on purpose
_MOST_NARROW_BITS = 6  # a float this narrow has no range to spare

_WRONG_WEIGHTS = "The model loads, and computes with wrong weights"
_BIASED_STEPS = 0.6  # sound rounding leaves no value this far off its grid
_LEAST_NOISE = 1e-6  # as a share of a tensor's energy
_LEAST_BIASED_PARAMETERS = 1024
_FEW_OUTLIERS = 16
_GAIN_SLACK = 0.01
_LEAST_FLUSHED_VALUES = 64

_SCHEME_NAME = re.compile(r"(mx)?(int|fp|nf)([1-8])(?:-e(\d)m([1-3]))?[a-z]*(?:-(\w+))?(?:-asym|-affine)?")
_WHOLE_ROW_BLOCKS = ("row", "token", "tensor")
_ANY_GROUP = (1, 32)  # a limit does not depend on the size of a group


def scheme_like(name: str) -> Scheme | None:
    """Returns, for a name in a weight's history, as much of its scheme as a limit depends on."""
    match = _SCHEME_NAME.fullmatch(name)
    if match is None:
        return NVFP4 if name == NVFP4.name else None
    mx, family, bits, exponent_bits, _, block = match.groups()
    if exponent_bits:
        element = Format(name, int(bits), int(exponent_bits))
    elif family == "int":
        element = integer(int(bits))
    else:
        element = E2M1 if bits == "4" else E4M3
    return Scheme(element, ROW if block in _WHOLE_ROW_BLOCKS else _ANY_GROUP, E8M0 if mx else None)


def bf16_steps(scheme: Scheme) -> float:
    """Returns the most that rounding to BF16 moves a value, in steps of a scheme's grid."""
    element = scheme.element
    steps_to_largest = element.top_code if element.is_integer else 2 << element.mantissa_bits
    return steps_to_largest / _BF16_PRECISION


def default_max_error(schemes: Collection[Scheme], stamp: Stamp, tolerance: Tolerance) -> float:
    """Returns the limit on the relative error of values that were rounded to each of these schemes in turn."""
    if not schemes:
        return _DENSE_ERROR
    spare_bits = stamp.margin + 1 if stamp.scale_rule == "pow2" else stamp.margin
    limits = []
    widened_limits = []
    for scheme in schemes:
        limit = _scheme_limit(scheme)
        limits.append(limit)
        # Integers and narrow floats pay for headroom with precision.
        pays_for_headroom = scheme.element.is_integer or scheme.element.bits <= _MOST_NARROW_BITS
        widened_limits.append(limit * 2.0**spare_bits if pays_for_headroom else limit)
    growth = tolerance.growth * _SEARCH_GROWTH if stamp.scale_rule == "search" else tolerance.growth
    widened = math.hypot(*widened_limits) * growth
    return max(min(widened, tolerance.ruin), *limits)


def _scheme_limit(scheme: Scheme) -> float:
    """Returns the limit on the relative error of rounding once to a scheme, by the `max` rule."""
    element = scheme.element
    if element.is_integer:
        # The step halves with each bit. But wider integers are used on whole rows, whose outliers set the step.
        limit_by_step = 4.5 / element.top_code
        limit_by_outliers = 0.3 * 0.4 ** (element.bits / 4 - 1)
        limit = max(limit_by_step, limit_by_outliers)
        if not scheme.block[1] and element.bits != 8:  # so few bits for a whole row
            limit *= 2
        return min(limit, _MOST_INTEGER_ERROR)
    limit = min(0.52 / 2.0**element.mantissa_bits, _MOST_FLOAT_ERROR)
    is_mx = scheme.scale_format and not scheme.global_scale
    return limit * _MX_GROWTH if is_mx else limit


def judge_row(
    row: Json, errors: "ErrorSums", thresholds: Thresholds, default_limit: float, tolerance: Tolerance, on_grid: bool
) -> Iterator[Finding]:
    """Holds a weight's row of the record to the limits on its relative error, its worst value and its gain.

    `on_grid` says that the weight was rounded from the very values that it is held against.
    """
    if thresholds.max_error is None and _is_negligible(row):
        return
    name = row["name"]
    error = row["relative_error"]
    limit = default_limit if thresholds.max_error is None else thresholds.max_error
    if error is None or not error <= limit:
        shown = "not finite" if error is None else f"{error:.4g}"
        problem = f"its relative error is {shown}, past the limit of {limit:.4g}"
        mend = "Give it a finer scheme with --set, leave it unquantized with --skip, or raise --max-error"
        yield Finding(FindingCode.MAX_ERROR, name, problem, _WRONG_WEIGHTS, mend)
    if error is None:
        return
    steps = row["block_error"]
    most_steps = tolerance.steps if thresholds.max_block_error is None else thresholds.max_block_error
    if on_grid and (steps is None or not steps <= most_steps):
        problem = f"a value is {steps or math.inf:.3g} steps of its block's grid off, past the limit of {most_steps:g}"
        mend = "Check that this is its source, and convert it again"
        yield Finding(FindingCode.BLOCK_ERROR, name, problem, _WRONG_WEIGHTS, mend)
    elif _is_biased(row, errors, thresholds, tolerance, on_grid):
        problem = f"its values are {row['gain']:.4g} times the source's"
        yield Finding(FindingCode.SCALE_BIAS, name, problem, _WRONG_WEIGHTS, "Correct its scales, or convert it again")


def _is_negligible(row: Json) -> bool:
    """Whether a weight was rounded soundly, by so little that its relative error means nothing."""
    largest_error = row["max_abs_error"]
    if not largest_error or not largest_error < _NEGLIGIBLE_ERROR:
        return False
    return bool((row["block_error"] or 0) <= _HALF_A_STEP)


def _is_biased(row: Json, errors: "ErrorSums", thresholds: Thresholds, tolerance: Tolerance, on_grid: bool) -> bool:
    """Whether a weight's gain lies further from 1 than its rounding explains, as when all its scales are off."""
    # Sound rounding shrinks a large tensor by about its squared error. It can shift a constant one further, but then
    # leaves no value more than half a step off.
    noise = 1 - row["cosine"] ** 2
    if on_grid:
        is_suspect = row["block_error"] > _BIASED_STEPS
    else:
        is_suspect = noise > _LEAST_NOISE and thresholds.max_error is None
    if not is_suspect or row["parameters"] < _LEAST_BIASED_PARAMETERS:
        return False
    # A few outliers can hold most of a tensor's energy, and then the gain is only that of their own rounding.
    bias: float = abs(row["gain"] - 1)
    is_widespread = bias**2 * errors.xx > _FEW_OUTLIERS * errors.largest**2
    explained: float = max(tolerance.gain, noise / 2) if tolerance.gain else _GAIN_SLACK + 2 * noise
    return is_widespread and bias > explained


def judge_flushed(row: Json, scheme: Scheme) -> Iterator[Finding]:
    """Warns if many values became zero. An outlier that zeroes its neighbours leaves the relative error small."""
    share = row["flushed_share"] or 0
    if share > _usual_flushed_share(scheme.element) and share * row["parameters"] >= _LEAST_FLUSHED_VALUES:
        problem = f"{share:.1%} of its values became zero"
        mend = "Look for an outlier with `inspect --stats`; smaller blocks or --skip keep its neighbours"
        yield Finding(FindingCode.FLUSHED, row["name"], problem, "The model loads without them", mend)


def _usual_flushed_share(element: Format) -> float:
    """Returns the largest share of a sound weight's values that rounding to this format makes zero."""
    if element.bits < 8:
        return 0.6
    return 0.2 if element.is_integer else 0.01


def judge_underflow(row: Json, limit: float) -> Iterator[Finding]:
    """Warns if a weight is too small for float16.

    That is no error, since models have tensors that never left zero by more than noise, such as the biases of keys.
    """
    if (row["relative_error"] or 0) > limit:
        problem = "its values are too small for float16 to hold closely"
        effect = "They differ by less than 3e-8"
        yield Finding(FindingCode.FLUSHED, row["name"], problem, effect, "Use --dtype bfloat16 if they matter")
