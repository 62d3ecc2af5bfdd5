"""The plan's records. They are immutable, and a job can be pickled and run anywhere."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from qconvert.checkpoint.checkpoint import Checkpoint
from qconvert.checkpoint.documents import Json
from qconvert.checkpoint.store import Extent
from qconvert.errors import Finding
from qconvert.layouts.base import Description, Hints
from qconvert.layouts.stamp import Stamp
from qconvert.layouts.weight import View, Weight, weights_in
from qconvert.models.model import Model
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme
from qconvert.targets import Verdict

# Work goes in waves of about this many source bytes: measured, converted and verified while still in the page cache.
WAVE_BYTES = 128 << 20
WAVE_TASKS = 2048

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
    def block_rows(self) -> int:
        """Its tiles start on multiples of this."""
        return (self.scheme.block[0] if self.scheme and self.action != "decode" else None) or 1

    @property
    def needs(self) -> list[Weight]:
        if self.guide is None:
            return weights_in(self.source)
        views = (self.source, *self.guide.feeders, self.guide.gain)
        return [weight for view in views if view for weight in weights_in(view)]


class Check(NamedTuple):
    """A stored weight to scan and, if there is a reference, to compare with it."""

    candidate: Weight
    reference: View | None
    # The candidate is dense, and may be what the quantized reference was made from. So it is held to that grid.
    reversed: bool = False
    block_rows: int = 1  # its task's, so that both cut the same tiles


@dataclass(frozen=True)
class Draft:
    """A plan that is not yet dealt into shards."""

    layout: str
    tasks: Sequence[Task]
    stamp: Stamp
    notes: Sequence[str]
    config: Json  # to which the description of all the tasks is added
    describe: Callable[[Sequence[Task]], Description] = lambda _: Description()  # one shard's tasks
    hints: Hints = field(default_factory=Hints)  # for reading the output back
    whole: Description = field(default_factory=Description)  # of all the tasks

    @property
    def described_config(self) -> Json:
        return self.config | ({"quantization_config": self.whole.quantization} if self.whole.quantization else {})


@dataclass(frozen=True)
class Output:
    """A shard to be written."""

    file: str
    head: bytes
    size: int
    metadata: Mapping[str, str]
    units: Sequence[list[Task]]  # tasks that must run together


@dataclass(frozen=True)
class Plan:
    """For one model. A pipeline has one for each denoiser."""

    source: Checkpoint
    model: Model
    layout: str
    rule: ScaleRule
    shards: Sequence[Output]
    index_file: str | None
    config: Json
    side_configs: Mapping[str, Json]
    hints: Hints  # for reading the output back
    verdicts: Sequence[Verdict]
    findings: Sequence[Finding]
    notes: Sequence[str]

    @cached_property
    def tasks(self) -> list[Task]:
        return [task for shard in self.shards for unit in shard.units for task in unit]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


@dataclass(frozen=True)
class Wave:
    tasks: Sequence[Task]
    checks: Sequence[Check]  # one a task, as the layout's reader finds it in the output
    extents: Sequence[Extent]  # all that it reads of the source


@dataclass(frozen=True)
class Job:
    """The making of one shard. It depends on no other."""

    shard: Output
    waves: Sequence[Wave]
    rule: ScaleRule
