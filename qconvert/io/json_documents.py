"""JSON documents: configs, indexes and header metadata."""

import json
import math
from collections.abc import Callable
from itertools import chain
from typing import Any

from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io import limits

Json = dict[str, Any]
Pairs = list[tuple[str, Any]]  # an object's members, as they were written


def broken_file(label: str, problem: str, mend: str = "Download or export it again") -> BrokenCheckpointError:
    return BrokenCheckpointError(Finding(FindingCode.BROKEN_FILE, label, problem, "Loading fails", mend))


def unique_keys(pairs: Pairs) -> Json:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise ValueError(f"the key {key!r} has two different values")
    return result


def parse_json(text: bytes | str, label: str, build: Callable[[Pairs], object] | None = unique_keys) -> Any:
    try:
        return json.loads(text, object_pairs_hook=build)
    except RecursionError:
        raise _too_deep(label) from None
    except ValueError as error:
        raise broken_file(label, f"it is not valid JSON ({error})", "Correct it, or download it again") from None


def parse_object(text: bytes | str, label: str) -> Json:
    document = parse_json(text, label)
    if not isinstance(document, dict):
        raise broken_file(label, "it must hold a JSON object", "Correct it, or download it again")
    level: list[Any] = [document]
    for _ in range(limits.NESTING):
        children = chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in children if type(child) in (dict, list)]
    if level:
        raise _too_deep(label)
    return document


def _too_deep(label: str) -> InputError:
    return InputError(f"{label}: its JSON is nested past the limit of {limits.NESTING} levels.")


def finite(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None


def dump_json(document: Any) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
