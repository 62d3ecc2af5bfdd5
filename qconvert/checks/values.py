"""From what the checks measured to rows of statistics and to findings."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from qconvert.backends.base import ErrorSums
from qconvert.checks.thresholds import (
    NEAREST,
    RECOGNISED,
    RESCALED,
    Thresholds,
    bf16_steps,
    default_max_error,
    judge_flushed,
    judge_row,
    judge_underflow,
    scheme_like,
)
from qconvert.engines import fused_sets
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json, finite
from qconvert.layouts.stamp import Stamp
from qconvert.methods import METHODS
from qconvert.methods.method import Tolerance
from qconvert.methods.rtn import RTN
from qconvert.models.model import Model
from qconvert.models.names import BLOCK
from qconvert.models.roles import BY_DEFAULT, OPTIONAL, Role
from qconvert.plan.pairing import Pair
from qconvert.plan.source import roundings
from qconvert.plan.verification import Check, CheckBatch
from qconvert.report.joined_parts import named_findings
from qconvert.report.record import STATISTICS, weight_row
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.measure.impossible_values import AGAIN
from qconvert.schemes.formats import F16
from qconvert.weights.weight import Weight, weights_in

ROUNDABLE = OPTIONAL | BY_DEFAULT


def _statistics(errors: ErrorSums | None) -> Json:
    """Null where a figure was not measured or is not finite, as the SNR of an exact copy is not."""
    if errors is None or not math.isfinite(errors.ee):
        return dict.fromkeys(STATISTICS)
    xx, ee, count = errors.xx, errors.ee, max(errors.count, 1)
    xy, yy = xx + errors.xe, max(xx + 2 * errors.xe + ee, 0.0)
    return {
        "relative_error": math.sqrt(ee / xx) if xx else None if ee else 0.0,
        "snr_db": 10 * math.log10(xx / ee) if xx and ee else None,
        "cosine": max(-1.0, min(xy / math.sqrt(xx) / math.sqrt(yy), 1.0)) if xx and yy else float(not ee),
        "gain": xy / xx if xx else 1.0,
        "max_abs_error": finite(errors.largest),
        "block_error": finite(errors.steps),
        "clipped_share": errors.clipped / count,
        "flushed_share": errors.flushed / count,
    }


@dataclass
class Results:
    """Collects one check at a time."""

    thresholds: Thresholds
    stamp: Stamp
    model: Model = field(default_factory=lambda: Model({}, {}))
    has_digests: bool = True
    findings: list[Finding] = field(default_factory=list)
    recognised: Counter[str] = field(default_factory=Counter)  # weights, by what another tool did beyond rounding
    explained: set[str] = field(default_factory=set)
    total: ErrorSums | None = None
    worst: tuple[float, str] | None = None
    limits: dict[tuple[str, float, float | None], list[float]] = field(
        default_factory=dict
    )  # with the worst under each
    _rounded: int = 0
    _doubts: list[Finding] = field(default_factory=list)  # they stand unless other weights were compensated too
    _shared: dict[tuple[str, str], tuple[float, str]] = field(default_factory=dict)

    def add(
        self,
        row: Json,
        check: Check,
        measurement: Measurement,
        between: Collection[str],
        may_differ: bool = False,
        is_direct: bool = True,
    ) -> None:
        """Fill in a row. `between` names the schemes that the values went through on their way from the reference;
        `may_differ` leaves a dense weight to --max-error; `is_direct` says that the reference was never rounded."""
        weight, reference = check.candidate, check.reference
        self.findings += filter(None, (self._weighed(finding, check) for finding in measurement.findings))
        self.findings += self._fused(check, measurement)
        self.explained.update(measurement.explains)
        row |= _statistics(ErrorSums() if measurement.identical else measurement.errors)
        if measurement.signs:
            row["signs"] = measurement.signs
        if reference is None or measurement.identical:
            return
        source = weights_in(reference)[0]
        own = source.scheme if check.reversed else weight.scheme
        lossy = [own] if own else []
        lossy += filter(None, map(scheme_like, between))
        is_merged = bool(source.update) and measurement.identical is None
        is_cast = self.stamp.cast and measurement.identical is None and not (lossy or source.scheme or source.update)
        is_copy = not (lossy or source.scheme or may_differ or measurement.is_rescaled or is_merged or is_cast)
        # A copy in another dtype passes if it holds the same values, or if the user has set a limit.
        altered = measurement.identical is False or (row["max_abs_error"] != 0 and self.thresholds.max_error is None)
        if measurement.errors is None or (is_copy and altered):
            if all(finding.code in (FindingCode.DEAD_LAYER, FindingCode.DIGEST) for finding in measurement.findings):
                problem, effect = "it is unquantized, yet differs from the source", "The model runs with it, altered"
                self.findings.append(Finding(FindingCode.COPY_DIFFERS, weight.name, problem, effect, "Copy it again"))
            return
        # A value is held to its grid only if it was rounded onto that grid from the reference, in one step.
        regular = isinstance(reference, Weight) and reference.is_regular if check.reversed else weight.is_regular
        on_grid = regular and not between and not (may_differ and not source.scheme)
        on_grid &= bool(weight.scheme) or not is_merged  # where two terms nearly cancel, a step is less than FP32 keeps
        if not on_grid:
            row["block_error"] = None
        is_direct = is_direct and weight.scheme is not None and not source.scheme and not self.stamp.cast
        tolerance = RTN.tolerance if is_cast else self._tolerance(weight, measurement, is_direct)
        if source.update and weight.scheme:  # the merge may have been stored in BF16 before it was quantized
            tolerance = replace(tolerance, steps=tolerance.steps + bf16_steps(weight.scheme))
        limit = default_max_error(lossy, self.stamp, tolerance)
        if is_cast and weight.format == F16 and measurement.errors.largest <= F16.smallest / 2:
            self.findings += judge_underflow(row, limit)
            limit = math.inf
        if not any(finding.code == FindingCode.NON_FINITE for finding in measurement.findings):
            self.findings += judge_row(row, measurement.errors, self.thresholds, limit, tolerance, on_grid)
            self._note_limits(row, limit, tolerance)
        if measurement.is_doubtful and not self.stamp.method:
            self._doubts += judge_row(row, measurement.errors, self.thresholds, limit, NEAREST, on_grid)
        self._rounded += weight.scheme is not None
        if weight.scheme and not source.scheme:
            self.findings += judge_flushed(row, weight.scheme)
        if weight.scheme and weight.parameters and not (measurement.errors.xx or measurement.errors.largest):
            problem, effect = "all its values are zero, as the source's are", "The model computes without it"
            self.findings.append(
                Finding(FindingCode.DEAD_LAYER, weight.name, problem, effect, "Check that it is meant", "warning")
            )
        if lossy or source.scheme or may_differ or is_merged or is_cast:
            errors = measurement.errors if on_grid else replace(measurement.errors, steps=0.0)
            self.total = self.total + errors if self.total else errors
            if row["relative_error"] is not None and (self.worst is None or row["relative_error"] > self.worst[0]):
                self.worst = row["relative_error"], weight.name

    def _note_limits(self, row: Json, limit: float, tolerance: Tolerance) -> None:
        limit = limit if self.thresholds.max_error is None else self.thresholds.max_error
        steps = tolerance.steps if self.thresholds.max_block_error is None else self.thresholds.max_block_error
        if math.isfinite(limit):
            key = row["scheme"], limit, None if row["block_error"] is None else finite(steps)
            worst = self.limits.setdefault(key, [0.0, 0.0])
            worst[:] = max(worst[0], row["relative_error"] or 0), max(worst[1], row["block_error"] or 0)

    def _tolerance(self, weight: Weight, measurement: Measurement, is_direct: bool) -> Tolerance:
        """Our stamp says how codes were chosen. Of another tool's, the values themselves tell."""
        if self.stamp.method in METHODS:
            stamped = METHODS[self.stamp.method].tolerance
            return stamped if is_direct or stamped.steps > NEAREST.steps else NEAREST
        # Only GPTQ stores each column's group, and such a weight has no grid by which to tell.
        rounding = "compensation" if weight.groups else measurement.rounding
        self.recognised.update(filter(None, ("rescaling" * measurement.is_rescaled, rounding)))
        return RECOGNISED.get(rounding, RESCALED if measurement.is_rescaled else NEAREST)

    def _weighed(self, finding: Finding, check: Check) -> Finding | None:
        """Biases and norms may be zero, and so may a layer, if a source or a digest shows that it always was."""
        name, model = check.candidate.name, self.model
        is_vector = not check.candidate.scheme and math.prod(model.shapes.get(name, ())) > 1
        if finding.code == FindingCode.BAD_SCALE and finding.subject == name and is_vector:
            return None  # a model's own parameter, with the name of a cache's scale
        if finding.code == FindingCode.NON_FINITE and self._is_of_a_layer(name):
            return replace(finding, effect="It spreads to the model's every output", mend=AGAIN, severity="error")
        if finding.code != FindingCode.DEAD_LAYER:
            return finding
        if check.reference or not (check.candidate.scheme or (model.architecture and name in model.shapes)):
            return None
        if not check.candidate.scheme and model.role(name) not in (Role.LINEAR, Role.HEAD, Role.STACKED_EXPERTS):
            return None
        return replace(finding, mend="Check that it is meant", severity="warning") if self.has_digests else finding

    def _is_of_a_layer(self, name: str) -> bool:
        """Whether this is a stack of experts or the bias of a layer inside the model, and so cannot be a mask."""
        weight = name.removesuffix("_bias").removesuffix(".bias")
        if weight != name and f"{weight}.weight" in self.model.shapes:
            return bool(BLOCK.search(name))  # a head's bias may rule tokens out
        return weight in self.model.shapes and self.model.role(weight) is Role.STACKED_EXPERTS

    @property
    def unexplained(self) -> list[Finding]:
        """The findings, less those of norms and biases that a rescaling accounts for."""
        explained = self.explained | {each.subject for each in self.findings if each.code == FindingCode.RESCALING}
        is_common = self.recognised["compensation"] >= max(self._rounded / 10, 2)
        findings = self.findings if is_common else [*self.findings, *self._doubts]
        return [each for each in findings if not (each.code == FindingCode.COPY_DIFFERS and each.subject in explained)]

    def summary(self, rows: Sequence[Json]) -> Json:
        """Over the converted weights: copies would only dilute it."""
        compared = any(row["relative_error"] is not None for row in rows)
        worst = self.worst or (0.0 if compared else None, None)
        return {
            **_statistics(self.total or (ErrorSums() if compared else None)),
            "max_relative_error": worst[0],
            "worst_tensor": worst[1],
            "limits": [
                {
                    "scheme": scheme,
                    "max_error": limit,
                    "max_block_error": most,
                    "relative_error": error,
                    "block_error": steps,
                }
                for (scheme, limit, most), (error, steps) in self.limits.items()
            ],
            **({"rounding": self.stamp.method} if self.stamp.method else {}),
            **({"recognised": dict(self.recognised)} if self.recognised else {}),
        }

    def _fused(self, check: Check, measurement: Measurement) -> Iterator[Finding]:
        weight = check.candidate
        shared = "global scale" if weight.global_scale else "scale"
        for kind, value in ((shared, measurement.shared_scale), ("input scale", measurement.input_scale)):
            if value is None:
                continue
            first, leader = self._shared.setdefault(
                (kind, fused_sets.scale_set(self.model, weight.module)), (value, weight.name)
            )
            if math.isclose(first, value, rel_tol=1e-6):
                continue
            problem = f"its {kind} is {value:.7g}, but {leader}, which vLLM fuses with it, has {first:.7g}"
            mend = "Quantize them with one shared scale"
            if (
                kind == "global scale"
                and fused_sets.is_surely_fused(self.model, weight.module)
                and fused_sets.is_surely_fused(self.model, leader.removesuffix(".weight"))
            ):
                yield Finding(
                    FindingCode.FUSED_SCALE, weight.name, problem, "vLLM keeps one, and misreads the other layer", mend
                )
            else:
                yield Finding(FindingCode.FUSED_SCALE, weight.name, problem, "vLLM takes the larger", mend, "warning")


