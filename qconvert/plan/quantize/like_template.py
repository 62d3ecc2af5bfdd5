"""Planning a copy of another checkpoint's form: its schemes, skips, tensor names and config."""

from dataclasses import replace

from qconvert.checkpoint.side_files import QUANTIZATION_FILES, REPORT_FILE
from qconvert.errors import InputError
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import (
    ENCODING_KEYS,
    QUANTIZATION_KEYS,
    SKIP_LISTS,
    quantization_of,
    without_quantization,
)
from qconvert.layouts.common.interfaces import Catalog, Description
from qconvert.layouts.registry import describes_encoding
from qconvert.layouts.stamp import KEY, Stamp
from qconvert.models.roles import LINEAR_TO_LOADERS
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.expert_views import Matcher
from qconvert.plan.files.assemble import assemble
from qconvert.plan.operation_choice import convert, dropped_note, keep
from qconvert.plan.operations import Dequantize, Operation, Repack
from qconvert.plan.quantize.kv_cache import measured_cache_scale
from qconvert.plan.quantize.planner import finish
from qconvert.plan.reading_back import judged
from qconvert.plan.records import Plan, UnshardedPlan
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import F32
from qconvert.weights.weight import INPUT_SCALES, Extra, View, Weight, dense, geometry_of, weights_in


def plan_like(source: StoredModel, template: StoredModel, request: Request) -> Plan:
    plan = judged(source, unsharded_like(source, template, request), request.tensor_parallel)
    return assemble(source, finish(source, request, plan), request.max_shard_size)


def unsharded_like(source: StoredModel, template: StoredModel, request: Request) -> UnshardedPlan:
    """A source that is its own template is only resharded."""
    label, reading = template.checkpoint.label, template.reading
    if reading.reader is None or not template.is_quantized:
        raise InputError(f"--like {label}: it holds no quantized weight.")
    matcher = Matcher(source.reading.weights, source.model, template.model)
    operations, lacking = [], []
    for weight in reading.weights.values():
        target, view = matcher.match(weight)
        if view is not None:
            op = _quantized(source, view, target, template, request) if target.scheme else _dense(source, view, target)
            operations.append(replace(op, reason="as in the source") if template is source else op)
        elif weight.scheme:
            own = source.checkpoint.label
            raise InputError(f"--like {label}: it quantizes {weight.name}, which {own} does not have.")
        else:
            lacking.append(weight.name)
    used = {member.name for op in operations for member in weights_in(op.source)}
    spare = [weight for name, weight in source.reading.weights.items() if name not in used]
    operations += [keep(source, weight, "not in --like") for weight in spare]
    notes = [] if template is source else dropped_note(source, Operations.of(operations))
    operations = _storing_once(operations)
    _carry_loose(operations, template, request)
    borrowed = len(borrowed_scales(template, request))
    if borrowed and template is not source:
        notes.append(f"{borrowed} activation or cache scales are copied from {label}; --calibration measures new ones.")
    if spare:
        notes.append(f"{len(spare)} tensors that {label} lacks stay unquantized, such as {spare[0].name}.")
    if lacking:
        notes.append(f"{len(lacking)} unquantized tensors of {label} are not in the source, such as {lacking[0]}.")
    skipped = [weight.module for weight in spare if source.model.role(weight.name) in LINEAR_TO_LOADERS]
    catalog, dtype = reading.reader.catalog, source.model_format().name
    config, description = _described(source, template, catalog, skipped)
    stamp = Stamp(dtype, stacked_experts=reading.stamp.stacked_experts, cache_scales=bool(reading.loose))
    return UnshardedPlan(
        reading.layout,
        Operations.of(operations),
        stamp,
        notes,
        config,
        lambda _: description,
        catalog.hints,
        description,
    )


def _quantized(source: StoredModel, view: View, target: Weight, template: StoredModel, request: Request) -> Operation:
    assert target.scheme
    scheme, scale_format, subject = target.scheme, target.scale_format, f"--like {template.checkpoint.label}"
    if geometry_of(view) != target.geometry:
        raise InputError(
            f"{subject}: {target.name} is {list(target.shape)} there, and has another shape in the source."
        )
    moves = view == target and not request.fresh  # whatever its form
    by_column = scheme.block[0] is None and scheme.block[1] is not None
    narrow_global = target.global_scale is not None and target.global_scale.tensor.dtype != "F32"
    if not moves and (scale_format is None or by_column or narrow_global or target.inherits or not target.is_regular):
        raise InputError(f"{subject}: {target.name} has scales that qconvert reads but does not choose.")
    extras = tuple(_filled(extra, template, request) for extra in target.extras)
    if moves:
        return Repack(
            view, target._replace(extras=extras), "as in --like", scheme=scheme, scale_format=scale_format or F32
        )
    assert scale_format
    return convert(source, view, target._replace(extras=extras), "as in --like", scheme, scale_format, request.rule)


