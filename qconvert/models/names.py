"""What a tensor's or a module's name says of its place: which layer it lies in, and which expert.

A number is a whole dotted component of up to nine ASCII digits. An expert is a numbered member of a list whose name
ends in `experts`.
"""

import re
from typing import NamedTuple

_DIGITS = "[0-9]{1,9}"
NUMBER = re.compile(rf"(?<![^.]){_DIGITS}(?![^.])")
BLOCK = re.compile(rf"\.{_DIGITS}\.")  # a member of any list: of layers, of experts, or of a sequence's steps
_EXPERT = re.compile(rf"(.*experts)\.({_DIGITS})\.(.*)", re.DOTALL)
_LAYER = re.compile(rf"((?:.*?\.)??(?:layers|h))\.({_DIGITS})\.(.*)", re.DOTALL)


class Member(NamedTuple):
    """`model.layers.3.mlp.gate` is `mlp.gate` of member 3 of `model.layers`."""

    parent: str
    number: int
    inner: str

    @property
    def prefix(self) -> str:
        """What the names of all that lies in this member start with."""
        return f"{self.parent}.{self.number}."


def _member(match: re.Match[str] | None) -> Member | None:
    return Member(match[1], int(match[2]), match[3]) if match else None


def layer_in(name: str) -> Member | None:
    """Returns the outermost of the repeated layers that a name lies in, if any."""
    return _member(_LAYER.match(name))


def expert_in(name: str) -> Member | None:
    """Returns the expert that a name lies in, routed or shared, if any."""
    return _member(_EXPERT.match(name)) if "experts." in name else None


def is_routed(parent: str) -> bool:
    """Whether engines fuse this list of experts into one layer, as they do not `shared_experts`."""
    return parent == "experts" or parent.endswith(".experts")


def experts_of(name: str) -> str | None:
    """Returns the list of routed experts that a name lies in, if any."""
    match = _EXPERT.match(name) if "experts." in name else None
    return match[1] if match and is_routed(match[1]) else None


def is_later_expert(name: str) -> bool:
    """Whether a name lies in a routed expert other than the first."""
    expert = expert_in(name)
    return expert is not None and expert.number > 0 and is_routed(expert.parent)


def in_any_expert(name: str) -> str:
    """Returns a name with a star for its expert's number."""
    expert = expert_in(name)
    return f"{expert.parent}.*.{expert.inner}" if expert else name


def glob_of(name: str) -> str:
    """Returns a glob that matches this name in every layer and expert."""
    return NUMBER.sub("*", name)
