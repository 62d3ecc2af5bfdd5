"""Shows what mlx-lm does with a checkpoint's tensors, and holds an output's logits to those of its decoded twin."""

import copy
import json
import re
from collections import defaultdict
from dataclasses import MISSING, fields
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx_lm import utils
from mlx_lm.models.base import BaseModelArgs

from qconvert.inference.trial.engine_trial import output_error
from qconvert.layouts.mlx.config_keys import NESTED, TIES
from qconvert.layouts.mlx.names import Treatment
from qconvert.models.layer_table import keys_of
from qconvert.models.model import Model
from qconvert.models.names import NUMBER, experts_of
from qconvert.models.roles import Role
from qconvert.models.stacks import STACKS, SWITCH_STACK, Stacking, experts_in_stack

ROPE = {"rope_theta", "rotary_emb_base", "rope_local_base_freq", "partial_rotary_factor", "rotary_pct", "rope_scaling"}
OTHER_NAMES = ("num_experts", "num_local_experts", "head_dim")
TOKENS = mx.array(np.random.default_rng(0).integers(3, 100, (2, 8)))


def logits_of(folder, tokens=TOKENS):
    """In FP32, so that only the weights differ."""
    model, _ = utils.load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(tokens).astype(mx.float32)).reshape(tokens.size, -1)


def distance(folder, other):
    return output_error(logits_of(other), logits_of(folder))


def convert(folder, output, group_size=64, bits=4, **options):
    """As `mlx_lm.convert -q` does, for a model with no tokenizer."""
    model, config = utils.quantize_model(*utils.load_model(folder), group_size, bits, **options)
    utils.save_model(output, model)
    utils.save_config(config, output / "config.json")
    return output


def _template(source_name, loaded_name):
    """With a place for each number that the source's name has too."""
    numbers = iter(enumerate(NUMBER.findall(source_name)))

    def place(found):
        position, number = next(numbers, (0, None))
        return f"{{{position}}}" if number == found[0] else found[0]

    return NUMBER.sub(place, loaded_name)


def _rows(array):
    """Its rows, in no order, so that a stack can be told from the experts that it was gathered from."""
    held = np.array(array.astype(mx.float32))
    return {row.tobytes() for row in held.reshape(-1, held.shape[-1])}


def _builds(config):
    kind, settings = utils._get_classes(config)
    try:
        kind(settings.from_dict(copy.deepcopy(config)))
    except Exception:
        return False
    return True


def config_keys(config):
    """`reads` and `ties`, from the last class of settings that building the model fills, and `needs` by trial."""
    kinds, fill = [utils._get_classes(config)[1]], BaseModelArgs.from_dict.__func__
    noting = classmethod(lambda kind, each: kinds.append(kind) or fill(kind, each))
    with patch.object(BaseModelArgs, "from_dict", noting):
        _builds(config)
    defaults = {field.name: field.default for field in fields(kinds[-1]) if field.default_factory is MISSING}
    required = {name for name, default in defaults.items() if default is MISSING}
    rope = set() if "rope_parameters" in defaults else defaults.keys() & ROPE
    reads = sorted(rope | (required & {*ROPE, *OTHER_NAMES}))

    def without(level, key):
        return {name: without(held, key) if name == NESTED else held for name, held in level.items() if name != key}

    needs = sorted(key for key in required - {"model_type"} if not _builds(without(config, key)))
    ties = defaults.get(TIES, "")
    return {"needs": needs, "reads": reads, "ties": None if ties == "" else ties is not MISSING and bool(ties)}


def survey(folder):
    """The rest of a row of `layouts/mlx/names.tsv`. Each tensor gets values of its own, by which it is found again."""
    config = json.loads((folder / "config.json").read_text())
    kind, settings = utils._get_classes(config)
    model = kind(settings.from_dict(copy.deepcopy(config)))
    given = {name: mx.random.normal(each.shape) for name, each in mx.load(str(folder / "model.safetensors")).items()}
    loaded = model.sanitize(dict(given)) if hasattr(model, "sanitize") else given
    ours, modules = Model(config, {name: each.shape for name, each in given.items()}), dict(model.named_modules())
    by_value = {(each.shape, np.array(each.astype(mx.float32)).tobytes()): name for name, each in loaded.items()}
    stacks = defaultdict(set)
    for name, each in loaded.items():
        if each.ndim == 3 and SWITCH_STACK.fullmatch(name):
            stacks[name.rsplit(".", 2)[0]] |= _rows(each)
    tensors, rearranges, holders = {}, False, set()
    for name, each in given.items():
        found, role = by_value.get((each.shape, np.array(each).tobytes())), ours.role(name)
        stacking = ours.stacking(name) if role is Role.STACKED_EXPERTS else None
        is_stack = name.rpartition(".")[2] in STACKS or stacking is Stacking.GRANITE
        is_expert = is_stack or (experts_of(name) and each.ndim == 2)
        ways = (_rows(each), _rows(each.swapaxes(-1, -2))) if is_expert else ()
        if holder := next((holder for holder, rows in stacks.items() if any(way <= rows for way in ways)), None):
            fate, found = Treatment.STACKED, holder
            holders.add(re.search(r"(?:experts\.)?\w+$", holder)[0])
            rearranges |= each.ndim == 3 and not ours.required_stacking  # nothing would say how to stack them again
            rearranges |= not name.startswith(SWITCH_STACK.fullmatch(f"{holder}.up_proj.weight")[1])
        elif found:
            owner = modules.get(found.removesuffix(".weight"))
            fate = Treatment.QUANTIZABLE if hasattr(owner, "to_quantized") else Treatment.KEPT
            rearranges |= found != name
        else:
            is_spare = role in (Role.TIED_HEAD, Role.VISION, Role.DRAFT)
            fate = Treatment.DROPPED if is_spare and name not in loaded else Treatment.ALTERED
            rearranges |= role is not Role.TIED_HEAD
        if each.ndim > 1 or found != name:
            tensors.setdefault(keys_of(name, ours.base_prefix)[0][-1], [fate.value, _template(name, found or "")])
        if stacking in (Stacking.GRANITE, Stacking.FLATTENED):  # whose names are not those of their experts
            entry = (
                [fate.value, _template(name, found)] if fate is Treatment.STACKED else [Treatment.QUANTIZABLE.value, ""]
            )
            tensors.setdefault(keys_of(experts_in_stack(name), ours.base_prefix)[0][-1], entry)
    return {"tensors": dict(sorted(tensors.items())), "stacks": min(holders, default=""), "rearranges": rearranges}
