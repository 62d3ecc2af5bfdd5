"""Values of a config that remember their formula, and note each decision that a model's constructor bases on them."""

import builtins
import math
import operator
import sys
from dataclasses import dataclass, field

from torch import nn
from transformers.activations import ACT2FN

from qconvert.models.formulas import INDICES


class UnseenError(Exception):
    """A decision was forced down a way that needs a value which we do not have."""


@dataclass
class Run:
    """One construction of a model, with some decisions forced."""

    forced: dict = field(default_factory=dict)
    decisions: dict = field(default_factory=dict)
    sites: set = field(default_factory=set)  # each condition, with the place in the code that asked
    askers: dict = field(default_factory=dict)  # for each condition, the modules under construction
    pins: set = field(default_factory=set)  # conditions that have only one known way
    loops: list = field(default_factory=list)  # the counts of those that are running
    sizes: dict = field(default_factory=dict)  # the formulas of each tensor, by its storage


run = Run()


def begin(forced):
    global run
    run = Run(forced)
    return run


def decide(condition, natural):
    frame = sys._getframe(1)
    while frame.f_globals["__name__"].startswith(__package__):
        frame = frame.f_back
    if not frame.f_globals["__name__"].startswith("transformers."):
        return natural  # torch's checks of its arguments
    run.sites.add((condition, frame.f_code, frame.f_lasti))
    while frame and not (frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)):
        frame = frame.f_back
    run.askers.setdefault(condition, []).append(frame and frame.f_locals["self"])
    return run.decisions.setdefault(condition, run.forced.get(condition, natural))


def pin(condition):
    run.pins.add(condition)
    decide(condition, True)


def formula(value):
    return value.formula if isinstance(value, Symbol) else repr(value)


def plain(value):
    return value.plain if isinstance(value, Symbol) else value


def symbol(value, text):
    kinds = {int: Whole, float: Real, str: Text, list: Items, tuple: Items}
    if type(value) not in kinds:
        return value
    is_list = isinstance(value, list | tuple)
    made = kinds[type(value)]([symbol(item, f"{text}[{n}]") for n, item in enumerate(value)] if is_list else value)
    made.plain, made.formula = value, text
    return made


class Symbol:
    def __deepcopy__(self, memo):
        return self

    def __copy__(self):
        return self


def _arithmetic(function, sign, reflected):
    def method(self, other):
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        return symbol(function(plain(left), plain(right)), f"({formula(left)} {sign} {formula(right)})")

    return method


def _comparison(function, sign, negated):
    def method(self, other):
        if not isinstance(other, int | float):
            return NotImplemented
        return decide(f"{self.formula} {sign} {formula(other)}", function(self.plain, plain(other))) != negated

    return method


def _call(function):
    def traced(*arguments, **options):
        if options or not any(isinstance(argument, Number) for argument in arguments):
            return function(*arguments, **options)
        return symbol(function(*map(plain, arguments)), f"{function.__name__}({', '.join(map(formula, arguments))})")

    return traced


class Number(Symbol):
    __eq__, __ne__ = (_comparison(operator.eq, "==", negated) for negated in (False, True))
    __lt__, __ge__ = (_comparison(operator.lt, "<", negated) for negated in (False, True))
    __le__, __gt__ = (_comparison(operator.le, "<=", negated) for negated in (False, True))
    __round__, __ceil__, __floor__ = _call(round), _call(math.ceil), _call(math.floor)

    def __hash__(self):
        return hash(self.plain)

    def __bool__(self):
        return decide(self.formula, bool(self.plain))

    def __neg__(self):
        return 0 - self


for _name, _sign in {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
}.items():
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, _name), _sign, False))
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, _name), _sign, True))


class Whole(Number, int):
    pass


class Real(Number, float):
    pass


def _pinning(kind, name):
    def method(self, *arguments, **options):
        pin(self.identity)
        return getattr(kind, name)(self, *arguments, **options)

    return method


class Text(Symbol, str):
    siblings = ()  # the other values of its list

    @property
    def identity(self):
        return f"{self.formula} == {self.plain!r}"

    def __eq__(self, other):
        if not isinstance(other, str):
            return NotImplemented
        other, start = plain(other), f"{self.formula} == "
        if other == self.plain and other in ACT2FN and "activations" in sys._getframe(1).f_globals["__name__"]:
            return True  # any activation would do
        taken = any(value and key.startswith(start) for key, value in run.forced.items())
        return decide(f"{start}{other!r}", other == self.plain and not taken)

    def __ne__(self, other):
        return self.__eq__(other) is not True

    def __hash__(self):
        """It is looked up in a table, so it must be one of the values that we know."""
        if self.plain in ACT2FN:
            return hash(self.plain)
        for value in dict.fromkeys((self.plain, *self.siblings)):
            if self == value:
                return hash(value)
        raise UnseenError(self.formula)


class Items(Symbol, list):
    @property
    def identity(self):
        return f"len({self.formula}) == {len(self.plain)}"

    @property
    def is_per_layer(self):
        return bool(self.plain) and all(isinstance(item, str) for item in self.plain)

    def __getitem__(self, index):
        if isinstance(index, slice):
            pin(self.identity)
            return list.__getitem__(self, index)
        value, text = self.plain[plain(index)], f"{self.formula}[{formula(index)}]"
        if isinstance(value, bool):
            return decide(text, value)
        if isinstance(item := symbol(value, text), Text):
            item.siblings = self.plain
        elif not isinstance(item, Symbol):
            pin(f"{text} == {value!r}")
        return item

    def __contains__(self, item):
        return decide(f"{formula(item)} in {self.formula}", plain(item) in self.plain)

    def __bool__(self):
        return decide(self.formula, bool(self.plain))

    def __iter__(self):
        return (self[index] for index in traced_range(traced_len(self)))


for _name in (
    "lower",
    "upper",
    "split",
    "startswith",
    "endswith",
    "replace",
    "__contains__",
    "__getitem__",
    "__iter__",
):
    setattr(Text, _name, _pinning(str, _name))
for _name in ("__len__", "__add__", "__mul__", "__reversed__", "copy"):
    setattr(Items, _name, _pinning(list, _name))


def _loop(start, count):
    """One turn, with a symbol for its number, stands for them all."""
    depth, loops = len(run.loops), run.loops
    loops.append(formula(count))
    try:
        index = symbol(0, INDICES[depth])
        yield index if formula(start) == "0" else index + start
    finally:
        del loops[depth:]


def traced_range(*arguments):
    if not any(isinstance(argument, Symbol) for argument in arguments):
        return range(*arguments)
    if len(arguments) == 3:
        for argument in arguments:
            pin(f"{formula(argument)} == {plain(argument)}")
        return range(*arguments)
    start, stop = (0, *arguments)[-2:]
    return _loop(start, stop if formula(start) == "0" else stop - start)


def traced_len(items):
    if isinstance(items, Items) and items.is_per_layer:
        return symbol(len(items.plain), f"len({items.formula})")
    return len(items)


def traced_enumerate(items, start=0):
    if not isinstance(items, Items):
        return enumerate(items, start)
    return ((index + start if start else index, items[index]) for index in traced_range(traced_len(items)))


class _LikeInt(type):
    def __instancecheck__(cls, value):
        return isinstance(value, int)

    def __call__(cls, *arguments):
        return _call(builtins.int)(*arguments)


# What a model's source file sees in place of Python's own.
BUILTINS = {
    "range": traced_range,
    "len": traced_len,
    "enumerate": traced_enumerate,
    "int": _LikeInt("int", (), {}),
    "min": _call(min),
    "max": _call(max),
}
