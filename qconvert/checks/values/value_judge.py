"""From the measurement of each weight to its row of statistics and its findings. This runs once for every tensor."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from qconvert.backends.base import ErrorSums
from qconvert.checks.thresholds import Thresholds
from qconvert.checks.values.error_limits import (
    NEAREST,
    RECOGNISED,
    RESCALED,
    bf16_steps,
    default_max_error,
    judge_flushed,
    judge_row,
    judge_underflow,
    scheme_like,
)
from qconvert.checks.values.error_statistics import ErrorTotals, statistics_of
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
from qconvert.models.roles import Role
from qconvert.plan.verification import Check
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.measure.impossible_values import AGAIN
from qconvert.schemes.formats import F16
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Weight, weights_in

_ROLES_THAT_ARE_NEVER_ZERO = (Role.LINEAR, Role.HEAD, Role.STACKED_EXPERTS)
_SCALE_TOLERANCE = 1e-6  # relative, between the scales of layers that are fused
# Compensation counts as a tool's method, and not as damage, if one in ten quantized weights shows it, and two at least.
_WEIGHTS_PER_COMPENSATED = 10
_LEAST_COMPENSATED = 2


@dataclass
class ValueJudge:
    """Judges the weights of one model, one at a time, and keeps the findings and the totals."""

    thresholds: Thresholds
    stamp: Stamp
    model: Model
    has_digests: bool = True
    totals: ErrorTotals = field(init=False)
    _findings: list[Finding] = field(default_factory=list)
    _doubts: list[Finding] = field(default_factory=list)  # they stand unless other weights were compensated too
    _rescaled_vectors: set[str] = field(default_factory=set)  # the norms and biases that make up for a rescaling
    _quantized_count: int = 0
    # By the kind of scale and the fused set: the scale of the set's first weight, and that weight's name.
    _first_scales: dict[tuple[str, str], tuple[float, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.totals = ErrorTotals(self.stamp.method)

    def findings(self) -> list[Finding]:
        """Returns the findings on all the weights, less those on norms and biases that a rescaling accounts for."""
        findings = self._findings
        enough_compensated = max(self._quantized_count / _WEIGHTS_PER_COMPENSATED, _LEAST_COMPENSATED)
        if self.totals.recognised["compensation"] < enough_compensated:
            findings = [*findings, *self._doubts]
        badly_rescaled = {finding.subject for finding in self._findings if finding.code == FindingCode.RESCALING}
        explained = self._rescaled_vectors | badly_rescaled
        return [
            finding
            for finding in findings
            if finding.code != FindingCode.COPY_DIFFERS or finding.subject not in explained
        ]

    def add(
        self,
        row: Json,
        check: Check,
        measurement: Measurement,
        earlier_schemes: Collection[str],
        may_differ: bool = False,
        is_direct: bool = True,
    ) -> None:
        """Judges one weight, and fills in the statistics of its row.

        `earlier_schemes` names the schemes that its values went through on their way from the reference.
        `may_differ` leaves an unquantized weight to --max-error. `is_direct` says that the reference was never rounded.
        """
        for finding in measurement.findings:
            if weighed := self._weighed(finding, check):
                self._findings.append(weighed)
        weight = check.candidate
        if measurement.shared_scale is not None:
            kind = "global scale" if weight.global_scale else "scale"
            self._hold_to_fused_set(weight, kind, measurement.shared_scale)
        if measurement.input_scale is not None:
            self._hold_to_fused_set(weight, "input scale", measurement.input_scale)
        self._rescaled_vectors.update(measurement.explains)
        row |= statistics_of(ErrorSums() if measurement.identical else measurement.errors)
        if measurement.signs:
            row["signs"] = measurement.signs
        if check.reference is not None and not measurement.identical:
            self._judge_difference(row, check, measurement, earlier_schemes, may_differ, is_direct)

    def _judge_difference(
        self,
        row: Json,
        check: Check,
        measurement: Measurement,
        earlier_schemes: Collection[str],
        may_differ: bool,
        is_direct: bool,
    ) -> None:
        """Judges a weight that does not have its reference's bytes, by what was done to it on the way."""
        assert check.reference is not None
        weight = check.candidate
        source = weights_in(check.reference)[0]
        errors = measurement.errors
        schemes = _lossy_schemes(source.scheme if check.reversed else weight.scheme, earlier_schemes)
        is_compared_by_value = measurement.identical is None
        is_merged = is_compared_by_value and bool(source.update)
        is_cast = is_compared_by_value and self.stamp.cast and not (schemes or source.scheme or source.update)
        is_converted = bool(schemes or source.scheme or may_differ or is_merged or is_cast)
        is_copy = not is_converted and not measurement.is_rescaled
        if errors is None or (is_copy and self._is_altered(row, measurement)):
            self._report_altered_copy(weight, measurement)
            return

        on_grid = _is_on_grid(check, source, earlier_schemes, may_differ, is_merged)
        if not on_grid:
            row["block_error"] = None
        tolerance = RTN.tolerance if is_cast else self._tolerance(weight, source, measurement, is_direct)
        limit = default_max_error(schemes, self.stamp, tolerance)
        if is_cast and weight.format == F16 and errors.largest <= F16.smallest / 2:
            self._findings += judge_underflow(row, limit)
            limit = math.inf
        if not any(finding.code == FindingCode.NON_FINITE for finding in measurement.findings):
            self._findings += judge_row(row, errors, self.thresholds, limit, tolerance, on_grid)
            self._note_limits(row, limit, tolerance)
        if measurement.is_doubtful and not self.stamp.method:
            self._doubts += judge_row(row, errors, self.thresholds, limit, NEAREST, on_grid)
        if weight.scheme:
            self._quantized_count += 1
            self._warn_of_zeros(row, weight, source, errors)
        if is_converted:
            self.totals.add_errors(errors if on_grid else replace(errors, steps=0.0))
            self.totals.note_weight(weight.name, row["relative_error"])

    def _is_altered(self, row: Json, measurement: Measurement) -> bool:
        """Whether a copy fails. One in another dtype passes if it holds the same values, or the user set a limit."""
        if measurement.identical is False:
            return True
        return row["max_abs_error"] != 0 and self.thresholds.max_error is None

    def _report_altered_copy(self, weight: Weight, measurement: Measurement) -> None:
        """Says that a copy differs, unless one of its other findings already says how."""
        if all(finding.code in (FindingCode.DEAD_LAYER, FindingCode.DIGEST) for finding in measurement.findings):
            problem = "it is unquantized, yet differs from the source"
            effect = "The model runs with it, altered"
            self._findings.append(Finding(FindingCode.COPY_DIFFERS, weight.name, problem, effect, "Copy it again"))

    def _tolerance(self, weight: Weight, source: Weight, measurement: Measurement, is_direct: bool) -> Tolerance:
        """Returns how far the way in which a weight's codes were chosen may leave it from its source."""
        if self.stamp.method in METHODS:
            tolerance = METHODS[self.stamp.method].tolerance
            is_rounded_once = is_direct and weight.scheme is not None and not source.scheme and not self.stamp.cast
            if not is_rounded_once and tolerance.steps <= NEAREST.steps:
                tolerance = NEAREST
        else:
            tolerance = self._recognise_method(weight, measurement)
        if source.update and weight.scheme:  # the merge may have been stored in BF16 before it was quantized
            tolerance = replace(tolerance, steps=tolerance.steps + bf16_steps(weight.scheme))
        return tolerance

    def _recognise_method(self, weight: Weight, measurement: Measurement) -> Tolerance:
        """Counts what the values show of another tool's method, and returns that method's tolerance."""
        # Only GPTQ stores each column's group, and such a weight has no grid by which to tell.
        rounding = "compensation" if weight.groups else measurement.rounding
        if measurement.is_rescaled:
            self.totals.recognised["rescaling"] += 1
        if rounding:
            self.totals.recognised[rounding] += 1
        return RECOGNISED.get(rounding, RESCALED if measurement.is_rescaled else NEAREST)

    def _note_limits(self, row: Json, default_limit: float, tolerance: Tolerance) -> None:
        """Notes for the summary which limits a weight was held to."""
        thresholds = self.thresholds
        max_error = default_limit if thresholds.max_error is None else thresholds.max_error
        if not math.isfinite(max_error):
            return
        most_steps = tolerance.steps if thresholds.max_block_error is None else thresholds.max_block_error
        max_block_error = None if row["block_error"] is None else finite(most_steps)
        limits = (row["scheme"], max_error, max_block_error)
        self.totals.note_limits(limits, row["relative_error"] or 0.0, row["block_error"] or 0.0)

    def _warn_of_zeros(self, row: Json, weight: Weight, source: Weight, errors: ErrorSums) -> None:
        """Warns if a quantized weight has lost many values to zero, or never had any others."""
        if weight.scheme and not source.scheme:
            self._findings += judge_flushed(row, weight.scheme)
        if weight.parameters and not errors.xx and not errors.largest:
            problem = "all its values are zero, as the source's are"
            effect = "The model computes without it"
            mend = "Check that it is meant"
            self._findings.append(Finding(FindingCode.DEAD_LAYER, weight.name, problem, effect, mend, "warning"))

    def _weighed(self, finding: Finding, check: Check) -> Finding | None:
        """Returns a finding of the scan as the tensor's place in the model makes it, or None if it is harmless."""
        weight = check.candidate
        if finding.code == FindingCode.BAD_SCALE and finding.subject == weight.name:
            is_vector = not weight.scheme and math.prod(self.model.shapes.get(weight.name, ())) > 1
            return None if is_vector else finding  # a vector is a parameter, with the name of a cache's scale
        if finding.code == FindingCode.NON_FINITE and self._cannot_be_a_mask(weight.name):
            return replace(finding, effect="It spreads to the model's every output", mend=AGAIN, severity="error")
        if finding.code != FindingCode.DEAD_LAYER:
            return finding
        # Biases and norms may be zero, and so may a layer, if a source or a digest shows that it always was.
        if check.reference or not self._is_linear_layer(weight):
            return None
        if self.has_digests:
            return replace(finding, mend="Check that it is meant", severity="warning")
        return finding

    def _is_linear_layer(self, weight: Weight) -> bool:
        if weight.scheme:
            return True
        model = self.model
        if not model.architecture or weight.name not in model.shapes:
            return False
        return model.role(weight.name) in _ROLES_THAT_ARE_NEVER_ZERO

    def _cannot_be_a_mask(self, name: str) -> bool:
        """Whether this is a stack of experts or the bias of a layer inside the model, where infinity has no use."""
        stem = name.removesuffix("_bias").removesuffix(".bias")
        if stem != name and f"{stem}.weight" in self.model.shapes:
            return bool(BLOCK.search(name))  # a head's bias may rule tokens out
        return stem in self.model.shapes and self.model.role(stem) is Role.STACKED_EXPERTS

    def _hold_to_fused_set(self, weight: Weight, kind: str, scale: float) -> None:
        """Reports a scale that is not that of the first layer that vLLM fuses this one with."""
        fused_set = fused_sets.scale_set(self.model, weight.module)
        first_scale, first_name = self._first_scales.setdefault((kind, fused_set), (scale, weight.name))
        if math.isclose(first_scale, scale, rel_tol=_SCALE_TOLERANCE):
            return
        problem = f"its {kind} is {scale:.7g}, but {first_name}, which vLLM fuses with it, has {first_scale:.7g}"
        mend = "Quantize them with one shared scale"
        modules = (weight.module, first_name.removesuffix(".weight"))
        if kind == "global scale" and all(fused_sets.is_surely_fused(self.model, module) for module in modules):
            effect = "vLLM keeps one, and misreads the other layer"
            self._findings.append(Finding(FindingCode.FUSED_SCALE, weight.name, problem, effect, mend))
        else:
            effect = "vLLM takes the larger"
            self._findings.append(Finding(FindingCode.FUSED_SCALE, weight.name, problem, effect, mend, "warning"))


def _lossy_schemes(stored_scheme: Scheme | None, earlier_schemes: Collection[str]) -> list[Scheme]:
    """Returns every scheme whose rounding lies between a weight and its reference."""
    schemes = [stored_scheme] if stored_scheme else []
    for name in earlier_schemes:
        if scheme := scheme_like(name):
            schemes.append(scheme)
    return schemes


def _is_on_grid(
    check: Check, source: Weight, earlier_schemes: Collection[str], may_differ: bool, is_merged: bool
) -> bool:
    """Whether each value can be held to its block's grid, as it was rounded onto that from the other side in one go."""
    if earlier_schemes or (may_differ and not source.scheme):
        return False
    if is_merged and not check.candidate.scheme:  # where two terms nearly cancel, a step is less than FP32 keeps
        return False
    rounded_side = check.reference if check.reversed else check.candidate
    return isinstance(rounded_side, Weight) and rounded_side.is_regular
