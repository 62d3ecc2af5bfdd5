"""The shapes into which vLLM fuses and splits a layer, held against the blocks of its scheme."""

from qconvert.engines.deployment import Case, LayerShape
from qconvert.engines.vllm.layers import VllmLayer, vllm_layer
from qconvert.models.fusion import usual_leader
from qconvert.models.model import Model
from qconvert.models.names import experts_of

# For architectures that are not in the table, the usual meaning of a layer's last name.
INPUT_SPLIT = frozenset(
    {"o_proj", "down_proj", "out_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "fc_out", "w2", "wo", "wo_b"}
)
REPLICATED = frozenset({"q_a_proj", "kv_a_proj_with_mqa", "wq_a", "wkv_a_with_mqa", "wkv"})
KEYS_AND_VALUES = frozenset({"k_proj", "v_proj", "wk", "wv"})
LAST_FUSED = frozenset({"v_proj", "wv", "value", "kv_a_proj_with_mqa", "wkv_a_with_mqa", "wkv", "in_proj_z"})
FIRST_FUSED = frozenset({"q_proj", "gate_proj", "w1", "wq", "query", "q_a_proj", "wq_a", "in_proj_qkv"})
# Config keys whose product is the height of a part of a recurrent layer's input projection.
RECURRENT_PARTS = (
    *(("linear_num_key_heads", "linear_key_head_dim"), ("linear_num_value_heads", "linear_value_head_dim")),
    *(("mamba_n_groups", "mamba_d_state"), ("n_groups", "ssm_state_size"), ("n_groups", "state_size")),
    *(("mamba_n_heads", "mamba_d_head"), ("mamba_num_heads", "mamba_head_dim")),
)


def _built(model: Model, layer: LayerShape) -> VllmLayer | None:
    """None for an expert too: all are split alike."""
    return None if experts_of(layer.name) else vllm_layer(model, layer.name)


def heights(model: Model, layer: LayerShape) -> list[int] | None:
    """Of the matrices that vLLM finds in this one tensor. None if the config does not tell."""
    built = _built(model, layer)
    if built is None or built.parts == 1 or built.members:
        return [layer.rows]
    if built.split == "heads" and (heads := model.count("num_attention_heads") or model.count("n_head")):
        queries = heads * (model.count("head_dim") or layer.columns // heads)
        return [queries, *[(layer.rows - queries) // 2] * 2]
    if built.parts == 2 or layer.rows == built.parts * layer.columns:
        return [layer.rows // built.parts] * built.parts
    sizes = ((model.count(count), model.count(size)) for count, size in RECURRENT_PARTS)
    parts = [count * size for count, size in sizes if count and size]
    return [*parts, layer.rows] if parts else None


def _precedes_another(model: Model, layer: LayerShape) -> bool:
    if built := _built(model, layer):
        return layer.leaf in built.members[:-1]
    is_member = layer.leaf in FIRST_FUSED or usual_leader(layer.leaf) != layer.leaf
    return is_member and layer.leaf not in LAST_FUSED


def ends_inside_block(case: Case, layer: LayerShape) -> bool:
    """Whether a matrix that others follow in a fused layer ends in a short block."""
    parts = heights(case.model, layer) or [layer.rows]
    return any(
        rows % (case.scheme.block[0] or 1) for rows in (parts if _precedes_another(case.model, layer) else parts[:-1])
    )


def is_cut(case: Case, layer: LayerShape) -> bool:
    """Whether tensor parallelism would cut through the weights under one scale."""
    model, ranks, (height, width) = case.model, case.deployment.ranks, case.scheme.block
    built = _built(model, layer)
    usual = "whole" if layer.leaf in REPLICATED else "inputs" if layer.leaf in INPUT_SPLIT else "outputs"
    split = built.split if built else usual
    if ranks == 1 or split == "whole":
        return False
    if split == "inputs":
        return layer.columns % (ranks * (width or 1)) != 0
    # With fewer key and value heads than ranks, each head is repeated.
    shared = min(ranks, model.count("num_key_value_heads") or ranks)
    first, *others = heights(model, layer) or [layer.rows]
    is_shared = split == "heads" and layer.leaf in built.members[1:] if built else layer.leaf in KEYS_AND_VALUES
    ways = [shared if is_shared else ranks, *[shared if split == "heads" else ranks] * len(others)]
    return any(rows % (count * (height or 1)) for rows, count in zip((first, *others), ways, strict=True))


def heads_split(model: Model, ranks: int) -> bool:
    heads, shared = model.count("num_attention_heads") or ranks, model.count("num_key_value_heads") or ranks
    return heads % ranks == 0 and max(shared, ranks) % min(shared, ranks) == 0
