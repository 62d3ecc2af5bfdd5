"""Planning each kind of weight once.

A model may have 300,000 weights, nearly all of them experts. Those of one layer that have the same name inside their
expert and are stored in the same way are of one kind, and one operation stands for them all until a run needs theirs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TypeVar

from qconvert.layouts.weight import View, Weight, dense, oriented, renamed, weights_in
from qconvert.models.names import EXPERT, is_routed
from qconvert.plan.operations import Copy, Operation, Quantize
from qconvert.plan.source import StoredModel
from qconvert.storage.header import Tensor, Tensors

T = TypeVar("T")


def stand_ins_of(source: StoredModel, marks: Mapping[str, object]) -> list[str]:
    """For each weight, the name of the one that stands for it. Weights whose `marks` differ are of different kinds.

    The first of a kind stands only for itself, since it is the one that a reason names, and so does expert 0, on which
    engines are judged. The next stands for the rest.
    """
    stored, history = source.reading.weights.stored, source.history
    seen: set[object] = set()
    kinds: dict[object, str] = {}
    names = list(stored)
    for place, (expert, held) in enumerate(zip(map(EXPERT.match, stored), stored.values(), strict=True)):
        if expert:
            name, (parent, number, inner) = expert.string, expert.groups()
            kind: object = (
                (parent, inner, held.dtype, held.shape) if isinstance(held, Tensor) else (parent, inner, _form(held))
            )
            if name in marks or name in history:
                kind = kind, marks.get(name), *history.get(name, ())
            if (other := kinds.get(kind)) and number.strip("0"):
                names[place] = other
            elif kind in seen and number.strip("0") and is_routed(parent) and inner != "weight":
                kinds[kind] = name
            else:
                seen.add(kind)
    return names


def _form(weight: Weight) -> tuple[object, ...]:
    """All that a plan may depend on, but its names."""
    bare = weight.shape, weight.scheme, weight.transposed, weight.scale_divides, weight.groups is None
    return *bare, *[tensor[1:] for tensor in weight.tensors], *[extra.kind for extra in weight.extras]


def held_in(source: View | Tensor) -> Sequence[Weight | Tensor]:
    return (source,) if isinstance(source, Tensor) else weights_in(source)


def scale_set_of(name: str, kind: Quantize) -> str:
    """That of a weight of this kind."""
    if name == kind.target.name:
        return kind.scale_set
    return f"{name.rsplit('.', 2)[0]}.{kind.scale_set.rpartition('.')[2]}"


def _operation(name: str, source: View | Tensor, kind: Operation) -> Operation:
    if name == kind.target.name:
        return kind
    view = dense(source) if isinstance(source, Tensor) else source
    if isinstance(view, Weight) and isinstance(kind.source, Weight):
        view = oriented(view, kind.source.transposed)
        if isinstance(kind, Copy):
            return replace(kind, source=view, target=view)
    target = renamed(kind.target, name)
    if isinstance(kind, Quantize):
        return replace(kind, source=view, target=target, scale_set=scale_set_of(name, kind))
    return replace(kind, source=view, target=target)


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
        """`planned` has the operation of each of `stand_ins`, or all those that take the place of a stack of experts."""
        names, sources, like = list[str](), list[View | Tensor](), list[Operation]()
        for (name, held), each in zip(source.reading.weights.stored.items(), map(planned.get, stand_ins), strict=True):
            if isinstance(each, Operation):
                names.append(name)
                sources.append(held)
                like.append(each)
            elif each:
                names += each.names
                sources += each.sources
                like += each.like
        return Operations(names, sources, like)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Operation]:
        return map(_operation, self.names, self.sources, self.like)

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
        if any(map(test, self.kinds)):
            yield from compress(zip(self.names, self.like, strict=True), self.each(test))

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
