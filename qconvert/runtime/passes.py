"""A pass: one function, run on every tile of some weights, with a tally for each.

The function reads, calls a backend and writes. Where all of that is kernel calls, which it is on the CPU for weights
that are stored as tiles hold them, it is recorded once for each shape and replayed natively, without Python's lock.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

from qconvert.backends.base import Array, Backend, Tally
from qconvert.backends.cpu.arguments import TransferArguments
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.backends.cpu.program import Program, Slot, replay, word
from qconvert.io.store import Store
from qconvert.plan.files.sharding import batches
from qconvert.runtime.pool import Pool
from qconvert.runtime.tiles import Span, form_of, plain_rows, spans
from qconvert.weights.weight import View, geometry_of, is_affine, weights_in

T = TypeVar("T")
TileFunction = Callable[[Backend, Sequence[Store], T, Span], None]

# A replayed tile is this many times smaller than others, to stay in a core's own cache, and a call does this many
# times more, so that Python has little to do.
REPLAY_FACTOR = 8
MOST_TILINGS = 4096


class Work(NamedTuple, Generic[T]):
    """One weight's part in a pass."""

    subject: T  # for the function
    views: tuple[View, ...]  # all that it reads or writes: one in each store, of one shape
    variant: tuple[object, ...] | None = ()  # all else that its calls depend on; None if it does more than call kernels
    block_rows: int = 1  # tiles start on multiples of this
    arrays: tuple[Array, ...] = ()  # of its own, which it gives to kernels
    size: int = 0  # what it counts for in progress
    affine: bool = False  # it works in an affine scheme, even if none of its views is stored in one


@dataclass(eq=False)
class _Run:
    """Tiles of one height, one after another."""

    first: Span
    tiles: int
    values: int
    before: int  # values of the weight
    replays: bool
    programs: dict[Backend, Program] = field(default_factory=dict)

    def span(self, number: int) -> Span:
        matrix, start, stop = self.first
        return Span(matrix, start + number * (stop - start), stop + number * (stop - start))


def run_pass(
    pool: Pool,
    function: TileFunction[T],
    stores: Sequence[Store],
    works: Sequence[Work[T]],
    on_host: bool = False,
    did: Callable[[int], None] = lambda values: None,
) -> list[Tally]:
    """`on_host` has the CPU do it, whatever the pool's device."""
    if not pool.backend.takes_biases:
        on_host = on_host or any(work.affine or any(map(is_affine, work.views)) for work in works)
    model = pool.backend.host if on_host else pool.backend

    def run(backend: Backend, items: list[tuple[int, _Run]]) -> list[Tally]:
        backend, tallies = backend.host if on_host else backend, None
        if items[0][1].replays:
            tallies = replay([_program(backend.host, function, stores, works[number], run) for number, run in items])
        # After a failed read or write too, since Python either gets through or names the fault.
        tallies = tallies or [_call(backend, function, stores, works[number].subject, run) for number, run in items]
        did(sum(run.values for _, run in items))
        pool.advance(sum(_share(works[number], run) for number, run in items))
        return tallies

    limit = model.tile_values * REPLAY_FACTOR
    items = [(number, run) for number, work in enumerate(works) for run in _runs(pool, model, function, work)]
    calls = list(batches(items, lambda item: item[1].values if item[1].replays else limit, limit))
    totals: dict[int, Tally] = {}
    for call, tallies in zip(calls, pool.map(run, calls), strict=True):
        for (number, _), tally in zip(call, tallies, strict=True):
            totals[number] = totals[number] + tally if number in totals else tally
    return [totals.get(number) or Tally() for number in range(len(works))]


def _runs(pool: Pool, backend: Backend, function: TileFunction[T], work: Work[T]) -> list[_Run]:
    """Weights of one form share their runs, and so their programs."""
    forms = [*map(form_of, work.views)]
    if backend is not backend.host or work.variant is None or None in forms:
        return _cut(work, backend.tile_values, work.block_rows, False)
    if (runs := pool.tilings.get(key := (function, work.variant, work.block_rows, *forms))) is None:
        if len(pool.tilings) >= MOST_TILINGS:
            pool.tilings.clear()
        heights = [plain_rows(view) for view in work.views]
        if all(heights):
            runs = _cut(work, backend.tile_values // REPLAY_FACTOR, math.lcm(work.block_rows, *heights), True)
        else:
            runs = _cut(work, backend.tile_values, work.block_rows, False)
        pool.tilings[key] = runs
    return runs


def _cut(work: Work[T], tile_values: int, block_rows: int, replays: bool) -> list[_Run]:
    runs, before, columns = [], 0, geometry_of(work.views[0])[2]
    tiles = spans(work.views[0], tile_values, work.views[-1], block_rows)
    for (_, height), alike in groupby(tiles, lambda span: (span.matrix, span.stop - span.start)):
        values = height * columns
        for some in batches(alike, lambda _: values, tile_values * REPLAY_FACTOR**2 * replays):  # noqa: B023
            runs.append(_Run(some[0], len(some), len(some) * values, before, replays))
            before += runs[-1].values
    return runs


def _share(work: Work[T], run: _Run) -> int:
    whole = math.prod(geometry_of(work.views[0])) if work.size else 1
    return work.size * (run.before + run.values) // whole - work.size * run.before // whole


def _call(backend: Backend, function: TileFunction[T], stores: Sequence[Store], subject: T, run: _Run) -> Tally:
    total = Tally()
    backend.host.collect()  # whatever other work has left there
    for number in range(run.tiles):
        function(backend, stores, subject, run.span(number))
        total += backend.collect() + backend.host.collect()
    return total


def _program(
    cpu: CpuBackend, function: TileFunction[T], stores: Sequence[Store], work: Work[T], run: _Run
) -> tuple[Program, list[int]]:
    """And its slots: the address of each of the work's arrays, then the file and offset of each of its tensors."""
    slots, recorders, program = [*map(word, work.arrays)], [], run.programs.get(cpu)
    for store, view in zip(stores, work.views, strict=False):
        names = [part.tensor.name for part in weights_in(view)[0].parts]
        if program is None:
            recorders.append(_Recorder(store, cpu, {name: len(slots) + 2 * at for at, name in enumerate(names)}))
        for name in names:
            slots += store.places[name][:2]
    if program is None:
        program = run.programs[cpu] = cpu.record(
            lambda number: function(cpu, recorders, work.subject, run.span(number)), run.tiles, work.arrays
        )
    return program, slots


class _Recorder(Store):
    """Stands for a store while a function is recorded."""

    def __init__(self, store: Store, cpu: CpuBackend, slots: dict[str, int]) -> None:
        super().__init__(store.places)
        self._cpu, self._slots = cpu, slots

    def read(self, name: str, offset: int, into: Any) -> None:
        self._transfer("pread", name, offset, into)

    def write(self, name: str, offset: int, data: Any) -> None:
        self._transfer("pwrite", name, offset, data)

    def _transfer(self, function: str, name: str, offset: int, buffer: Array) -> None:
        size, slot = self._span(name, offset, buffer)[1].nbytes, self._slots[name]
        arguments = TransferArguments(Slot(slot), Slot(slot + 1), offset, buffer, size)
        self._cpu.call("byte_kernels.transfer", (function,), arguments)
