"""A checkpoint's tensors by their common names, which are the same in every class and version of an architecture.

The experts of a layer share one common name for each of their tensors, with `*` in place of their number.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from qconvert.models.expected import common_name
from qconvert.models.names import BLOCK, expert_in, is_routed

_DEEPEST_MODULE = 5  # words in its name; a deeper module is listed only if it is a numbered layer


@dataclass
class ExpertList:
    """The routed experts of one layer."""

    # Each tensor's full name, by its name inside an expert and by that expert's number.
    tensors: dict[str, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def numbers(self) -> set[int]:
        """The numbers of the experts that have any tensor."""
        numbers: set[int] = set()
        for names in self.tensors.values():
            numbers.update(names)
        return numbers


@dataclass(frozen=True)
class TensorInventory:
    """What a checkpoint holds. Every key is a common name."""

    tensors: Mapping[str, list[str]]  # the stored names that go by each
    modules: set[str]
    expert_lists: Mapping[str, tuple[str, set[int]]]  # each list's stored name, and the numbers of its experts


def separate_experts(names: Iterable[str]) -> tuple[dict[str, ExpertList], list[str]]:
    """Returns the tensors of routed experts, by the name of their list, and the names of all other tensors."""
    expert_lists: dict[str, ExpertList] = defaultdict(ExpertList)
    other_names = []
    for name in names:
        expert = expert_in(name)
        if expert and is_routed(expert.parent):
            expert_lists[expert.parent].tensors[expert.inner][expert.number] = name
        else:
            other_names.append(name)
    return expert_lists, other_names


def take_inventory(expert_lists: Mapping[str, ExpertList], other_names: Iterable[str], prefix: str) -> TensorInventory:
    """Files the result of `separate_experts` under common names. `prefix` is that of the architecture's base model."""
    tensors: dict[str, list[str]] = defaultdict(list)
    for name in other_names:
        tensors[common_name(name, prefix)].append(name)
    numbered_lists = {}
    for parent, experts in expert_lists.items():
        numbered_lists[common_name(parent, prefix)] = (parent, experts.numbers)
        for inner_name, names in experts.tensors.items():
            tensors[common_name(f"{parent}.*.{inner_name}", prefix)] += names.values()
    return TensorInventory(dict(tensors), _modules_of(tensors), numbered_lists)


def _modules_of(names: Iterable[str]) -> set[str]:
    """Returns the numbered layers and the outer modules that hold these tensors."""
    modules: set[str] = set()
    for name in names:
        modules.update(name[: match.end() - 1] for match in BLOCK.finditer(name))
        words = name.split(".")
        modules.update(".".join(words[:depth]) for depth in range(1, _DEEPEST_MODULE + 1))
    return modules


def first_gap(numbers: Collection[int]) -> int:
    """Returns the lowest number, from 0 up, that is not among these."""
    return next(number for number in range(len(numbers) + 1) if number not in numbers)
