"""Packed weights that have lost their config: what their tensors' names suggest."""

from collections.abc import Collection

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode

_ENCODING_BY_LAST_NAME = {
    "weight_packed": "packed compressed-tensors weights",
    "qweight": "GPTQ or AWQ weights",
    "scales": "MLX weights",
}


def lost_config(label: str, last_names: Collection[str]) -> Finding | None:
    """Returns a warning if the last names of a checkpoint's tensors show an encoding that only a config explains."""
    for last_name, encoding in _ENCODING_BY_LAST_NAME.items():
        if last_name in last_names:
            return Finding(
                FindingCode.MISSING_FILE,
                label,
                problem=f"it looks like {encoding}, and its config is missing",
                effect="Only that says how they are packed",
                mend="Name the whole model's folder, with config.json",
                severity="warning",
            )
    return None
