"""Planning a copy of another checkpoint's form: its schemes, skips, tensor names and config."""

from collections.abc import Sequence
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
from qconvert.layouts.common.reader_and_writer import Catalog, Description
from qconvert.layouts.registry import describes_encoding
from qconvert.layouts.stamp import KEY, Stamp
from qconvert.models.roles import LINEAR_TO_LOADERS
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.expert_views import Matcher
from qconvert.plan.files.assemble import assemble
from qconvert.plan.operation_choice import convert, dropped_note, keep
from qconvert.plan.operations import Dequantize, Operation, Repack
from qconvert.plan.planned_output import Plan, UnshardedPlan
from qconvert.plan.quantize.kv_cache import measured_cache_scale
from qconvert.plan.quantize.planner import finish
from qconvert.plan.reading_back import judged
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import F32
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import INPUT_SCALES, Extra, View, Weight, dense, geometry_of, weights_in

_AS_IN_TEMPLATE = "as in --like"
_DENSE_IN_TEMPLATE = "unquantized in --like"


def plan_like(source: StoredModel, template: StoredModel, request: Request) -> Plan:
    """Returns the plan that gives the source's values the template's form."""
    plan = judged(source, unsharded_like(source, template, request), request.tensor_parallel)
    return assemble(source, finish(source, request, plan), request.max_shard_size)


def unsharded_like(source: StoredModel, template: StoredModel, request: Request) -> UnshardedPlan:
    """Returns that plan before it has shards or verdicts. A source that is its own template is only resharded."""
    reading = template.reading
    if reading.reader is None or not template.is_quantized:
        raise InputError(f"--like {template.checkpoint.label}: it holds no quantized weight.")
    operations, lacking = _matched_operations(source, template, request)
    spare = _unused_weights(source, operations)
    operations += [keep(source, weight, "not in --like") for weight in spare]
    notes = [] if template is source else dropped_note(source, Operations.of(operations))
    operations = _storing_shared_scales_once(operations)
    _add_cache_scales(operations, template, request)
    if template is not source:
        notes += _borrowing_notes(template, request)
    notes += _difference_notes(template.checkpoint.label, spare, lacking)

    catalog = reading.reader.catalog
    skipped = [weight.module for weight in spare if source.model.role(weight.name) in LINEAR_TO_LOADERS]
    config = _config(source, catalog, skipped)
    description = _description(source, template, catalog, skipped)
    dtype = source.model_format().name
    return UnshardedPlan(
        layout=reading.layout,
        operations=Operations.of(operations),
        stamp=Stamp(dtype, stacked_experts=reading.stamp.stacked_experts, cache_scales=bool(reading.loose)),
        notes=notes,
        config=config,
        describe=lambda _: description,
        hints=catalog.hints,
        whole=description,
    )


def _matched_operations(
    source: StoredModel, template: StoredModel, request: Request
) -> tuple[list[Operation], list[str]]:
    """Returns an operation for each weight of the template, and the names of the dense ones that the source lacks."""
    matcher = Matcher(source.reading.weights, source.model, template.model)
    operations = []
    lacking = []
    for weight in template.reading.weights.values():
        target, view = matcher.match(weight)
        if view is None:
            if weight.scheme:
                raise InputError(
                    f"--like {template.checkpoint.label}: it quantizes {weight.name}, "
                    f"which {source.checkpoint.label} does not have."
                )
            lacking.append(weight.name)
            continue
        op = _quantized(source, view, target, template, request) if target.scheme else _dense(source, view, target)
        if template is source:
            op = replace(op, reason="as in the source")
        operations.append(op)
    return operations, lacking


def _unused_weights(source: StoredModel, operations: Sequence[Operation]) -> list[Weight]:
    """Returns the weights of the source that none of these operations reads."""
    used: set[str] = set()
    for op in operations:
        used.update(weight.name for weight in weights_in(op.source))
    return [weight for name, weight in source.reading.weights.items() if name not in used]


def _borrowing_notes(template: StoredModel, request: Request) -> list[str]:
    count = len(borrowed_scales(template, request))
    if not count:
        return []
    label = template.checkpoint.label
    return [f"{count} activation or cache scales are copied from {label}; --calibration measures new ones."]


def _difference_notes(label: str, spare: Sequence[Weight], lacking: Sequence[str]) -> list[str]:
    notes = []
    if spare:
        notes.append(f"{len(spare)} tensors that {label} lacks stay unquantized, such as {spare[0].name}.")
    if lacking:
        notes.append(f"{len(lacking)} unquantized tensors of {label} are not in the source, such as {lacking[0]}.")
    return notes


def _quantized(source: StoredModel, view: View, target: Weight, template: StoredModel, request: Request) -> Operation:
    """Returns the operation that stores a view of the source as the template stores `target`."""
    scheme = target.scheme
    assert scheme
    subject = f"--like {template.checkpoint.label}: {target.name}"
    if geometry_of(view) != target.geometry:
        raise InputError(f"{subject} is {list(target.shape)} there, and has another shape in the source.")
    only_moves = view == target and not request.fresh  # which is possible whatever its form
    if not only_moves and not _has_choosable_scales(target, scheme):
        raise InputError(f"{subject} has scales that qconvert reads but does not choose.")
    scale_format = target.scale_format or F32
    target = target._replace(extras=tuple(_filled(extra, template, request) for extra in target.extras))
    if only_moves:
        return Repack(view, target, _AS_IN_TEMPLATE, scheme=scheme, scale_format=scale_format)
    return convert(source, view, target, _AS_IN_TEMPLATE, scheme, scale_format, request.rule)


