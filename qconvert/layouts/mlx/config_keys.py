"""A config as mlx-lm reads it: the older keys that it needs, and the settings that it may not follow.

It gives no error for either. Without `rope_theta` it runs with a wrong one, and some of its models ignore YaRN.
"""

import math

from qconvert.io.json_documents import Json
from qconvert.layouts.mlx.names import mlx_model
from qconvert.models.model import Model

ROPE = "rope_parameters"
NESTED = "text_config"
TIES = "tie_word_embeddings"
SCALING = "rope_scaling"
TRAINED_LENGTH = "original_max_position_embeddings"
# The names by which `variations` and the conformance run know a config's settings, other than its kinds of RoPE.
TIED = "a tied head"
UNTIED = "an untied head"
SHARED_CACHE = "layers that share a KV cache"
PARTIAL_ROPE = "partial_rotary_factor"
_ROPE_ALIASES = {"su": "longrope", "mrope": "default"}
_ROPES_WITH_TRAINED_LENGTH = ("yarn", "llama3", "longrope")


def text_level(config: Json) -> Json:
    """Returns the section of a config that describes the language model."""
    nested = config.get(NESTED)
    return nested if isinstance(nested, dict) else config


def _object_or_empty(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _rope_sections(level: Json) -> tuple[Json, Json]:
    """Returns the RoPE settings of full attention, and those of sliding attention if it has its own."""
    rope = _object_or_empty(level.get(ROPE))
    full = _object_or_empty(rope.get("full_attention") or rope)
    sliding = _object_or_empty(rope.get("sliding_attention"))
    return full, sliding


def _scaling(level: Json) -> Json:
    """Returns how the positions of full attention are scaled. As in transformers, the older key outranks the newer."""
    under_older_key = _object_or_empty(level.get(SCALING))
    if under_older_key:
        return dict(under_older_key)
    full, _ = _rope_sections(level)
    return {key: value for key, value in full.items() if key not in ("rope_theta", PARTIAL_ROPE)}


def _rope_type(settings: Json) -> str:
    name = str(settings.get("rope_type") or settings.get("type") or "default")
    return _ROPE_ALIASES.get(name, name)


def _scaling_for_mlx(level: Json) -> Json | None:
    """Returns `rope_scaling` with the entries that transformers fills in, or None if positions are not scaled."""
    scaling = _scaling(level)
    rope_type = _rope_type(scaling)
    if rope_type == "default":
        return None
    scaling.setdefault("type", rope_type)
    trained_length = level.get(TRAINED_LENGTH) or level.get("max_position_embeddings")
    if rope_type in _ROPES_WITH_TRAINED_LENGTH and trained_length:
        scaling.setdefault(TRAINED_LENGTH, trained_length)
    return scaling


def _rope_variations(scaling: Json) -> list[str]:
    """Returns the name of a kind of RoPE or, if it has settings that change its formula, a name for each of those."""
    rope_type = _rope_type(scaling)
    if rope_type == "default":
        return []
    settings = [f"with {key}" for key in ("mscale_all_dim", "alpha") if scaling.get(key)]
    if scaling.get("attention_factor") is not None and not _has_yarns_own_factor(scaling):
        settings.append("with attention_factor")
    if scaling.get("truncate") is False:
        settings.append("without truncate")
    if not settings:
        return [f"{rope_type} RoPE"]
    return [f"{rope_type} RoPE {setting}" for setting in settings]


def _has_yarns_own_factor(scaling: Json) -> bool:
    """Returns whether `attention_factor` only spells out what YaRN derives from its factor, as OLMo 3's does."""
    stated = scaling["attention_factor"]
    factor = scaling.get("factor")
    if _rope_type(scaling) != "yarn" or not isinstance(stated, int | float) or not isinstance(factor, int | float):
        return False
    return factor >= 1 and math.isclose(stated, 0.1 * math.log(factor) + 1, rel_tol=1e-4)


def variations(model: Model) -> list[str]:
    """Returns the names of this config's settings that differ among the releases of one architecture."""
    level = text_level(model.config)
    full, sliding = _rope_sections(level)
    names = [TIED if model.is_tied else UNTIED]
    names += _rope_variations(_scaling(level))
    names += [f"{name} in sliding attention" for name in _rope_variations(sliding)]
    rotated_share = full.get(PARTIAL_ROPE) or level.get(PARTIAL_ROPE)
    if rotated_share not in (None, 1):
        names.append(PARTIAL_ROPE)
    if level.get("num_kv_shared_layers"):
        names.append(SHARED_CACHE)
    return names


def _head_dim(level: Json) -> int | None:
    """Returns the width of an attention head as the hidden size and the number of heads imply it."""
    hidden_size = level.get("hidden_size")
    heads = level.get("num_attention_heads")
    if type(hidden_size) is int and type(heads) is int and heads:
        return hidden_size // heads
    return None


def _older_spellings(level: Json) -> Json:
    """Returns the older keys that this level of a config lacks, but whose values it gives in other words."""
    full, sliding = _rope_sections(level)
    spellings = {
        "rope_theta": full.get("rope_theta"),
        "rotary_emb_base": full.get("rope_theta"),
        "rope_local_base_freq": sliding.get("rope_theta"),
        PARTIAL_ROPE: full.get(PARTIAL_ROPE),
        "rotary_pct": full.get(PARTIAL_ROPE),
        SCALING: _scaling_for_mlx(level),
        "num_experts": level.get("num_local_experts"),
        "num_local_experts": level.get("num_experts"),
        "head_dim": _head_dim(level),
    }
    return {key: value for key, value in spellings.items() if value is not None and level.get(key) is None}


def additions(model: Model) -> Json:
    """Returns the keys that mlx-lm would miss in this config. A `text_config` comes whole if it changes."""
    architecture = mlx_model(model.type)
    if architecture is None:
        return {}
    level = text_level(model.config)
    added: Json = {}
    if SCALING in architecture.needs and SCALING not in level:  # it insists on the key, even where that is null
        added[SCALING] = None
    for key, value in _older_spellings(level).items():
        if key in architecture.reads:
            added[key] = value
    scaling = _scaling_for_mlx(level)
    if SCALING in architecture.reads and scaling and scaling != level.get(SCALING):
        added[SCALING] = scaling
    if TIES not in level and (architecture.ties not in (None, model.is_tied) or TIES in architecture.needs):
        added[TIES] = model.is_tied
    if added and level is not model.config:
        return {NESTED: level | added}
    return added


def missed_key(model: Model) -> str | None:
    """Returns a key that the config lacks and that mlx-lm needs, or would take a wrong default for."""
    architecture = mlx_model(model.type)
    if architecture is None:
        return None
    added = additions(model)
    wanted = set(added.get(NESTED, added)) | set(architecture.needs)
    stated = set(model.config) | set(text_level(model.config))
    return min(wanted - stated, default=None)
