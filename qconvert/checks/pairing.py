"""Which part of a source each part of a checkpoint is held against: denoisers, and submodels that are only copied."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checkpoint.submodels import Submodels
from qconvert.checks.files.submodel_files import lost_part
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.layouts.reading import Reading, read_checkpoint
from qconvert.layouts.stamp import Stamp
from qconvert.plan.source import StoredModel
from qconvert.weights.weight import Weights


class Pair(NamedTuple):
    """A model to check, and the one that it is compared with, if any."""

    candidate: StoredModel
    reference: StoredModel | None


class PairedParts(NamedTuple):
    """A checkpoint's denoisers, or its one model, beside the source's."""

    pairs: list[Pair]
    unpaired: list[Finding]  # one for each part that only one side has


def pair_parts(candidates: Sequence[StoredModel], references: Sequence[StoredModel]) -> PairedParts:
    """Pairs the parts by the names of their folders."""
    if not references:
        return PairedParts([Pair(candidate, None) for candidate in candidates], [])
    by_name = {_folder_name(part.checkpoint): part for part in candidates}
    source_by_name = {_folder_name(part.checkpoint): part for part in references}
    are_pipelines = bool(candidates[0].checkpoint.root and references[0].checkpoint.root)
    if not are_pipelines and by_name.keys().isdisjoint(source_by_name):
        # This is a lone model, or one denoiser that was taken out of its pipeline and renamed.
        source_by_name = {next(iter(by_name)): references[0]}
    unpaired = [_extra_part(name) for name in by_name if name not in source_by_name]
    if are_pipelines:
        unpaired += [lost_part(name) for name in source_by_name if name not in by_name]
    pairs = [Pair(part, source_by_name.get(name)) for name, part in by_name.items()]
    return PairedParts(pairs, unpaired)


def _folder_name(part: Checkpoint) -> str:
    return part.root or f"{part.origin.name}/"


def _extra_part(name: str) -> Finding:
    problem = "the source has no such denoiser, so it is only scanned"
    return Finding(FindingCode.EXTRA_TENSOR, name, problem, "The pipeline runs with it", "Check that it belongs here")


def pair_submodels(submodels: Submodels, source_submodels: Submodels | None) -> dict[str, Pair]:
    """Returns a pair for each submodel that can be read, by the name of its file. A broken source is refused."""
    references = source_submodels.sound if source_submodels else {}
    if source_submodels and source_submodels.broken:
        raise BrokenCheckpointError(next(iter(source_submodels.broken.values())))
    return {file: _submodel_pair(submodel, references.get(file)) for file, submodel in submodels.sound.items()}


def _submodel_pair(candidate: Checkpoint, reference: Checkpoint | None) -> Pair:
    """Takes tensors as they are stored, in whatever layout, unless the submodel was converted by itself."""
    if reference is None:
        return Pair(_as_stored(candidate), None)
    if candidate.tensors != reference.tensors:
        with suppress(InputError):  # then the tensors that differ are reported
            return Pair(_as_weights(candidate), _as_weights(reference))
    return Pair(_as_stored(candidate), _as_stored(reference))


def _as_weights(submodel: Checkpoint) -> StoredModel:
    """Reads a submodel by its layout, so that codes and their scales are one weight."""
    return StoredModel(submodel, read_checkpoint(submodel).whole())


def _as_stored(submodel: Checkpoint) -> StoredModel:
    """Takes each of a submodel's tensors for an unquantized weight."""
    return StoredModel(submodel, Reading(None, Weights(submodel.tensors), [], [], Stamp()))
