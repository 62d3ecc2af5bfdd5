"""Gives operations what they need to know of their inputs: column importance for a search, and static input scales."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

from qconvert.engines.fused_sets import scale_set
from qconvert.errors import InputError
from qconvert.inputs.calibration_file import Calibration
from qconvert.layouts.served import usual_input_scheme
from qconvert.models.model import Model
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operations import InScheme, Operation, Quantize
from qconvert.plan.quantize.column_importance import importance_of
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE, ScaleRule
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import geometry_of, input_scale_of, weights_in

_BYTES_A_COLUMN = 4  # a calibration has one FP32 for each
_UNUSED_CALIBRATION = "--calibration had no effect: it serves --scale-rule search, --activations static and --kv-cache."


def with_activations(operations: Operations, source: StoredModel, request: Request) -> tuple[Operations, list[str]]:
    """Returns the operations with their input scales and importance, and notes for the user."""
    rule = request.rule
    calibration = request.calibration
    if request.method.gives_input_scales:  # the search still serves the layers that its run never reaches
        return Operations.of(_with_importance(list(operations), source, request)), []
    if calibration:
        operations = Operations.of(list(operations))  # it has measured each expert
    elif rule.name == "search":
        operations = operations.by_whole_experts()
    informed = _with_importance(operations.kinds, source, request)
    informed = with_input_scales(informed, source.model, rule, calibration)
    operations = operations.with_kinds(informed)
    notes = _search_notes(operations) if rule.name == "search" else []
    if calibration and not request.kv_cache and not any(map(_knows_its_inputs, informed)):
        notes.append(_UNUSED_CALIBRATION)
    return operations, notes


def _with_importance(operations: list[Operation], source: StoredModel, request: Request) -> list[Operation]:
    """Returns the operations with an importance for each that searches."""
    if request.calibration:
        _check_fit(operations, request.calibration)
    if request.rule.name != "search":
        return operations
    pairs = zip(operations, importance_of(operations, source, request.calibration), strict=True)
    return [replace(op, importance=importance) if _searches(op) else op for op, importance in pairs]


def _searches(op: Operation) -> TypeGuard[Quantize]:
    """Whether the operation searches for its scales. With one scale a tensor there is nothing to search."""
    return isinstance(op, Quantize) and op.rule.name == "search" and op.scheme.block[0] is not None


def _knows_its_inputs(op: Operation) -> bool:
    if _searches(op) and op.importance:
        return True
    return isinstance(op, InScheme) and bool(op.input_scale)


def _search_notes(operations: Operations) -> list[str]:
    """Returns notes on how the search weighs columns, and on the schemes in which it has nothing to do."""
    notes = []
    weighings = Counter(filter(None, operations.each(_weighing)))
    if weighings:
        counts = ", ".join(f"{weighing} in {count} layers" for weighing, count in weighings.most_common())
        notes.append(f"The search weighed columns {counts}.")
    unsearched = {op.scheme.name for op in operations.kinds if isinstance(op, Quantize) and not op.scheme.block[0]}
    for name in sorted(unsearched):
        notes.append(f"{name} has one scale a tensor, so there is nothing to search: it is as max.")
    return notes


def _weighing(op: Operation) -> str | None:
    if not _searches(op):
        return None
    if op.importance is None:
        return "equally"
    return "by the calibration" if op.importance.squares else "by the checkpoint's norms"


def _check_fit(operations: Sequence[Operation], calibration: Calibration) -> None:
    """Raises InputError if the calibration was made for another model."""
    measured = [op for op in operations if op.target.module in calibration.squares]
    if not measured:
        raise InputError(f"{calibration.label} has none of this model's layers. Run `qconvert calibrate` on it.")
    for op in measured:
        _, _, columns = geometry_of(op.source)
        if isinstance(op, Quantize) and len(calibration.squares[op.target.module]) != _BYTES_A_COLUMN * columns:
            raise InputError(
                f"{calibration.label} does not fit {op.target.name}: it was made for another model. "
                "Run `qconvert calibrate` on this one."
            )


def with_input_scales(
    operations: Sequence[Operation], model: Model, rule: ScaleRule, calibration: Calibration | None
) -> list[Operation]:
    """Returns the operations with a value for each input scale that the calibration has measured.

    Raises InputError for an input scale that was not measured, and that the source cannot give either.
    """
    maxima = _input_maxima(model, calibration) if calibration else {}
    scaled = []
    for op in operations:
        if isinstance(op, InScheme) and _awaits_input_scale(op):
            largest = maxima.get(scale_set(model, op.target.module))
            if largest is not None:
                op = replace(op, input_scale=input_scale_for(largest, static_input_scheme(op), rule.margin))
            elif not _keeps_input_scale(op):
                raise _no_input_scale(op.target.module, calibration)
        scaled.append(op)
    return scaled


def _input_maxima(model: Model, calibration: Calibration) -> Mapping[str, float]:
    """Returns the largest magnitude among the inputs of each set of layers that share an input scale."""
    maxima: dict[str, float] = defaultdict(float)
    for module, largest in calibration.amax.items():
        key = scale_set(model, module)
        maxima[key] = max(maxima[key], largest)
    return maxima


def _awaits_input_scale(op: InScheme) -> bool:
    extra = input_scale_of(op.target)
    return extra is not None and extra.content is None


def _keeps_input_scale(op: InScheme) -> bool:
    """Whether the source has an input scale for the same format, which is then carried over."""
    weight = weights_in(op.source)[0]
    return input_scale_of(weight) is not None and weight.format == op.scheme.element


def static_input_scheme(op: InScheme) -> Scheme:
    """Returns the scheme to which an operation's stored input scale belongs."""
    return usual_input_scheme(op.target._replace(activations="static")) or op.scheme


def input_scale_for(largest_input: float, scheme: Scheme, margin: int) -> float:
    """Returns the scale under which the largest input, times 2^margin, is the largest that a scheme holds."""
    reach = scheme.element.largest
    if scheme.global_scale and scheme.scale_format:
        reach *= scheme.scale_format.largest
    scale: float = largest_input * 2**margin / reach
    return max(scale, ZERO_BLOCK_SCALE)


def _no_input_scale(module: str, calibration: Calibration | None) -> InputError:
    if calibration:
        lack = f"{calibration.label} has no inputs of {module}. Leave it out with --skip, or run"
    else:
        lack = "there is no --calibration. Run"
    return InputError(f"Static activations need input scales, and {lack} `qconvert calibrate` on this model.")
