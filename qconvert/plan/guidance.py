"""What tasks learn from outside their own weight: column importance for a search, and static input scales."""

from collections import defaultdict
from collections.abc import Sequence

from qconvert.checkpoint.calibration import Calibration
from qconvert.errors import InputError
from qconvert.layouts.weight import Extra, Weight, geometry_of, weights_in
from qconvert.models.fusion import scale_set
from qconvert.plan.plan import Guide, Task
from qconvert.plan.source import Opened
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE, ScaleRule


def input_scale_of(weight: Weight) -> Extra | None:
    return next((extra for extra in weight.extras if extra.kind.startswith("input_scale")), None)


def has_input_scale(weight: Weight) -> bool:
    return input_scale_of(weight) is not None


def guided(
    tasks: Sequence[Task], source: Opened, rule: ScaleRule, calibration: Calibration | None
) -> tuple[list[Task], list[str]]:
    """The tasks with their guides and input scales, and notes for the user."""
    result = _with_input_scales(tasks, rule, calibration)
    if rule.name == "search" and calibration:
        result = [_measured(task, calibration) if task.scale_set else task for task in result]
    return result, []


def _measured(task: Task, calibration: Calibration) -> Task:
    squares = calibration.squares.get(task.target.module)
    if squares is not None and len(squares) != 4 * geometry_of(task.source)[2]:
        raise InputError(f"{calibration.label} does not fit {task.target.name}: it was made for another model.")
    return task if squares is None else task._replace(guide=Guide(squares))


def _with_input_scales(tasks: Sequence[Task], rule: ScaleRule, calibration: Calibration | None) -> list[Task]:
    maxima: dict[str, float] = defaultdict(float)
    for module, amax in calibration.amax.items() if calibration else ():
        maxima[scale_set(module)] = max(maxima[scale_set(module)], amax)
    result = []
    for task in tasks:
        extra, scheme = input_scale_of(task.target), task.scheme
        if extra and scheme and extra.content is None:
            held = weights_in(task.source)[0]
            if (key := scale_set(task.target.module)) in maxima:
                reach = scheme.element.largest * (
                    scheme.scale_format.largest if scheme.global_scale and scheme.scale_format else 1
                )
                task = task._replace(input_scale=max(maxima[key] * 2**rule.margin / reach, ZERO_BLOCK_SCALE))
            elif not (has_input_scale(held) and held.format == scheme.element):
                lack = (
                    f"{calibration.label} has no inputs of {task.target.module}"
                    if calibration
                    else "there is no --calibration"
                )
                raise InputError(
                    f"Static activations need input scales, and {lack}. Run `qconvert calibrate` on this model."
                )
        result.append(task)
    return result
