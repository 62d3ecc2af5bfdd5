"""One architecture's entry in the table."""

import ast
import contextlib
import inspect
import re
import sys
from random import Random

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    revert_weight_conversion,
)

from qconvert.checks.headers.completeness import compare
from qconvert.finding_codes import FindingCode
from qconvert.models.census import architectures
from qconvert.models.expected import Expected, common_name
from qconvert.models.formulas import INDICES
from qconvert.models.model import Model
from qconvert.models.names import NUMBER, glob_of, in_any_expert
from tools.tables.expected import samples
from tools.tables.expected.rules import Explorer
from tools.tables.expected.tracing import OPAQUE, derivations, fields_of, is_derived, sections_of, trace, tracing

MARKS = {index: 701 + place for place, index in enumerate(INDICES)}  # numbers to follow through a renaming
KEY = re.compile(r"(?<![\w.'])[A-Za-z_][\w.]*(?![\w.('])")
LEGACY_KEY = re.compile(r"kwargs\.(?:pop|get)\(\s*\"(\w+)\"")


def keys_in(formulas):
    bare = (re.sub("'[^']*'", "", formula) for formula in formulas if formula)
    return {key for formula in bare for key in KEY.findall(formula)} - {*INDICES, "is", "in", "None", "True", "False"}


def tidy(formula):
    return formula and ast.unparse(ast.parse(formula))


