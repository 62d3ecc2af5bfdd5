"""The shapes into which an engine fuses and splits a layer, held against the blocks of its scheme."""

from qconvert.engines.deployment import LayerShape, WeightGroup
from qconvert.engines.serving.layers import BuiltLayer, LayerTable
from qconvert.layouts.common.shape_arithmetic import WORD_BITS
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
    ("linear_num_key_heads", "linear_key_head_dim"),
    ("linear_num_value_heads", "linear_value_head_dim"),
    ("mamba_n_groups", "mamba_d_state"),
    ("n_groups", "ssm_state_size"),
    ("n_groups", "state_size"),
    ("mamba_n_heads", "mamba_d_head"),
    ("mamba_num_heads", "mamba_head_dim"),
)


def _built_layer(table: LayerTable, model: Model, layer: LayerShape) -> BuiltLayer | None:
    """Returns the table's entry for a layer. An expert gets None too, since all are split alike."""
    return None if experts_of(layer.name) else table.layer(model, layer.name)


def part_heights(table: LayerTable, model: Model, layer: LayerShape) -> list[int] | None:
    """Returns the rows of each matrix that the engine finds in this one tensor. None if the config does not tell."""
    built = _built_layer(table, model, layer)
    if built is None or built.parts == 1 or built.members:
        return [layer.rows]
    heads = model.count("num_attention_heads") or model.count("n_head")
    if built.split == "heads" and heads:
        head_size = model.count("head_dim") or layer.columns // heads
        query_rows = heads * head_size
        key_rows = (layer.rows - query_rows) // 2
        return [query_rows, key_rows, key_rows]
    if built.parts == 2 or layer.rows == built.parts * layer.columns:
        return [layer.rows // built.parts] * built.parts
    heights = _recurrent_heights(model)
    return [*heights, layer.rows] if heights else None


def _recurrent_heights(model: Model) -> list[int]:
    heights = []
    for count_key, size_key in RECURRENT_PARTS:
        count = model.count(count_key)
        size = model.count(size_key)
        if count and size:
            heights.append(count * size)
    return heights


def _precedes_another(table: LayerTable, model: Model, layer: LayerShape) -> bool:
    """Whether the engine puts the rows of another layer after this one's."""
    built = _built_layer(table, model, layer)
    if built:
        return layer.leaf in built.members[:-1]
    is_member = layer.leaf in FIRST_FUSED or usual_leader(layer.leaf) != layer.leaf
    return is_member and layer.leaf not in LAST_FUSED


def ends_inside_block(table: LayerTable, group: WeightGroup, layer: LayerShape) -> bool:
    """Whether a matrix that others follow in a fused layer ends in a short block."""
    heights = part_heights(table, group.model, layer) or [layer.rows]
    if not _precedes_another(table, group.model, layer):
        heights = heights[:-1]
    block_height = group.scheme.block[0] or 1
    return any(rows % block_height for rows in heights)


def first_cut(table: LayerTable, group: WeightGroup) -> str | None:
    """Returns the first layer in which tensor parallelism would cut through the weights under one scale, if any."""
    if group.deployment.ranks == 1:
        return None
    return group.first_layer(lambda layer: _is_cut(table, group, layer))


def _is_cut(table: LayerTable, group: WeightGroup, layer: LayerShape) -> bool:
    block_height = group.scheme.block[0] or 1
    block_width = group.scheme.block[1] or 1
    split = _split_of(table, group.model, layer)
    if split == "whole":
        return False
    if split == "inputs":
        return layer.columns % (group.deployment.ranks * block_width) != 0
    return any(rows % (ways * block_height) for rows, ways in _cuts_of_rows(table, group, layer))


def _cuts_of_rows(table: LayerTable, group: WeightGroup, layer: LayerShape) -> list[tuple[int, int]]:
    """Returns the rows of each matrix in a layer, and the ways that they are cut. An uncut layer counts as one."""
    model = group.model
    split = _split_of(table, model, layer)
    if split in ("whole", "inputs"):
        return [(layer.rows, 1)]
    ranks = group.deployment.ranks
    built = _built_layer(table, model, layer)
    # With fewer key and value heads than ranks, each head is repeated.
    key_value_ways = min(ranks, model.count("num_key_value_heads") or ranks)
    first_ways = key_value_ways if _is_key_or_value(layer, built) else ranks
    later_ways = key_value_ways if split == "heads" else ranks
    first_rows, *later_rows = part_heights(table, model, layer) or [layer.rows]
    return [(first_rows, first_ways), *((rows, later_ways) for rows in later_rows)]


def inputs_on_rank(table: LayerTable, group: WeightGroup, layer: LayerShape) -> int:
    """Returns how many of a layer's columns each rank holds."""
    is_split = _split_of(table, group.model, layer) == "inputs"
    return layer.columns // group.deployment.ranks if is_split else layer.columns


def outputs_on_rank(table: LayerTable, group: WeightGroup, layer: LayerShape) -> int:
    """Returns how many rows each rank holds of a layer and of those that the engine fuses with it."""
    built = _built_layer(table, group.model, layer)
    members = {layer.leaf: layer}
    for other in group.layers:
        if built and other.leaf in built.members and _parent_leaf(other) == _parent_leaf(layer):
            members.setdefault(other.leaf, other)
    cuts = [cut for member in members.values() for cut in _cuts_of_rows(table, group, member)]
    return sum(rows // ways for rows, ways in cuts)


def first_with_cut_zero_points(table: LayerTable, group: WeightGroup) -> str | None:
    """Returns the first layer in which a rank's rows end inside a word of packed zero points, if any."""
    if not (group.is_packed and group.scheme.zero_point):
        return None
    rows_in_word = WORD_BITS // group.scheme.element.bits

    def ends_inside_word(layer: LayerShape) -> bool:
        return any(rows % (ways * rows_in_word) for rows, ways in _cuts_of_rows(table, group, layer))

    return group.first_layer(ends_inside_word)


def _parent_leaf(layer: LayerShape) -> list[str]:
    return layer.name.split(".")[-2:-1]


def _split_of(table: LayerTable, model: Model, layer: LayerShape) -> str:
    built = _built_layer(table, model, layer)
    return built.split if built else _usual_split(layer.leaf)


def _usual_split(leaf: str) -> str:
    if leaf in REPLICATED:
        return "whole"
    return "inputs" if leaf in INPUT_SPLIT else "outputs"


def _is_key_or_value(layer: LayerShape, built: BuiltLayer | None) -> bool:
    if built is None:
        return layer.leaf in KEYS_AND_VALUES
    return built.split == "heads" and layer.leaf in built.members[1:]


def heads_split(model: Model, ranks: int) -> bool:
    """Whether the attention heads divide among so many ranks. Key and value heads may also be repeated."""
    heads = model.count("num_attention_heads") or ranks
    key_value_heads = model.count("num_key_value_heads") or ranks
    return heads % ranks == 0 and max(key_value_heads, ranks) % min(key_value_heads, ranks) == 0
