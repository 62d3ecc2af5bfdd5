"""A pass: one function, run by a pool's workers on every tile of some weights.

A tile function takes a backend, the stores, its subject and a span. There are two ways to run one.

- `run_pass` is for a function that reads, calls a backend and writes, and leaves what it finds in the backend's tally.
  Where all of that is kernel calls, which it is on the CPU for weights that are stored as tiles hold them, it is
  recorded once for each shape and replayed natively, without Python's lock.
- `map_tiles` is for a function that computes with NumPy and returns its result. The caller cuts the tiles, so sums over
  them do not depend on the device or on the number of threads.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from qconvert.runtime.tiles.cutting import Span, spans
from qconvert.runtime.tiles.stored_forms import form_of, plain_rows
from qconvert.weights.weight import View, geometry_of, is_affine, weights_in

T = TypeVar("T")
R = TypeVar("R")
TileFunction = Callable[[Backend, Sequence[Store], T, Span], R]

# A replayed tile is this many times smaller than others, to stay in a core's cache, and a native call does this many
# times more than one other tile, so that Python has little to do.
REPLAY_FACTOR = 8
MOST_TILINGS = 4096  # forms of weight whose runs and programs a pool keeps
SLOTS_PER_TENSOR = 2  # a program is given each tensor's file descriptor and offset


class Work(NamedTuple, Generic[T]):
    """One weight's part in a pass."""

    subject: T  # what the tile function is given
    views: tuple[View, ...]  # all that the function reads or writes: one in each store, all of one geometry
    variant: tuple[object, ...] | None = ()  # all else that its calls depend on; None if it does more than call kernels
    block_rows: int = 1  # tiles start on multiples of this
    arrays: tuple[Array, ...] = ()  # the subject's arrays that the function gives to kernels
    size: int = 0  # the bytes that it counts for in progress
    affine: bool = False  # it works in an affine scheme, even if none of its views is stored in one


@dataclass(eq=False)
class _Run:
    """Tiles of one height that follow one another in one matrix. One program can replay them all."""

    first: Span
    tiles: int
    values: int
    values_before: int  # those of the weight's earlier runs
    replays: bool
    programs: dict[Backend, Program] = field(default_factory=dict)

    def span(self, number: int) -> Span:
        """Returns the place of the run's tile with this number."""
        matrix, start, stop = self.first
        shift = number * (stop - start)
        return Span(matrix, start + shift, stop + shift)


def map_tiles(
    pool: Pool,
    function: TileFunction[T, R],
    stores: Sequence[Store],
    tilings: Iterable[tuple[T, Iterable[Span]]],
    tiles_at_once: float = math.inf,
) -> Iterator[tuple[T, R]]:
    """Calls the function on every span of each subject, and yields the subject and the result of each tile, in order.

    `tilings` pairs each subject with its spans. No more than `tiles_at_once` results are in memory at a time.
    """

    def run_tile(backend: Backend, tile: tuple[T, Span]) -> tuple[T, R]:
        subject, span = tile
        return subject, function(backend, stores, subject, span)

    tiles: list[tuple[T, Span]] = []
    for subject, subject_spans in tilings:
        for span in subject_spans:
            if len(tiles) >= tiles_at_once:
                yield from pool.map(run_tile, tiles)
                tiles = []
            tiles.append((subject, span))
    yield from pool.map(run_tile, tiles)


def run_pass(
    pool: Pool,
    function: TileFunction[T, None],
    stores: Sequence[Store],
    works: Sequence[Work[T]],
    on_host: bool = False,
    on_values_done: Callable[[int], None] | None = None,
) -> list[Tally]:
    """Runs the function on every tile of each work, and returns a tally for each work.

    `on_host` has the CPU do it, whatever the pool's device. `on_values_done` is told of values as they are finished.
    """
    if not on_host and not pool.backend.takes_biases:
        on_host = any(map(_needs_biases, works))

    def run_task(backend: Backend, task: list[tuple[int, _Run]]) -> list[Tally]:
        tallies = _run_task(backend.host if on_host else backend, function, stores, works, task)
        if on_values_done:
            on_values_done(sum(run.values for _, run in task))
        pool.advance(sum(_progress_of(works[number], run) for number, run in task))
        return tallies

    tasks = _plan_tasks(pool, pool.backend.host if on_host else pool.backend, function, works)
    totals: dict[int, Tally] = {}
    for task, tallies in zip(tasks, pool.map(run_task, tasks), strict=True):
        for (number, _), tally in zip(task, tallies, strict=True):
            totals[number] = totals[number] + tally if number in totals else tally
    return [totals.get(number) or Tally() for number in range(len(works))]


def _needs_biases(work: Work[T]) -> bool:
    return work.affine or any(map(is_affine, work.views))


def _plan_tasks(
    pool: Pool, backend: Backend, function: TileFunction[T, None], works: Sequence[Work[T]]
) -> list[list[tuple[int, _Run]]]:
    """Divides the works into tasks, each for one worker. A task lists runs, each with the number of its work.

    Runs that are replayed share a task, up to a limit on its values. Any other run is a task by itself.
    """
    limit = backend.tile_values * REPLAY_FACTOR
    numbered_runs = []
    for number, work in enumerate(works):
        for run in _runs_of(pool, backend, function, work):
            numbered_runs.append((number, run))

    def load(numbered_run: tuple[int, _Run]) -> int:
        _, run = numbered_run
        return run.values if run.replays else limit

    return list(batches(numbered_runs, load, limit))


