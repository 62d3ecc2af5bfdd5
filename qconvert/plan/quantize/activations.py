"""What operations need to know of a layer's inputs: column importance for a search, and static input scales."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

from qconvert.engines import fused_sets
from qconvert.errors import InputError
from qconvert.inputs.calibration_file import Calibration
from qconvert.models.model import Model
from qconvert.models.roles import BY_DEFAULT, Role
from qconvert.models.wiring import final_norm, wiring
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operations import Importance, InScheme, Operation, Quantize
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import DENSE
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE, ScaleRule
from qconvert.weights.weight import View, geometry_of, input_scale_of, weights_in


def with_activations(operations: Operations, source: StoredModel, request: Request) -> tuple[Operations, list[str]]:
    """The operations with their input scales and importance, and notes for the user."""
    rule, calibration = request.rule, request.calibration
    if request.method.gives_input_scales:  # the search still serves the layers that its run never reaches
        return Operations.of(_with_importance(list(operations), source, request)), []
    if not calibration and rule.name != "search":  # nothing tells one expert from another
        with_input_scales(operations.kinds, source.model, rule, None)  # refuses static inputs that have no scale
        return operations, []
    result = _with_importance(list(operations), source, request)
    result = with_input_scales(result, source.model, rule, calibration)
    notes = _search_notes(result) if rule.name == "search" else []
    if (
        calibration
        and not request.kv_cache
        and not any((_searches(op) and op.importance) or (isinstance(op, InScheme) and op.input_scale) for op in result)
    ):
        notes.append("--calibration had no effect: it serves --scale-rule search, --activations static and --kv-cache.")
    return Operations.of(result), notes


def _with_importance(operations: list[Operation], source: StoredModel, request: Request) -> list[Operation]:
    if request.calibration:
        _check_fit(operations, request.calibration)
    if request.rule.name != "search":
        return operations
    pairs = zip(operations, importance_of(operations, source, request.calibration), strict=True)
    return [replace(op, importance=importance) if _searches(op) else op for op, importance in pairs]


def importance_of(
    operations: Sequence[Operation], source: StoredModel, calibration: Calibration | None
) -> list[Importance | None]:
    """For each operation that chooses scales: what was measured, or else what the checkpoint tells, if anything."""
    views = {op.target.module: op.source for op in operations}
    squares = calibration.squares if calibration else {}

    def importance(op: Operation) -> Importance | None:
        measured = squares.get(op.target.module)
        return Importance(measured) if measured else _inferred(op, source, views)

    return [importance(op) if isinstance(op, Quantize) else None for op in operations]


def _searches(op: Operation) -> TypeGuard[Quantize]:
    return isinstance(op, Quantize) and op.rule.name == "search" and op.scheme.block[0] is not None


def _inferred(op: Operation, source: StoredModel, views: Mapping[str, View]) -> Importance | None:
    model = source.model
    role = model.role(weights_in(op.source)[0].name)
    if op.target.parameters and ((role is Role.EMBEDDING and model.is_tied) or (role is Role.HEAD and op.is_affine)):
        norm, offset = final_norm(model)
        gain = source.reading.weights.get(norm)
        fits = gain and not gain.scheme and gain.format in DENSE.values() and gain.shape == geometry_of(op.source)[2:]
        return Importance(gain=gain if fits else None, gain_offset=offset, own_columns=True)
    found = wiring(model, op.target.module)
    # A tower's or a draft layer's blocks may have the language model's names and other norms.
    if found is None or role not in BY_DEFAULT:
        return None
    gain, columns = source.reading.weights.get(found.norm), geometry_of(op.source)[2]
    if gain is None or gain.scheme or gain.format not in DENSE.values() or len(gain.shape) != 1 or not gain.parameters:
        return None
    if not found.feeders:
        return Importance(gain=gain, gain_offset=found.gain_offset) if gain.shape == (columns,) else None
    if not all(module in views for module in found.feeders):
        return None
    feeders = tuple(views[module] for module in found.feeders)
    rows, head_size = geometry_of(feeders[0])[1], 0
    if not (rows and columns) or any(geometry_of(feeder) != (1, rows, *gain.shape) for feeder in feeders):
        return None
    if rows != columns:  # grouped-query attention: each value head serves several query heads in a row
        heads, groups = model.count("num_attention_heads"), model.count("num_key_value_heads")
        head_size = columns // heads if heads and groups and not heads % groups else 0
        fits = (rows, columns) == (head_size * (groups or 0), head_size * (heads or 0))
        if not (fits and found.feeders[0].endswith(".v_proj")):
            return None
    return Importance(None, gain, found.gain_offset, feeders, head_size)


def _search_notes(operations: Sequence[Operation]) -> list[str]:
    ways = Counter(
        "equally"
        if op.importance is None
        else "by the calibration"
        if op.importance.squares
        else "by the checkpoint's norms"
        for op in operations
        if _searches(op)
    )
    counts = ", ".join(f"{way} in {count} layers" for way, count in ways.most_common())
    notes = [f"The search weighed columns {counts}."] if ways else []
    idle = {op.scheme.name for op in operations if isinstance(op, Quantize) and not op.scheme.block[0]}
    return notes + [
        f"{name} has one scale a tensor, so there is nothing to search: it is as max." for name in sorted(idle)
    ]


def _check_fit(operations: Sequence[Operation], calibration: Calibration) -> None:
    known = [op for op in operations if op.target.module in calibration.squares]
    for op in known:
        if len(calibration.squares[op.target.module]) != 4 * geometry_of(op.source)[2] and isinstance(op, Quantize):
            raise InputError(
                f"{calibration.label} does not fit {op.target.name}: it was made for another model. "
                "Run `qconvert calibrate` on this one."
            )
    if not known:
        raise InputError(f"{calibration.label} has none of this model's layers. Run `qconvert calibrate` on it.")


def with_input_scales(
    operations: Sequence[Operation], model: Model, rule: ScaleRule, calibration: Calibration | None
) -> list[Operation]:
    maxima: dict[str, float] = defaultdict(float)
    for module, amax in calibration.amax.items() if calibration else ():
        maxima[fused_sets.scale_set(model, module)] = max(maxima[fused_sets.scale_set(model, module)], amax)
    result = []
    for op in operations:
        if isinstance(op, InScheme) and (extra := input_scale_of(op.target)) and extra.content is None:
            held, scheme = weights_in(op.source)[0], op.scheme
            if (key := fused_sets.scale_set(model, op.target.module)) in maxima:
                inner = scheme.scale_format.largest if scheme.global_scale and scheme.scale_format else 1
                reach = scheme.element.largest * inner
                op = replace(op, input_scale=max(maxima[key] * 2**rule.margin / reach, ZERO_BLOCK_SCALE))
            elif not (input_scale_of(held) and held.format == scheme.element):
                lack = (
                    f"{calibration.label} has no inputs of {op.target.module}. Leave it out with --skip, or run"
                    if calibration
                    else "there is no --calibration. Run"
                )
                raise InputError(
                    f"Static activations need input scales, and {lack} `qconvert calibrate` on this model."
                )
        result.append(op)
    return result
