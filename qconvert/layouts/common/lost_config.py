"""Packed weights that have lost their config: what their tensors' names suggest."""

from collections.abc import Collection

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode

_SIGNS = {
    "weight_packed": "packed compressed-tensors weights",
    "qweight": "GPTQ or AWQ weights",
    "scales": "MLX weights",
}


def lost_config(label: str, last_names: Collection[str]) -> Finding | None:
    looks = next((words for last, words in _SIGNS.items() if last in last_names), None)
    if looks is None:
        return None
    problem, effect = f"it looks like {looks}, and its config is missing", "Only that says how they are packed"
    return Finding(
        FindingCode.MISSING_FILE, label, problem, effect, "Name the whole model's folder, with config.json", "warning"
    )
