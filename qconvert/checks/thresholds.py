"""Thresholds: the limits that a checkpoint must meet. NaN meets none."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.layouts.stamp import Stamp
from qconvert.methods import moves_weights
from qconvert.methods.method import Tolerance
from qconvert.schemes.formats import E2M1, E4M3, E8M0, Format, integer
from qconvert.schemes.scheme import NVFP4, ROW, Scheme

if TYPE_CHECKING:
    from qconvert.backends.base import ErrorSums

# Rounding to a dense dtype; BF16's bound is 0.0039.
DENSE_ERROR = 0.008
# Below this, the floor under FP8 scales flushes a whole tensor, and no model can tell.
NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Thresholds:
    max_error: float | None = None  # None: a default for each scheme
    max_block_error: float | None = None
    min_quantized: float | None = None
    max_size: int | None = None
    max_kl: float | None = None
    waive: tuple[str, ...] = ()

    @property
    def settings(self) -> Json:
        """For the record."""
        return vars(self) | {"waive": list(self.waive)}

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "waive" and value is not None and not 0 <= value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give a finite number that is not negative.")
        if (self.min_quantized or 0) > 1:
            raise InputError(
                f"--min-quantized is {self.min_quantized:g}. Give a share from 0 to 1, such as 0.8 or 80%."
            )


# Rounding to nearest gives half a step, and tools that compute in BF16 reach 1.
NEAREST = Tolerance(steps=1.5)
# The source is known only as well as the factors are, and those come from a norm in BF16.
RESCALED = Tolerance(steps=3)
RECOGNISED = {
    "compensation": Tolerance(steps=math.inf, growth=2, ruin=0.45, gain=0.06),
    "tuning": Tolerance(steps=2, growth=1.25, gain=0.07),  # it clips on purpose
}
FEW_VALUES = 16

_NAME = re.compile(r"(mx)?(int|fp|nf)([1-8])(?:-e(\d)m([1-3]))?[a-z]*(?:-(\w+))?(?:-asym|-affine)?")


def scheme_like(name: str) -> Scheme | None:
    """From a name in a weight's history, as much of its scheme as a limit depends on."""
    if not (found := _NAME.fullmatch(name)):
        return NVFP4 if name == NVFP4.name else None
    mx, family, bits, exponent, _, block = found.groups()
    usual = integer(int(bits)) if family == "int" else E2M1 if bits == "4" else E4M3
    element = Format(name, int(bits), int(exponent)) if exponent else usual
    is_wide = block in ("row", "token", "tensor")
    return Scheme(element, ROW if is_wide else (1, 32), E8M0 if mx else None)


def _format_limit(scheme: Scheme) -> float:
    """Well above the worst that real models give; docs/verify.md has the measurements."""
    element = scheme.element
    if element.is_integer:
        # The step halves with each bit. But wider integers are used on whole rows, whose outliers set the step.
        limit = max(4.5 / element.top_code, 0.3 * 0.4 ** (element.bits / 4 - 1))
        return min(limit * (1 if scheme.block[1] or element.bits == 8 else 2), 0.7)
    limit = min(0.52 / 2**element.mantissa_bits, 0.2)
    return limit * (1.25 if scheme.scale_format and not scheme.global_scale else 1)  # MX scales are powers of two


def bf16_steps(scheme: Scheme) -> float:
    """The most that rounding to BF16 moves a value, in steps of a scheme's grid."""
    element = scheme.element
    return (element.top_code if element.is_integer else 2 << element.mantissa_bits) / 256


def default_max_error(schemes: Collection[Scheme], stamp: Stamp, tolerance: Tolerance) -> float:
    """For values that were rounded to each of these schemes in turn."""
    if not schemes:
        return DENSE_ERROR
    headroom, limits = 2.0 ** (stamp.margin + (stamp.scale_rule == "pow2")), [*map(_format_limit, schemes)]
    # Integers and narrow floats have no range to spare for headroom. A search clips on purpose.
    each = (headroom if scheme.element.is_integer or scheme.element.bits <= 6 else 1 for scheme in schemes)
    widened = math.hypot(*(limit * factor for limit, factor in zip(limits, each, strict=True)))
    widened *= tolerance.growth * (1.5 if stamp.scale_rule == "search" else 1)
    return max(min(widened, tolerance.ruin), *limits)


