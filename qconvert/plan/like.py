"""Planning a copy of another checkpoint's form: its schemes, skips, tensor names and config."""

from qconvert.checkpoint.header import Tensor
from qconvert.errors import InputError
from qconvert.layouts.stamp import Stamp
from qconvert.layouts.weight import View, Weight, dense, geometry_of, weights_in
from qconvert.models.roles import LINEAR_TO_LOADERS
from qconvert.plan.experts import Matcher
from qconvert.plan.plan import Draft, Plan, Task
from qconvert.plan.quantize import finish
from qconvert.plan.request import Request
from qconvert.plan.source import Opened
from qconvert.plan.tasks import convert, keep


def plan_like(source: Opened, template: Opened, request: Request) -> Plan:
    label, wanted = template.checkpoint.label, template.reading.weights
    if not any(weight.scheme for weight in wanted.values()):
        raise InputError(f"--like {label}: it holds no quantized weight.")
    matcher = Matcher(source.reading.weights, source.model, template.model)
    tasks, used, borrowed, lacking = [], set(), len(template.reading.loose), []
    for weight in wanted.values():
        target, view = matcher.match(weight)
        if view is None and weight.scheme:
            raise InputError(
                f"--like {label}: it quantizes {weight.name}, which {source.checkpoint.label} does not have."
            )
        if view is None:
            lacking.append(weight.name)
            continue
        used |= {member.name for member in weights_in(view)}
        if target.scheme is None:
            tasks.append(_dense(source, view, target))
            continue
        if geometry_of(view) != target.geometry:
            raise InputError(
                f"--like {label}: {weight.name} is {list(weight.shape)} there, and has another shape in the source."
            )
        if not _choosable(target):
            raise InputError(f"--like {label}: {weight.name} has scales that qconvert reads but does not choose.")
        # What only calibration can give is borrowed, unless there is one.
        measured = ("input_scale", "input_scale_inverse") if request.calibration else ()
        extras = [
            extra
            if extra.content is not None or extra.kind in measured
            else extra._replace(content=template.checkpoint.read(extra.tensor.name))
            for extra in target.extras
        ]
        borrowed += sum(
            new is not old and new.kind != "constant" for new, old in zip(extras, target.extras, strict=True)
        )
        target = target._replace(extras=tuple(extras))
        assert target.scheme and target.scale_format
        tasks.append(convert(view, target, "as in --like", target.scheme, target.scale_format, request.fresh))
    spare = [weight for name, weight in source.reading.weights.items() if name not in used]
    tasks += [keep(weight, source.model_format(weight), "not in --like") for weight in spare]
    notes = []
    if borrowed and template is not source:
        notes.append(f"{borrowed} activation or cache scales are copied from {label}; --calibration measures new ones.")
    if spare:
        notes.append(f"{len(spare)} tensors that {label} lacks are kept dense, such as {spare[0].name}.")
    if lacking:
        notes.append(f"{len(lacking)} dense tensors of {label} are not in the source, such as {lacking[0]}.")
    layout = template.reading.layout
    skipped = [weight.module for weight in spare if source.model.role(weight.name) in LINEAR_TO_LOADERS]
    stamp = Stamp(
        source.model_format().name,
        stacked_experts=template.reading.stamp.stacked_experts,
        cache_scales=bool(template.reading.loose),
    )
    draft = Draft(layout, tasks, stamp, notes, template=template, also_skipped=skipped)
    return finish(source, request, draft, [task.target for task in tasks])


def _dense(source: Opened, view: View, target: Weight) -> Task:
    reason = "dense in --like"
    if isinstance(view, Weight):
        return keep(view, source.model_format(view), reason)
    first = weights_in(view)[0]
    if geometry_of(view) != target.geometry:
        raise InputError(f"--like: {target.name} is {list(target.shape)} there, and has another shape in the source.")
    tensor = Tensor(target.name, str(source.model_format(first).dtype), target.shape)
    return Task("decode", view, dense(tensor, target.transposed), reason, first.scheme)


def _choosable(target: Weight) -> bool:
    assert target.scheme
    by_column = target.scheme.block[0] is None and target.scheme.block[1] is not None
    narrow_global = target.global_scale is not None and target.global_scale.tensor.dtype != "F32"
    return target.is_regular and target.scale is not None and not (by_column or narrow_global)
