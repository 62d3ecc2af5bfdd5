"""Config keys that mlx-lm reads and transformers 5 no longer writes. Without `rope_theta` it runs, with a wrong one."""

from qconvert.models.model import Model
from qconvert.storage.documents import Json

ROPE = "rope_parameters"
NESTED = "text_config"
TIES = "tie_word_embeddings"


def _older_spellings(level: Json) -> Json:
    """All that this level of a config says in other words."""
    rope = level[ROPE] if isinstance(level.get(ROPE), dict) else {}
    local, rope = rope.get("sliding_attention") or {}, rope.get("full_attention") or rope
    theta, share = rope.get("rope_theta"), rope.get("partial_rotary_factor")
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    width, heads = level.get("hidden_size"), level.get("num_attention_heads")
    found = {
        "rope_theta": theta,
        "rotary_emb_base": theta,
        "rope_local_base_freq": local.get("rope_theta"),
        "partial_rotary_factor": share,
        "rotary_pct": share,
        "rope_scaling": scaling if scaling.get("rope_type", "default") != "default" else None,
        "num_experts": level.get("num_local_experts"),
        "num_local_experts": level.get("num_experts"),
        "head_dim": width // heads if type(width) is type(heads) is int and heads else None,
    }
    return {key: value for key, value in found.items() if value is not None and level.get(key) is None}


def additions(model: Model) -> Json:
    """What mlx-lm would miss in this config. The language model's section comes whole if it changes."""
    if model.mlx is None:
        return {}
    nested, wanted = model.config.get(NESTED), model.mlx.reads
    level = nested if isinstance(nested, dict) else model.config
    added = {key: value for key, value in _older_spellings(level).items() if key in wanted}
    if TIES not in level and (model.mlx.ties not in (None, model.is_tied) or TIES in model.mlx.needs):
        added[TIES] = model.is_tied
    # It insists on this key in some architectures, even where it is null.
    added = dict.fromkeys({"rope_scaling"}.intersection(model.mlx.needs) - level.keys()) | added
    return {NESTED: level | added} if added and level is nested else added


def missed_key(model: Model) -> str | None:
    """One that mlx-lm needs, or would take a wrong default for."""
    added, nested = additions(model), model.config.get(NESTED)
    stated = {*model.config, *(nested if isinstance(nested, dict) else ())}
    return min({*added.get(NESTED, added), *(model.mlx.needs if model.mlx else ())} - stated, default=None)