def borrowed_scales(template: StoredModel, request: Request) -> list[str]:
    """The names of the template's activation and cache scales that this run does not measure, and so would copy."""
    extras = [extra for weight in template.reading.weights.quantized for extra in weight.extras]
    extras += [Extra(tensor, "other") for tensor in template.reading.loose]
    return [extra.tensor.name for extra in extras if _is_borrowed(extra, request)]


def _is_borrowed(extra: Extra, request: Request) -> bool:
    if extra.kind in INPUT_SCALES:
        return request.calibration is None and not request.method.gives_input_scales
    is_scale = extra.kind == "other" and extra.tensor.name.endswith("scale")
    return is_scale and measured_cache_scale(extra.tensor, request) is None


def _filled(extra: Extra, template: StoredModel, request: Request) -> Extra:
    """With its content, measured or else the template's. An input scale that is measured gets its content later."""
    if extra.content is not None or (extra.kind in INPUT_SCALES and not _is_borrowed(extra, request)):
        return extra
    measured = measured_cache_scale(extra.tensor, request)
    return extra._replace(content=measured or template.checkpoint.read(extra.tensor.name))


def _dense(source: StoredModel, view: View, target: Weight) -> Operation:
    reason = "unquantized in --like"
    if isinstance(view, Weight):
        return keep(source, view, reason)
    first = weights_in(view)[0]
    if geometry_of(view) != target.geometry:
        raise InputError(f"--like: {target.name} is {list(target.shape)} there, and has another shape in the source.")
    tensor = Tensor(target.name, str(source.model_format(first).dtype), target.shape)
    return Dequantize(view, dense(tensor, target.transposed), reason, first.scheme)


def _storing_once(operations: list[Operation]) -> list[Operation]:
    """Of the pieces that share a scale, the first stores it."""
    result, stored = [], set()
    for op in operations:
        target = op.target
        if target.inherits and target.overall_scale in stored:
            bare = target._replace(global_scale=None) if target.global_scale else target._replace(scale=None)
            op = replace(op, target=bare)
        elif target.inherits:
            stored.add(target.overall_scale)
        result.append(op)
    return result


def _carry_loose(operations: list[Operation], template: StoredModel, request: Request) -> None:
    """The template's cache scales ride along with the first quantized weight."""
    loose = tuple(_filled(Extra(tensor, "other"), template, request) for tensor in template.reading.loose)
    place, op = next((place, op) for place, op in enumerate(operations) if op.target.scheme)
    operations[place] = replace(op, target=op.target._replace(extras=op.target.extras + loose))


def _described(
    source: StoredModel, template: StoredModel, catalog: Catalog, skipped: list[str]
) -> tuple[Json, Description]:
    """The output's config and description: the template's own words, with the source's further dense layers."""
    theirs = {key: catalog.config[key] for key in ENCODING_KEYS if key in catalog.config}
    if catalog.quantization and not quantization_of(theirs):
        theirs["quantization_config"] = catalog.quantization
    names = (name for name in QUANTIZATION_FILES if name.endswith(".json") and name != REPORT_FILE)
    shapes = template.model.shapes
    return without_quantization(source.checkpoint.config) | _skipping(theirs, skipped), Description(
        # A vendor's config can be megabytes, too much to repeat in every shard of a folder.
        _skipping(catalog.quantization, skipped) if source.checkpoint.is_file else None,
        {name: _skipping(document, skipped) for name in names if (document := catalog.document(name))},
        {key: text for key, text in catalog.metadata.items() if describes_encoding(key, text, shapes) and key != KEY},
    )


def _skipping(section: Json, modules: list[str]) -> Json:
    """With these modules added to each of its lists of dense layers."""
    changed = dict(section)
    for key, value in section.items():
        if key in SKIP_LISTS and isinstance(value, list):
            changed[key] = value + modules
        elif key in QUANTIZATION_KEYS and isinstance(value, dict):
            changed[key] = _skipping(value, modules)
    return changed
