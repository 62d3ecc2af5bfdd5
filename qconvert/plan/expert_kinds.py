"""Planning each kind of weight once.

A model may have 300,000 weights, nearly all of them experts. Those of one layer that have the same name inside their
expert and are stored in the same way are of one kind, and one operation stands for them all until a run needs theirs.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from itertools import compress
from typing import TypeVar, cast

from qconvert.io.header import Tensor, Tensors
from qconvert.models.names import Member, expert_in
from qconvert.plan.operations import Copy, Operation, Quantize
from qconvert.plan.source import StoredModel
from qconvert.weights.derived import oriented, renamer
from qconvert.weights.weight import Slice, View, Weight, dense, weights_in

T = TypeVar("T")


def stand_ins_of(source: StoredModel, marks: Mapping[str, object]) -> list[str]:
    """Returns, for each weight of the source in order, the name of the weight that is planned in its place.

    Weights whose `marks` differ are of different kinds. The first weight of a kind stands only for itself, since it is
    the one that messages name. So does expert 0, on which engines are judged. The next one stands for all the rest.
    """
    stored = source.reading.weights.stored
    history = source.history
    parse = cache(_expert_member)  # layers repeat the same endings, so each ending is parsed once
    seen_kinds: set[object] = set()
    stand_in_by_kind: dict[object, str] = {}
    stand_ins = list(stored)
    for place, (name, weight) in enumerate(stored.items()):
        layer, separator, ending = name.rpartition(".experts.")
        member = parse(ending) if separator else None
        if member is None:
            continue
        form = weight[1:] if isinstance(weight, Tensor) else _stored_form(weight)
        kind: object = (layer, member.inner, form)
        if name in marks or name in history:
            kind = (kind, marks.get(name), *history.get(name, ()))
        stand_in = stand_in_by_kind.get(kind) if member.number else None
        if stand_in:
            stand_ins[place] = stand_in
        elif member.number and kind in seen_kinds and len(weight.shape) < 3:  # a 3-D one may be a stack of its own
            stand_in_by_kind[kind] = name
        else:
            seen_kinds.add(kind)
    return stand_ins


def _expert_member(ending: str) -> Member | None:
    """Parses what follows `.experts.` in a name, such as `3.up_proj.weight`. None if it is in no expert's module."""
    member = expert_in(f"experts.{ending}")
    if member is None or member.parent != "experts" or member.inner == "weight":
        return None
    return member


def _stored_form(weight: Weight) -> tuple[object, ...]:
    """Returns a key with everything about a weight that a plan may depend on, except its names."""
    return (
        weight.shape,
        weight.scheme,
        weight.transposed,
        weight.scale_divides,
        weight.groups is None,
        weight.update.form if weight.update else None,
        tuple([tensor[1:] for tensor in weight.tensors]),
        tuple([extra.kind for extra in weight.extras]),
    )


def held_in(source: View | Tensor) -> Sequence[Weight | Tensor]:
    """Returns the stored weights that an operation's source is made of. A plain tensor is its own."""
    if isinstance(source, Tensor):
        return (source,)
    return weights_in(source)


def scale_set_of(name: str, kind: Quantize) -> str:
    """Returns the name of the set whose scale the weight `name` shares, given the operation that stands for it."""
    if name == kind.target.name:
        return kind.scale_set
    fused_layer = kind.scale_set.rpartition(".")[2]
    return f"{_holder_of(name)}.{fused_layer}"


def feeders_of(name: str, source: View | Tensor, kind: Quantize) -> tuple[View, ...]:
    """Returns the layers that feed the weight `name`, given its source and the operation that stands for it."""
    feeders = kind.importance.feeders if kind.importance else ()
    if name == kind.target.name:
        return feeders
    return tuple(_in_expert_of(source, feeder) for feeder in feeders)


def _in_expert_of(source: View | Tensor, feeder: View) -> View:
    """Returns the layer of the source's own expert that corresponds to a feeder in another."""
    if isinstance(source, Slice) and isinstance(feeder, Slice):
        return replace(feeder, index=source.index)
    assert isinstance(source, Weight | Tensor) and isinstance(feeder, Weight)  # `by_whole_experts` sees to that
    inner_name = feeder.name.removeprefix(_holder_of(feeder.name))
    return renamer(feeder)(_holder_of(source.name) + inner_name)


def _holder_of(name: str) -> str:
    """Returns the module in which a weight's layer lies, such as one expert."""
    return name.rsplit(".", 2)[0]


def _operation_maker(kind: Operation) -> Callable[[str, View | Tensor], Operation]:
    """Returns a function that makes the operation of another weight of this kind, from its name and its source."""
    shared = {field.name: getattr(kind, field.name) for field in fields(kind) if field.name not in ("source", "target")}
    renamed_target = renamer(kind.target)
    transposed = isinstance(kind.source, Weight) and kind.source.transposed

    def make(name: str, source: View | Tensor) -> Operation:
        view = dense(source) if isinstance(source, Tensor) else source
        if isinstance(view, Weight):
            view = oriented(view, transposed)
        target = view if isinstance(kind, Copy) and isinstance(view, Weight) else renamed_target(name)
        operation = type(kind)(view, target, **shared)
        if isinstance(operation, Quantize) and isinstance(kind, Quantize):
            operation.scale_set = sys.intern(scale_set_of(name, kind))
            if kind.importance and kind.importance.feeders:
                operation.importance = kind.importance._replace(feeders=feeders_of(name, source, kind))
        return operation

    return make


