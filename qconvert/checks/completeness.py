"""Whether a checkpoint holds all of the model that its config describes.

A finding needs certainty. What depends on a value that the config does not state is left unchecked.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice

from qconvert.checks import Checked
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.models.expected import Expected, Form, Rule, common_name, expected_of
from qconvert.models.formulas import INDICES, UNKNOWN, Settings, has_index
from qconvert.models.model import Model
from qconvert.models.names import BLOCK, expert_in, is_routed
from qconvert.models.stacks import experts_in_stack, is_stack
from qconvert.models.tying import ALWAYS_TIED

Indices = tuple[int, ...]
Experts = dict[str, dict[str, dict[int, str]]]  # tensors' names, by list of experts, name inside an expert, and number
MOST_GAPS = 8  # layers of one list that are named as missing, since a config may claim any number


def check_completeness(model: Model, whole: bool) -> Checked:
    """`whole` is false for a lone file, which may be one shard of many."""
    if not whole:
        return Checked(note="a single file need not be a whole model", ran=False)
    return compare(model, expected_of(model.type) if model.architecture else None)


def compare(model: Model, expected: Expected | None) -> Checked:
    experts, others = _sort_out(model.shapes)
    unlike = list(_unlike_experts(experts))
    if expected is None:
        reason = f"the tensors of {model.type[:60]!r} are unknown" if model.type else "the config has no model_type"
        return Checked(unlike, reason, ran=bool(unlike))
    audit = _Audit(model, expected, experts, others)
    if obstacle := audit.obstacle():
        return Checked(unlike, obstacle, ran=bool(unlike))
    findings = {finding.subject: finding for finding in (*audit.findings(), *unlike)}
    return Checked(list(findings.values()), audit.note())


def _missing(name: str, problem: str) -> Finding:
    return Finding(
        FindingCode.MISSING_TENSOR, name, problem, "A loader leaves it uninitialised", "Convert the model again"
    )


def _misfit(name: str, problem: str) -> Finding:
    return Finding(
        FindingCode.MISFIT_PART, name, problem, "Loading fails", "Correct the config, or convert the model again"
    )


def _first_gap(numbers: Collection[int]) -> int:
    return next(number for number in range(len(numbers) + 1) if number not in numbers)


def _sort_out(names: Collection[str]) -> tuple[Experts, list[str]]:
    experts: Experts = defaultdict(lambda: defaultdict(dict))
    others = []
    for name in names:
        if (expert := expert_in(name)) and is_routed(expert.parent):
            experts[expert.parent][expert.inner][expert.number] = name
        else:
            others.append(name)
    return experts, others


def _unlike_experts(experts: Experts) -> Iterator[Finding]:
    """Every expert of a layer has the same weights, and none is skipped. This needs no config."""
    for parent, leaves in experts.items():
        numbers = set[int]().union(*leaves.values())
        if (gap := _first_gap(numbers)) < len(numbers):
            yield _missing(f"{parent}.{gap}", "this expert is missing")
        for leaf, held in leaves.items():
            for number in sorted(numbers.difference(held)):
                yield _missing(f"{parent}.{number}.{leaf}", "the layer's other experts have it, but this one does not")


def _filled(template: str, indices: Indices) -> str:
    return template.format(**dict(zip(INDICES, indices, strict=False)))


def _list_of(rule: Rule, depth: int) -> str:
    """The name of the layer that its `depth`-th index numbers."""
    return "".join((rule.saved or [rule.loaded])[0].name.partition(f"{{{INDICES[depth]}}}")[:2])


class _Audit:
    """One checkpoint's tensors against the rules of its architecture. Names are matched by their `common_name`."""

    def __init__(self, model: Model, expected: Expected, experts: Experts, others: Sequence[str]) -> None:
        self.model, self.expected, self.settings = model, expected, Settings(model.config, expected.keys)
        self.held: dict[str, list[str]] = defaultdict(list)
        self.numbers: dict[str, tuple[str, set[int]]] = {}  # a list of experts' own name, and who is in it
        for name in others:
            self.held[self.common(name)].append(name)
        for parent, leaves in experts.items():
            self.numbers[self.common(parent)] = parent, set[int]().union(*leaves.values())
            for leaf, names in leaves.items():
                self.held[self.common(f"{parent}.*.{leaf}")] += names.values()
        self.modules = {name[: found.end() - 1] for name in self.held for found in BLOCK.finditer(name)}
        self.modules |= {".".join(name.split(".", depth)[:depth]) for name in self.held for depth in range(1, 6)}
        self.checked: set[str] = set()
        self.gaps: dict[str, str] = {}  # absent layers, and the formula that counts them

    def common(self, name: str) -> str:
        return common_name(name, self.expected.prefix)

    def obstacle(self) -> str | None:
        config, code = self.model.config, self.model.config.get("auto_map")
        if isinstance(code, dict) and any(key.startswith(("AutoModel", "AutoConfig")) for key in code):
            return "the model has its own code"
        if self.model.class_name and self.model.class_name not in self.expected.classes:
            return f"the tensors of {self.model.class_name[:60]!r} are unknown"
        unstated = [key for key in self.expected.sizes if self.settings.value(key) is UNKNOWN]
        # Some versions of transformers leave defaults out as they save, but never every size.
        if unstated and ("transformers_version" not in config or len(unstated) == len(self.expected.sizes)):
            return f"the config does not state {unstated[0]}"
        if 2 * len(self.strangers) > len(self.held):
            return "its tensors do not have transformers' names"
        return None

    def note(self) -> str:
        count, total = sum(len(self.held[name]) for name in self.checked), len(self.model.shapes)
        return f"{count:,} of {total:,} tensors against the config"

    def findings(self) -> Iterator[Finding]:
        due = [(rule, at) for rule, at in self.instances if self._applies(rule, at)]
        for rule, at in due:
            for form in (rule.loaded, *rule.saved):
                if (name := self._name(form, at)) in self.held:
                    self.checked.add(name)
                    yield from self._misfits(form, name, at)
            if self._name(rule.loaded, at) not in self.held:
                yield from self._absences(rule, at)
        for layer, count in self.gaps.items():
            if not self._is_renamed(self.common(layer)):
                yield _missing(layer, f"the config's {count} is {self.settings.size(count)}, and this one is missing")

    def _name(self, form: Form, at: Indices) -> str:
        return _filled(self._templates[form.name], at)

    @cached_property
    def _templates(self) -> dict[str, str]:
        return {f.name: self.common(f.name) for rule in self.expected.rules for f in (rule.loaded, *rule.saved)}

    @cached_property
    def rules(self) -> list[Rule]:
        """Those of this class. A file of the base model alone has no head, whatever class its config names."""
        expected, front = self.expected, f"{self.expected.prefix}."
        has_front = any(front in form.name for rule in expected.rules for form in rule.saved or [rule.loaded])
        is_base = has_front and not any(front in names[0] for names in self.held.values())
        lacks = [
            *expected.classes.get(self.model.class_name, expected.classes[""]),
            *(expected.heads if is_base else ()),
        ]
        starts = tuple(f"{name}." for name in lacks)
        return [rule for rule in expected.rules if not f"{self._templates[rule.loaded.name]}.".startswith(starts)]

    @cached_property
    def instances(self) -> list[tuple[Rule, Indices]]:
        return [(rule, at) for rule in self.rules for at in self._indices(rule, ())]

    def _indices(self, rule: Rule, at: Indices) -> Iterator[Indices]:
        """Of the layers that are there. Those that are not go to `gaps`."""
        if len(at) == len(rule.counts):
            yield at
            return
        count, absent = self.settings.size(rule.counts[len(at)], at), 0
        saved, loaded = _list_of(rule, len(at)), _list_of(rule._replace(saved=()), len(at))
        templates = {self.common(saved), self.common(loaded)}
        for index in range(len(self.held) + 1 if count is None else count):
            here = (*at, index)
            if any(_filled(template, here) in self.modules for template in templates):
                yield from self._indices(rule, here)
                continue
            if count is None or (absent := absent + 1) > MOST_GAPS:
                return
            if all(self._truth(condition, here) is value for condition, value in rule.when.items()):
                self.gaps[_filled(saved, here)] = rule.counts[len(at)]

    def _truth(self, condition: str, at: Indices) -> bool | None:
        value = self.settings.value(condition, at)
        return None if value is UNKNOWN else bool(value)

    def _applies(self, rule: Rule, at: Indices) -> bool:
        if any(self.settings.size(count, at) is None for count in rule.counts) and rule.loaded.shape is None:
            return False  # the last layer may be a draft
        for condition, value in rule.when.items():
            truth = self._truth(condition, at)
            if truth is not value and (truth is not None or self._shown.get((condition, at)) != {value}):
                return False
        return True

    @cached_property
    def _shown(self) -> dict[tuple[str, Indices], set[bool]]:
        """What kind each layer is, by tensors that only one kind has, for configs that do not list the kinds."""
        needs: dict[tuple[str, Indices], set[tuple[str, bool]]] = {}
        for rule, at in self.instances:
            if at and any(self._name(form, at) in self.held for form in (rule.loaded, *rule.saved)):
                when = {item for item in rule.when.items() if has_index(item[0])}
                needs[rule.loaded.name, at] = needs.get((rule.loaded.name, at), when) & when
        shown = defaultdict(set)
        for (_, at), conditions in needs.items():
            for condition, value in conditions:
                shown[condition, at].add(value)
        return shown

    @cached_property
    def strangers(self) -> set[str]:
        """Tensors that no rule has under any condition."""
        return self.held.keys() - {self._name(f, at) for rule, at in self.instances for f in (rule.loaded, *rule.saved)}

    def _misfits(self, form: Form, name: str, at: Indices) -> Iterator[Finding]:
        if form.experts and (count := self.settings.size(form.experts, at)):
            parent, numbers = self.numbers[name.partition(".*.")[0]]
            if (gap := _first_gap(numbers)) < count:
                yield _missing(f"{parent}.{gap}", "this expert is missing")
        if form.shape is None:
            return
        sizes, shapes = [self.settings.size(formula, at) for formula in form.shape], self.model.shapes
        found = {shapes[own]: own for own in reversed(self.held[name])}
        wrong = [(own, shape) for shape, own in found.items() if not _fits(own, shape, sizes)]
        # Tensors outside experts share a common name only by chance, and then one that fits will do.
        for own, shape in islice(wrong, 1) if "*" in name or len(wrong) == len(found) else ():
            pairs = zip(form.shape, sizes, shape, strict=False)
            causes = (f"{formula} is {size}" for formula, size, held in pairs if size not in (None, held))
            cause = next(causes, None) if len(shape) == len(sizes) else None
            implied = f"the config's {cause}" if cause else f"the model's has {len(sizes)} dimensions"
            yield _misfit(own, f"its shape is {list(shape)}, but {implied}")

    def _absences(self, rule: Rule, at: Indices) -> Iterator[Finding]:
        loaded = self._name(rule.loaded, at)
        if loaded in self._served or loaded in self._loaded_strangers:
            return
        for form in rule.saved or [rule.loaded]:
            name = self._name(form, at)
            if name not in self.held and not self._is_renamed(name) and not self._has_other_experts(name):
                yield _missing(_filled(form.name, at).removesuffix(".*"), "the config implies it, but no file has it")

    @cached_property
    def _loaded_strangers(self) -> set[str]:
        return {self.common(self.expected.loaded_name(self.held[name][0])) for name in self.strangers}

    @cached_property
    def _served(self) -> set[str]:
        """Tensors that need no finding, since one that they are tied to is there, or has the finding."""
        flags = [self.settings.value(key) for key in ("tie_word_embeddings", "text_config.tie_word_embeddings")]
        apart = set[str]()
        if False in flags and True not in flags:
            # The one flag parts every tie, so that an untied BART needs an embedding for each of its stacks.
            apart.update(self.expected.untied, *(() if self.model.type in ALWAYS_TIED else self.expected.ties))
        here = {self._name(rule.loaded, at) for rule, at in self.instances if not at}
        served = set()
        for tie in self.expected.ties:
            names = [name for name in tie if name not in apart]
            stored = any(name in self.held for name in names)
            served |= set(names) - set([] if stored else [name for name in names if name in here][:1])
        return served

    @cached_property
    def _stranger_parts(self) -> set[str]:
        known = {template.partition(".")[0] for template in self._templates.values()}
        return {name.partition(".")[0] for name in self.strangers if BLOCK.search(name)} - known - {"mtp"}

    def _is_renamed(self, name: str) -> bool:
        """Whether its whole part, such as a vision tower, is absent while the files have a part that we do not know."""
        part = name.partition(".")[0]
        return bool(self._stranger_parts) and part not in self.modules and name.count(".") > 1

    @cached_property
    def _stranger_experts(self) -> set[str]:
        """The modules whose experts are stacked, or apart, in a way of their own."""
        stacks = (name for name in self.strangers if is_stack(name, self.model.shapes[self.held[name][0]]))
        lists = {*map(experts_in_stack, stacks), *(name.partition(".*.")[0] for name in self.strangers if "*" in name)}
        return {name.rpartition(".")[0] for name in lists}

    def _has_other_experts(self, name: str) -> bool:
        if "experts." in name and (block := name.rpartition(".experts.")[0]):
            return block in self._stranger_experts
        stack = name.removesuffix(".weight").rpartition(".")[0]
        return is_stack(name, (1, 1, 1)) and stack in self._stranger_experts


def _fits(name: str, shape: tuple[int, ...], sizes: Sequence[int | None]) -> bool:
    """Stacked experts lie either way round, which the engines' own rules judge."""
    ways = [shape, (*shape[:-2], *shape[:-3:-1])] if is_stack(name, shape) else [shape]
    return len(shape) == len(sizes) and any(
        all(size in (None, held) for size, held in zip(sizes, way, strict=True)) for way in ways
    )
