"""Where SGLang has no place for a tensor, most of its models only log a warning, and then serve without it."""

import re

_SKIPS = re.compile(r"not found in (?:params|model)|skipping (?:parameter|unexpected)|unrecognized weight", re.I)
_TENSOR = re.compile(r"\w+(?:\.\w+)+")


def skipped_in(log: str) -> list[str]:
    """Returns the names, as SGLang has renamed them, of the tensors that its log says it has skipped."""
    names = []
    for line in log.splitlines():
        candidates = _TENSOR.findall(line) if _SKIPS.search(line) else []
        if candidates:
            names.append(max(candidates, key=len))  # the line may begin with a time or a file's name
    return sorted(set(names))
