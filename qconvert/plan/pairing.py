"""Which part of a source each part of a checkpoint is held against: denoisers, and submodels that are only copied."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from qconvert.checkpoint.components import PIPELINE_FILE, listed_components
from qconvert.checkpoint.contents import Checkpoint, folder_of, is_weights
from qconvert.checkpoint.side_files import side_files
from qconvert.checkpoint.submodels import Submodels, is_variant, open_submodels
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.origin import Origin
from qconvert.layouts.reading import Reading, read_checkpoint
from qconvert.layouts.stamp import Stamp
from qconvert.plan.source import StoredModel
from qconvert.weights.weight import Weights

CHUNK_BYTES = 32 << 20


class Pair(NamedTuple):
    candidate: StoredModel
    reference: StoredModel | None


def pair_parts(
    candidates: Sequence[StoredModel], references: Sequence[StoredModel]
) -> tuple[list[Pair], list[Finding]]:
    if not references:
        return [Pair(part, None) for part in candidates], []
    own, theirs = ({_name(part.checkpoint): part for part in parts} for parts in (candidates, references))
    are_pipelines = bool(candidates[0].checkpoint.root and references[0].checkpoint.root)
    if not are_pipelines and own.keys().isdisjoint(theirs):  # one denoiser, taken out of its pipeline and renamed
        theirs = {next(iter(own)): references[0]}
    findings = [_extra(name) for name in own if name not in theirs]
    findings += [_lost(name) for name in theirs if name not in own and are_pipelines]
    return [Pair(part, theirs.get(name)) for name, part in own.items()], findings


def _name(part: Checkpoint) -> str:
    return part.root or f"{part.origin.name}/"


def pair_submodels(candidate: Checkpoint, reference: Checkpoint | None) -> tuple[dict[str, Pair], list[Finding]]:
    """By the name of each one's file."""
    if candidate.is_file:
        return {}, []
    own, theirs = _submodels(candidate), Submodels({}, {}, [])
    findings = [*own.broken.values(), *_empty_components(candidate.origin)]
    for submodel in own.sound.values():
        findings += submodel.findings
    if reference and not reference.is_file and bool(reference.root) == bool(candidate.root):
        theirs = _submodels(reference)
        for finding in theirs.broken.values():
            raise BrokenCheckpointError(finding)
        findings += _compare_files(candidate.origin, own, reference.origin, theirs)
    return {name: _pair(part, theirs.sound.get(name)) for name, part in own.sound.items()}, findings


def _pair(candidate: Checkpoint, reference: Checkpoint | None) -> Pair:
    """Tensors are taken as they are stored, in whatever layout, unless the submodel was converted by itself."""
    if reference and candidate.tensors != reference.tensors:
        with suppress(InputError):  # then the tensors that differ are reported
            return Pair(*(StoredModel(part, read_checkpoint(part).whole()) for part in (candidate, reference)))
    return Pair(_as_stored(candidate), _as_stored(reference) if reference else None)


def _submodels(checkpoint: Checkpoint) -> Submodels:
    return open_submodels(checkpoint.origin, side_files(checkpoint)[0])


def _as_stored(part: Checkpoint) -> StoredModel:
    return StoredModel(part, Reading(None, Weights(part.tensors), [], [], Stamp()))


def _empty_components(origin: Origin) -> Iterator[Finding]:
    filled = {file.partition("/")[0] for file in origin.files if is_weights(file)}
    present = {file.partition("/")[0] for file in origin.files}
    for name in listed_components(origin):
        is_model = origin.size(f"{name}/config.json") is not None and not any(
            word in name for word in ("tokenizer", "processor")
        )
        if name not in present or (is_model and name not in filled):
            problem = f"{PIPELINE_FILE} lists this component, and its {'weights' if is_model else 'files'} are missing"
            effect = "The pipeline loads only if it is given one from elsewhere"
            yield Finding(FindingCode.MISSING_FILE, f"{name}/", problem, effect, "Copy it from the source", "warning")


def _compare_files(origin: Origin, own: Submodels, source: Origin, theirs: Submodels) -> Iterator[Finding]:
    with_safetensors = {folder_of(name) for name in own.sound}
    compared = {folder_of(name) for name in own.sound if name in theirs.sound}
    for name, part in theirs.sound.items():
        if name not in own.sound and name not in own.broken:
            is_spare = is_variant(name) and folder_of(name) in compared
            yield (
                replace(_lost(name), effect="That variant does not load", severity="warning")
                if is_spare
                else _lost(name)
            )
        elif part.config_file and origin.size(part.config_file) is None:
            yield _lost(part.config_file)
    for file in theirs.opaque:
        if origin.size(file) is None:
            if folder_of(file) not in with_safetensors - compared - {""}:  # or else it was saved again as safetensors
                yield _lost(file)
        elif not _same_bytes(origin, source, file):
            yield Finding(
                FindingCode.COPY_DIFFERS,
                file,
                "it differs from the source's",
                "The model runs with it",
                "Copy it again",
            )


def _same_bytes(first: Origin, second: Origin, file: str) -> bool:
    size = first.files[file]
    chunks = ((start, min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES))
    return size == second.files[file] and all(first.read(file, *each) == second.read(file, *each) for each in chunks)


def _lost(name: str) -> Finding:
    problem = "it is in the source but not in the checkpoint"
    return Finding(
        FindingCode.MISSING_FILE, name, problem, "That part of the model does not load", "Convert the model again"
    )


def _extra(name: str) -> Finding:
    problem = "the source has no such denoiser, so it is only scanned"
    return Finding(FindingCode.EXTRA_TENSOR, name, problem, "The pipeline runs with it", "Check that it belongs here")
