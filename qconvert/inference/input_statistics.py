"""From what a running model's parameters saw to statistics under the names that `quantize` writes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.errors import InputError
from qconvert.inference.recording import Inputs, Key
from qconvert.models.names import expert_in, in_any_expert
from qconvert.models.roles import OPTIONAL, Role
from qconvert.models.stacks import STACKS
from qconvert.plan import expert_views
from qconvert.plan.source import StoredModel

# An expert's own tokens are joined by this many of its layer's average, which is all that an idle expert has.
PRIOR_TOKENS = 8
# An expert's last projection takes that expert's own hidden units, about which the others say nothing.
_LAST_PROJECTIONS = ("down_proj", "w2", "wo", "fc2", "output_linear")


class Statistic(NamedTuple):
    squares: Tensor  # the mean of each column's
    maxima: Tensor  # one for each sequence


class Gathered(NamedTuple):
    modules: dict[str, Statistic]
    idle: list[str]  # experts' layers that no token was routed to
    unseen: list[str]  # layers that are quantized by default, and that the text never reached


def statistics(source: StoredModel, model: Any, seen: Mapping[Key, Inputs]) -> Gathered:
    result, peers = Gathered({}, [], []), defaultdict[str, dict[str, Inputs]](dict)
    for module, key in _keys(source, renamer(model), seen):
        peers[in_any_expert(module)][module] = seen.get(key, Inputs())
    for name, members in peers.items():
        if not any(inputs.tokens for inputs in members.values()):
            weights = (f"{module}.weight" for module in members)
            result.unseen.extend(
                name for name in weights if name not in source.model.shapes or source.model.role(name) not in OPTIONAL
            )
            continue
        whole = _pooled(name, list(members.values()))
        prior = whole.squares.mean().expand_as(whole.squares) if name.endswith(_LAST_PROJECTIONS) else whole.squares
        for module, inputs in members.items():
            squares = (inputs.squares + PRIOR_TOKENS * prior) / (inputs.tokens + PRIOR_TOKENS)
            # Engines keep one input scale for a layer's experts, and a few tokens would give too low a maximum.
            result.modules[module] = whole if len(members) == 1 else Statistic(squares, whole.maxima)
            result.idle.extend([] if inputs.tokens else [module])
        # The dense layout rounds a stack whole, under the stack's own name.
        parent, _, leaf = name.rpartition(".*.")
        for stack in (f"{parent}.{stack}" for stack, parts in STACKS.items() if leaf == parts[0]):
            if stack in source.model.shapes:
                result.modules[stack] = Statistic(prior, whole.maxima)
    return result


def _pooled(name: str, members: Sequence[Inputs]) -> Statistic:
    squares = torch.stack([inputs.squares for inputs in members if inputs.tokens]).sum(0)
    squares /= sum(inputs.tokens for inputs in members)
    if not squares.float().isfinite().all():
        raise InputError(f"The inputs of {name} are not finite. Check the model with `qconvert verify`.")
    sequences = sorted({number for inputs in members for number in inputs.maxima})
    return Statistic(squares, torch.tensor([max(each.maxima.get(n, 0.0) for each in members) for n in sequences]))


def _keys(source: StoredModel, rename: Callable[[str], str], seen: Mapping[Key, Inputs]) -> Iterator[tuple[str, Key]]:
    stacked = {name for name, expert in seen if expert is not None}
    for name, weight in source.reading.weights.items():
        role = source.model.role(name)
        if role is Role.STACKED_EXPERTS and name.rpartition(".")[2] in STACKS and (how := source.model.stacking(name)):
            held = rename(name)
            for member, view in expert_views.split(weight, how).items():
                yield member.removesuffix(".weight"), (held, view.index)
        elif role in (Role.LINEAR, Role.CONV1D) or role in OPTIONAL:
            held, expert = rename(name), expert_in(name)
            yield weight.module, (held, expert.number if expert and held in stacked else None)


def renamer(model: Any) -> Callable[[str], str]:
    """From a tensor's name in the files to the parameter that it was loaded into, by transformers' own rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules, parameters = get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = (
        [rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)
    )

    def rename(name: str) -> str:
        renamed: str = rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)[0]
        return renamed if renamed in parameters else name

    return rename