def _has_choosable_scales(weight: Weight, scheme: Scheme) -> bool:
    """Whether our kernels can make scales of the form that this weight has."""
    height, width = scheme.block
    is_by_column = height is None and width is not None
    has_narrow_global_scale = weight.global_scale is not None and weight.global_scale.tensor.dtype != "F32"
    if weight.scale_format is None or is_by_column or has_narrow_global_scale:
        return False
    return weight.is_regular and not weight.inherits


def borrowed_scales(template: StoredModel, request: Request) -> list[str]:
    """Returns the names of the template's activation and cache scales that this run does not measure, and so copies."""
    extras: list[Extra] = []
    for weight in template.reading.weights.quantized:
        extras += weight.extras
    extras += [Extra(tensor, "other") for tensor in template.reading.loose]
    return [extra.tensor.name for extra in extras if _is_borrowed(extra, request)]


def _is_borrowed(extra: Extra, request: Request) -> bool:
    if extra.kind in INPUT_SCALES:
        return request.calibration is None and not request.method.gives_input_scales
    is_scale = extra.kind == "other" and extra.tensor.name.endswith("scale")
    return is_scale and measured_cache_scale(extra.tensor, request) is None


def _filled(extra: Extra, template: StoredModel, request: Request) -> Extra:
    """Returns a companion tensor with its content, which is measured or else the template's."""
    if extra.content is not None:
        return extra
    if extra.kind in INPUT_SCALES and not _is_borrowed(extra, request):
        return extra  # it gets its measured content later
    content = measured_cache_scale(extra.tensor, request) or template.checkpoint.read(extra.tensor.name)
    return extra._replace(content=content)


def _dense(source: StoredModel, view: View, target: Weight) -> Operation:
    """Returns the operation for a weight that the template leaves unquantized."""
    if isinstance(view, Weight):
        return keep(source, view, _DENSE_IN_TEMPLATE)
    if geometry_of(view) != target.geometry:
        raise InputError(f"--like: {target.name} is {list(target.shape)} there, and has another shape in the source.")
    first = weights_in(view)[0]
    tensor = Tensor(target.name, str(source.model_format(first).dtype), target.shape)
    return Dequantize(view, dense(tensor, target.transposed), _DENSE_IN_TEMPLATE, first.scheme)


def _storing_shared_scales_once(operations: Sequence[Operation]) -> list[Operation]:
    """Returns the operations such that, of the pieces of a table that share a scale, only the first stores it."""
    revised = []
    stored_scales = set()
    for op in operations:
        target = op.target
        if target.inherits and target.overall_scale in stored_scales:
            unscaled = target._replace(global_scale=None) if target.global_scale else target._replace(scale=None)
            op = replace(op, target=unscaled)
        elif target.inherits:
            stored_scales.add(target.overall_scale)
        revised.append(op)
    return revised


def _add_cache_scales(operations: list[Operation], template: StoredModel, request: Request) -> None:
    """Has the first quantized weight's operation also write the template's scales that belong to no weight."""
    scales = tuple(_filled(Extra(tensor, "other"), template, request) for tensor in template.reading.loose)
    place = next(place for place, op in enumerate(operations) if op.target.scheme)
    target = operations[place].target
    operations[place] = replace(operations[place], target=target._replace(extras=target.extras + scales))


def _config(source: StoredModel, catalog: Catalog, skipped: list[str]) -> Json:
    """Returns the source's config with the template's words on quantization, and these further dense layers."""
    encoding = {key: catalog.config[key] for key in ENCODING_KEYS if key in catalog.config}
    if catalog.quantization and not quantization_of(encoding):
        encoding["quantization_config"] = catalog.quantization
    return without_quantization(source.checkpoint.config) | _skipping(encoding, skipped)


def _description(source: StoredModel, template: StoredModel, catalog: Catalog, skipped: list[str]) -> Description:
    """Returns the template's side files and header metadata on quantization, with these further dense layers."""
    # A vendor's config can be megabytes, too much to repeat in every shard of a folder.
    quantization = _skipping(catalog.quantization, skipped) if source.checkpoint.is_file else None
    documents = {}
    for name in QUANTIZATION_FILES:
        document = catalog.document(name) if name.endswith(".json") and name != REPORT_FILE else None
        if document:
            documents[name] = _skipping(document, skipped)
    metadata = {}
    for key, text in catalog.metadata.items():
        if key != KEY and describes_encoding(key, text, template.model.shapes):
            metadata[key] = text
    return Description(quantization, documents, metadata)


def _skipping(section: Json, modules: list[str]) -> Json:
    """Returns a config's section with these modules added to each of its lists of dense layers."""
    changed = dict(section)
    for key, value in section.items():
        if key in SKIP_LISTS and isinstance(value, list):
            changed[key] = value + modules
        elif key in QUANTIZATION_KEYS and isinstance(value, dict):
            changed[key] = _skipping(value, modules)
    return changed
