"""One checkpoint's tensors against the rules of its architecture, which `models/expected.py` holds.

A rule describes one parameter in every layer of a list. With a layer's indices filled in, it is an *instance*.
Names are matched by their `common_name`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from qconvert.checks.headers.tensor_inventory import TensorInventory, first_gap
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.models.expected import Expected, Form, Rule, common_name
from qconvert.models.formulas import INDICES, UNKNOWN, Settings, has_index
from qconvert.models.model import Model
from qconvert.models.names import BLOCK
from qconvert.models.stacks import experts_in_stack, is_stack
from qconvert.models.tying import ALWAYS_TIED

Indices = tuple[int, ...]  # a layer's number in each list that holds it, outermost first
Instance = tuple[Rule, Indices]
MOST_GAPS = 8  # layers of one list that are named as missing, since a config may claim any number
_ANY_STACK_SHAPE = (1, 1, 1)
_TYING_KEYS = ("tie_word_embeddings", "text_config.tie_word_embeddings")


def missing_tensor(name: str, problem: str) -> Finding:
    """Returns the finding for a tensor, an expert or a whole layer that should be there."""
    effect = "A loader leaves it uninitialised"
    return Finding(FindingCode.MISSING_TENSOR, name, problem, effect, "Convert the model again")


@dataclass
class _Layers:
    """Which of the layers that the config counts are in the checkpoint."""

    instances: list[Instance] = field(default_factory=list)  # of the layers that are there
    gaps: dict[str, str] = field(default_factory=dict)  # each absent layer's name, and the formula that counts it


@dataclass
class ArchitectureAudit:
    """Finds the tensors that a config implies, and that the checkpoint lacks or has in another shape."""

    model: Model
    expected: Expected
    inventory: TensorInventory

    def obstacle(self) -> str | None:
        """Returns why this checkpoint cannot be held to the rules with certainty, or None if it can."""
        sizes = self.expected.sizes
        unstated = [key for key in sizes if self._settings.value(key) is UNKNOWN]
        # Some versions of transformers leave defaults out as they save, but never every size.
        if unstated and ("transformers_version" not in self.model.config or len(unstated) == len(sizes)):
            return f"the config does not state {unstated[0]}"
        if 2 * len(self._unknown_tensors) > len(self.inventory.tensors):
            return "its tensors do not have transformers' names"
        return None

    def findings(self) -> Iterator[Finding]:
        """Yields a finding for each tensor that is misshapen or missing, and then for each whole layer that is."""
        for rule, indices in self._required:
            for form in _forms_of(rule):
                if self._is_stored(form, indices):
                    yield from self._missing_expert(form, indices)
                    yield from self._wrong_shape(form, indices)
            if not self._is_stored(rule.loaded, indices):
                yield from self._missing_tensors(rule, indices)
        for layer, formula in self._layers.gaps.items():
            if not self._may_be_renamed(self._common(layer)):
                problem = f"the config's {formula} is {self._settings.size(formula)}, and this one is missing"
                yield missing_tensor(layer, problem)

    def count_checked(self) -> int:
        """Returns how many of the stored tensors the config implies."""
        return sum(len(self.inventory.tensors.get(name, ())) for name in self._names_of(self._required))

    # Names

    @cached_property
    def _settings(self) -> Settings:
        return Settings(self.model.config, self.expected.keys)

    @cached_property
    def _templates(self) -> dict[str, str]:
        """The common name of each form, with its indices still to be filled in."""
        templates = {}
        for rule in self.expected.rules:
            for form in _forms_of(rule):
                templates[form.name] = self._common(form.name)
        return templates

    def _common(self, name: str) -> str:
        return common_name(name, self.expected.prefix)

    def _name(self, form: Form, indices: Indices) -> str:
        return _filled(self._templates[form.name], indices)

    def _names_of(self, instances: Sequence[Instance]) -> set[str]:
        """Returns every name under which these instances may be stored."""
        names: set[str] = set()
        for rule, indices in instances:
            names.update(self._name(form, indices) for form in _forms_of(rule))
        return names

    def _is_stored(self, form: Form, indices: Indices) -> bool:
        return self._name(form, indices) in self.inventory.tensors

    # Which instances the checkpoint must have

    def _rules_of_class(self) -> list[Rule]:
        """Returns the rules of the config's class. A file of the base model alone has no head, whatever that is."""
        classes = self.expected.classes
        absent_modules = list(classes.get(self.model.class_name, classes[""]))
        if self._is_base_model():
            absent_modules += self.expected.heads
        absent_prefixes = tuple(f"{module}." for module in absent_modules)
        rules = self.expected.rules
        return [rule for rule in rules if not f"{self._templates[rule.loaded.name]}.".startswith(absent_prefixes)]

    def _is_base_model(self) -> bool:
        """Whether no tensor has the prefix under which a model with a head saves its base model."""
        prefix = f"{self.expected.prefix}."
        if any(prefix in names[0] for names in self.inventory.tensors.values()):
            return False
        return any(_is_saved_under(rule, prefix) for rule in self.expected.rules)

    @cached_property
    def _layers(self) -> _Layers:
        layers = _Layers()
        for rule in self._rules_of_class():
            self._find_layers(rule, (), layers)
        return layers

    def _find_layers(self, rule: Rule, outer: Indices, layers: _Layers) -> None:
        """Adds to `layers` a rule's instances and gaps inside the layer that `outer` numbers."""
        depth = len(outer)
        if depth == len(rule.counts):
            layers.instances.append((rule, outer))
            return
        count = self._settings.size(rule.counts[depth], outer)
        saved_layer = _layer_template(_saved_forms(rule)[0], depth)
        templates = {self._common(saved_layer), self._common(_layer_template(rule.loaded, depth))}
        # A list whose length the config does not state ends at its first gap.
        most_layers = len(self.inventory.tensors) + 1 if count is None else count
        gap_count = 0
        for number in range(most_layers):
            indices = (*outer, number)
            if any(_filled(template, indices) in self.inventory.modules for template in templates):
                self._find_layers(rule, indices, layers)
                continue
            gap_count += 1
            if count is None or gap_count > MOST_GAPS:
                return
            if all(self._truth(condition, indices) is wanted for condition, wanted in rule.when.items()):
                layers.gaps[_filled(saved_layer, indices)] = rule.counts[depth]

    def _truth(self, condition: str, indices: Indices) -> bool | None:
        """Returns whether the config meets a condition in this layer, or None if it does not say."""
        value = self._settings.value(condition, indices)
        return None if value is UNKNOWN else bool(value)

    @cached_property
    def _required(self) -> list[Instance]:
        return [(rule, indices) for rule, indices in self._layers.instances if self._is_required(rule, indices)]

    def _is_required(self, rule: Rule, indices: Indices) -> bool:
        """Whether a layer surely has this parameter, by the config or else by the layer's other tensors."""
        has_unknown_count = any(self._settings.size(count, indices) is None for count in rule.counts)
        if has_unknown_count and rule.loaded.shape is None:
            return False  # the last layer may be a draft
        for condition, wanted in rule.when.items():
            truth = self._truth(condition, indices)
            if truth is None:
                is_met = self._truths_shown_by_tensors.get((condition, indices)) == {wanted}
            else:
                is_met = truth is wanted
            if not is_met:
                return False
        return True

    @cached_property
    def _truths_shown_by_tensors(self) -> dict[tuple[str, Indices], set[bool]]:
        """What kind each layer is, by tensors that only one kind has, for configs that do not list the kinds."""
        # A parameter may have several rules. Its presence shows only the conditions that all of them share.
        shared_conditions: dict[tuple[str, Indices], set[tuple[str, bool]]] = {}
        for rule, indices in self._layers.instances:
            if indices and any(self._is_stored(form, indices) for form in _forms_of(rule)):
                conditions = {(condition, wanted) for condition, wanted in rule.when.items() if has_index(condition)}
                parameter = (rule.loaded.name, indices)
                shared_conditions[parameter] = shared_conditions.get(parameter, conditions) & conditions
        truths = defaultdict(set)
        for (_, indices), conditions in shared_conditions.items():
            for condition, truth in conditions:
                truths[condition, indices].add(truth)
        return truths

    # Tensors that are stored

    def _missing_expert(self, form: Form, indices: Indices) -> Iterator[Finding]:
        """Yields a finding for the first expert that the config counts and this list lacks."""
        count = self._settings.size(form.experts, indices) if form.experts else None
        if not count:
            return
        parent, numbers = self.inventory.expert_lists[self._name(form, indices).partition(".*.")[0]]
        gap = first_gap(numbers)
        if gap < count:
            yield missing_tensor(f"{parent}.{gap}", "this expert is missing")

    def _wrong_shape(self, form: Form, indices: Indices) -> Iterator[Finding]:
        """Yields a finding for one of the tensors of this form, if their shapes are not what the config implies."""
        if form.shape is None:
            return
        name = self._name(form, indices)
        sizes = [self._settings.size(formula, indices) for formula in form.shape]
        first_of_shape = {self.model.shapes[stored]: stored for stored in reversed(self.inventory.tensors[name])}
        wrong_shapes = [shape for shape, stored in first_of_shape.items() if not _fits(stored, shape, sizes)]
        # Tensors outside experts share a common name only by chance, and then one that fits will do.
        if not wrong_shapes or ("*" not in name and len(wrong_shapes) < len(first_of_shape)):
            return
        shape = wrong_shapes[0]
        problem = f"its shape is {list(shape)}, but {_implied_size(form.shape, sizes, shape)}"
        mend = "Correct the config, or convert the model again"
        yield Finding(FindingCode.MISFIT_PART, first_of_shape[shape], problem, "Loading fails", mend)

    # Tensors that are not stored, and what excuses them

    def _missing_tensors(self, rule: Rule, indices: Indices) -> Iterator[Finding]:
        """Yields a finding for each saved tensor of a parameter that is not stored under its loaded name."""
        loaded_name = self._name(rule.loaded, indices)
        if loaded_name in self._served_by_ties or loaded_name in self._loaded_names_of_unknown_tensors:
            return
        for form in _saved_forms(rule):
            name = self._name(form, indices)
            if name in self.inventory.tensors or self._may_be_renamed(name) or self._has_unknown_experts(name):
                continue
            shown_name = _filled(form.name, indices).removesuffix(".*")
            yield missing_tensor(shown_name, "the config implies it, but no file has it")

    @cached_property
    def _unknown_tensors(self) -> set[str]:
        """The common names of the stored tensors that no rule has under any condition."""
        return self.inventory.tensors.keys() - self._names_of(self._layers.instances)

    @cached_property
    def _loaded_names_of_unknown_tensors(self) -> set[str]:
        """What transformers renames the unknown tensors to as it loads them."""
        stored_names = [self.inventory.tensors[name][0] for name in self._unknown_tensors]
        return {self._common(self.expected.loaded_name(stored)) for stored in stored_names}

    @cached_property
    def _served_by_ties(self) -> set[str]:
        """The tensors that need no finding, since one that they are tied to is there, or has the finding."""
        untied = self._untied_tensors()
        outside_layers = {self._name(rule.loaded, ()) for rule, indices in self._layers.instances if not indices}
        served: set[str] = set()
        for tie in self.expected.ties:
            names = [name for name in tie if name not in untied]
            if any(name in self.inventory.tensors for name in names):
                served.update(names)
            else:
                reported = next((name for name in names if name in outside_layers), None)
                served.update(name for name in names if name != reported)
        return served

    def _untied_tensors(self) -> set[str]:
        """Returns the tensors that must be stored apart because the config unties the head."""
        flags = [self._settings.value(key) for key in _TYING_KEYS]
        if False not in flags or True in flags:
            return set()
        untied = set(self.expected.untied)
        if self.model.type not in ALWAYS_TIED:
            # The one flag parts every tie, so that an untied BART needs an embedding for each of its stacks.
            for tie in self.expected.ties:
                untied.update(tie)
        return untied

    @cached_property
    def _has_unknown_part(self) -> bool:
        """Whether the files have layers under a top module that no rule knows, other than a draft's."""
        known_parts = {template.partition(".")[0] for template in self._templates.values()}
        parts = {name.partition(".")[0] for name in self._unknown_tensors if BLOCK.search(name)}
        return bool(parts - known_parts - {"mtp"})

    def _may_be_renamed(self, name: str) -> bool:
        """Whether its whole part, such as a vision tower, is absent while the files have a part that we do not know."""
        part = name.partition(".")[0]
        return self._has_unknown_part and part not in self.inventory.modules and name.count(".") > 1

    @cached_property
    def _blocks_with_unknown_experts(self) -> set[str]:
        """The modules whose experts are stacked, or apart, in a way that no rule has."""
        expert_lists = set()
        for name in self._unknown_tensors:
            if is_stack(name, self.model.shapes[self.inventory.tensors[name][0]]):
                expert_lists.add(experts_in_stack(name))
            if "*" in name:
                expert_lists.add(name.partition(".*.")[0])
        return {name.rpartition(".")[0] for name in expert_lists}

    def _has_unknown_experts(self, name: str) -> bool:
        """Whether this is a tensor of experts, and their block stores them in a way that no rule has."""
        block = name.rpartition(".experts.")[0]
        if block:
            return block in self._blocks_with_unknown_experts
        block = name.removesuffix(".weight").rpartition(".")[0]
        return is_stack(name, _ANY_STACK_SHAPE) and block in self._blocks_with_unknown_experts


