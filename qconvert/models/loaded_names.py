"""From the names that transformers gives a loaded model's parameters to the tensors in its files."""

import re
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from qconvert.models.expected import Expected, Rule, common_name, expected_of
from qconvert.models.formulas import INDICES, Settings
from qconvert.models.model import Model
from qconvert.models.names import NUMBER, expert_in

_INDEX = re.compile(r"\{(\w)\}")


class Instance(NamedTuple):
    """A rule of the architecture, in one layer."""

    rule: Rule
    indices: tuple[int, ...]

    def filled(self, template: str) -> str:
        """Returns one of the rule's names, with this layer's numbers in it."""
        return template.format(**dict(zip(INDICES, self.indices, strict=False)))


class LoadedNames:
    """Translates between one model's names in transformers and in its files."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @cached_property
    def expected(self) -> Expected | None:
        """The tensors of its architecture. None if transformers does not have that."""
        return expected_of(self.model.type) if self.model.architecture else None

    def common(self, name: str) -> str:
        """Returns a name without what differs between this architecture's classes and versions."""
        return common_name(name, self.model.base_prefix)

    def stored(self, name: str) -> set[str]:
        """Returns the stored tensors that a parameter may be: one, unless it is absent or its name is ambiguous."""
        if name in self.model.shapes:
            return {name}
        tensors = self._by_common_name.get(self.common(name))
        if tensors:
            return tensors
        for instance in self.instances(name):
            if len(instance.rule.saved) != 1:
                continue
            saved_name = instance.filled(instance.rule.saved[0].name)
            tensors = self._by_common_name.get(self.common(saved_name))
            if tensors:
                return tensors
        return set()

    def instances(self, name: str) -> list[Instance]:
        """Returns the rules that describe a tensor, under its loaded name or its saved one."""
        common = self.common(name)
        instances = []
        for pattern, rule in self._rules.get(NUMBER.sub("#", common), ()):
            match = re.fullmatch(pattern, common)
            if match:
                numbers = match.groupdict()
                indices = tuple(int(numbers[index]) for index in INDICES if index in numbers)
                instances.append(Instance(rule, indices))
        return instances

    def settings(self, config: dict[str, object]) -> Settings:
        """Returns a config as transformers reads it for this architecture."""
        return Settings(config, self.expected.keys if self.expected else {})

    def is_in_class(self, name: str, class_name: str) -> bool:
        """Whether the class has this tensor. A classifier, for one, has no language model's head."""
        if self.expected is None:
            return True
        absent = tuple(f"{module}." for module in self.expected.classes.get(class_name, ()))
        return not f"{self.common(name)}.".startswith(absent)

    @cached_property
    def _by_common_name(self) -> dict[str, set[str]]:
        """The stored tensors, by the common form of each name that they may have."""
        tensors = defaultdict(set)
        for name in self.model.shapes:
            for spelling in self._spellings(name):
                tensors[self.common(spelling)].add(name)
        return tensors

    def _spellings(self, name: str) -> list[str]:
        spellings = [name]
        if self.expected:
            spellings.append(self.expected.loaded_name(name))
        if name.endswith(".weight") and not expert_in(name):
            module = self.model.transformers_name(name.removesuffix(".weight"))
            if module:
                spellings.append(f"{module}.weight")
        return spellings

    @cached_property
    def _rules(self) -> dict[str, list[tuple[str, Rule]]]:
        """Each rule with a pattern for its names, by those names without their numbers."""
        if self.expected is None:
            return {}
        rules = defaultdict(list)
        for rule in self.expected.rules:
            templates = [self.common(form.name) for form in (rule.loaded, *rule.saved)]
            for template in dict.fromkeys(templates):
                key = NUMBER.sub("#", _INDEX.sub("0", template))
                rules[key].append((_pattern_for(template), rule))
        return rules


def _pattern_for(template: str) -> str:
    """Returns a regular expression for the names that a template gives, with a named group for each index."""
    pattern = ""
    for place, piece in enumerate(_INDEX.split(template)):  # text and indices alternate
        pattern += rf"(?P<{piece}>\d+)" if place % 2 else re.escape(piece)
    return pattern