class Saver:
    """What `save_pretrained` makes of a parameter."""

    def __init__(self, model):
        steps = [
            step for step in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(step, PrefixChange)
        ]
        model._weight_conversions, self.model = steps or None, model
        back = [step.reverse_transform() for step in reversed(steps)]
        self.converters = [step for step in back if isinstance(step, WeightConverter)]
        self.renamings = [step for step in back if not isinstance(step, WeightConverter)]

    def forms(self, template, shape, rank):
        name = template.format(**MARKS)
        converted, pattern = apply_converters(name, self.converters)
        if pattern is None:
            made = [[apply_renamings(name, self.renamings), shape]]
        else:
            made = self._converted(name, shape, rank) or [[apply_renamings(converted, self.renamings), None]]
        for form in made:
            for index, mark in MARKS.items():
                form[0] = form[0].replace(str(mark), f"{{{index}}}")
        return [] if made == [[template, shape]] else made

    def _converted(self, name, shape, rank):
        """By converting a tensor whose sizes can be told apart."""
        probe = [2 if rank == 3 else 48 * 5, 48 * 7, 48 * 11, 48 * 13, 48 * 17][:rank]
        formulas = dict(zip(probe, shape or [None] * rank, strict=True))
        formulas |= {size // 2: tidy(f"({text}) // 2") for size, text in formulas.items() if text and size > 2}
        with contextlib.suppress(Exception):
            made = revert_weight_conversion(self.model, {name: torch.empty(probe, device="meta")})
            forms = {in_any_expert(key): [formulas.get(size) for size in tensor.shape] for key, tensor in made.items()}
            return [[key, shape and sizes, formulas.get(2) if "*" in key else None] for key, sizes in forms.items()]
        return None


def _rule(name, counts, shape, when, saver, rank):
    counts, shape = [tidy(count) for count in counts], shape and [tidy(size) for size in shape]
    saved = saver.forms(name, shape if shape is None else list(shape), rank)
    loaded = [name, None if shape is None else list(shape)]
    if counts and (listed := f".experts.{{{INDICES[len(counts) - 1]}}}.") in name:
        *counts, experts = counts
        loaded, *saved = ([form[0].replace(listed, ".experts.*."), form[1], experts] for form in (loaded, *saved))
    return [counts, {tidy(condition): value for condition, value in when.items()}, loaded, saved]


def _rules(explorer, saver):
    facts = explorer.explore()
    ranks = {name: len(shape) for name, _, shape in facts if shape is not None}
    order = {name: place for place, name in enumerate(explorer.trace({})[0].tensors)}
    for (name, counts, shape), ways in sorted(
        facts.items(), key=lambda item: (order.get(item[0][0], len(order)), str(item))
    ):
        shaped = [
            when
            for fact, others in facts.items()
            if fact[:2] == (name, counts) and fact[2] is not None
            for when in others
        ]
        for when in ways:
            if name in ranks and (shape is not None or when not in shaped):
                yield _rule(name, counts, shape, when, saver, ranks[name])


def _overridden(config):
    """For each key, the older keys that the config's class takes in its place."""
    found, before = {}, vars(config)
    for name in sorted(set(LEGACY_KEY.findall(inspect.getsource(sys.modules[type(config).__module__])))):
        for value in (6, False):
            with contextlib.suppress(Exception):
                after = vars(type(config)(**{name: value}))
                for key in before.keys() - {name}:
                    if isinstance(before[key], int | str | None) and after.get(key) != before[key]:
                        found.setdefault(key, {})[name] = None
    return found


def _keys(config, used):
    """What `Settings` must know of each key, and of those that they are derived from."""
    keys = {}
    for path, section in sections_of(config):
        fields, state, formulas = fields_of(type(section)), vars(section), derivations(section)
        formulas = {key: tidy(text.replace("@", path)) for key, text in formulas.items()}
        with contextlib.suppress(Exception):
            legacy = {}
            legacy = _overridden(type(section)())
        for full in sorted(used | keys_in(formulas.values())):
            if not full.startswith(path) or "." in (key := full.removeprefix(path)):
                continue
            aliases = [alias for alias, name in section.attribute_map.items() if name == key]
            known = {"aliases": aliases, "legacy": [name for name in legacy.get(key, ()) if name not in aliases]}
            known = {name: value for name, value in known.items() if value}
            value = section.model_type if key == "model_type" else state.get(key)
            if is_derived(section, key) and key != "model_type":
                known["formula"] = formulas.get(key, "")
            elif isinstance(value, bool | str | None) and (key not in fields or fields[key].default == value):
                known["default"] = value
            keys |= {full: known} if known else {}
    return keys


def _ties(model, explorer, saver):
    """Groups of tensors of which files hold one, the heads among them, and patterns of tensors that may be absent."""
    groups, optional = [], []
    parameters = dict(model.named_parameters(remove_duplicate=False))
    shared = {}
    for name, tensor in parameters.items():
        shared.setdefault(id(tensor), []).append(name)
    pairs = [names for names in shared.values() if len(names) > 1]
    for path, inner in model.named_modules():
        if isinstance(inner, PreTrainedModel):
            front = f"{path}." if path else ""
            optional += [*(inner._keys_to_ignore_on_load_missing or ()), *(inner._keys_to_ignore_on_save or ())]
            for target, source in (inner._tied_weights_keys or {}).items():
                if {front + target, front + source} <= parameters.keys():
                    pairs.append([front + source, front + target])
                else:
                    optional += [f"^{re.escape(front)}{each.lstrip('^')}" for each in (target, source)]
    for pair in pairs:
        if any(NUMBER.search(name) for name in pair):
            optional += [NUMBER.sub(lambda _: r"\d+", name) + "$" for name in pair]
        joined = [group for group in groups if set(group) & set(pair)]
        groups = [group for group in groups if group not in joined]
        groups.append(list(dict.fromkeys(name for group in (*joined, pair) for name in group)))
    modules = dict(model.named_modules(remove_duplicate=False))
    heads = [
        name
        for name in (model._tied_weights_keys or ())
        if isinstance(modules.get(name.removesuffix(".weight")), nn.Linear)
    ]
    return [group for group in groups if not any(map(NUMBER.search, group))], heads, optional


def _absent_parts(ours, theirs):
    """The outermost modules, or else tensors, that we have and they lack or have otherwise."""
    same = {name for name in ours if theirs.get(name) == ours[name]}
    kept = {name[: dot.start()] for name in same for dot in re.finditer(r"\.", name)}
    fronts = ([name[: dot.start()] for dot in re.finditer(r"\.|$", name)] for name in ours.keys() - same)
    return sorted({next((front for front in each if front not in kept), each[-1]) for each in fronts})


def _classes(model, base, common):
    """Other classes of the same config share the rules for what they have in common with this one."""
    ours = {common(name): facts for name, facts in base.tensors.items()}
    classes = {}
    for name, other in vars(sys.modules[type(model).__module__]).items():
        is_model = inspect.isclass(other) and issubclass(other, PreTrainedModel) and "PreTrained" not in name
        if is_model and other.config_class is type(model.config) and (found := trace(other, model.config, {})).tensors:
            optional = other._keys_to_ignore_on_load_missing or () if other is not type(model) else ()
            theirs = {
                key: facts for key, facts in found.tensors.items() if not any(re.search(each, key) for each in optional)
            }
            classes[name] = _absent_parts(ours, {common(key): facts for key, facts in theirs.items()})
    return classes


def renamings_of(model_type):
    steps = get_checkpoint_conversion_mapping(model_type) or ()
    plain = [step for step in steps if type(step) is WeightRenaming]
    return [[pattern, step.target_patterns[0]] for step in plain for pattern in step.source_patterns]


def entry_of(model):
    prefix = model.base_model_prefix
    saver, explorer = Saver(model), Explorer(type(model), model.config)

    def common(name):
        return common_name(name, prefix)

    with tracing(model):
        base = explorer.trace({})[0]
        if not base.tensors:
            raise ValueError(base.error or "no tensors")
        explorer.explore()
        classes = _classes(model, base, common)
    ties, untied, optional = _ties(model, explorer, saver)
    rules = [
        rule
        for rule in _rules(explorer, saver)
        if not any(re.search(each, rule[2][0].format(**MARKS)) for each in optional)
    ]
    if any(hasattr(type(section), key) for _, section in sections_of(model.config) for key in OPAQUE):
        for counts, _, loaded, saved in rules:  # the sizes of its layers depend on what we cannot compute
            for form in (loaded, *saved) if counts else ():
                form[1] = None
    inside = any(name.startswith(f"{prefix}.") for name in base.tensors)
    heads = sorted({common(rule[2][0]) for rule in rules if inside and not rule[2][0].startswith(f"{prefix}.")})
    base_class = (
        architectures()[model.config.model_type].base_class if model.config.model_type in architectures() else ""
    )
    classes[""] = sorted({*heads, *classes.get(base_class, ())})
    used = keys_in(
        text for counts, when, loaded, _ in rules for text in (*counts, *when, *(loaded[1] or ()), *loaded[2:])
    )
    keys = _keys(model.config, used)
    sizes = keys_in(text for counts, shape in base.tensors.values() for text in (*counts, *shape))
    sizes = sorted(
        key for key in sizes if not {"formula", "default"} & keys.get(key, {}).keys() and "id2label" not in key
    )
    ties = [
        list(
            dict.fromkeys(
                common(each) for name in tie for each in (name, *(form[0] for form in saver.forms(name, None, 2)))
            )
        )
        for tie in ties
    ]
    untied = [common(each) for name in untied for each in (name, *(form[0] for form in saver.forms(name, None, 2)))]
    return {
        "prefix": prefix,
        "keys": keys,
        "sizes": sizes,
        "classes": classes,
        "heads": heads,
        "ties": ties,
        "untied": untied,
        "rules": rules,
    }


def prune(entry, model_type, model):
    """Drops what an ordinary model belies: a formula misses what a loop carries over, or what passes through C."""
    try:
        config, shapes = samples.saved(model)
    except RuntimeError:  # a changed config that builds, and does not save
        return 0
    findings = compare(Model(config | {"model_type": model_type}, shapes), Expected.from_json(entry)).findings

    def key(name):
        return glob_of(common_name(re.sub(r"\{\w\}", "0", name), entry["prefix"])) + "."

    missing = tuple({key(each.subject) for each in findings if each.code == FindingCode.MISSING_TENSOR})
    misfit = {key(each.subject) for each in findings if each.code == FindingCode.MISFIT_PART}
    entry["rules"] = [
        rule for rule in entry["rules"] if not any(key(form[0]).startswith(missing) for form in (rule[2], *rule[3]))
    ]
    for forms in ([rule[2], *rule[3]] for rule in entry["rules"]):
        for form in forms if any(key(form[0]) in misfit for form in forms) else ():
            form[1] = None
    return len(missing) + len(misfit)


def generate(model_type):
    """The entry, and how many kinds of tensor were pruned from it."""
    random, starts = Random(model_type), list(samples.defaults(model_type))
    models = [model for settings in starts if (model := samples.near(model_type, settings, random, 0))]
    if not models:
        with contextlib.suppress(Exception):
            models = [samples.build(model_type, starts[0])]
    if not models:
        raise ValueError("it does not build")
    entry = entry_of(models[0]) | {"renamings": renamings_of(model_type)}
    models += filter(None, (samples.near(model_type, starts[0], random, share) for share in (0.3, 0.5, 0.7, 0, 0.1)))
    return entry, sum(prune(entry, model_type, model) for model in models)
