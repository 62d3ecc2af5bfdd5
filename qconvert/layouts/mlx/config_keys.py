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


def text_level(config: Json) -> Json:
    """The section of a config that describes the language model."""
    nested = config.get(NESTED)
    return nested if isinstance(nested, dict) else config


def _rope_sections(level: Json) -> tuple[Json, Json]:
    """The RoPE settings of full attention, and those of sliding attention if it has its own."""
    rope = level[ROPE] if isinstance(level.get(ROPE), dict) else {}
    full = rope.get("full_attention") or rope
    sliding = rope.get("sliding_attention")
    return full if isinstance(full, dict) else {}, sliding if isinstance(sliding, dict) else {}


def _scaling(level: Json) -> Json:
    """How the positions of full attention are scaled. As in transformers, the older key outranks the newer."""
    if isinstance(level.get(SCALING), dict) and level[SCALING]:
        return dict(level[SCALING])
    full, _ = _rope_sections(level)
    return {key: value for key, value in full.items() if key not in ("rope_theta", PARTIAL_ROPE)}


def _rope_type(settings: Json) -> str:
    name = str(settings.get("rope_type") or settings.get("type") or "default")
    return _ROPE_ALIASES.get(name, name)


def _scaling_for_mlx(level: Json) -> Json | None:
    """`rope_scaling` with the entries that transformers fills in by itself, or None if positions are not scaled."""
    scaling = _scaling(level)
    kind = _rope_type(scaling)
    if kind == "default":
        return None
    scaling.setdefault("type", kind)
    trained_length = level.get(TRAINED_LENGTH) or level.get("max_position_embeddings")
    if kind in ("yarn", "llama3", "longrope") and trained_length:
        scaling.setdefault(TRAINED_LENGTH, trained_length)
    return scaling


def _rope_variations(scaling: Json) -> list[str]:
    """A kind of RoPE by its name or, if it has settings that change its formula, by each of those."""
    kind = _rope_type(scaling)
    settings = [f"with {key}" for key in ("mscale_all_dim", "alpha") if scaling.get(key)]
    if scaling.get("attention_factor") is not None and not _has_yarns_own_factor(scaling):
        settings.append("with attention_factor")
    if scaling.get("truncate") is False:
        settings.append("without truncate")
    if kind == "default":
        return []
    return [f"{kind} RoPE {setting}" for setting in settings] or [f"{kind} RoPE"]


def _has_yarns_own_factor(scaling: Json) -> bool:
    """Whether `attention_factor` only spells out what YaRN derives from its factor, as OLMo 3's does."""
    stated, factor = scaling["attention_factor"], scaling.get("factor")
    if _rope_type(scaling) != "yarn" or not isinstance(stated, int | float) or not isinstance(factor, int | float):
        return False
    return factor >= 1 and math.isclose(stated, 0.1 * math.log(factor) + 1, rel_tol=1e-4)


def variations(model: Model) -> list[str]:
    """The names of this config's settings that differ among the releases of one architecture."""
    level = text_level(model.config)
    full, sliding = _rope_sections(level)
    found = [TIED if model.is_tied else UNTIED, *_rope_variations(_scaling(level))]
    found += [f"{name} in sliding attention" for name in _rope_variations(sliding)]
    if (full.get(PARTIAL_ROPE) or level.get(PARTIAL_ROPE)) not in (None, 1):
        found.append(PARTIAL_ROPE)
    if level.get("num_kv_shared_layers"):
        found.append(SHARED_CACHE)
    return found


def _older_spellings(level: Json) -> Json:
    """All that this level of a config says in other words."""
    full, sliding = _rope_sections(level)
    theta = full.get("rope_theta")
    share = full.get(PARTIAL_ROPE)
    width, heads = level.get("hidden_size"), level.get("num_attention_heads")
    found = {
        "rope_theta": theta,
        "rotary_emb_base": theta,
        "rope_local_base_freq": sliding.get("rope_theta"),
        "partial_rotary_factor": share,
        "rotary_pct": share,
        SCALING: _scaling_for_mlx(level),
        "num_experts": level.get("num_local_experts"),
        "num_local_experts": level.get("num_experts"),
        "head_dim": width // heads if type(width) is type(heads) is int and heads else None,
    }
    return {key: value for key, value in found.items() if value is not None and level.get(key) is None}


def additions(model: Model) -> Json:
    """What mlx-lm would miss in this config. The language model's section comes whole if it changes."""
    architecture = mlx_model(model.type)
    if architecture is None:
        return {}
    level = text_level(model.config)
    added = {key: value for key, value in _older_spellings(level).items() if key in architecture.reads}
    scaling = _scaling_for_mlx(level)
    if SCALING in architecture.reads and scaling and scaling != level.get(SCALING):
        added[SCALING] = scaling
    if TIES not in level and (architecture.ties not in (None, model.is_tied) or TIES in architecture.needs):
        added[TIES] = model.is_tied
    # It insists on this key in some architectures, even where it is null.
    added = dict.fromkeys({"rope_scaling"}.intersection(architecture.needs) - level.keys()) | added
    return {NESTED: level | added} if added and level is not model.config else added


def missed_key(model: Model) -> str | None:
    """One that mlx-lm needs, or would take a wrong default for."""
    architecture = mlx_model(model.type)
    added, nested = additions(model), model.config.get(NESTED)
    stated = {*model.config, *(nested if isinstance(nested, dict) else ())}
    return min({*added.get(NESTED, added), *(architecture.needs if architecture else ())} - stated, default=None)