def joined_results(names: Sequence[str], each: Sequence[Results]) -> Results:
    pairs, totals = list(zip(names, each, strict=True)), [part.total for part in each if part.total]
    worst = ((part.worst[0], prefix + part.worst[1]) for prefix, part in pairs if part.worst)
    return replace(
        each[0],
        findings=[finding for prefix, part in pairs for finding in named_findings(prefix, part.unexplained)],
        recognised=sum((part.recognised for part in each), Counter()),
        limits={
            key: [max(part.limits.get(key, (0, 0))[n] for part in each) for n in (0, 1)]
            for part in each
            for key in part.limits
        },
        total=sum(totals[1:], totals[0]) if totals else None,
        worst=max(worst, key=lambda pair: pair[0], default=None),
    )


def judge_pair(
    pair: Pair, batches: Sequence[CheckBatch], measurements: Iterator[Measurement], thresholds: Thresholds
) -> tuple[list[Json], Results, list[Finding]]:
    """Takes a measurement for each of the pair's checks. The findings are of scales that belong to no weight."""
    (candidate, reference), reading = pair, pair.candidate.reading
    results, rows, findings = (
        Results(thresholds, reading.stamp, candidate.model, bool(candidate.checkpoint.digests)),
        [],
        list[Finding](),
    )
    # A batch keeps a weight beside its feeder, but the record is in the checkpoint's order.
    places = {name: place for place, name in enumerate(reading.weights)}
    measured = zip((check for each in batches for check in each.checks), measurements, strict=False)
    for check, measurement in sorted(measured, key=lambda each: places.get(each[0].candidate.name, len(places))):
        weight, view = check.candidate, check.reference
        if weight.name not in reading.weights:  # a cache's scale
            findings += (finding for finding in measurement.findings if finding.code != FindingCode.DEAD_LAYER)
            continue
        earlier = set(candidate.history.get(weight.name, ()))
        rows.append(weight_row(weight) | ({"scheme": max(earlier)} if earlier and not weight.scheme else {}))
        theirs = roundings(reference, view) if reference and view else set()
        # Our own output knows its past. A scheme that only the reference has been through makes the two siblings.
        is_ours = weight.scheme is not None and reading.stamp != Stamp()
        earlier = (earlier ^ theirs) - ({weight.scheme_name} & theirs) if is_ours else earlier - theirs
        # With a limit from the user, a dense linear layer may have been rounded by some other tool.
        may_differ = (
            thresholds.max_error is not None and not weight.scheme and candidate.model.role(weight.name) in ROUNDABLE
        )
        results.add(rows[-1], check, measurement, earlier, may_differ and not reading.reader, not theirs)
    return rows, results, findings
