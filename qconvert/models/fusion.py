"""Layers that engines join into one, and that must therefore agree."""

import re

# Each set is named by its first member. Most are vLLM's `packed_modules_mapping`; diffusion engines join `to_q`'s.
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
_LEADER = {member: members[0] for members in FUSED_SETS for member in members}
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")


def scale_set(module: str) -> str:
    """A key that is equal for modules which share a global or per-tensor scale, and an input scale."""
    parent, dot, leaf = module.rpartition(".")
    return parent + dot + _LEADER.get(leaf, leaf)


def scheme_set(module: str) -> str:
    """A key that is equal for modules which need one scheme: a scale set, or all the experts of a layer."""
    return experts_of(module) or scale_set(module)


def experts_of(module: str) -> str | None:
    found = _EXPERT.match(module) if "experts" in module else None
    return found[1] if found else None
