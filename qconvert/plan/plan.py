"""The plan's records. They are immutable, and a job can be pickled and run anywhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from qconvert.checkpoint.checkpoint import Checkpoint
from qconvert.checkpoint.header import Shard
from qconvert.checkpoint.store import Extent
from qconvert.errors import Finding
from qconvert.layouts.weight import View, Weight, weights_in
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme
from qconvert.targets import Verdict

# Work goes in waves of about this many source bytes: measured, converted and verified while still in the page cache.
WAVE_BYTES = 128 << 20

# copy: the same bytes. repack: the same codes in another layout. round: encode, then decode to dense.
Action = Literal["copy", "repack", "encode", "round", "decode"]


class Guide(NamedTuple):
    """Where a search finds how much each column matters."""

    squares: bytes | None = None  # measured, as FP32; nothing else is needed then
    gain: Weight | None = None  # of the norm before this layer, or before its feeders
    gain_offset: float = 0.0  # for norms that store gain − 1
    feeders: tuple[View, ...] = ()  # the layers whose outputs, multiplied together, are this one's inputs
    head_size: int = 0  # if the feeder has fewer heads than this layer takes in


class Task(NamedTuple):
    action: Action
    source: View
    target: Weight
    reason: str
    scheme: Scheme | None = None  # whose rounding the target's values carry
    scale_format: Format | None = None
    scale_set: str = ""  # equal for tasks that share a global or per-tensor scale
    guide: Guide | None = None
    input_scale: float | None = None  # multiplies activation codes; None carries the source's over

    @property
    def needs(self) -> list[Weight]:
        guide = self.guide or Guide()
        return [weight for view in (self.source, *guide.feeders, guide.gain) if view for weight in weights_in(view)]


class Check(NamedTuple):
    """A stored weight to scan and, if there is a reference, to compare with it."""

    candidate: Weight
    reference: View | None


@dataclass(frozen=True)
class Wave:
    tasks: Sequence[Task]
    checks: Sequence[Check]  # one a task, as the layout's reader finds it in the output
    extents: Sequence[Extent]  # all that it reads of the source


@dataclass(frozen=True)
class Job:
    """One output shard. It depends on no other."""

    shard: Shard
    head: bytes
    waves: Sequence[Wave]
    rule: ScaleRule

    @property
    def tasks(self) -> list[Task]:
        return [task for wave in self.waves for task in wave.tasks]


@dataclass(frozen=True)
class Plan:
    source: Checkpoint
    layout: str
    jobs: Sequence[Job]
    documents: Mapping[str, bytes]  # config, index and the like, by file name
    copies: Sequence[str]  # side files
    verdicts: Sequence[Verdict]
    findings: Sequence[Finding]
    notes: Sequence[str]

    @property
    def tasks(self) -> list[Task]:
        return [task for job in self.jobs for task in job.tasks]

    @property
    def size(self) -> int:
        return sum(job.shard.size for job in self.jobs)
