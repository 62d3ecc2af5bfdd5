"""What tasks learn from outside their own weight: column importance for a search, and static input scales."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from qconvert.checkpoint.calibration import Calibration
from qconvert.errors import InputError
from qconvert.layouts.weight import INPUT_SCALES, Extra, View, Weight, geometry_of, weights_in
from qconvert.models.importance import wiring
from qconvert.models.model import Model
from qconvert.models.roles import BY_DEFAULT
from qconvert.plan.plan import Guide, Task
from qconvert.plan.source import Opened
from qconvert.schemes.formats import DENSE
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE, ScaleRule


def input_scale_of(weight: Weight) -> Extra | None:
    return next((extra for extra in weight.extras if extra.kind in INPUT_SCALES), None)


def guided(
    tasks: Sequence[Task], source: Opened, rule: ScaleRule, calibration: Calibration | None
) -> tuple[list[Task], list[str]]:
    """The tasks with their guides and input scales, and notes for the user."""
    if calibration:
        _check_fit(tasks, calibration)
    result, notes = _with_input_scales(tasks, source.model, rule, calibration), []
    if rule.name == "search":
        guides = guides_for(result, source, calibration)
        result = [
            task._replace(guide=guide) if _searches(task) else task for task, guide in zip(result, guides, strict=True)
        ]
        notes = _search_notes(result)
    if calibration and not any(task.guide or task.input_scale for task in result):
        notes.append("--calibration had no effect: it serves --scale-rule search and --activations static.")
    return result, notes


def guides_for(tasks: Sequence[Task], source: Opened, calibration: Calibration | None) -> list[Guide | None]:
    """For each task that chooses scales: what was measured, or else what the checkpoint tells, if anything."""
    views = {task.target.module: task.source for task in tasks}
    squares = calibration.squares if calibration else {}

    def guide(task: Task) -> Guide | None:
        measured = squares.get(task.target.module)
        return Guide(measured) if measured else _inferred(task, source, views)

    return [guide(task) if task.scale_set else None for task in tasks]


def _searches(task: Task) -> bool:
    return bool(task.scale_set and task.scheme and task.scheme.block[0])


def _inferred(task: Task, source: Opened, views: Mapping[str, View]) -> Guide | None:
    model = source.model
    found = wiring(model, task.target.module)
    # A tower's or a draft layer's blocks may have the language model's names and other norms.
    if found is None or model.role(weights_in(task.source)[0].name) not in BY_DEFAULT:
        return None
    gain, columns = source.reading.weights.get(found.norm), geometry_of(task.source)[2]
    if gain is None or gain.scheme or gain.format not in DENSE.values() or len(gain.shape) != 1 or not gain.parameters:
        return None
    if not found.feeders:
        return Guide(gain=gain, gain_offset=found.gain_offset) if gain.shape == (columns,) else None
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
    return Guide(None, gain, found.gain_offset, feeders, head_size)


def _search_notes(tasks: Sequence[Task]) -> list[str]:
    ways = Counter(
        "equally" if task.guide is None else "by the calibration" if task.guide.squares else "by the checkpoint's norms"
        for task in tasks
        if _searches(task)
    )
    counts = ", ".join(f"{way} in {count} layers" for way, count in ways.most_common())
    notes = [f"The search weighed columns {counts}."] if ways else []
    idle = {task.scheme.name for task in tasks if task.scale_set and task.scheme and not _searches(task)}
    return notes + [
        f"{name} has one scale a tensor, so there is nothing to search: it is as max." for name in sorted(idle)
    ]


def _check_fit(tasks: Sequence[Task], calibration: Calibration) -> None:
    known = [task for task in tasks if task.target.module in calibration.squares]
    for task in known:
        if len(calibration.squares[task.target.module]) != 4 * geometry_of(task.source)[2] and task.scale_set:
            raise InputError(
                f"{calibration.label} does not fit {task.target.name}: it was made for another model. "
                "Run `qconvert calibrate` on this one."
            )
    if not known:
        raise InputError(f"{calibration.label} has none of this model's layers. Run `qconvert calibrate` on it.")


def _with_input_scales(
    tasks: Sequence[Task], model: Model, rule: ScaleRule, calibration: Calibration | None
) -> list[Task]:
    maxima: dict[str, float] = defaultdict(float)
    for module, amax in calibration.amax.items() if calibration else ():
        maxima[model.scale_set(module)] = max(maxima[model.scale_set(module)], amax)
    result = []
    for task in tasks:
        extra, scheme = input_scale_of(task.target), task.scheme
        if extra and scheme and extra.content is None:
            held = weights_in(task.source)[0]
            if (key := model.scale_set(task.target.module)) in maxima:
                inner = scheme.scale_format.largest if scheme.global_scale and scheme.scale_format else 1
                reach = scheme.element.largest * inner
                task = task._replace(input_scale=max(maxima[key] * 2**rule.margin / reach, ZERO_BLOCK_SCALE))
            elif not (input_scale_of(held) and held.format == scheme.element):
                lack = (
                    f"{calibration.label} has no inputs of {task.target.module}. Keep it dense with --skip, or run"
                    if calibration
                    else "there is no --calibration. Run"
                )
                raise InputError(
                    f"Static activations need input scales, and {lack} `qconvert calibrate` on this model."
                )
        result.append(task)
    return result
