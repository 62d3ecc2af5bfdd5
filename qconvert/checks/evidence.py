"""What the checks look at. A conversion fills these in from its plan, and `verify` from the stored checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checkpoint.side_files import side_files
from qconvert.checkpoint.submodels import Submodels, open_submodels
from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.layouts.reading import Reading
from qconvert.models.model import Model


@dataclass(frozen=True, kw_only=True)
class ModelEvidence:
    """The headers and the config of one model, or of one denoiser of a pipeline."""

    model: Model
    reading: Reading | None  # None in a dry run, which does not read its planned output back
    source: Checkpoint | None
    config_file: str | None
    is_file: bool  # a lone file may be one shard of many, so it need not be a whole model
    is_rearranged: bool  # mlx-lm has renamed, joined or dropped its tensors
    shard_findings: Sequence[Finding]  # the flaws that were read past in its shards and its index
    unpaired_tensors: Sequence[Finding] = ()  # those that only it, or only its source, has


@dataclass(frozen=True)
class FolderEvidence:
    """The files beside the shards. A conversion gives its source, less the files that it is told to leave out."""

    checkpoint: Checkpoint
    source: Checkpoint | None

    @cached_property
    def comparable_source(self) -> Checkpoint | None:
        """The source, if the folder should hold its side files. A denoiser taken out of its pipeline does not."""
        if self.source is None or self.source.is_file or self.checkpoint.is_file:
            return None
        return self.source if bool(self.source.root) == bool(self.checkpoint.root) else None

    @cached_property
    def submodels(self) -> Submodels:
        """The weights that travel with the model and are only copied, such as a VAE."""
        return _submodels_of(self.checkpoint)

    @cached_property
    def source_submodels(self) -> Submodels:
        """The submodels that the folder's own are held to."""
        return _submodels_of(self.comparable_source)


def _submodels_of(checkpoint: Checkpoint | None) -> Submodels:
    if checkpoint is None or checkpoint.is_file:
        return Submodels({}, {}, [])
    copies, _ = side_files(checkpoint)
    return open_submodels(checkpoint.origin, copies)


@dataclass(frozen=True, kw_only=True)
class ValueEvidence:
    """What came of reading every weight of one model."""

    findings: Sequence[Finding]
    stored: Checkpoint | None  # None for a conversion, which takes its digests from what it reads back
    has_source: bool
    unpaired_tensors: Sequence[Finding] = ()


@dataclass(frozen=True)
class SubmodelEvidence:
    """What came of reading the weights that are only copied."""

    findings: Sequence[Finding]


@dataclass(frozen=True, kw_only=True)
class RunEvidence:
    """What came of running the model."""

    summary: Json  # it has "logits" if predictions were compared, and "engine" if an engine was tried
    logit_findings: Sequence[Finding] = ()
    why_no_logits: str
    why_no_engine: str


Evidence = ModelEvidence | FolderEvidence | ValueEvidence | SubmodelEvidence | RunEvidence
