"""The scale rule that a conversion gets when the user names none. docs/accuracy.md has the measurements."""

from dataclasses import replace

from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operations import Operation, Quantize
from qconvert.plan.quantize.selecting import fused_set
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import E8M0, Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Weight, weights_in


def with_best_rule(operations: Operations, source: StoredModel) -> tuple[Operations, ScaleRule]:
    """Gives each operation that chooses scales the best rule for it. Also returns the rule to record for the run.

    Layers that lose nothing under `pow2` get that. The others share one rule: `search` if it helps any of them.
    """

    def fused_set_of(op: Operation) -> str:
        return fused_set(source, weights_in(op.source)[0])

    quantizing = [op for op in operations.kinds if isinstance(op, Quantize)]
    # Fused layers may share a scale, so they need one rule.
    lossy_sets = {fused_set_of(op) for op in quantizing if not is_exact_under_pow2(op)}
    lossy = [op for op in quantizing if fused_set_of(op) in lossy_sets]
    if any(gains_from_search(op.scheme) for op in lossy):
        rule = ScaleRule("search")
    elif quantizing and not lossy:
        rule = ScaleRule("pow2")
    else:
        rule = ScaleRule("max")

    def with_rule(op: Operation) -> Operation:
        if not isinstance(op, Quantize):
            return op
        return replace(op, rule=rule if fused_set_of(op) in lossy_sets else ScaleRule("pow2"))

    return replace(operations, like=list(operations.each(with_rule))), rule


def gains_from_search(scheme: Scheme) -> bool:
    """Whether every trained model that was measured comes out closer to its source with the search.

    In 8 bits they gain too little to repay its time. With a zero point or MXFP4's coarse scales, some come out worse.
    """
    return scheme.element.bits < 8 and not scheme.zero_point and scheme.scale_format != E8M0


def is_exact_under_pow2(op: Quantize) -> bool:
    """Whether power-of-two scales carry the source's values over unchanged, as they do from MXFP4 to NVFP4.

    Multiplying a float by a power of two changes only its exponent. So the source's scales must be powers of two
    too, and the target's floats at least as fine as the source's.
    """
    return all(_fits_when_shifted(weight, op.scheme.element) for weight in weights_in(op.source))


def _fits_when_shifted(weight: Weight, element: Format) -> bool:
    """Whether a weight's codes are all values of this format, but for a power of two."""
    if weight.scheme is None or weight.update or weight.scale_format != E8M0:
        return False
    source_element = weight.scheme.element
    if source_element.is_integer or element.is_integer:
        return False
    return element.mantissa_bits >= source_element.mantissa_bits
