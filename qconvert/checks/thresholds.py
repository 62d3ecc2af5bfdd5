"""The limits that the user sets, and the checks of those that concern the whole checkpoint. NaN meets no limit."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.methods import moves_weights

# The KL divergence past which a model is ruined. Each is several times the most that a sound one has given.
RUINED_KL_IN_8_BITS = 0.2
RUINED_KL = 1.5
# So is one that keeps less than this share of the source's first choices, though flat predictions keep its KL small.
RUINED_AGREEMENT = 0.1
_EIGHT_BITS = re.compile("(?:mx)?(?:int|fp)8")


@dataclass(frozen=True)
class Thresholds:
    """The limits of one run, each under the name of its flag, and the findings that it waives."""

    max_error: float | None = None  # None: a default for each scheme
    max_block_error: float | None = None  # None: a default for each method
    min_quantized: float | None = None  # a share of all parameters
    max_size: int | None = None  # bytes
    max_kl: float | None = None
    waive: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "waive" and value is not None and not 0 <= value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give a finite number that is not negative.")
        if self.min_quantized is not None and self.min_quantized > 1:
            mend = "Give a share from 0 to 1, such as 0.8 or 80%"
            raise InputError(f"--min-quantized is {self.min_quantized:g}. {mend}.")

    @property
    def settings(self) -> Json:
        """These limits as entries of the record's `options`."""
        return vars(self) | {"waive": list(self.waive)}

    @property
    def limits_totals(self) -> bool:
        """Whether there is a limit that headers alone can be held to."""
        return self.min_quantized is not None or self.max_size is not None


def judge_totals(summary: Json, thresholds: Thresholds) -> Iterator[Finding]:
    """Holds a record's summary to `--min-quantized` and `--max-size`."""
    share = summary["quantized_share"]
    if thresholds.min_quantized is not None and not share >= thresholds.min_quantized:
        problem = f"{share:.1%} of its parameters are quantized, under the limit of {thresholds.min_quantized:.1%}"
        effect = "It loads, larger and slower than planned"
        mend = "See which layers stay unquantized with --dry-run"
        yield Finding(FindingCode.MIN_QUANTIZED, "checkpoint", problem, effect, mend)
    size = summary["bytes"]
    if thresholds.max_size is not None and size > thresholds.max_size:
        problem = f"its shards take {size:,} bytes, past the limit of {thresholds.max_size:,}"
        effect = "It may not fit its device"
        mend = "Choose a smaller scheme, or quantize more layers"
        yield Finding(FindingCode.MAX_SIZE, "checkpoint", problem, effect, mend)


def judge_kl(summary: Json, thresholds: Thresholds) -> Iterator[Finding]:
    """Holds a record's summary to `--max-kl`. A divergence that could not be measured fails too.

    With or without that flag, a model that was measured and is ruined fails.
    """
    if problem := _ruin(summary):
        yield Finding(FindingCode.RUINED, "checkpoint", problem, "It gives other answers", _kl_advice(summary))
    if thresholds.max_kl is None:
        return
    kl = summary.get("logits", {}).get("kl")
    if kl is not None and kl <= thresholds.max_kl:
        return
    shown = "unknown" if kl is None else f"{kl:.4g}"
    problem = f"its KL divergence from the source is {shown}, where the limit is {thresholds.max_kl:g}"
    effect = "It predicts otherwise than the source does"
    yield Finding(FindingCode.MAX_KL, "checkpoint", problem, effect, _kl_advice(summary))


def _ruin(summary: Json) -> str | None:
    """Says how a measured model is ruined. Returns None if it is not, or if it has no predictions to tell by."""
    logits = summary.get("logits", {})
    if "cosine" in logits or "kl" not in logits:
        return None
    if logits["kl"] is None:
        return "its predictions are not finite"
    has_8_bits = all(_EIGHT_BITS.match(scheme) for scheme in summary["schemes"])
    limit = RUINED_KL_IN_8_BITS if has_8_bits else RUINED_KL
    if logits["kl"] > limit:
        return f"its KL divergence from the source is {logits['kl']:.4g}, and past {limit:g} such a model is ruined"
    is_language_model = logits.get("source_perplexity") is not None
    if is_language_model and logits["top1_agreement"] < RUINED_AGREEMENT:
        return f"it keeps only {logits['top1_agreement']:.1%} of the source's first choices"
    return None


def _kl_advice(summary: Json) -> str:
    """Names only those ways to a closer model that are still open to this one."""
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
    if not ways:
        return "Leave the worst layers unquantized with --skip"
    return f"Use {', '.join(ways)} or --skip"
