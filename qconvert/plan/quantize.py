"""Planning a quantization: the choice of layout, and what holds in any of them."""

from collections.abc import Sequence
from dataclasses import replace

from qconvert.checkpoint.checkpoint import SHARD_NUMBER
from qconvert.errors import InputError
from qconvert.layouts.registry import DENSE, WRITERS
from qconvert.layouts.weight import Weight
from qconvert.plan.assemble import assemble
from qconvert.plan.drafting import Drafter, layers_of
from qconvert.plan.guidance import guided
from qconvert.plan.plan import Draft, Plan
from qconvert.plan.request import Request
from qconvert.plan.source import Opened
from qconvert.schemes.scaling import scaling
from qconvert.targets import verdicts

DEFAULT_ENGINES = ("transformers", "vllm")
DEFAULT_LAYOUTS = ("compressed-tensors", "fp8")


def plan_quantize(source: Opened, request: Request) -> Plan:
    if request.layout not in (None, DENSE, *WRITERS):
        raise InputError(f"There is no layout {request.layout!r}. Choose from {', '.join((*WRITERS, DENSE))}.")
    drafter = _best_drafter(source, request)
    draft = drafter.draft()
    same_form = draft.layout == source.reading.layout and not (request.max_shard_size or request.activations)
    if same_form and all(task.action in ("copy", "repack") for task in draft.tasks):
        raise InputError(
            f"{source.checkpoint.label} is in that scheme and layout already. Name another --scheme or --layout."
        )
    return finish(source, request, draft, drafter.targets)


def _best_drafter(source: Opened, request: Request) -> Drafter:
    """For the first layout that most of the wanted engines load. A lone shard gets that of a whole model."""
    engines, layers = set(request.targets or DEFAULT_ENGINES), list(layers_of(source, request.layout))
    scores: dict[Drafter, int] = {}
    refusals = []
    for layout in [request.layout] if request.layout else WRITERS if request.targets else DEFAULT_LAYOUTS:
        try:
            drafter = Drafter(source, request, layout, layers)
        except InputError as error:
            refusals.append(error)
            continue
        found = verdicts(layout, drafter.targets, source.model, request.tensor_parallel)
        scores[drafter] = sum(verdict.engine in engines and bool(verdict.loads) for verdict in found)
        if scores[drafter] == len(engines):
            break
    if not scores:
        raise refusals[0]
    return max(scores, key=scores.__getitem__)


def finish(source: Opened, request: Request, draft: Draft, targets: Sequence[Weight]) -> Plan:
    """`targets` has at least one of each kind of weight in the draft."""
    found = verdicts(draft.layout, targets, source.model, request.tensor_parallel, one_file=source.checkpoint.is_file)
    for verdict in found:
        if verdict.engine in request.targets and not verdict.loads:
            raise InputError(f"--target {verdict.engine} is not met by the {draft.layout} layout. {verdict.reason}")
    for scheme, scale_format in {(task.scheme, task.scale_format) for task in draft.tasks if task.scale_set}:
        assert scheme and scale_format
        scaling(scheme, scale_format, request.rule)  # refuses a rule that the scheme cannot follow
    tasks, notes = guided(draft.tasks, source, request.rule, request.calibration)
    # Codes that are only moved have the error of the rule that chose them, and `verify` sets its limit by the stamp.
    moved, earlier = any(task.scale_format and not task.scale_set for task in tasks), source.reading.stamp
    name, margin = (earlier.scale_rule, earlier.margin) if moved else (request.rule.name, request.rule.margin)
    stamp = replace(draft.stamp, scale_rule=name, margin=margin)
    notes = [*draft.notes, *notes, *source.model.notes]
    lone_shard = source.checkpoint.is_file and SHARD_NUMBER.search(source.checkpoint.shards[0].file)
    if lone_shard and any(task.scale_set and task.scheme and task.scheme.shares_scale for task in tasks):
        notes.append("This is one shard. Fused layers in other shards will not share its scales: convert the folder.")
    return assemble(
        source, replace(draft, tasks=tasks, stamp=stamp, notes=notes), request.rule, found, request.max_shard_size
    )
