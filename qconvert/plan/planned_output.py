"""The records that make up a plan. They are immutable."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from qconvert.checkpoint.contents import Checkpoint
from qconvert.engines import Verdict
from qconvert.errors import Finding
from qconvert.io.header_writer import write_header
from qconvert.io.json_documents import Json
from qconvert.layouts.common.reader_and_writer import Description, Hints
from qconvert.layouts.stamp import Stamp
from qconvert.models.model import Model
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operations import Operation
from qconvert.schemes.scaling import ScaleRule


@dataclass(frozen=True)
class UnshardedPlan:
    """Operations for every weight, before shards are assigned."""

    layout: str
    operations: Operations
    stamp: Stamp
    notes: Sequence[str]
    config: Json  # without its section on quantization, which `whole` holds
    describe: Callable[[Operations], Description] = lambda _: Description()  # describes one shard
    hints: Hints = field(default_factory=Hints)  # for reading the output back
    whole: Description = field(default_factory=Description)  # the description of all the operations
    verdicts: Sequence[Verdict] = ()
    rule: ScaleRule = field(default_factory=ScaleRule)
    named_sets: Collection[str] = ()  # the fused sets that a pattern of the recipe names

    @property
    def described_config(self) -> Json:
        """The output's config, with the layout's section on quantization in it."""
        if not self.whole.quantization:
            return dict(self.config)
        return self.config | dict.fromkeys(self.whole.keys, self.whole.quantization)


@dataclass(frozen=True)
class PlannedShard:
    """A shard to be written."""

    file: str
    size: int
    data_size: int  # bytes, without the header
    metadata: Mapping[str, str]
    contents: Operations
    unit_keys: Sequence[int]  # equal for operations that must run together, which follow each other

    @property
    def head(self) -> bytes:
        """The bytes of the shard's header. They are made anew each time, since all the headers may take 80 MB."""
        return write_header(self.file, self.contents.tensors(), self.metadata)[0]


@dataclass(frozen=True)
class Plan:
    """Every shard and config of one model's output. A pipeline has a plan for each denoiser."""

    source: Checkpoint
    model: Model
    layout: str
    rule: ScaleRule
    shards: Sequence[PlannedShard]
    index_file: str | None
    config: Json
    side_configs: Mapping[str, Json]
    hints: Hints  # for reading the output back
    verdicts: Sequence[Verdict]
    findings: Sequence[Finding]
    notes: Sequence[str]

    @cached_property
    def kinds(self) -> Sequence[Operation]:
        """At least one operation of each kind. Any other differs from one of these only in which expert it is for."""
        kinds = []
        for shard in self.shards:
            kinds += shard.contents.kinds
        return kinds

    @property
    def size(self) -> int:
        """The bytes of all the shards."""
        return sum(shard.size for shard in self.shards)
