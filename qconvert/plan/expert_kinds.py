"""Planning each kind of weight once.

A model may have 300,000 weights, nearly all of them experts. Those of one layer that have the same name inside their
expert and are stored in the same way are of one kind, and one operation stands for them all until a run needs theirs.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property
from itertools import compress
from typing import TypeVar, cast

from qconvert.io.header import Tensor, Tensors
from qconvert.models.names import Member, expert_in
from qconvert.plan.operations import Copy, Operation, Quantize
from qconvert.plan.source import StoredModel
from qconvert.weights.derived import oriented, renamer
from qconvert.weights.weight import View, Weight, dense, weights_in

T = TypeVar("T")


def stand_ins_of(source: StoredModel, marks: Mapping[str, object]) -> list[str]:
    """For each weight, the name of the one that stands for it. Weights whose `marks` differ are of different kinds.

    The first of a kind stands only for itself, since it is the one that a reason names, and so does expert 0, on which
    engines are judged. The next stands for the rest.
    """
    stored, history = source.reading.weights.stored, source.history
    seen: set[object] = set()
    kinds: dict[object, str] = {}
    names, parse = list(stored), cache(_member)
    for place, (name, held) in enumerate(stored.items()):
        layer, dot, rest = name.rpartition(".experts.")  # layers repeat the same rests, so each is parsed once
        if dot and (member := parse(rest)):
            kind: object = layer, member.inner, held[1:] if isinstance(held, Tensor) else _form(held)
            if (marks and name in marks) or (history and name in history):
                kind = kind, marks.get(name), *history.get(name, ())
            if member.number and (other := kinds.get(kind)):
                names[place] = other
            elif member.number and kind in seen and len(held.shape) < 3:  # or it may be a stack of its own
                kinds[kind] = name
            else:
                seen.add(kind)
    return names


def _member(rest: str) -> Member | None:
    """None unless it lies in a module of one expert, as `3.up_proj.weight` does."""
    member = expert_in(f"experts.{rest}")
    return member if member and member.parent == "experts" and member.inner != "weight" else None


def _form(weight: Weight) -> tuple[object, ...]:
    """All that a plan may depend on, but its names."""
    bare = weight.shape, weight.scheme, weight.transposed, weight.scale_divides, weight.groups is None
    update = weight.update and weight.update.form
    return *bare, update, *[tensor[1:] for tensor in weight.tensors], *[extra.kind for extra in weight.extras]


def held_in(source: View | Tensor) -> Sequence[Weight | Tensor]:
    return (source,) if isinstance(source, Tensor) else weights_in(source)


def scale_set_of(name: str, kind: Quantize) -> str:
    """That of a weight of this kind."""
    if name == kind.target.name:
        return kind.scale_set
    return f"{name.rsplit('.', 2)[0]}.{kind.scale_set.rpartition('.')[2]}"


def _maker(kind: Operation) -> Callable[[str, View | Tensor], Operation]:
    """Makes the operation of another weight of this kind, from its target's name and its source."""
    shared = {field.name: getattr(kind, field.name) for field in fields(kind) if field.name not in ("source", "target")}
    rename, transposed = renamer(kind.target), isinstance(kind.source, Weight) and kind.source.transposed

    def make(name: str, source: View | Tensor) -> Operation:
        view = dense(source) if isinstance(source, Tensor) else source
        view = oriented(view, transposed) if isinstance(view, Weight) else view
        target = view if isinstance(kind, Copy) and isinstance(view, Weight) else rename(name)
        op = type(kind)(view, target, **shared)
        if isinstance(op, Quantize) and isinstance(kind, Quantize):
            op.scale_set = sys.intern(scale_set_of(name, kind))
        return op

    return make


@dataclass(frozen=True)
class Operations:
    """Operations in order, as three columns. Iterating makes them, which is slow beside all else that it offers."""

    names: Sequence[str]  # of each one's target
    sources: Sequence[View | Tensor]
    like: Sequence[Operation]  # the one that stands for it, which may be itself

    @staticmethod
    def of(operations: Sequence[Operation]) -> "Operations":
        """Each stands for itself."""
        return Operations([op.target.name for op in operations], [op.source for op in operations], operations)

    @staticmethod
    def for_weights(
        source: StoredModel, stand_ins: Sequence[str], planned: Mapping[str, "Operation | Operations"]
    ) -> "Operations":
        """`planned` has the operation of each stand-in, or else all those that take its place."""
        stored, each = source.reading.weights.stored, list(map(planned.__getitem__, stand_ins))
        if all(isinstance(op, Operation) for op in planned.values()):
            return Operations(list(stored), list(stored.values()), cast(list[Operation], each))
        names, sources, like = list[str](), list[View | Tensor](), list[Operation]()
        for (name, held), own in zip(stored.items(), each, strict=True):
            run = own if isinstance(own, Operations) else Operations([name], [held], [own])
            names += run.names
            sources += run.sources
            like += run.like
        return Operations(names, sources, like)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Operation]:
        makers = {}
        for name, source, kind in zip(self.names, self.sources, self.like, strict=True):
            if name == kind.target.name:
                yield kind
                continue
            if id(kind) not in makers:
                makers[id(kind)] = _maker(kind)
            yield makers[id(kind)](name, source)

    @cached_property
    def kinds(self) -> list[Operation]:
        return list(dict(zip(map(id, self.like), self.like, strict=True)).values())

    def at(self, places: Sequence[int]) -> "Operations":
        return Operations(
            [self.names[i] for i in places], [self.sources[i] for i in places], [self.like[i] for i in places]
        )

    def each(self, function: Callable[[Operation], T]) -> Iterator[T]:
        """Its result for each operation, from one call for each kind."""
        results = {id(kind): function(kind) for kind in self.kinds}
        return map(results.__getitem__, map(id, self.like))

    def where(self, test: Callable[[Operation], object]) -> Iterator[tuple[str, Operation]]:
        """The name and the kind of each whose kind passes."""
        passing = [(kind.target.name, kind) for kind in self.kinds if test(kind)]
        if any(expert_in(name) for name, _ in passing):  # no other stands for more than itself
            yield from compress(zip(self.names, self.like, strict=True), self.each(test))
        else:
            yield from passing

    def tensors(self) -> Iterator[Tensors]:
        """All that they write, in no order."""
        members = defaultdict(list)
        for name, kind in zip(self.names, map(id, self.like), strict=True):
            members[kind].append(name)
        for op in self.kinds:
            names, target = members[id(op)], op.target
            start = len(target.module)
            end = start - len(target.name) or None
            for own, dtype, shape in target.tensors:
                if names == [target.name]:  # it may carry tensors that are not named after it
                    yield Tensors([own], dtype, shape)
                else:
                    last = own[start:]
                    yield Tensors(names if own == target.name else [name[:end] + last for name in names], dtype, shape)