def _forms_of(rule: Rule) -> tuple[Form, ...]:
    """Returns a parameter as it is loaded, and then as it is saved."""
    return (rule.loaded, *rule.saved)


def _saved_forms(rule: Rule) -> Sequence[Form]:
    return rule.saved or [rule.loaded]


def _is_saved_under(rule: Rule, prefix: str) -> bool:
    return any(prefix in form.name for form in _saved_forms(rule))


def _filled(template: str, indices: Indices) -> str:
    return template.format(**dict(zip(INDICES, indices, strict=False)))


def _layer_template(form: Form, depth: int) -> str:
    """Returns a form's name up to the index at this depth, such as `model.layers.{i}`."""
    before, placeholder, _ = form.name.partition("{" + INDICES[depth] + "}")
    return before + placeholder


def _fits(name: str, shape: tuple[int, ...], sizes: Sequence[int | None]) -> bool:
    """Whether a shape has these sizes. Stacked experts may lie either way round, which the engines' rules judge."""
    if len(shape) != len(sizes):
        return False
    if _has_sizes(shape, sizes):
        return True
    transposed = (*shape[:-2], *reversed(shape[-2:]))
    return is_stack(name, shape) and _has_sizes(transposed, sizes)


def _has_sizes(shape: tuple[int, ...], sizes: Sequence[int | None]) -> bool:
    """Whether each dimension has its size, where that is known."""
    return all(size in (None, dimension) for size, dimension in zip(sizes, shape, strict=True))


def _implied_size(formulas: Sequence[str | None], sizes: Sequence[int | None], shape: tuple[int, ...]) -> str:
    """Says in a clause what the config implies, where a shape first departs from it."""
    if len(shape) == len(sizes):
        for formula, size, dimension in zip(formulas, sizes, shape, strict=True):
            if size not in (None, dimension):
                return f"the config's {formula} is {size}"
    return f"the model's has {len(sizes)} dimensions"