def _runs_of(pool: Pool, backend: Backend, function: TileFunction[T, None], work: Work[T]) -> list[_Run]:
    """Returns the runs that cover a work. Weights of one form share their runs, and so their programs."""
    forms = tuple(map(form_of, work.views))
    if backend is not backend.host or work.variant is None or None in forms:
        return _cut(work, backend.tile_values, work.block_rows, replays=False)
    key = (function, work.variant, work.block_rows, forms)
    runs = pool.tilings.get(key)
    if runs is not None:
        return runs
    alignments = [plain_rows(view) for view in work.views]
    if all(alignments):
        block_rows = math.lcm(work.block_rows, *alignments)
        runs = _cut(work, backend.tile_values // REPLAY_FACTOR, block_rows, replays=True)
    else:
        runs = _cut(work, backend.tile_values, work.block_rows, replays=False)
    if len(pool.tilings) >= MOST_TILINGS:
        pool.tilings.clear()
    pool.tilings[key] = runs
    return runs


def _cut(work: Work[T], tile_values: int, block_rows: int, replays: bool) -> list[_Run]:
    """Cuts a work into tiles, and gathers those into runs. A run that is not replayed has one tile."""
    columns = geometry_of(work.views[0])[2]
    most_values = tile_values * REPLAY_FACTOR**2 if replays else 0
    tiles = spans(work.views[0], tile_values, work.views[-1], block_rows)
    runs = []
    values_before = 0
    for (_, height), group in groupby(tiles, key=lambda span: (span.matrix, span.stop - span.start)):
        equal_tiles = list(group)
        most_tiles = max(most_values // (height * columns), 1)
        for first in range(0, len(equal_tiles), most_tiles):
            count = min(most_tiles, len(equal_tiles) - first)
            values = count * height * columns
            runs.append(_Run(equal_tiles[first], count, values, values_before, replays))
            values_before += values
    return runs


def _progress_of(work: Work[T], run: _Run) -> int:
    """Returns the run's share of the work's size, rounded so that the shares of all its runs add up exactly."""
    if not work.size:
        return 0
    all_values = math.prod(geometry_of(work.views[0]))
    at_start = work.size * run.values_before // all_values
    at_end = work.size * (run.values_before + run.values) // all_values
    return at_end - at_start


def _run_task(
    backend: Backend,
    function: TileFunction[T, None],
    stores: Sequence[Store],
    works: Sequence[Work[T]],
    task: list[tuple[int, _Run]],
) -> list[Tally]:
    """Returns a tally for each run of the task.

    If a read or a write fails in a replay, the task is done again in Python, which gets through or names the fault.
    """
    _, first_run = task[0]
    if first_run.replays:
        programs = [_program_of(backend.host, function, stores, works[number], run) for number, run in task]
        if tallies := replay(programs):
            return tallies
    return [_call_for_each_tile(backend, function, stores, works[number].subject, run) for number, run in task]


def _call_for_each_tile(
    backend: Backend, function: TileFunction[T, None], stores: Sequence[Store], subject: T, run: _Run
) -> Tally:
    total = Tally()
    backend.host.collect()  # discards whatever other work has left there
    for number in range(run.tiles):
        function(backend, stores, subject, run.span(number))
        total += backend.collect() + backend.host.collect()
    return total


def _program_of(
    cpu: CpuBackend, function: TileFunction[T, None], stores: Sequence[Store], work: Work[T], run: _Run
) -> tuple[Program, list[int]]:
    """Returns the run's program, recording it if need be, and the values of its slots for this work.

    The slots hold the address of each of the work's arrays, and then the file and offset of each of its tensors.
    """
    slots = list(map(word, work.arrays))
    for store, view in zip(stores, work.views, strict=False):
        for part in weights_in(view)[0].parts:
            place = store.places[part.tensor.name]
            slots += (place.descriptor, place.offset)
    program = run.programs.get(cpu)
    if program is None:
        program = _record(cpu, function, stores, work, run)
        run.programs[cpu] = program
    return program, slots


def _record(
    cpu: CpuBackend, function: TileFunction[T, None], stores: Sequence[Store], work: Work[T], run: _Run
) -> Program:
    """Records what the function does to the run's tiles, with slots in the order that `_program_of` fills them."""
    recorders = []
    next_slot = len(work.arrays)
    for store, view in zip(stores, work.views, strict=False):
        slots = {}
        for part in weights_in(view)[0].parts:
            slots[part.tensor.name] = next_slot
            next_slot += SLOTS_PER_TENSOR
        recorders.append(_RecordingStore(store, cpu, slots))

    def record_tile(number: int) -> None:
        function(cpu, recorders, work.subject, run.span(number))

    return cpu.record(record_tile, run.tiles, work.arrays)


class _RecordingStore(Store):
    """Stands for a store while a function is recorded, and turns each read and write into a kernel call."""

    def __init__(self, store: Store, cpu: CpuBackend, slots: dict[str, int]) -> None:
        super().__init__(store.places)
        self._cpu = cpu
        self._slots = slots  # by tensor name, the slot of its file descriptor; the next one has its offset

    def read(self, name: str, offset: int, into: Any) -> None:
        self._transfer("pread", name, offset, into)

    def write(self, name: str, offset: int, data: Any) -> None:
        self._transfer("pwrite", name, offset, data)

    def _transfer(self, system_call: str, name: str, offset: int, buffer: Array) -> None:
        _, view = self._span(name, offset, buffer)  # which refuses an access outside the tensor
        slot = self._slots[name]
        arguments = TransferArguments(Slot(slot), Slot(slot + 1), offset, buffer, view.nbytes)
        self._cpu.call("byte_kernels.transfer", (system_call,), arguments)
