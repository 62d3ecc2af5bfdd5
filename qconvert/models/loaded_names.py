"""From the names that transformers gives a loaded model's parameters to the tensors in its files."""

import re
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from qconvert.models.expected import Rule, common_name, expected_of
from qconvert.models.formulas import INDICES, Settings
from qconvert.models.model import Model
from qconvert.models.names import NUMBER, expert_in

_INDEX = re.compile(r"\{(\w)\}")


class Instance(NamedTuple):
    """A rule of the architecture, in one layer."""

    rule: Rule
    indices: tuple[int, ...]

    def filled(self, template: str) -> str:
        return template.format(**dict(zip(INDICES, self.indices, strict=False)))


class LoadedNames:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.expected = expected_of(model.type) if model.architecture else None

    def common(self, name: str) -> str:
        return common_name(name, self.model.base_prefix)

    def stored(self, name: str) -> set[str]:
        """The stored tensors that a parameter may be. It has one, unless it is absent or its name is ambiguous."""
        if name in self.model.shapes:
            return {name}
        if found := self._by_common_name.get(self.common(name)):
            return found
        for instance in self.instances(name):
            forms = instance.rule.saved
            if len(forms) == 1 and (found := self._by_common_name.get(self.common(instance.filled(forms[0].name)))):
                return found
        return set()

    def instances(self, name: str) -> list[Instance]:
        """The rules that describe a tensor, under its loaded name or its saved one."""
        common = self.common(name)
        found = []
        for pattern, rule in self._rules.get(NUMBER.sub("#", common), ()):
            if match := re.fullmatch(pattern, common):
                numbers = match.groupdict()
                found.append(Instance(rule, tuple(int(numbers[index]) for index in INDICES if index in numbers)))
        return found

    def settings(self, config: dict[str, object]) -> Settings:
        return Settings(config, self.expected.keys if self.expected else {})

    def is_in_class(self, name: str, class_name: str) -> bool:
        """Whether the class has this tensor, as a classifier has no language model's head."""
        lacks = self.expected.classes.get(class_name, ()) if self.expected else ()
        return not f"{self.common(name)}.".startswith(tuple(f"{module}." for module in lacks))

    @cached_property
    def _by_common_name(self) -> dict[str, set[str]]:
        names = defaultdict[str, set[str]](set)
        for name in self.model.shapes:
            spellings = [name, self.expected.loaded_name(name)] if self.expected else [name]
            if name.endswith(".weight") and not expert_in(name):
                loaded = self.model.transformers_name(name.removesuffix(".weight"))
                spellings += [f"{loaded}.weight"] if loaded else []
            for spelling in spellings:
                names[self.common(spelling)].add(name)
        return names

    @cached_property
    def _rules(self) -> dict[str, list[tuple[str, Rule]]]:
        """Each rule with a pattern for its names, by those names without their numbers."""
        rules = defaultdict(list)
        for rule in self.expected.rules if self.expected else ():
            for template in dict.fromkeys(self.common(form.name) for form in (rule.loaded, *rule.saved)):
                pieces = _INDEX.split(template)
                pieces[::2] = map(re.escape, pieces[::2])
                pieces[1::2] = [rf"(?P<{index}>\d+)" for index in pieces[1::2]]
                rules[NUMBER.sub("#", _INDEX.sub("0", template))].append(("".join(pieces), rule))
        return rules