def judge_row(
    row: Json, errors: "ErrorSums", thresholds: Thresholds, limit: float, tolerance: Tolerance, on_grid: bool
) -> Iterator[Finding]:
    """`limit` is the row's default; `on_grid` says that it was rounded from the very values that it is held against."""
    name, error, steps, gain = row["name"], row["relative_error"], row["block_error"], row["gain"]
    effect = "The model loads, and computes with wrong weights"
    if thresholds.max_error is not None:
        limit = thresholds.max_error
    elif (row["max_abs_error"] or math.inf) < NEGLIGIBLE and (steps or 0) <= 0.51:
        return
    if error is None or not error <= limit:
        shown = "not finite" if error is None else f"{error:.4g}"
        mend = "Give it a finer scheme with --set, leave it unquantized with --skip, or raise --max-error"
        yield Finding(
            FindingCode.MAX_ERROR, name, f"its relative error is {shown}, past the limit of {limit:.4g}", effect, mend
        )
    if error is None:
        return
    most = tolerance.steps if thresholds.max_block_error is None else thresholds.max_block_error
    if on_grid and (steps is None or not steps <= most):
        problem = f"a value is {steps or math.inf:.3g} steps of its block's grid off, past the limit of {most:g}"
        yield Finding(
            FindingCode.BLOCK_ERROR, name, problem, effect, "Check that this is its source, and convert it again"
        )
        return
    # Sound rounding shrinks a large tensor by about its squared error. It can shift a constant one further, but then
    # leaves no value more than half a step off.
    noise = 1 - row["cosine"] ** 2
    suspect = steps > 0.6 if on_grid else noise > 1e-6 and thresholds.max_error is None
    # A few outliers can hold most of a tensor's energy, and then the gain is only that of their own rounding.
    suspect = suspect and (gain - 1) ** 2 * errors.xx > FEW_VALUES * errors.largest**2
    if (
        suspect
        and row["parameters"] >= 1024
        and abs(gain - 1) > (max(tolerance.gain, noise / 2) if tolerance.gain else 0.01 + 2 * noise)
    ):
        problem, mend = f"its values are {gain:.4g} times the source's", "Correct its scales, or convert it again"
        yield Finding(FindingCode.SCALE_BIAS, name, problem, effect, mend)


def judge_flushed(row: Json, scheme: Scheme) -> Iterator[Finding]:
    """An outlier that zeroes its neighbours makes the relative error small, so it needs a warning of its own."""
    share, element = row["flushed_share"] or 0, scheme.element
    usual = 0.6 if element.bits < 8 else 0.2 if element.is_integer else 0.01
    if share > usual and share * row["parameters"] >= 64:
        problem, effect = f"{share:.1%} of its values became zero", "The model loads without them"
        mend = "Look for an outlier with `inspect --stats`; smaller blocks or --skip keep its neighbours"
        yield Finding(FindingCode.FLUSHED, row["name"], problem, effect, mend)


def judge_underflow(row: Json, limit: float) -> Iterator[Finding]:
    """Models have tensors that never left zero by more than noise, such as the biases of keys."""
    if (row["relative_error"] or 0) > limit:
        problem, effect = "its values are too small for float16 to hold closely", "They differ by less than 3e-8"
        yield Finding(FindingCode.FLUSHED, row["name"], problem, effect, "Use --dtype bfloat16 if they matter")


def judge_totals(summary: Json, thresholds: Thresholds) -> Iterator[Finding]:
    share, size = summary["quantized_share"], summary["bytes"]
    if thresholds.min_quantized is not None and not share >= thresholds.min_quantized:
        problem = f"{share:.1%} of its parameters are quantized, under the limit of {thresholds.min_quantized:.1%}"
        effect, mend = "It loads, larger and slower than planned", "See which layers stay unquantized with --dry-run"
        yield Finding(FindingCode.MIN_QUANTIZED, "checkpoint", problem, effect, mend)
    if thresholds.max_size is not None and size > thresholds.max_size:
        problem = f"its shards take {size:,} bytes, past the limit of {thresholds.max_size:,}"
        effect, mend = "It may not fit its device", "Choose a smaller scheme, or quantize more layers"
        yield Finding(FindingCode.MAX_SIZE, "checkpoint", problem, effect, mend)


def judge_kl(summary: Json, thresholds: Thresholds) -> Iterator[Finding]:
    kl = summary.get("logits", {}).get("kl")
    if thresholds.max_kl is not None and not (kl is not None and kl <= thresholds.max_kl):
        shown = "unknown" if kl is None else f"{kl:.4g}"
        problem = f"its KL divergence from the source is {shown}, where the limit is {thresholds.max_kl:g}"
        yield Finding(
            FindingCode.MAX_KL, "checkpoint", problem, "It predicts otherwise than the source does", _kl_advice(summary)
        )


def _kl_advice(summary: Json) -> str:
    """Only the ways to a closer model that are still open to this one."""
    logits = summary.get("logits", {})
    if logits.get("kl") is None:
        return "Mend what kept it from being measured, or drop --max-kl"
    if not summary["schemes"]:
        return "Check that this is its source"
    is_calibrated = moves_weights(summary.get("rounding")) or "compensation" in summary.get("recognised", ())
    is_language_model = logits.get("source_perplexity") is not None
    precisions = summary.get("precisions", ())
    ways = []
    if is_language_model and not is_calibrated and not summary.get("source_schemes"):
        ways.append("--method gptq")
    if any(not precision.endswith("A16") for precision in precisions):
        ways.append("--activations none")
    if any(not precision.startswith("W8") for precision in precisions):
        ways.append("a finer scheme")
    return f"Use {', '.join(ways)} or --skip" if ways else "Leave the worst layers unquantized with --skip"
