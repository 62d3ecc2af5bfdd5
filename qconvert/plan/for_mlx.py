"""Where a plan follows mlx-lm: which layers it quantizes, how it stacks experts, and what it calls each weight."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from qconvert.layouts.common.interfaces import FLOATS
from qconvert.layouts.mlx import NAME
from qconvert.models.mlx_names import Fate
from qconvert.models.model import Model
from qconvert.models.names import expert_in, experts_of
from qconvert.models.roles import Role
from qconvert.models.stacks import MLX_STACK, NUMBERED, Stacking, experts_in_stack
from qconvert.plan import expert_views
from qconvert.plan.quantize.decisions import Layer, Selection
from qconvert.plan.source import StoredModel
from qconvert.schemes.scheme import FP4_GROUP16, Scheme
from qconvert.weights.weight import View, Weight

USUAL_TABLES = ("embed_tokens", "lm_head")  # for an architecture that has not been run


def selecting(selection: Selection, model: Model, stored: Callable[[Scheme], Scheme]) -> Selection:
    """With embeddings and the head, without what mlx-lm cannot quantize, and with nothing fused but experts."""

    def revised(layer: Layer) -> Layer:
        name = layer.weight.name
        if layer.role is Role.STACKED_EXPERTS or experts_of(name):
            return layer
        found, layer = model.in_mlx(name), layer._replace(fused=layer.module)
        if model.mlx_quantizes(name) is False:
            return layer._replace(obstacle=layer.obstacle or "layer that mlx-lm does not quantize")
        is_table = layer.role in (Role.EMBEDDING, Role.HEAD) and (found or layer.module.endswith(USUAL_TABLES))
        if is_table and (layer.held or layer.weight.data.tensor.dtype in FLOATS):
            return layer._replace(obstacle=None, is_usual=True)
        return layer

    return replace(selection, layers=list(map(revised, selection.layers)), stored=stored)


def notes(selection: Selection, schemes: Collection[Scheme]) -> list[str]:
    found = ["MLX has no global scale for a linear layer, so its nvfp4 is fp4-group16."] * (FP4_GROUP16 in schemes)
    tied = [layer.weight.name for layer in selection.layers if layer.role is Role.TIED_HEAD]
    return found + [
        f"{name} is tied to the embedding, so mlx-lm does not read it, and it is left out." for name in tied
    ]


def stacks_for(source: StoredModel, weight: Weight) -> dict[str, View] | None:
    """The stacks that take this weight's place, which for experts apart is the first one's. None if it stays."""
    model, name = source.model, weight.name
    if len(weight.shape) == 3 and MLX_STACK.fullmatch(name):
        return {name: weight}
    is_stack, expert = model.role(name) is Role.STACKED_EXPERTS, expert_in(name) if experts_of(name) else None
    if not (model.mlx and model.mlx.stacks and (is_stack or expert)):
        return None
    if expert and expert.number:
        return {}
    parent = (expert.parent if expert else experts_in_stack(name)).removesuffix(".experts")
    apart = source.reading.weights if expert else expert_views.split(weight, expert_views.known_stacking(model, name))
    own = (each for each, other in NUMBERED.items() if not expert or expert.inner.partition(".")[0] in (each, other))
    found = {f"{parent}.{model.mlx.stacks}.{each}.weight": expert_views.gathered(apart, parent, each) for each in own}
    return {name: stack for name, stack in found.items() if stack} or None


def counterparts(candidate: StoredModel, reference: StoredModel) -> Mapping[str, Weight]:
    """The reference's weights that the candidate should have, under the names that it gives them."""
    weights, model = reference.reading.weights, reference.model
    if candidate.reading.layout != NAME and not candidate.reading.saved_by_mlx:
        return weights
    is_renamed, found = candidate.is_in_mlx_form and not reference.is_in_mlx_form, {}
    for name, weight in weights.items():
        loaded = model.in_mlx(name) if is_renamed else None
        if model.role(name) is Role.TIED_HEAD and name not in candidate.reading.weights:
            continue
        if loaded is None or (loaded.fate is Fate.STACKED and model.stacking(name) is Stacking.GRANITE):
            found[name] = weight
        elif loaded.fate is Fate.STACKED:
            before = experts_of(name) or experts_in_stack(name)
            found[experts_in_stack(f"{loaded.name}.up_proj.weight") + name.removeprefix(before)] = weight
        elif loaded.fate in (Fate.QUANTIZABLE, Fate.KEPT):
            found[loaded.name] = weight
    return found