@dataclass(frozen=True)
class Operations:
    """A sequence of operations, stored as three parallel columns so that those of one kind share one object.

    Iterating makes every operation, which is slow. The other methods do their work once for each kind.
    """

    names: Sequence[str]  # the name of each operation's target
    sources: Sequence[View | Tensor]
    like: Sequence[Operation]  # the operation that stands for each one, which may be itself

    @staticmethod
    def of(operations: Sequence[Operation]) -> "Operations":
        """Wraps operations that each stand only for themselves."""
        names = [operation.target.name for operation in operations]
        sources = [operation.source for operation in operations]
        return Operations(names, sources, operations)

    @staticmethod
    def for_weights(
        source: StoredModel, stand_ins: Sequence[str], planned: Mapping[str, "Operation | Operations"]
    ) -> "Operations":
        """Returns the operations of all the source's weights, from those that were planned for their stand-ins.

        `planned` maps each stand-in to its operation, or to all the operations that take its place.
        """
        stored = source.reading.weights.stored
        entries = [planned[stand_in] for stand_in in stand_ins]
        if all(isinstance(entry, Operation) for entry in planned.values()):
            return Operations(list(stored), list(stored.values()), cast(list[Operation], entries))
        names: list[str] = []
        sources: list[View | Tensor] = []
        like: list[Operation] = []
        for (name, weight), entry in zip(stored.items(), entries, strict=True):
            if isinstance(entry, Operations):
                names += entry.names
                sources += entry.sources
                like += entry.like
            else:
                names.append(name)
                sources.append(weight)
                like.append(entry)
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
                makers[id(kind)] = _operation_maker(kind)
            yield makers[id(kind)](name, source)

    def targets(self) -> Iterator[Weight]:
        """Yields each operation's target, without making the rest of it."""
        renamers = {}
        for name, kind in zip(self.names, self.like, strict=True):
            if name == kind.target.name:
                yield kind.target
                continue
            if id(kind) not in renamers:
                renamers[id(kind)] = renamer(kind.target)
            yield renamers[id(kind)](name)

    @cached_property
    def kinds(self) -> list[Operation]:
        """The operations that stand for all of these, each once, in order."""
        by_identity = {id(kind): kind for kind in self.like}
        return list(by_identity.values())

    def at(self, places: Sequence[int]) -> "Operations":
        """Returns the operations at these positions."""
        names = [self.names[place] for place in places]
        sources = [self.sources[place] for place in places]
        like = [self.like[place] for place in places]
        return Operations(names, sources, like)

    def with_kinds(self, kinds: Sequence[Operation]) -> "Operations":
        """Returns these operations with another in the place of each of `self.kinds`."""
        replacements = dict(zip(map(id, self.kinds), kinds, strict=True))
        return Operations(self.names, self.sources, [replacements[id(kind)] for kind in self.like])

    def by_whole_experts(self) -> "Operations":
        """Returns these operations so that one expert's stand for all of another's, or for none of them.

        Then what feeds a layer follows from what feeds its stand-in.
        """
        places_by_holder = defaultdict(list)
        for place, name in enumerate(self.names):
            places_by_holder[_holder_of(name)].append(place)
        like = list(self.like)
        for places in places_by_holder.values():
            stand_in = _holder_of(self.like[places[0]].target.name)
            if not self._mirrors(places, places_by_holder.get(stand_in, [])):
                for place, operation in zip(places, self.at(places), strict=True):
                    like[place] = operation
        return Operations(self.names, self.sources, like)

    def _mirrors(self, places: list[int], originals: list[int]) -> bool:
        """Whether the operations at `originals` stand for those at `places`, one for one, and differ only in names."""
        if len(places) != len(originals):
            return False
        for place, original in zip(places, originals, strict=True):
            kind = self.like[place]
            if kind is not self.like[original] or kind.target.name != self.names[original]:
                return False
            has_own_update = any(weight.update for weight in weights_in(kind.source))
            if has_own_update or type(kind.source) is not type(self.like[places[0]].source):
                return False
        return True

    def each(self, function: Callable[[Operation], T]) -> Iterator[T]:
        """Yields the function's result for every operation in order, but calls it only once for each kind."""
        results = {id(kind): function(kind) for kind in self.kinds}
        identities = map(id, self.like)
        return map(results.__getitem__, identities)

    def where(self, test: Callable[[Operation], object]) -> Iterator[tuple[str, Operation]]:
        """Yields the target's name and the kind of every operation whose kind passes the test."""
        passing = [(kind.target.name, kind) for kind in self.kinds if test(kind)]
        if any(expert_in(name) for name, _ in passing):
            named_kinds = zip(self.names, self.like, strict=True)
            yield from compress(named_kinds, self.each(test))
        else:  # only an expert's operation stands for more than itself
            yield from passing

    def tensors(self) -> Iterator[Tensors]:
        """Yields all the tensors that the operations write, in groups of one dtype and shape, in no order."""
        names_by_kind = defaultdict(list)
        for name, kind in zip(self.names, self.like, strict=True):
            names_by_kind[id(kind)].append(name)
        for kind in self.kinds:
            yield from _tensors_of_kind(kind.target, names_by_kind[id(kind)])


def _tensors_of_kind(target: Weight, names: list[str]) -> Iterator[Tensors]:
    """Yields the tensors of the weights `names`, which are all stored as `target` is."""
    module_length = len(target.module)
    module_end = (module_length - len(target.name)) or None  # counted from the end, as experts' numbers vary in length
    for tensor_name, dtype, shape in target.tensors:
        if names == [target.name]:  # it may carry tensors that are not named after it
            yield Tensors([tensor_name], dtype, shape)
        elif tensor_name == target.name:
            yield Tensors(names, dtype, shape)
        else:
            suffix = tensor_name[module_length:]
            yield Tensors([name[:module_end] + suffix for name in names], dtype, shape)
