"""Layers that engines join into one, and that must therefore agree.

`engines/fused_sets.py` takes the sets from an engine's own model where it has one. These serve for the rest.
"""

# Each set is named by its first member. Diffusion engines join `to_q`'s.
FUSED_SETS = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj"),
    ("gate_proj", "up_proj", "linear_gate"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("fc11", "fc12"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a_with_mqa", "wkv", "wgate"),
    ("wq", "wk", "wv"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("query", "key", "value"),
    ("query_proj", "key_proj", "value_proj"),
    ("q", "k", "v"),
    ("to_q", "to_k", "to_v"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("input_mix_weight_down", "block_inject_weight"),
)
# Gates that some architectures fuse and others keep apart. Treating them as fused is safe, but not required.
SOMETIMES_FUSED = frozenset({"b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj", "linear_gate", "wgate"})


def _leaders() -> dict[str, str]:
    leaders: dict[str, str] = {}
    for members in FUSED_SETS:
        leaders |= dict.fromkeys(members, members[0])
    return leaders


_LEADERS = _leaders()


def usual_leader(last_name: str) -> str:
    """Returns the first member of the set that a layer of this last name is usually in, or else that name."""
    return _LEADERS.get(last_name, last_name)
