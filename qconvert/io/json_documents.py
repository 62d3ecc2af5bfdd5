"""JSON documents: configs, indexes and header metadata."""

import json
import math
from collections.abc import Callable
from typing import Any

from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io import limits

Json = dict[str, Any]
Pairs = list[tuple[str, Any]]  # an object's members, as they were written

_MEND = "Correct it, or download it again"


def broken_file(label: str, problem: str, mend: str = "Download or export it again") -> BrokenCheckpointError:
    """Returns the error for a file that no loader can read, which messages call `label`."""
    return BrokenCheckpointError(Finding(FindingCode.BROKEN_FILE, label, problem, "Loading fails", mend))


def lfs_pointer_error(label: str) -> BrokenCheckpointError:
    """Returns the error for a file that was cloned without Git LFS, and so holds only a pointer."""
    return broken_file(label, "it is a Git LFS pointer, not the file itself", "Run `git lfs pull`")


def unique_keys(pairs: Pairs) -> Json:
    """Builds an object for the JSON parser, and raises ValueError if a repeated key has different values."""
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] != value:
                raise ValueError(f"the key {key!r} has two different values")
    return members


def parse_json(text: bytes | str, label: str, build: Callable[[Pairs], object] | None = unique_keys) -> Any:
    """Parses any JSON value. `build` makes each object from its members; None is quickest, and checks no keys."""
    try:
        return json.loads(text, object_pairs_hook=build)
    except RecursionError:
        raise _too_deep(label) from None
    except ValueError as error:
        raise broken_file(label, f"it is not valid JSON ({error})", _MEND) from None


def parse_object(text: bytes | str, label: str) -> Json:
    """Parses a JSON object, and refuses one that is nested too deeply for recursive code to walk."""
    document = parse_json(text, label)
    if not isinstance(document, dict):
        raise broken_file(label, "it must hold a JSON object", _MEND)
    containers: list[Any] = [document]
    for _ in range(limits.NESTING):
        containers = _inner_containers(containers)
    if containers:
        raise _too_deep(label)
    return document


def _inner_containers(containers: list[Any]) -> list[Any]:
    """Returns the objects and arrays that lie directly inside these."""
    inner = []
    for container in containers:
        children = container.values() if isinstance(container, dict) else container
        inner += [child for child in children if type(child) in (dict, list)]
    return inner


def _too_deep(label: str) -> InputError:
    return InputError(f"{label}: its JSON is nested past the limit of {limits.NESTING} levels.")


def finite(value: float) -> float | None:
    """Returns the number, or None for NaN and the infinities, which JSON cannot hold."""
    return value if math.isfinite(value) else None


def dump_json(document: Any) -> bytes:
    """Returns the bytes of an indented JSON file."""
    return (json.dumps(document, indent=2) + "\n").encode()
